"""The caches that a command line asks for: one for each size and policy."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvstate.config import MAX_BLOCKS, AttentionGroup, CacheConfig, RecurrentGroup
from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.policies.builtin import BUILT_IN
from kvstate.simulate.player import widest_group
from kvstate.simulate.sizes import parse_bytes, parse_series, parse_sizes

_KV_DTYPES = {"fp8": "float8_e4m3fn", "fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
# In place of the settings of a log that depend on its own model.
_FOR_A_MODEL = {
    "num_blocks": None,
    "host_blocks": 0,
    "shared_blocks": False,
    "reserved_blocks": 0,
    "stable_tables": False,
    "sparse_windows": None,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheOptions:
    """The flags as they were typed, or None. A cache is sized in tokens, or else in bytes."""

    pool_tokens: list[str] | None
    host_tokens: str | None
    tokens_per_block: int | None
    whole_blocks: bool
    verify: bool
    model: str | None
    kv_dtype: str | None
    memory: list[str] | None
    host_bytes: str | None
    store_tokens: str | None
    store_bytes: str | None
    policy: list[str] | None

    def configs(self, base: CacheConfig, *, is_logged: bool = False) -> list[CacheConfig]:
        """By size, and then by policy. What no flag says is as in `base`, which may be a log's."""
        policies = _policies(self.policy or [base.policy])
        settings = dict(base) | {
            "tokens_per_block": self.tokens_per_block or base.tokens_per_block,
            "partial_reuse": base.partial_reuse and not self.whole_blocks,
            "verify": self.verify,
        }
        if self.model is None:
            self._refuse("needs --model", "kv_dtype")
        if self.model is None and base.memory_bytes is None:
            self._refuse("needs --model", "memory", "host_bytes")
            sizes = self._in_tokens(base, settings["tokens_per_block"], is_logged)
        else:
            sizes = self._in_bytes(base)
        if self.model is not None:
            groups = _groups_of(self.model, self.kv_dtype)
            settings |= _FOR_A_MODEL | {"groups": groups}
        return [
            CacheConfig(**settings | size | {"policy": name}) for size in sizes for name in policies
        ]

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

    def _in_tokens(self, base: CacheConfig, block: int, is_logged: bool) -> list[dict[str, Any]]:
        """The sizes are those of the widest group. Others keep their proportion to it."""
        groups, widest = base.layout.groups, base.layout.groups[widest_group(base.layout)]
        own, host = (n * base.tokens_per_block for n in (widest.num_blocks, widest.host_blocks))
        sizes = parse_series(
            self.pool_tokens or [str(own)], parse_sizes, own if is_logged else None
        )
        for size in sizes:
            if not 1 <= size // block <= MAX_BLOCKS:
                raise InvalidArgument(
                    f"--pool-tokens {size} is {size // block:,} blocks of "
                    f"{block} tokens, and a pool has 1 to {MAX_BLOCKS:,}"
                )
        if self.host_tokens is not None:
            host = _one("--host-tokens", parse_sizes(self.host_tokens), block)

        def scaled(count: int) -> Iterator[AttentionGroup | RecurrentGroup]:
            for group, had in zip(base.groups, groups):
                num_blocks = max(1, had.num_blocks * count // widest.num_blocks)
                if widest.host_blocks:
                    host_blocks = had.host_blocks * (host // block) // widest.host_blocks
                elif self.host_tokens is None:
                    host_blocks = had.host_blocks
                else:
                    host_blocks = had.num_blocks * (host // block) // widest.num_blocks
                yield group.model_copy(
                    update={"num_blocks": num_blocks, "host_blocks": host_blocks}
                )

        return [
            {"num_blocks": count, "host_blocks": host // block, "groups": tuple(scaled(count))}
            for count in sorted({size // block for size in sizes})
        ]

    def _in_bytes(self, base: CacheConfig) -> list[dict[str, Any]]:
        own = base.memory_bytes
        if self.pool_tokens or self.host_tokens not in (None, "0") or not (self.memory or own):
            raise InvalidArgument(
                "this cache is sized in bytes: give --memory, such as 72GiB, and for a host "
                "tier --host-bytes, in place of --pool-tokens and --host-tokens"
            )
        host = _one("--host-bytes", parse_bytes(self.host_bytes or str(base.host_bytes)))
        return [
            # Only at the log's own size does the cache follow the log's resizing.
            {
                "memory_bytes": size,
                "max_memory_bytes": base.max_memory_bytes or size if size == own else None,
                "host_bytes": host,
            }
            for size in parse_series(self.memory or [str(own)], parse_bytes, own)
        ]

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
