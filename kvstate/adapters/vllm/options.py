"""The plug-in's options, from `--additional-config '{"kvstate": {...}}'`."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from kvstate import CacheConfig, ConfigError, KVCacheManager, LogConfig
from kvstate.config import Count, Settings
from kvstate.log import LogExists


class RouterOptions(Settings):
    """Those of `RouterPublisher` that `--kv-events-config` has no word for."""

    sequence_file: Path | None = None
    replay_bytes: int = 32 << 20
    heartbeat_seconds: float | None = 1.0
    resync_seconds: float | None = None
    resync_on_join: bool = True


class QuotaOptions(Settings):
    """The arguments of `set_quota`."""

    salt: str | None = Field(repr=False)
    floor_tokens: Count = Field(default=0, ge=0)
    max_held_tokens: Count | None = Field(default=None, ge=1)
    lapse_after: float | None = 600
    label: str | None = None


class PluginOptions(Settings):
    policy: str = "lru"
    verify: bool = True
    partial_reuse: bool | None = None  # None: wherever vLLM's block copies are safe
    log: LogConfig | None = None
    router: RouterOptions = Field(default_factory=RouterOptions)
    quotas: tuple[QuotaOptions, ...] = ()

    @field_validator("quotas", mode="before")
    @classmethod
    def _listed(cls, quotas: object) -> object:
        """So that a mistake is named by its place, and not by a salt."""
        if not isinstance(quotas, Mapping):
            return quotas
        if not all(isinstance(terms, Mapping) for terms in quotas.values()):
            raise ValueError("each salt needs an object, such as one with floor_tokens")
        return [{**terms, "salt": salt} for salt, terms in quotas.items()]

    @field_validator("quotas")
    @classmethod
    def _distinct(cls, quotas: tuple[QuotaOptions, ...]) -> tuple[QuotaOptions, ...]:
        if len({quota.salt or None for quota in quotas}) < len(quotas):
            raise ValueError("two quotas have the same salt")
        return quotas

    @field_validator("log", mode="before")
    @classmethod
    def _path_or_options(cls, log: object) -> object:
        if isinstance(log, str | Path):
            log = {"path": log}
        if isinstance(log, Mapping) and not log.get("path"):
            raise ValueError("a path is needed")
        return log


def options_of(additional_config: object) -> PluginOptions:
    options = additional_config.get("kvstate") if isinstance(additional_config, Mapping) else None
    if options is None:
        return PluginOptions()
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        raise ConfigError(
            f'"kvstate" in --additional-config must be an object of options, not {options!r:.60}'
        )
    known = PluginOptions.model_fields
    for key in options:
        if key not in known:
            raise ConfigError(f"kvstate has no option {key!r:.60}; it has {', '.join(known)}")
    return PluginOptions(**options)


def for_rank(path: Path, rank: int) -> Path:
    """`run.kvlog` is `run.dp1.kvlog` on rank 1. Rank 0 cannot tell whether there are others."""
    path = path.expanduser().absolute()
    return _tagged(path, f"dp{rank}") if rank else path


def open_cache(
    config: CacheConfig, log: LogConfig | None, rank: int
) -> tuple[KVCacheManager, Path | None]:
    """The cache and its log's path: `run.kvlog`, or if that is taken `run.2.kvlog`, and so on."""
    if log is None:
        return KVCacheManager(config), None
    path = first = for_rank(log.path, rank)
    if log.max_bytes is None and first.is_dir():
        raise ConfigError(f"the log {first} is a folder: name a file, or give it max_bytes")
    numbers = count(2)
    while True:
        update: dict[str, Any] = {"path": path}
        try:
            return KVCacheManager(config, log=log.model_copy(update=update)), path
        except LogExists:
            path = _tagged(first, str(next(numbers)))


def _tagged(path: Path, tag: str) -> Path:
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")
