"""One group's blocks in memory.

By default memory is ordered by block and then by layer, so a block's KV for all layers is one
contiguous stretch. Copying it, or consecutive blocks, is one `memcpy` or one DMA; a layer is a
strided view. A layer-major device tier has it the other way round. The host tier, which no kernel
reads, is always ordered by block. A recurrent state is a block of plain bytes.
"""

from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.gpu.pool.placement import Placed
from kvstate.gpu.pool.waves import stretches
from kvstate.gpu.shape import FP8, KVShape
from kvstate.model.terms import Blocks, ConfigError, GroupLayout, StatePart, block_list

_STAGING_BYTES = 32 << 20  # between devices, torch passes strided blocks through a contiguous copy


def block_shape(shape: KVShape, group: int, tokens_per_block: int) -> tuple[int, ...]:
    """Layers, parts, tokens, heads and dim: the order in which blocks enter and leave a pool."""
    num_layers = shape.layer_groups.count(group)
    return num_layers, shape.num_parts, tokens_per_block, shape.num_kv_heads, shape.head_dim


class GroupStorage:
    def __init__(
        self, layout: GroupLayout, shape: KVShape, block: tuple[int, ...], placed: Placed
    ) -> None:
        """`block` is the shape of a block's contents, which may be less than its stride."""
        self.layout = layout
        self.block_shape = block
        self.dtype = torch.uint8 if layout.state else shape.dtype
        self._heads_first = shape.kv_layout == "HND" and not layout.state
        # Few operations are defined for fp8, and moving it needs none of them.
        moved_as = torch.uint8 if self.dtype in FP8 else self.dtype
        # A tier is `[blocks, pieces, items]`, where a piece is contiguous on the device.
        pieces = block[0] if shape.layer_major and not layout.state else 1
        self._num_items = prod(block) // pieces  # those after them are padding
        self._on_device, self._on_host = (
            torch.unflatten(_as_dtype(tier, moved_as), 1, (pieces, -1)) for tier in placed
        )
        self._longest_stretch = None
        if pieces > 1:
            self._on_device = self._on_device.view(pieces, -1, self._num_items).transpose(0, 1)
            self._longest_stretch = max(1, _STAGING_BYTES // self._on_device[0].nbytes)
        self.blocks = self._shaped(self._on_device)
        # What spoiled a block may have spoiled the block of zeros too. No kernel reads a state's.
        self._wiped_too = block_list([] if layout.state else [layout.num_blocks])
        self._views: dict[int, torch.Tensor] = {}
        self._in_memory = None
        if self._on_device.is_cpu:
            self._in_memory = _BlocksInMemory(self._on_device, self._on_host, layout.num_blocks)

    def part(self, part: StatePart) -> torch.Tensor:
        """One tensor of every state on the device."""
        dtype = getattr(torch, part.dtype)
        end = part.offset + prod(part.shape) * dtype.itemsize
        items = _as_dtype(self.blocks[:, part.offset : end], dtype)
        return items.view(len(items), *part.shape)

    def copy(
        self, sources: NDArray[np.int64], targets: NDArray[np.int64], *, non_blocking: bool
    ) -> None:
        """One call to torch for each direction. No target may be a source or listed twice."""
        if len(sources) == 1:  # as for a copy on write
            self._rows(targets.item(), 1).copy_(self._rows(sources.item(), 1), non_blocking)
            return
        boundary = self.layout.num_blocks
        found = stretches(sources, targets, boundary, self._longest_stretch)
        if self._in_memory is not None:
            is_lone = found[:, 2] == 1
            self._in_memory.copy(found[:, 0][is_lone], found[:, 1][is_lone])
            found = found[~is_lone]
        by_direction: dict[tuple[bool, bool], tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for source, target, count in found.tolist():
            views = by_direction.setdefault((source < boundary, target < boundary), ([], []))
            views[0].append(self._rows(target, count))
            views[1].append(self._rows(source, count))
        for views in by_direction.values():
            torch._foreach_copy_(*views, non_blocking)

    def wipe(self, blocks: Blocks) -> None:
        ids = np.array(blocks + self._wiped_too, np.int64)
        if self._in_memory is not None:
            self._in_memory.wipe(ids)
            return
        found = self._stretches(np.sort(ids[: len(blocks)]))
        views = [self._rows(block, count) for block, _, count in found]
        torch._foreach_zero_(views + [self._on_device[block] for block in self._wiped_too])

    def read(self, blocks: NDArray[np.int64]) -> torch.Tensor:
        """A copy on the CPU of blocks of either tier."""
        rows = self._on_host.new_empty(len(blocks), *self._on_host.shape[1:])
        for block, index, count in self._stretches(blocks):
            rows[index : index + count].copy_(self._rows(block, count))
        return self._shaped(rows).contiguous()

    def write(self, blocks: NDArray[np.int64], contents: torch.Tensor) -> None:
        contents = contents.view(self.blocks.dtype)
        for block, index, count in self._stretches(blocks):
            self._shaped(self._rows(block, count)).copy_(contents[index : index + count])

    def _stretches(self, blocks: NDArray[np.int64]) -> list[list[int]]:
        places, boundary = np.arange(len(blocks)), self.layout.num_blocks
        found: list[list[int]] = stretches(blocks, places, boundary, self._longest_stretch).tolist()
        return found

    def _rows(self, block: int, count: int) -> torch.Tensor:
        """Views of single blocks are kept, since making one takes microseconds on the host."""
        if count == 1 and block in self._views:
            return self._views[block]
        on_host = block - self.layout.num_blocks
        rows, first = (self._on_device, block) if on_host < 0 else (self._on_host, on_host)
        view = rows[first : first + count]
        if count == 1:
            self._views[block] = view
        return view

    def _shaped(self, rows: torch.Tensor) -> torch.Tensor:
        """A view `[blocks, *block_shape]`, whatever the order in memory."""
        rows = rows[..., : self._num_items]
        if self._heads_first:
            layers, parts, tokens, heads, dim = self.block_shape
            return rows.view(len(rows), layers, parts, heads, tokens, dim).transpose(3, 4)
        return rows.view(len(rows), *self.block_shape)


def _as_dtype(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if rows.stride(0) % dtype.itemsize or rows.storage_offset() % dtype.itemsize:
        raise ConfigError(f"the layout's blocks are not aligned for {dtype}")
    return rows.view(dtype)


class _BlocksInMemory:
    """A pool on the CPU, as numpy sees it. torch is slow to start each copy."""

    def __init__(self, on_device: torch.Tensor, on_host: torch.Tensor, boundary: int) -> None:
        self._boundary = boundary
        self._device_bytes, host_bytes = (x.view(torch.uint8).numpy() for x in (on_device, on_host))
        # An item is a contiguous piece of a block, which numpy moves with one `memcpy`.
        self._tiers: list[NDArray[Any]] = []
        for tier in (self._device_bytes, host_bytes):
            _, pieces, size = tier.shape
            if on_device.is_contiguous():
                whole = np.dtype([("block", f"V{pieces * size}")])
                self._tiers.append(tier.reshape(-1).view(whole))
            else:
                self._tiers.append(tier.view(f"V{size}")[..., 0])

    def copy(self, sources: NDArray[np.int64], targets: NDArray[np.int64]) -> None:
        directions = 2 * (sources >= self._boundary) + (targets >= self._boundary)
        for direction in np.bincount(directions).nonzero()[0].tolist():
            source_tier, target_tier = divmod(direction, 2)
            out_of, into = self._tiers[source_tier], self._tiers[target_tier]
            chosen = (directions == direction).nonzero()[0]
            chosen = chosen[targets[chosen].argsort()]  # memory is written faster upwards
            for source, target in zip(
                (sources[chosen] - source_tier * self._boundary).tolist(),
                (targets[chosen] - target_tier * self._boundary).tolist(),
            ):
                into[target] = out_of[source]

    def wipe(self, blocks: NDArray[np.int64]) -> None:
        self._device_bytes[blocks] = 0
