"""Where each group's blocks lie in memory.

Without an arena, each group has a stretch of its own. In an arena every group views the same bytes
with its own stride, so their spare blocks would overlap: one group's padding would be written into
another's zeros. So the groups share one stretch of zeros, and the padding's blocks lie beyond it.
"""

from typing import NamedTuple

import torch

from kvstate.gpu.memory import ElasticMemory, allocate
from kvstate.gpu.shape import SPARE_BLOCKS
from kvstate.model.terms import Layout

_STATE_ALIGNMENT = 256  # in bytes; enough for any dtype and any vector load


class Placed(NamedTuple):
    """A group's bytes, as `[blocks, stride]`. The device's end in the spare blocks."""

    on_device: torch.Tensor
    on_host: torch.Tensor


class Placement:
    def __init__(self, layout: Layout, block_bytes: list[int], device: torch.device) -> None:
        self._arena = layout.arena
        self._device = device
        self._elastic: ElasticMemory | None = None
        if layout.arena is None:
            self.groups = self._apart(layout, block_bytes)
        else:
            self.groups = self._together(layout)

    @property
    def num_bytes(self) -> int:
        if self._elastic is not None:
            return self._elastic.num_bytes
        return sum(group.on_device.nbytes for group in self.groups)

    @property
    def num_host_bytes(self) -> int:
        sizes = [group.on_host.nbytes for group in self.groups]
        return sum(sizes) if self._arena is None else sizes[0]

    def require_room(self, num_chunks: int) -> None:
        if self._arena and self._elastic:
            self._elastic.require_room(num_chunks * self._arena.chunk_bytes)

    def grow(self, num_chunks: int) -> None:
        if self._arena and self._elastic:
            self._elastic.grow(num_chunks * self._arena.chunk_bytes)

    def shrink(self, num_chunks: int) -> None:
        if self._arena and self._elastic:
            self._elastic.shrink(num_chunks * self._arena.chunk_bytes)

    def _apart(self, layout: Layout, block_bytes: list[int]) -> list[Placed]:
        strides = [
            size + -size % _STATE_ALIGNMENT if group.state else size
            for group, size in zip(layout.groups, block_bytes, strict=True)
        ]
        # The last group goes first: states may have wider items than the KV, and must be aligned.
        each = list(zip(layout.groups, strides))[::-1]
        on_device = allocate(
            [(group.num_blocks + SPARE_BLOCKS) * stride for group, stride in each], self._device
        )
        on_host = self._host_tier([group.host_blocks * stride for group, stride in each])
        return [
            Placed(on_device.pop().view(-1, stride), on_host.pop().view(-1, stride))
            for stride in strides
        ]

    def _together(self, layout: Layout) -> list[Placed]:
        assert self._arena is not None
        chunk = self._arena.chunk_bytes
        strides = [chunk // group.per_chunk for group in layout.groups]
        zeros = max(stride for group, stride in zip(layout.groups, strides) if not group.state)
        spares = [(-(-zeros // stride) + 1) * stride for stride in strides]
        size, most = self._arena.num_chunks * chunk, self._arena.max_chunks * chunk
        self._elastic = ElasticMemory(size, most, max(spares), self._device)
        (on_host,) = self._host_tier([self._arena.host_chunks * chunk])
        return [
            Placed(self._elastic.bytes[: most + spare].view(-1, stride), on_host.view(-1, stride))
            for stride, spare in zip(strides, spares)
        ]

    def _host_tier(self, sizes: list[int]) -> list[torch.Tensor]:
        pinned = self._device.type == "cuda" and any(sizes)
        return allocate(sizes, torch.device("cpu"), pinned=pinned)
