"""A cache's configuration."""

from collections.abc import Sequence
from itertools import accumulate, cycle
from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from kvstate.chunking import cut
from kvstate.errors import ConfigError
from kvstate.model.terms import MAX_PRIORITY, ArenaLayout, GroupLayout, Layout, StatePart

MAX_BLOCKS = 1 << 26
MAX_TOKENS_PER_BLOCK = 1 << 16
MAX_GROUPS = 64
MAX_KV_LOOKAHEAD = 64
MAX_BYTES = 1 << 50

_ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "uint8": 1}
_PART_ALIGNMENT = 16  # bytes


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed, not True or False")
    return value


Count = Annotated[int, BeforeValidator(_not_a_flag)]


class Settings(BaseModel):
    """An immutable model whose mistakes raise `ConfigError`, with every cause on one line."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            causes = "; ".join(
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
                for problem in error.errors()
            )
            raise ConfigError(f"bad {type(self).__name__}: {causes}") from None


class AttentionGroup(Settings):
    """The layers of a model that attend to the same tokens."""

    window: Count | None = Field(default=None, ge=2, lt=1 << 31)
    """How many tokens each token sees, counting itself. `None` means full attention."""
    num_blocks: Count | None = Field(default=None, ge=1, le=MAX_BLOCKS)
    """The group's device blocks. By default it has the `CacheConfig`'s number."""
    host_blocks: Count | None = Field(default=None, ge=0, le=MAX_BLOCKS)
    """The group's host blocks. By default it has the `CacheConfig`'s number."""
    bytes_per_token: Count | None = Field(default=None, ge=1, le=1 << 31)
    """One token's KV over all these layers. `memory_bytes` needs it, unless there is a pool."""


class RecurrentGroup(Settings):
    """The layers that keep one state for a whole sequence. Each of their blocks is one state."""

    shapes: tuple[tuple[Annotated[Count, Field(ge=1, lt=1 << 31)], ...], ...] = Field(min_length=1)
    """The shape of every tensor of that state."""
    dtypes: tuple[str, ...]
    """One torch dtype, or its name, for each shape or for all of them."""
    alignment: Count = Field(default=1, ge=1, le=MAX_TOKENS_PER_BLOCK)
    """A state is cached only after a multiple of this many tokens."""
    num_blocks: Count | None = Field(default=None, ge=1, le=MAX_BLOCKS)
    """The states on the device. By default it is the `CacheConfig`'s number."""
    host_blocks: Count | None = Field(default=None, ge=0, le=MAX_BLOCKS)
    """The states on the host. By default it is the `CacheConfig`'s number."""

    @field_validator("dtypes", mode="before")
    @classmethod
    def _by_name(cls, dtypes: object) -> list[str]:
        listed = dtypes if isinstance(dtypes, list | tuple) else [dtypes]
        names = [str(dtype).removeprefix("torch.") for dtype in listed]
        if unknown := set(names) - _ITEM_BYTES.keys():
            raise ValueError(f"{min(unknown)!r:.60} is not one of {', '.join(_ITEM_BYTES)}")
        return names

    @model_validator(mode="after")
    def _parts_are_possible(self) -> Self:
        if len(self.dtypes) not in (1, len(self.shapes)):
            raise ValueError(f"there are {len(self.shapes)} shapes but {len(self.dtypes)} dtypes")
        if self.state_bytes > MAX_BYTES:
            raise ValueError(f"a state of these shapes would take over {MAX_BYTES:,} bytes")
        return self

    @property
    def parts(self) -> tuple[StatePart, ...]:
        return tuple(map(StatePart, self.shapes, cycle(self.dtypes), self._offsets()))

    @property
    def state_bytes(self) -> int:
        """The size of one state."""
        return self._offsets()[-1]

    def _offsets(self) -> list[int]:
        sizes = (prod(s) * _ITEM_BYTES[dtype] for s, dtype in zip(self.shapes, cycle(self.dtypes)))
        return [0, *accumulate(size + -size % _PART_ALIGNMENT for size in sizes)]


def _group_of(value: object) -> object:
    if isinstance(value, dict):
        return (RecurrentGroup if "shapes" in value else AttentionGroup)(**value)
    if not isinstance(value, AttentionGroup | RecurrentGroup):
        raise ValueError("an AttentionGroup or a RecurrentGroup is needed")
    return value


class CacheConfig(Settings):
    """A cache's size and behaviour. Give either `num_blocks` or `memory_bytes`."""

    num_blocks: Count | None = Field(default=None, ge=1, le=MAX_BLOCKS)
    """How many device blocks each group has."""
    tokens_per_block: Count = Field(default=16, ge=1, le=MAX_TOKENS_PER_BLOCK)
    """How many tokens' KV one block holds."""
    partial_reuse: bool = True
    """Whether a hit may end inside a block. If not, only whole blocks are cached and reused."""
    verify: bool = True
    """Whether the reference model checks each event before it takes effect."""
    policy: Literal["lru", "adaptive"] = "lru"
    """The eviction policy, which is `"lru"` or `"adaptive"`."""
    groups: tuple[Annotated[AttentionGroup | RecurrentGroup, BeforeValidator(_group_of)], ...] = (
        Field(default=(AttentionGroup(),), min_length=1, max_length=MAX_GROUPS)
    )
    """Up to 64 groups. All are `AttentionGroup`s, except that the last may be a `RecurrentGroup`.
    """
    host_blocks: Count = Field(default=0, ge=0, le=MAX_BLOCKS)
    """How many blocks each group has in host memory, for what the device evicts."""
    offload_min_priority: Count = Field(default=30, ge=0, le=MAX_PRIORITY)
    """An evicted block of a lower priority is dropped, and not moved to the host."""
    pin_budget: float = Field(default=0.5, ge=0, le=1)
    """The share of each space of ids, or of `memory_bytes`, that pins may hold together."""
    max_tokens: Count = Field(default=4 << 20, ge=1, lt=1 << 31)
    """The most tokens that one sequence may have."""
    stable_tables: bool = False
    """Whether a block stays in a table once it is there, for engines that keep their own tables."""
    shared_blocks: bool = False
    """Whether all groups draw from one space of `num_blocks` ids, and one of `host_blocks` ids."""
    reserved_blocks: Count = Field(default=0, ge=0)
    """The ids below this number are never handed out. `num_blocks` includes them."""
    whole_media: bool = False
    """Whether a hit must end before or after a media item, and never inside it."""
    kv_lookahead: Count = Field(default=0, ge=0, le=MAX_KV_LOOKAHEAD)
    """How many later tokens a position's KV depends on, as with EAGLE's drafts."""
    memory_bytes: Count | None = Field(default=None, ge=1, le=MAX_BYTES)
    """One budget of device memory that all groups share, in place of `num_blocks`."""
    max_memory_bytes: Count | None = Field(default=None, ge=1, le=MAX_BYTES)
    """The most that `resize` may ask for. By default it is `memory_bytes`."""
    host_bytes: Count = Field(default=0, ge=0, le=MAX_BYTES)
    """The host tier's budget, in a cache that has `memory_bytes`."""
    sparse_windows: bool | None = None
    """Whether window blocks at which no hit is likely to end are evicted first. By default this is
    on with `memory_bytes`, and otherwise off.
    """

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if (self.num_blocks is None) == (self.memory_bytes is None):
            raise ValueError("give either num_blocks or memory_bytes")
        if self.memory_bytes is None:
            self._exclude("num_blocks", "max_memory_bytes", "host_bytes")
        else:
            self._exclude("memory_bytes", "host_blocks", "shared_blocks", "reserved_blocks")
            if any(group.num_blocks or group.host_blocks for group in self.groups):
                raise ValueError("groups that share memory_bytes cannot have sizes of their own")
            if (self.max_memory_bytes or MAX_BYTES) < self.memory_bytes:
                raise ValueError("max_memory_bytes is below memory_bytes")
        if any(isinstance(group, RecurrentGroup) for group in (self.groups[0], *self.groups[:-1])):
            raise ValueError("one RecurrentGroup can follow the attention groups, and no more")
        if isinstance(self.groups[-1], RecurrentGroup):
            self._exclude("a RecurrentGroup", "stable_tables", "shared_blocks", "kv_lookahead")
        if self.is_sized:
            sizes = {(group.num_blocks, group.host_blocks) for group in self.layout.groups}
            if self.shared_blocks and len(sizes) > 1:
                raise ValueError("groups that share their blocks cannot have sizes of their own")
            if self.reserved_blocks >= min(sizes)[0]:
                raise ValueError(
                    "reserved_blocks must be fewer than num_blocks, which includes them"
                )
        return self

    def _exclude(self, setting: str, *others: str) -> None:
        for name in others:
            if getattr(self, name):
                raise ValueError(f"{name} does not go with {setting}")

    @property
    def is_sized(self) -> bool:
        """Whether the config says all that its layout depends on."""
        return self.memory_bytes is None or all(map(self._block_bytes, self.groups))

    def sized(self, bytes_per_token: Sequence[int]) -> Self:
        """The config for a pool whose attention groups take so many bytes for a token."""
        groups = [group for group in self.groups if isinstance(group, AttentionGroup)]
        if len(groups) != len(bytes_per_token):
            raise ConfigError(
                f"the config has {len(groups)} attention groups and the layers use "
                f"{len(bytes_per_token)}; give each layer's group in layer_groups"
            )
        for index, (group, size) in enumerate(zip(groups, bytes_per_token)):
            if group.bytes_per_token not in (None, size):
                raise ConfigError(
                    f"the config gives group {index} {group.bytes_per_token:,} bytes for a token, "
                    f"but the pool's layers take {size:,}"
                )
            groups[index] = group.model_copy(update={"bytes_per_token": size})
        if self.is_sized:
            return self
        return type(self)(**dict(self) | {"groups": (*groups, *self.groups[len(groups) :])})

    @property
    def layout(self) -> Layout:
        sizes = list(map(self._block_bytes, self.groups))
        arena, per_chunk = self._arena(sizes)
        groups = []
        for group, size, count in zip(self.groups, sizes, per_chunk):
            on_device = group.num_blocks or self.num_blocks or 0
            on_host = self.host_blocks if group.host_blocks is None else group.host_blocks
            if arena:
                on_device, on_host = arena.max_chunks * count, arena.host_chunks * count
            window, parts = getattr(group, "window", None), getattr(group, "parts", ())
            groups.append(GroupLayout(on_device, on_host, window, size, count, parts))
        is_sparse = bool(arena) if self.sparse_windows is None else self.sparse_windows
        return Layout(
            self.tokens_per_block, tuple(groups), self.partial_reuse,
            self.shared_blocks, self.reserved_blocks, self.whole_media, self.kv_lookahead,
            arena, is_sparse and any(group.window for group in groups),
        )  # fmt: skip

    def _block_bytes(self, group: AttentionGroup | RecurrentGroup) -> int:
        if isinstance(group, RecurrentGroup):
            return group.state_bytes
        return (group.bytes_per_token or 0) * self.tokens_per_block

    def _arena(self, block_bytes: list[int]) -> tuple[ArenaLayout | None, list[int]]:
        if self.memory_bytes is None:
            return None, [0] * len(block_bytes)
        if not all(block_bytes):
            raise ConfigError(
                "memory_bytes needs each AttentionGroup's bytes_per_token, or else a pool"
            )
        size, per_chunk = cut(block_bytes)
        if self.memory_bytes < (least := size * len(block_bytes)):
            raise ConfigError(
                f"memory_bytes={self.memory_bytes:,} cannot hold a block of each group; "
                f"the smallest budget that can is {least:,} bytes"
            )
        if 0 < self.host_bytes < size:
            raise ConfigError(f"host_bytes must be 0, or at least one chunk of {size:,} bytes")
        budgets = (self.memory_bytes, self.max_memory_bytes or self.memory_bytes, self.host_bytes)
        if max(budgets) // size * max(per_chunk) > MAX_BLOCKS:
            raise ConfigError(f"that is over {MAX_BLOCKS:,} blocks; raise tokens_per_block")
        now, most, on_host = (budget // size for budget in budgets)
        return ArenaLayout(size, now, most, on_host, not self.stable_tables), per_chunk
