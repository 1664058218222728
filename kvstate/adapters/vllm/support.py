"""What the plug-in refuses at start-up. Each refusal names the feature and the way out."""

from collections.abc import Iterator
from typing import Any, Final, NoReturn

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager

from kvstate import AttentionGroup, ConfigError
from kvstate.adapters.vllm import releases

_LAYERS: Final = {
    "MambaManager": "recurrent (Mamba or linear attention) layers",
    "CrossAttentionManager": "cross-attention layers",
    "ChunkedLocalAttentionManager": "chunked local attention",
    "SinkFullAttentionManager": "attention with sink blocks",
}
# NIXL takes the manager too, but asks it only about recurrent layers.
_HARMLESS_BINDING: Final = "vllm.distributed.kv_transfer.kv_connector.v1.nixl."


def refuse(feature: str, way_out: str | None = None) -> NoReturn:
    either = f"{way_out}, or " if way_out else ""
    raise ConfigError(
        f"kvstate does not support {feature}: {either}drop --scheduler-cls to use vLLM's own cache"
    )


def check_config(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    if model.is_encoder_decoder:
        refuse("encoder-decoder models")
    if model.is_diffusion or config.diffusion_config is not None:
        refuse("diffusion models")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        refuse("context parallelism", "use tensor or data parallelism")
    if parallel.enable_fault_tolerance:
        refuse("recovery from a failed step", "drop --enable-fault-tolerance")
    if config.aux_output_config.enabled:
        refuse("auxiliary outputs such as routed experts", "turn them off")
    if config.observability_config.kv_cache_metrics:
        refuse("vLLM's sampled block lifetimes", "drop --kv-cache-metrics and read kvstate's log")


def groups_of(scheduler: Any) -> tuple[AttentionGroup, ...]:
    """The model's groups of layers, judged by the manager that vLLM has chosen for each."""
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    groups = []
    for group, manager in zip(scheduler.kv_cache_config.kv_cache_groups, managers):
        kind = type(manager)
        if kind not in (FullAttentionManager, SlidingWindowManager):
            refuse(_LAYERS.get(kind.__name__, f"layers that need vLLM's {kind.__name__}"))
        if not releases.is_cacheable(group):
            refuse("layers whose KV is rebuilt after a hit")
        if any(spec.tokens_per_state != 1 for spec in releases.specs_of(group)):
            refuse("layers that compress several tokens into one state")
        window = releases.window_of(group) if kind is SlidingWindowManager else None
        groups.append(AttentionGroup(window=window))
    if not groups:
        refuse("models without a KV cache")
    if any(manager.block_size != scheduler.block_size for manager in managers):
        refuse("layers with different block sizes", "add --disable-hybrid-kv-cache-manager")
    return tuple(groups)


def check_connector(scheduler: Any) -> None:
    for connector in _connectors(scheduler.connector):
        name = type(connector).__name__
        if _reaches_into_the_pool(connector):
            refuse(f"{name}, which reaches into vLLM's block pool", "choose another KV connector")
        if scheduler.enable_kv_cache_events and _overrides(connector, "take_events"):
            refuse(
                f"KV events together with {name}, whose own events use vLLM's block hashes",
                "drop --kv-events-config",
            )


def _connectors(outermost: Any) -> Iterator[Any]:
    waiting = [] if outermost is None else [outermost]
    while waiting:
        connector = waiting.pop()
        if isinstance(connector, MultiConnector):
            waiting += connector._connectors
        else:
            yield connector


def _reaches_into_the_pool(connector: Any) -> bool:
    binding = type(connector).bind_kv_cache_manager.__module__
    return (
        _overrides(connector, "bind_gpu_block_pool")
        or (
            _overrides(connector, "bind_kv_cache_manager")
            and not binding.startswith(_HARMLESS_BINDING)
        )
        # The offloading connector looks up vLLM's hashes for groups that it does not offload.
        or bool(getattr(connector, "_bounding_group_ids", ()))
    )


def _overrides(connector: Any, method: str) -> bool:
    return getattr(type(connector), method) is not getattr(KVConnectorBase_V1, method)
