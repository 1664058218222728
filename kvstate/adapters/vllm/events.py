"""`--kv-events-config`, served by kvstate's publisher, which can also resync a router."""

from dataclasses import replace
from typing import Any

from vllm.distributed.kv_events import EventPublisher
from vllm.utils.network_utils import get_ip, get_tcp_uri

from kvstate import KVCacheManager
from kvstate.adapters.vllm.options import RouterOptions, for_rank
from kvstate.router import RouterPublisher


def can_publish(config: Any) -> bool:
    """Other publishers, and sockets within the process, stay vLLM's and carry kvstate's feed."""
    return (
        config is not None
        and config.enable_kv_cache_events
        and config.publisher == "zmq"
        and not config.endpoint.startswith("inproc://")
    )


class Publisher(EventPublisher):
    """It follows the cache by itself, and closes with it."""

    def __init__(
        self, cache: KVCacheManager, config: Any, options: RouterOptions, rank: int
    ) -> None:
        super().__init__(rank)
        asked = options.model_dump()
        if options.sequence_file is not None:
            asked["sequence_file"] = for_rank(options.sequence_file, rank)
        endpoint = config.endpoint
        publisher = RouterPublisher(
            cache,
            _address(endpoint),
            replay_endpoint=config.replay_endpoint and _address(config.replay_endpoint),
            topic=config.topic,
            rank=rank,
            # vLLM's rule: it connects to an endpoint that names one host.
            bind="*" in endpoint or "::" in endpoint or endpoint.startswith("ipc://"),
            **asked,
        )
        self._config = replace(
            config,
            endpoint=_advertised(publisher.endpoint),
            replay_endpoint=publisher.replay_endpoint and _advertised(publisher.replay_endpoint),
        )

    def get_publisher_config(self) -> Any:
        return self._config

    def publish(self, events: Any) -> None:
        raise NotImplementedError("connectors that have events of their own are refused")

    def shutdown(self) -> None:
        pass


def _address(endpoint: str) -> str:
    """To vLLM, `tcp://*:0` is any free port on the node's own address."""
    return str(get_tcp_uri(get_ip(), 0)) if endpoint == "tcp://*:0" else endpoint


def _advertised(endpoint: str) -> str:
    return endpoint.replace("tcp://0.0.0.0:", "tcp://*:")
