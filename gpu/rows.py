"""The block tables of a batch's sequences, on the host. They follow the cache's events."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvstate.gpu.mirror import Field
from kvstate.model.events import Allocated, Copied, Deduplicated, Event, Finished, Released
from kvstate.model.terms import Layout


class BatchMember(Protocol):
    """A running sequence, such as a `SequenceHandle`."""

    @property
    def id(self) -> int: ...
    @property
    def num_tokens(self) -> int: ...
    @property
    def num_committed_tokens(self) -> int: ...
    def block_table(self, group: int = 0) -> NDArray[np.int32]: ...


class Rows:
    """A sink. Where a sequence has no block, its row names the pool's block of zeros."""

    def __init__(self, layout: Layout, field: Field) -> None:
        self.table: NDArray[np.int32] = field.host  # [groups, rows, columns]
        self.members: list[BatchMember] = []
        self.is_current = True  # no member has ended
        self.is_closed = False
        self.zero_blocks = np.array([group.num_blocks for group in layout.groups], np.int32)
        self.table[...] = self.zero_blocks[:, None, None]
        self._offset = field.offset
        self._entries = self.table.reshape(-1).data
        self._row_of: dict[int | None, int] = {}
        self._changed: set[int] = set()  # as indices into the flat table
        self._reseated: list[NDArray[np.intp]] = []
        self._width = 0  # no row has a block from this column on

    def __call__(self, events: Sequence[Event]) -> None:
        row_of, entries, changed = self._row_of, self._entries, self._changed
        _, num_rows, width = self.table.shape
        for event in events:
            if type(event) is Allocated:
                row, start, blocks = row_of.get(event.sequence), event.start, event.blocks
                if row is None:
                    continue
                if len(blocks) == 1 and start < self._width:  # a decode step's usual event
                    index = (event.group * num_rows + row) * width + start
                    entries[index] = blocks[0]
                    changed.add(index)
                else:
                    self._put(event.group, row, start, blocks)
            elif type(event) is Deduplicated:
                self._swap(event)
            elif (row := row_of.get(event.sequence)) is not None:
                if type(event) is Copied:
                    self._put(event.group, row, event.start, [event.target])
                elif type(event) is Released:
                    zeros = [self.zero_blocks[event.group]] * len(event.blocks)
                    self._put(event.group, row, event.start, zeros)
                elif type(event) is Finished:
                    del row_of[event.sequence]
                    self.is_current = False

    def close(self) -> None:
        self.is_closed, self.is_current = True, False

    def newcomers(self, members: list[BatchMember]) -> list[BatchMember]:
        seated = {self.members[row] for row in self._row_of.values()}
        return [member for member in members if member not in seated]

    def seat(self, members: list[BatchMember], newcomers: list[BatchMember]) -> None:
        """Give the rows to these sequences, in order. Only the newcomers' tables are read."""
        num_groups, num_rows, width = self.table.shape
        tables = {
            member.id: [member.block_table(group)[:width] for group in range(num_groups)]
            for member in newcomers
        }
        self._width = max([self._width, *(len(groups[0]) for groups in tables.values())])
        ids = [member.id for member in members]
        before = self.table[:, : max(len(members), len(self.members)), : self._width]
        after = np.empty_like(before)
        after[:, : len(ids)] = before[:, [self._row_of.get(number, 0) for number in ids]]
        after[:, len(ids) :] = self.zero_blocks[:, None, None]
        self._row_of = {number: row for row, number in enumerate(ids)}
        for number, groups in tables.items():
            for group, blocks in enumerate(groups):
                row, zero = after[group, self._row_of[number]], self.zero_blocks[group]
                row[:] = zero
                row[: len(blocks)] = np.where(blocks < 0, zero, blocks)
        starts = (np.arange(num_groups)[:, None] * num_rows + np.arange(before.shape[1])) * width
        self._reseated.append((starts[:, :, None] + np.arange(self._width))[before != after])
        before[...] = after
        self.members, self.is_current = members, True

    def take_changes(self) -> NDArray[np.int64]:
        """The words of the buffer that have changed since the last call."""
        changed = np.fromiter(self._changed, np.int64, len(self._changed))
        self._changed.clear()
        if self._reseated:
            changed = np.concatenate((changed, *self._reseated))
            self._reseated.clear()
        return changed + self._offset

    def _put(self, group: int, row: int, start: int, blocks: Sequence[int]) -> None:
        _, num_rows, width = self.table.shape
        end = min(start + len(blocks), width)  # an update refuses a step past the last column
        if start < end:
            self.table[group, row, start:end] = blocks[: end - start]
            first = (group * num_rows + row) * width
            self._changed.update(range(first + start, first + end))
            self._width = max(self._width, end)

    def _swap(self, event: Deduplicated) -> None:
        """Forks of the sequence hold some of the same blocks, and swap them too."""
        held = self.table[event.group, : len(self.members), event.start :][:, : len(event.blocks)]
        swapped = held == np.frombuffer(event.blocks, np.int32)[: held.shape[1]]
        for row in swapped.any(axis=1).nonzero()[0].tolist():
            blocks = np.where(swapped[row], event.cached[: held.shape[1]], held[row])
            self._put(event.group, row, event.start, blocks.tolist())
