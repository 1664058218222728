"""kvstate as the KV cache manager of vLLM.

    vllm serve MODEL --scheduler-cls kvstate.adapters.vllm.Scheduler

vLLM is imported only when a scheduler is made.
"""

from typing import Any

from kvstate.errors import ConfigError

__all__ = ["Scheduler"]

_RELEASES = ("0.33", "0.35")


class Scheduler:
    """The class for vLLM's `--scheduler-cls`: vLLM's own scheduler, with kvstate as its cache.

    It is sync or async as vLLM is configured. Its `KVCacheManager` is `kv_cache_manager.cache`.
    """

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        _require_known_release()
        from kvstate.adapters.vllm.scheduler import Async, Sync

        # Naming a class overrides vLLM's choice between its two schedulers, so it is made here.
        chosen = Async if vllm_config.scheduler_config.async_scheduling else Sync
        return chosen(vllm_config, *args, **kwargs)


def _require_known_release() -> None:
    """The scheduler's interface is not public, and changes with every release."""
    import vllm

    version = vllm.__version__
    if ".".join(version.split(".")[:2]) not in _RELEASES:
        raise ConfigError(
            f"kvstate does not support vLLM {version}: install vLLM {' or '.join(_RELEASES)}, "
            "or drop --scheduler-cls"
        )
