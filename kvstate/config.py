"""A cache's configuration."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kvstate.errors import ConfigError
from kvstate.model.terms import MAX_PRIORITY, GroupLayout, Layout

MAX_BLOCKS = 1 << 26
MAX_TOKENS_PER_BLOCK = 1 << 16
MAX_GROUPS = 64
MAX_KV_LOOKAHEAD = 64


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
    """Layers that attend alike. Sizes left out are those of the `CacheConfig`."""

    window: Count | None = Field(default=None, ge=2, lt=1 << 31)  # None: full attention
    num_blocks: Count | None = Field(default=None, ge=1, le=MAX_BLOCKS)
    host_blocks: Count | None = Field(default=None, ge=0, le=MAX_BLOCKS)


class CacheConfig(Settings):
    num_blocks: Count = Field(ge=1, le=MAX_BLOCKS)
    tokens_per_block: Count = Field(default=16, ge=1, le=MAX_TOKENS_PER_BLOCK)
    partial_reuse: bool = True
    verify: bool = True
    policy: Literal["lru", "adaptive"] = "lru"
    groups: tuple[AttentionGroup, ...] = Field(
        default=(AttentionGroup(),), min_length=1, max_length=MAX_GROUPS
    )
    host_blocks: Count = Field(default=0, ge=0, le=MAX_BLOCKS)
    offload_min_priority: Count = Field(default=30, ge=0, le=MAX_PRIORITY)
    pin_budget: float = Field(default=0.5, ge=0, le=1)  # the share of each space that pins may hold
    max_tokens: Count = Field(default=4 << 20, ge=1, lt=1 << 31)  # in one sequence
    stable_tables: bool = False  # a block that a sequence has been given never changes
    shared_blocks: bool = False  # the groups draw from one space of ids
    reserved_blocks: Count = Field(default=0, ge=0)  # the ids below it are never handed out
    whole_media: bool = False  # no hit ends inside a media item
    kv_lookahead: Count = Field(default=0, ge=0, le=MAX_KV_LOOKAHEAD)  # later tokens that KV sees

    @model_validator(mode="after")
    def _ids_agree(self) -> Self:
        sizes = {(group.num_blocks, group.host_blocks) for group in self.layout.groups}
        if self.shared_blocks and len(sizes) > 1:
            raise ValueError("groups that share their blocks cannot have sizes of their own")
        if self.reserved_blocks >= min(sizes)[0]:
            raise ValueError("reserved_blocks must be fewer than num_blocks, which includes them")
        return self

    @property
    def layout(self) -> Layout:
        groups = tuple(
            GroupLayout(
                group.num_blocks or self.num_blocks,
                self.host_blocks if group.host_blocks is None else group.host_blocks,
                group.window,
            )
            for group in self.groups
        )
        return Layout(
            self.tokens_per_block, groups, self.partial_reuse,
            self.shared_blocks, self.reserved_blocks, self.whole_media, self.kv_lookahead,
        )  # fmt: skip
