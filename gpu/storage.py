"""One attention group's blocks in memory.

Memory is ordered by block and then by layer, so a block's KV for all layers is one contiguous
stretch. Copying it, or consecutive blocks, is one `memcpy` or one DMA; a layer is a strided view.
"""

from math import prod

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.gpu.copies import stretches
from kvstate.gpu.shape import FP8, SPARE_BLOCKS, KVShape
from kvstate.model.terms import GroupLayout


def block_shape(shape: KVShape, group: int, tokens_per_block: int) -> tuple[int, ...]:
    """Layers, parts, tokens, heads and dim: the order in which blocks enter and leave a pool."""
    num_layers = shape.layer_groups.count(group)
    return num_layers, shape.num_parts, tokens_per_block, shape.num_kv_heads, shape.head_dim


def block_bytes(shape: KVShape, group: int, tokens_per_block: int) -> int:
    return prod(block_shape(shape, group, tokens_per_block)) * shape.dtype.itemsize


class GroupStorage:
    def __init__(
        self,
        layout: GroupLayout,
        shape: KVShape,
        block: tuple[int, ...],
        on_device: torch.Tensor,
        on_host: torch.Tensor,
    ) -> None:
        """`on_device` and `on_host` are this group's bytes."""
        self.layout = layout
        self.block_shape = block
        self._heads_first = shape.kv_layout == "HND"
        # Few operations are defined for fp8, and moving it needs none of them.
        moved_as = torch.uint8 if shape.dtype in FP8 else shape.dtype
        self._device_rows = on_device.view(moved_as).view(-1, prod(block))
        self._host_rows = on_host.view(moved_as).view(layout.host_blocks, prod(block))
        assert len(self._device_rows) == layout.num_blocks + SPARE_BLOCKS
        self.blocks = self._shaped(self._device_rows)
        self._views: dict[int, torch.Tensor] = {}

    def copy(self, sources: list[int], targets: list[int], *, non_blocking: bool) -> None:
        """One batched operation for each direction. No target may be a source or listed twice."""
        boundary = self.layout.num_blocks
        by_direction: dict[tuple[bool, bool], tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for source, target, count in stretches(np.array(sources), np.array(targets), boundary):
            into, out_of = by_direction.setdefault((source < boundary, target < boundary), ([], []))
            into.append(self._rows(target, count))
            out_of.append(self._rows(source, count))
        for into, out_of in by_direction.values():
            torch._foreach_copy_(into, out_of, non_blocking)

    def read(self, blocks: NDArray[np.int64]) -> torch.Tensor:
        """A copy on the CPU of blocks of either tier."""
        rows = torch.empty(
            len(blocks), prod(self.block_shape), dtype=self.blocks.dtype, device="cpu"
        )
        for block, index, count in self._stretches(blocks):
            rows[index : index + count].copy_(self._rows(block, count))
        return self._shaped(rows).contiguous()

    def write(self, blocks: NDArray[np.int64], contents: torch.Tensor) -> None:
        contents = contents.view(self.blocks.dtype)
        for block, index, count in self._stretches(blocks):
            self._shaped(self._rows(block, count)).copy_(contents[index : index + count])

    def _stretches(self, blocks: NDArray[np.int64]) -> list[tuple[int, int, int]]:
        return list(stretches(blocks, np.arange(len(blocks)), self.layout.num_blocks))

    def _rows(self, block: int, count: int) -> torch.Tensor:
        """Views of single blocks are kept, since making one takes microseconds on the host."""
        if count == 1 and block in self._views:
            return self._views[block]
        on_host = block - self.layout.num_blocks
        rows, first = (self._device_rows, block) if on_host < 0 else (self._host_rows, on_host)
        view = rows[first : first + count]
        if count == 1:
            self._views[block] = view
        return view

    def _shaped(self, rows: torch.Tensor) -> torch.Tensor:
        """A view `[blocks, layers, parts, tokens, heads, dim]`, whatever the order in memory."""
        layers, parts, tokens, heads, dim = self.block_shape
        if self._heads_first:
            return rows.view(len(rows), layers, parts, heads, tokens, dim).transpose(3, 4)
        return rows.view(len(rows), *self.block_shape)
