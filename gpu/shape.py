"""What one token's KV looks like, and how many blocks of it fit in some memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias, get_args

import torch

from kvstate.gpu.pretrained import read_config
from kvstate.model.terms import ConfigError, check_count

KVLayout: TypeAlias = Literal["NHD", "HND", "MLA"]
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
DTYPES = (torch.float32, torch.float16, torch.bfloat16, *FP8)
MAX_LAYERS = 4096
# After a group's blocks come one that always reads as zeros and one that takes padding's writes.
SPARE_BLOCKS = 2


@dataclass(frozen=True, kw_only=True)
class KVShape:
    """A model's KV. Under MLA there is one head, the latent joined with its rotary part."""

    num_layers: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype = torch.float32
    kv_layout: KVLayout = "NHD"
    layer_groups: Sequence[int] = ()  # each layer's attention group; by default all are in group 0
    layer_major: bool = False  # each layer is contiguous in memory, in place of each block

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "num_layers", check_count("num_layers", self.num_layers, 1, MAX_LAYERS)
        )
        for name in ("num_kv_heads", "head_dim"):
            object.__setattr__(self, name, check_count(name, getattr(self, name), 1))
        if self.dtype not in DTYPES:
            known = ", ".join(map(str, DTYPES))
            raise ConfigError(f"dtype must be one of {known}, not {self.dtype!r:.60}")
        if self.kv_layout not in get_args(KVLayout):
            raise ConfigError(f"kv_layout must be NHD, HND or MLA, not {self.kv_layout!r:.60}")
        if not isinstance(self.layer_major, bool):
            raise ConfigError(f"layer_major must be True or False, not {self.layer_major!r:.60}")
        if self.kv_layout == "MLA" and self.num_kv_heads != 1:
            raise ConfigError(f"MLA keeps one latent, not {self.num_kv_heads} heads")
        object.__setattr__(self, "layer_groups", self._checked_groups())

    @classmethod
    def from_transformers(cls, config: object, dtype: torch.dtype | None = None) -> Self:
        """The shape of a transformers model. Its groups are those of `attention_windows`."""
        return cls(**read_config(config, dtype))

    @property
    def num_parts(self) -> int:
        """2 for keys and values, or 1 for the latent of MLA."""
        return 1 if self.kv_layout == "MLA" else 2

    @property
    def num_groups(self) -> int:
        return max(self.layer_groups) + 1

    @property
    def bytes_per_token(self) -> int:
        """The size of one token's KV over all layers."""
        per_layer = self.num_parts * self.num_kv_heads * self.head_dim * self.dtype.itemsize
        return self.num_layers * per_layer

    @property
    def group_bytes_per_token(self) -> tuple[int, ...]:
        """The size of one token's KV in each attention group."""
        per_layer = self.bytes_per_token // self.num_layers
        return tuple(self.layer_groups.count(group) * per_layer for group in range(self.num_groups))

    def blocks_in(self, num_bytes: int, tokens_per_block: int = 16) -> int:
        """The largest `num_blocks` whose pool takes at most `num_bytes` on its device."""
        block_bytes = self.bytes_per_token * check_count("tokens_per_block", tokens_per_block, 1)
        num_blocks = check_count("num_bytes", num_bytes, 0, 1 << 62) // block_bytes - SPARE_BLOCKS
        if num_blocks < 1:
            raise ConfigError(
                f"{num_bytes:,} bytes are too few: the smallest pool takes "
                f"{(1 + SPARE_BLOCKS) * block_bytes:,}"
            )
        return num_blocks

    def _checked_groups(self) -> tuple[int, ...]:
        try:
            listed = tuple(self.layer_groups) or (0,) * self.num_layers
        except TypeError:
            raise ConfigError("layer_groups must list each layer's group") from None
        groups = tuple(check_count("a layer's group", group, 0, MAX_LAYERS) for group in listed)
        if len(groups) != self.num_layers:
            raise ConfigError(
                f"layer_groups has {len(groups)} entries for {self.num_layers} layers"
            )
        if unused := set(range(max(groups))) - set(groups):
            raise ConfigError(f"layer_groups puts no layer in group {min(unused)}")
        return groups
