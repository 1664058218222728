"""The caches that a command line asks for: one for each size and policy."""

from dataclasses import dataclass
from typing import Any

from kvstate.config import MAX_BLOCKS, CacheConfig
from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.policies.builtin import BUILT_IN
from kvstate.simulate.sizes import parse_bytes, parse_sizes

_KV_DTYPES = {"fp8": "float8_e4m3fn", "fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheOptions:
    """The flags as they were typed. A cache is sized in tokens, or for a model in bytes."""

    pool_tokens: list[str] | None
    host_tokens: str
    model: str | None
    kv_dtype: str | None
    memory: list[str] | None
    host_bytes: str | None
    store_tokens: str | None
    store_bytes: str | None
    policy: list[str] | None

    def configs(self, settings: dict[str, Any], default_tokens: str) -> list[CacheConfig]:
        """By size, and then by policy. `settings` has what all of them share."""
        policies = _policies(self.policy or ["lru"])
        if self.model is None:
            self._refuse("needs --model", "memory", "host_bytes", "kv_dtype")
            sizes = self._in_tokens(settings["tokens_per_block"], default_tokens)
        else:
            sizes = self._in_bytes()
            settings = settings | {"groups": _groups_of(self.model, self.kv_dtype)}
        return [CacheConfig(**settings, **size, policy=name) for size in sizes for name in policies]

    def store(self, config: CacheConfig) -> CacheConfig | None:
        """The cache that stands for a store behind this one."""
        block = config.tokens_per_block
        if config.memory_bytes is None:
            self._refuse("needs --model", "store_bytes")
            size = _one("--store-tokens", parse_sizes(self.store_tokens or "0"), block)
            fields: dict[str, Any] = {"num_blocks": size // block}
        else:
            self._refuse("does not go with --model; give --store-bytes", "store_tokens")
            size = _one("--store-bytes", parse_bytes(self.store_bytes or "0"))
            fields = {"memory_bytes": size, "groups": config.groups}
        fields |= {"tokens_per_block": block, "partial_reuse": False, "verify": False}
        return CacheConfig(**fields) if size else None

    def _in_tokens(self, tokens_per_block: int, default: str) -> list[dict[str, int]]:
        sizes = [size for option in self.pool_tokens or [default] for size in parse_sizes(option)]
        for size in sizes:
            if not 1 <= size // tokens_per_block <= MAX_BLOCKS:
                raise InvalidArgument(
                    f"--pool-tokens {size} is {size // tokens_per_block:,} blocks of "
                    f"{tokens_per_block} tokens, and a pool has 1 to {MAX_BLOCKS:,}"
                )
        host = _one("--host-tokens", parse_sizes(self.host_tokens), tokens_per_block)
        counts = sorted({size // tokens_per_block for size in sizes})
        return [{"num_blocks": count, "host_blocks": host // tokens_per_block} for count in counts]

    def _in_bytes(self) -> list[dict[str, int]]:
        if self.pool_tokens or self.host_tokens != "0" or not self.memory:
            raise InvalidArgument(
                "a model's cache is sized in bytes: give --memory, such as 72GiB, and for a host "
                "tier --host-bytes, in place of --pool-tokens and --host-tokens"
            )
        host = _one("--host-bytes", parse_bytes(self.host_bytes or "0"))
        sizes = sorted({size for option in self.memory for size in parse_bytes(option)})
        return [{"memory_bytes": size, "host_bytes": host} for size in sizes]

    def _refuse(self, cause: str, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise InvalidArgument(f"--{name.replace('_', '-')} {cause}")


def _one(flag: str, sizes: list[int], block: int = 1) -> int:
    if len(sizes) > 1 or 0 < sizes[0] < block:
        raise InvalidArgument(f"{flag} takes one size, of a block or more")
    return sizes[0]


def _policies(options: list[str]) -> list[str]:
    names = [name.strip().lower() for option in options for name in option.split(",")]
    for name in names:
        if name not in BUILT_IN:
            raise InvalidArgument(f"there is no policy {name!r}; choose {' or '.join(BUILT_IN)}")
    return list(dict.fromkeys(names))


def _groups_of(model: str, kv_dtype: str | None) -> tuple[Any, ...]:
    if kv_dtype is not None and kv_dtype not in _KV_DTYPES:
        raise InvalidArgument(f"--kv-dtype is one of {', '.join(_KV_DTYPES)}, not {kv_dtype!r}")
    try:
        from kvstate.adapters.transformers import cache_groups
    except ModuleNotFoundError as error:
        raise InvalidArgument(f"--model cannot be read: {error}") from None
    import torch
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # the hub's client and each family have errors of their own
        cause = " ".join(str(error).split())
        raise UnreadableInput(f"cannot read the config of {model!r}: {cause:.300}") from None
    return cache_groups(config, kv_dtype=getattr(torch, _KV_DTYPES[kv_dtype]) if kv_dtype else None)
