"""The KV storage. It follows the manager's events, and the engine writes and reads it."""

from collections.abc import Sequence
from math import inf
from typing import Self

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from kvstate.gpu.arguments import (
    HasLayout,
    Indices,
    check_device,
    device_indices,
    host_indices,
    is_on_host,
    layout_of,
    sketch,
)
from kvstate.gpu.copies import CopyStream, to_device
from kvstate.gpu.pool.block_states import BlockStates
from kvstate.gpu.pool.layer import LayerView
from kvstate.gpu.pool.placement import Placement
from kvstate.gpu.pool.storage import GroupStorage, block_shape
from kvstate.gpu.pool.waves import waves_of
from kvstate.gpu.shape import FP8, KVLayout, KVShape
from kvstate.model.events import Event
from kvstate.model.terms import ConfigError, InvalidArgument, Layout, check_count


class BlockPool:
    """All layers' KV and states: one allocation on the device, and one for the host tier."""

    def __init__(
        self,
        config: Layout | HasLayout,
        *,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        layer_groups: Sequence[int] | None = None,
        kv_layout: KVLayout = "NHD",
        scales: Sequence[tuple[float, float]] | None = None,
        overlap_copies: bool = False,
        layer_major: bool = False,
    ) -> None:
        """`layer_groups[i]` is layer i's attention group. Recurrent layers are not counted.

        An fp8 pool stores each layer's keys and values divided by its pair of `scales`. With
        `overlap_copies`, an engine calls `wait_for_copies` before its own kernels use the pool.
        `layer_major` makes each layer contiguous, for kernels with 32-bit offsets or no strides.
        """
        self.shape = KVShape(
            num_layers=num_layers,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            dtype=dtype,
            kv_layout=kv_layout,
            layer_groups=() if layer_groups is None else layer_groups,
            layer_major=layer_major,
        )
        self.layout = _fitted_layout(config, self.shape)
        self.device = check_device(device)
        self.scales = _checked_scales(scales, self.shape)
        with torch.inference_mode(False):  # or the pool could be written only in that mode
            self._placement, self._groups = self._allocate()
            self._layers = [self._layer_views(layer) for layer in range(self.shape.num_layers)]
            self._states = [self._groups[-1].part(part) for part in self.layout.groups[-1].state]
        self._copies = CopyStream(self.device)
        self._overlap_copies = overlap_copies
        self._block_states = BlockStates(self.layout)
        self.is_shard = False  # other ranks have the rest of its cache's heads

    @classmethod
    def from_shape(
        cls,
        config: Layout | HasLayout,
        shape: KVShape,
        *,
        device: torch.device | str = "cpu",
        scales: Sequence[tuple[float, float]] | None = None,
        overlap_copies: bool = False,
    ) -> Self:
        """Make a pool for a `KVShape`."""
        if not isinstance(shape, KVShape):
            raise InvalidArgument(f"shape must be a KVShape, not {type(shape).__name__}")
        return cls(
            config, **vars(shape), device=device, scales=scales, overlap_copies=overlap_copies
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.shape.dtype

    @property
    def bytes_per_token(self) -> tuple[int, ...]:
        """The size of one token's KV in each attention group."""
        return self.shape.group_bytes_per_token

    @property
    def num_bytes(self) -> int:
        """What the pool holds on its device now, with the spare blocks."""
        return self._placement.num_bytes

    @property
    def num_host_bytes(self) -> int:
        return self._placement.num_host_bytes

    @property
    def last_event(self) -> int:
        """The number of the last event applied; -1 while the pool serves no manager."""
        return self._block_states.last_event

    def blocks_in_use(self, group: int = 0) -> NDArray[np.intp]:
        """The ids of the blocks that are not blank, of both tiers, in order."""
        return self._block_states.states[self._group(group)].nonzero()[0]

    def require_fit(self, layout: Layout) -> None:
        """Raise unless the pool has this layout's blocks, and serves no other manager."""
        own = self.layout
        if _geometry(layout) != _geometry(own):
            raise ConfigError(
                f"the pool has {_describe(own)}, but the config asks for {_describe(layout)}; "
                "make both from one config"
            )
        _check_sizes(layout, self.shape)
        if self.last_event >= 0:
            raise ConfigError("the pool serves another manager; close that one first")
        if layout.arena:  # an earlier manager may have left it smaller
            self.require_room(layout.arena.num_chunks)

    def require_room(self, num_chunks: int) -> None:
        """Raise unless the machine has the memory for an arena of this size."""
        self._placement.require_room(num_chunks)

    def apply(self, events: Sequence[Event]) -> None:
        """Follow one command's events. Its copies come before any later use of the pool."""
        states = self._block_states
        wipes = states.follow(events)
        if (num_chunks := states.resized_to) is not None:
            self._placement.grow(num_chunks)
        if waves := waves_of(events, wipes):
            copies = self._copies
            with copies.copying():
                for wave in waves:
                    storage = self._groups[wave.group]
                    if wave.sources:
                        sources = np.array(wave.sources, np.int64)
                        targets = np.array(wave.targets, np.int64)
                        storage.copy(sources, targets, non_blocking=copies.is_asynchronous)
                    else:
                        storage.wipe(wave.targets)
            if not self._overlap_copies:
                copies.wait()
        if num_chunks is not None:  # only now have the blocks left the top
            self._placement.shrink(num_chunks)

    def detach(self) -> None:
        """The manager has closed: every block is blank, and another manager may take the pool."""
        self._copies.finish()
        self._block_states = BlockStates(self.layout)
        self.is_shard = False

    def wait_for_copies(self) -> None:
        """Order the current CUDA stream after the copies so far, and later copies after it.

        This does not block the host.
        """
        self._copies.wait()

    def layer(self, layer: int) -> torch.Tensor:
        """Return a view for kernels: `[B, 2, T, H, D]`, `[B, 2, H, T, D]` or MLA's `[B, T, D]`.

        The letters are blocks, tokens in a block, heads and the head's dimension. `B` counts spare
        blocks after the group's own: the first has zeros, and the last takes padding.
        """
        whole = self._layer(layer).whole.view(self.dtype)
        if self.shape.kv_layout == "MLA":
            return whole[:, 0, :, 0]
        return whole.transpose(2, 3) if self.shape.kv_layout == "HND" else whole

    def state(self, part: int) -> torch.Tensor:
        """A view `[states, *shape]` of one of the recurrent group's tensors.

        The last state is a spare one, which takes the writes of padding.
        """
        if not self._states:
            raise InvalidArgument("the pool has no states, since its config has no RecurrentGroup")
        return self._states[check_count("part", part, 0, len(self._states) - 1)]

    def write(
        self, layer: int, slots: Indices, keys: torch.Tensor, values: torch.Tensor | None = None
    ) -> None:
        """Write `[tokens, heads, dim]` by slot. Slot -1 is padding. MLA takes no `values`.

        Slots on the CPU are checked, and those of blocks that another request left in the cache
        keep their KV.
        """
        views = self._layer(layer)
        end = self.layout.groups[views.group].num_blocks * self.layout.tokens_per_block
        if is_on_host(slots):
            slots = host_indices("slots", slots, -1, end)
            slots = to_device(self._block_states.without_sealed(views.group, slots), self.device)
        else:
            slots = device_indices("slots", slots, end, self.device)
        rows = views.rows_to_write(slots)
        self._copies.wait()
        views.write(rows, keys, values)

    def gather(
        self, layer: int, block_table: Indices, num_tokens: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of a sequence's first keys and values, each `[tokens, heads, dim]`.

        Tokens behind a window read as zeros, fp8 comes back as fp32, and MLA gives its latent
        as both.
        """
        views, size = self._layer(layer), self.layout.tokens_per_block
        zeros = self.layout.groups[views.group].num_blocks
        table = device_indices("block ids", block_table, zeros + 1, self.device)
        num_tokens = check_count("num_tokens", num_tokens, 0, len(table) * size)
        table = table[: -(-num_tokens // size), None]
        rows = views.rows_of(table.where(table >= 0, zeros), torch.arange(size, device=self.device))
        self._copies.wait()
        found = views.read(views.rows_to_read(rows.flatten()[:num_tokens]))
        parts = found.view(self.shape.num_parts, num_tokens, *views.whole.shape[3:])
        return views.decode(parts[0], 0), views.decode(parts[-1], 1)

    def read_blocks(self, blocks: Indices, group: int = 0) -> torch.Tensor:
        """A copy on the CPU of blocks of either tier: `[blocks, layers, parts, T, H, D]`.

        Recurrent states come as `[blocks, bytes]`.
        """
        storage = self._groups[self._group(group)]
        end = storage.layout.num_blocks + storage.layout.host_blocks
        ids = host_indices("block ids", blocks, 0, end)
        self._copies.finish()
        return storage.read(ids).view(storage.dtype)

    def write_blocks(self, blocks: Indices, contents: torch.Tensor, group: int = 0) -> None:
        """Fill device blocks with what `read_blocks` gave."""
        storage = self._groups[self._group(group)]
        ids = host_indices("block ids", blocks, 0, storage.layout.num_blocks)
        expected = (len(ids), *storage.block_shape)
        if not isinstance(contents, torch.Tensor) or (
            (contents.shape, contents.dtype) != (expected, storage.dtype)
        ):
            raise InvalidArgument(
                f"contents must be {storage.dtype} of shape {expected}, not {sketch(contents)}"
            )
        with self._copies.copying():
            storage.write(ids, contents.detach())
        self._copies.wait()

    def __repr__(self) -> str:
        return f"<BlockPool of {_describe(self.layout)}, {self.num_bytes:,} bytes on {self.device}>"

    def _allocate(self) -> tuple[Placement, list[GroupStorage]]:
        groups, shape, size = self.layout.groups, self.shape, self.layout.tokens_per_block
        block_bytes = [
            group.block_bytes if group.state else shape.group_bytes_per_token[index] * size
            for index, group in enumerate(groups)
        ]
        placement = Placement(self.layout, block_bytes, self.device)
        storages = []
        for index, (group, placed) in enumerate(zip(groups, placement.groups, strict=True)):
            block = (group.block_bytes,) if group.state else block_shape(shape, index, size)
            storages.append(GroupStorage(group, shape, block, placed))
        return placement, storages

    def _layer_views(self, layer: int) -> LayerView:
        group = self.shape.layer_groups[layer]
        storage = self._groups[group]
        whole = storage.blocks[:, self.shape.layer_groups[:layer].count(group)]
        return LayerView(self.shape, group, whole, self.scales[layer])

    def _layer(self, layer: int) -> LayerView:
        return self._layers[check_count("layer", layer, 0, len(self._layers) - 1)]

    def _group(self, group: int) -> int:
        return check_count("group", group, 0, len(self._groups) - 1)


def _fitted_layout(config: Layout | HasLayout, shape: KVShape) -> Layout:
    if getattr(config, "memory_bytes", None) and hasattr(config, "sized"):
        config = config.sized(shape.group_bytes_per_token)
    layout = layout_of(config)
    _check_sizes(layout, shape)
    if layout.arena and shape.layer_major:
        raise ConfigError(
            "layer_major needs num_blocks: with memory_bytes, groups trade contiguous chunks"
        )
    return layout


def _check_sizes(layout: Layout, shape: KVShape) -> None:
    groups = [group for group in layout.groups if not group.state]
    if shape.num_groups != len(groups):
        raise ConfigError(
            f"the config has {len(groups)} attention groups and the layers use "
            f"{shape.num_groups}; give each layer's group in layer_groups"
        )
    for index, (group, size) in enumerate(zip(groups, shape.group_bytes_per_token)):
        if group.block_bytes not in (0, size * layout.tokens_per_block):
            raise ConfigError(
                f"the config gives group {index} {group.block_bytes // layout.tokens_per_block:,} "
                f"bytes a token, but its layers in the pool have {size:,}"
            )


def _geometry(layout: Layout) -> object:
    """What a pool and its manager must agree on. A config need not state its blocks' sizes."""
    groups = [replace(group, block_bytes=0) for group in layout.groups]
    return layout.tokens_per_block, groups, layout.arena


def _checked_scales(
    scales: Sequence[tuple[float, float]] | None, shape: KVShape
) -> tuple[tuple[float, float], ...]:
    if scales is None:
        return ((1.0, 1.0),) * shape.num_layers
    if shape.dtype not in FP8:
        raise ConfigError(f"scales are for fp8 storage, not for {shape.dtype}")
    try:
        pairs = tuple((float(key), float(value)) for key, value in scales)
    except (TypeError, ValueError):
        pairs = ()
    if len(pairs) != shape.num_layers or not all(0 < x < inf for pair in pairs for x in pair):
        raise ConfigError(
            f"scales must be {shape.num_layers} pairs of positive numbers, "
            "one for each layer's keys and values"
        )
    return pairs


def _describe(layout: Layout) -> str:
    groups = " and ".join(
        f"{group.num_blocks} {'states' if group.state else 'blocks'}"
        + (f" (+{group.host_blocks} on the host)" if group.host_blocks else "")
        + (f" for a window of {group.window}" if group.window else "")
        for group in layout.groups
    )
    described = f"{groups} of {layout.tokens_per_block} tokens"
    if arena := layout.arena:
        described += f" in an arena that starts at {arena.num_chunks * arena.chunk_bytes:,} bytes"
    return described
