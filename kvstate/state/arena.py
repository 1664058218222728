"""One tier of an arena: memory in equal chunks, each of which belongs to one group or to none."""

from collections.abc import Iterable, Sequence
from typing import Final

import numpy as np
from numpy.typing import NDArray

from kvstate.model.terms import Blocks, Layout, Tier, block_list
from kvstate.state.blanks import BlankCount, BlankStack
from kvstate.state.sequence import SequenceState

NO_OWNER: Final = -1


class Arena:
    def __init__(self, layout: Layout, tier: Tier, *, chooses: bool) -> None:
        """Unless it `chooses`, it can only follow events."""
        sizes = layout.arena
        assert sizes is not None
        self.tier = tier
        self.chunk_bytes = sizes.chunk_bytes
        self.per_chunk = [group.per_chunk for group in layout.groups]
        self.first = sizes.max_chunks if tier else 0  # the id of its first chunk
        self.owners = np.full(sizes.host_chunks if tier else sizes.max_chunks, NO_OWNER, np.int8)
        self.num_owned = [0] * len(layout.groups)
        self.num_chunks = 0
        ids = range(self.first, self.first + len(self.owners))
        self.free = (BlankStack if chooses else BlankCount)(ids, full=False)
        self.resize(sizes.host_chunks if tier else sizes.num_chunks)

    def owned(self, group: int, start: int = 0) -> NDArray[np.intp]:
        """The ids of the group's chunks, but for those among the first `start` of the tier."""
        return np.flatnonzero(self.owners[start : self.num_chunks] == group) + (self.first + start)

    def blocks_in(self, group: int, chunks: Blocks | NDArray[np.intp]) -> Blocks:
        count = self.per_chunk[group]
        return as_blocks((np.asarray(chunks)[:, None] * count + np.arange(count)).ravel())

    def chunks_for(
        self, num_blocks: Iterable[int], least: Sequence[int] | None = None
    ) -> list[int]:
        """For each group, the chunks that so many blocks fill, or `least` if that is more."""
        counts = [-(-count // each) for count, each in zip(num_blocks, self.per_chunk)]
        return counts if least is None else list(map(max, counts, least))

    def grant(self, group: int, chunks: Blocks) -> None:
        self.free.take(chunks)
        self.owners[np.asarray(chunks) - self.first] = group
        self.num_owned[group] += len(chunks)

    def take_back(self, group: int, chunks: Blocks) -> None:
        self.free.give(chunks)
        self.owners[np.asarray(chunks) - self.first] = NO_OWNER
        self.num_owned[group] -= len(chunks)

    def resize(self, num_chunks: int) -> None:
        low, high = sorted((self.num_chunks, num_chunks))
        change = self.free.give if num_chunks > self.num_chunks else self.free.take
        change(as_blocks(np.arange(low, high) + self.first))
        self.num_chunks = num_chunks


class Anchors:
    """The device chunks into which some entries of tables point.

    Nobody computes with a pin's table, so its blocks may move.
    """

    def __init__(self, layout: Layout) -> None:
        assert layout.arena is not None
        self._groups = layout.groups
        self.entries = np.zeros(layout.arena.max_chunks, np.int32)  # of tables, by chunk
        self._each_entry = self.entries.data
        self.num_chunks = [0] * len(layout.groups)  # of those that have any

    def count(self, sequence: SequenceState, group: int, span: range, sign: int) -> None:
        """Add or take off these entries of the sequence's table."""
        table = sequence.tables[group]
        blocks = table.blocks[max(span.start, table.first) : span.stop]
        if blocks and sequence.kind != "pin":
            self.add(group, blocks, sign)

    def add(self, group: int, blocks: Blocks, sign: int = 1) -> None:
        sizes = self._groups[group]
        if len(blocks) == 1 and blocks[0] < sizes.num_blocks:  # as in a decode step
            count = self._each_entry[chunk := blocks[0] // sizes.per_chunk]
            self._each_entry[chunk] = count + sign
            self.num_chunks[group] += bool(count + sign) - bool(count)
            return
        chunks, counts = self._chunks_of(group, blocks)
        before = self.entries[chunks]
        self.entries[chunks] = after = before + sign * counts
        self.num_chunks[group] += int(np.count_nonzero(after)) - int(np.count_nonzero(before))

    def only_by(self, group: int, blocks: Blocks) -> NDArray[np.int32]:
        """The chunks that nothing anchors but one entry for each of these blocks."""
        chunks, counts = self._chunks_of(group, blocks)
        loose: NDArray[np.int32] = chunks[self.entries[chunks] == counts]
        return loose

    def _chunks_of(self, group: int, blocks: Blocks) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
        ids, sizes = np.frombuffer(blocks, np.int32), self._groups[group]
        return np.unique(ids[ids < sizes.num_blocks] // sizes.per_chunk, return_counts=True)


class Renumbering:
    """Rewrites lists of blocks after a relocation."""

    def __init__(self, blocks: Blocks, targets: Blocks) -> None:
        order = np.argsort(blocks)
        self._old, self._new = np.asarray(blocks)[order], np.asarray(targets)[order]

    def count(self, blocks: Blocks) -> int:
        """How many of these have moved."""
        return int(np.count_nonzero(self._find(blocks)[1]))

    def __call__(self, blocks: Blocks) -> Blocks:
        places, has_moved = self._find(blocks)
        return as_blocks(np.where(has_moved, self._new.take(places, mode="clip"), blocks))

    def _find(self, blocks: Blocks) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        ids = np.frombuffer(blocks, np.int32)
        places = self._old.searchsorted(ids)
        return places, self._old.take(places, mode="clip") == ids


def as_blocks(ids: NDArray[np.integer]) -> Blocks:
    blocks = block_list()
    blocks.frombytes(ids.astype(np.int32).tobytes())
    return blocks
