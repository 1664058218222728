"""The block tables of a batch's sequences, on the host. They follow the cache's events."""

from collections.abc import Sequence
from itertools import compress
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvstate.gpu.tables.device_buffer import MirroredArray
from kvstate.model.events import (
    Allocated,
    Copied,
    Deduplicated,
    Event,
    Finished,
    Forked,
    Released,
    Relocated,
    Rematched,
)
from kvstate.model.terms import Layout, Tier

_CHANGE_ROWS = frozenset({Copied, Deduplicated, Finished, Forked, Released, Relocated, Rematched})


class BatchMember(Protocol):
    """A running sequence, such as a `SequenceHandle`."""

    @property
    def id(self) -> int: ...
    @property
    def num_tokens(self) -> int: ...
    @property
    def num_committed_tokens(self) -> int: ...
    @property
    def num_reused_tokens(self) -> int: ...
    def block_table(self, group: int = 0) -> NDArray[np.int32]: ...


class BlockTableRows:
    """A sink. Where a sequence has no block, its row names the pool's block of zeros."""

    def __init__(self, layout: Layout, field: MirroredArray, buffer: NDArray[np.int32]) -> None:
        """`field` is the table, which is a part of `buffer`."""
        self.table: NDArray[np.int32] = field.host  # [groups, rows, columns]
        self.members: list[BatchMember] = []
        self.is_current = True  # no member has ended
        self.has_lost_blocks = False  # since the last step, whose slots may name them
        self.is_closed = False
        self.states = np.zeros(0, np.int64)  # the recurrent ones that the last step uses
        self._recurrent = layout.recurrent  # has no rows, since each step asks for its states
        self.zero_blocks = np.array([g.num_blocks for g in layout.groups if not g.state], np.int32)
        self.table[...] = self.zero_blocks[:, None, None]
        groups, rows, self._width = self.table.shape
        self.row_starts = np.arange(groups * rows).reshape(groups, rows) * self._width
        self._first_words: list[list[int]] = (self.row_starts + field.offset).tolist()
        self._words = buffer.data
        self._row_of: dict[int | None, int] = {}
        self._computed: dict[int | None, int] = {}  # by sequence, how far its steps have come
        self._changed: set[int] = set()  # words of the buffer
        self._moved: list[NDArray[np.intp]] = []
        self._lengths = [0] * rows  # a row has no block from its column on

    def __call__(self, events: Sequence[Event]) -> None:
        lengths = self._lengths
        for event in events:
            if type(event) is not Allocated:
                if type(event) in _CHANGE_ROWS:
                    self._follow(event)
            elif event.group == self._recurrent:
                continue
            elif (row := self._row_of.get(event.sequence)) is not None:
                start, blocks = event.start, event.blocks
                if len(blocks) == 1 and lengths[row] <= start < self._width:  # as in a decode step
                    lengths[row] = start + 1
                    word = self._first_words[event.group][row] + start
                    self._words[word] = blocks[0]
                    self._changed.add(word)
                else:
                    self._put(event.group, row, start, blocks)

    def close(self) -> None:
        self.is_closed, self.is_current = True, False

    def newcomers(self, members: list[BatchMember]) -> list[BatchMember]:
        seated = {self.members[row] for row in self._row_of.values()}
        return [member for member in members if member not in seated]

    def seat(self, members: list[BatchMember], newcomers: list[BatchMember]) -> None:
        """Give the rows to these sequences, in order. Only the newcomers' tables are read."""
        sources = np.full(max(len(members), len(self.members)), -1)
        ids = [member.id for member in members]
        sources[: len(ids)] = [self._row_of.get(number, -1) for number in ids]
        self._move(sources)
        self._row_of = dict(zip(ids, range(len(ids))))
        for member in newcomers:
            for group, zero in enumerate(self.zero_blocks):
                blocks = member.block_table(group)
                self._put(group, self._row_of[member.id], 0, np.where(blocks < 0, zero, blocks))
        self.members, self.is_current = members, True

    def note_computed(self, ends: list[int], chosen: list[bool]) -> None:
        self._computed.update(compress(zip(self._row_of, ends), chosen))

    def num_read_only(self, member: BatchMember) -> int:
        """The tokens whose KV is there and may be shared, so that no step may write it again.

        An engine may commit a step before it runs it. So beyond the hit, a commit counts only if
        earlier steps have come as far.
        """
        committed = member.num_committed_tokens
        is_computed = self._computed.get(member.id, 0) >= committed
        return committed if is_computed else member.num_reused_tokens

    def take_changes(self) -> NDArray[np.int64]:
        """The words of the buffer that have changed since the last call."""
        changed = np.fromiter(self._changed, np.int64, len(self._changed))
        self._changed.clear()
        self.has_lost_blocks = False
        if self._moved:
            changed = np.concatenate((changed, *self._moved))
            self._moved.clear()
        return changed

    def _follow(self, event: Event) -> None:
        if type(event) is Deduplicated:
            self._swap(event)
        elif type(event) is Relocated:
            self._relocate(event)
        elif type(event) is Forked:
            self._computed[event.sequence] = self._computed.get(event.parent, 0)
        elif type(event) is Finished or type(event) is Rematched:  # read its table anew
            self._computed.pop(event.sequence, None)
            if self._row_of.pop(event.sequence, None) is not None:
                self.is_current = False
        elif (row := self._row_of.get(event.sequence)) is not None:
            self.has_lost_blocks = True
            if event.group == self._recurrent:
                return
            if type(event) is Copied:
                self._put(event.group, row, event.start, [event.target])
            elif type(event) is Released:
                zeros = np.full(len(event.blocks), self.zero_blocks[event.group])
                self._put(event.group, row, event.start, zeros)

    def _move(self, sources: NDArray[np.int64]) -> None:
        """Row i takes the entries of row `sources[i]`, or none for -1.

        Only the columns in use are touched, so one long sequence does not slow all rows.
        """
        num_groups, _, width = self.table.shape
        rows, before = np.arange(len(sources)), np.array(self._lengths[: len(sources)], np.int64)
        after = np.where(sources < 0, 0, before[sources])
        spans = np.maximum(before, after) * (sources != rows)
        targets = np.arange(spans.sum()) + (rows * width - spans.cumsum() + spans).repeat(spans)
        origins = targets + ((sources - rows) * width).repeat(spans)  # negative for none
        for group, table in enumerate(self.table.reshape(num_groups, -1)):
            blocks = table.take(origins)
            blocks[origins < 0] = self.zero_blocks[group]
            first_word = self._first_words[group][0]
            self._moved.append(targets[blocks != table.take(targets)] + first_word)
            table[targets] = blocks
        self._lengths[: len(sources)] = after.tolist()

    def _put(
        self, group: int, row: int, start: int, blocks: Sequence[int] | NDArray[np.int32]
    ) -> None:
        end = min(start + len(blocks), self._width)  # an update refuses a step past the last column
        if start < end:
            self.table[group, row, start:end] = blocks[: end - start]
            first = self._first_words[group][row]
            self._changed.update(range(first + start, first + end))
            self._lengths[row] = max(self._lengths[row], end)

    def _relocate(self, event: Relocated) -> None:
        sources = np.frombuffer(event.blocks, np.int32)
        if event.group == self._recurrent:
            self.has_lost_blocks |= bool(np.isin(self.states, sources).any())
        elif event.tier == Tier.DEVICE:
            held = self.table[event.group, : len(self.members), : max(self._lengths)]
            rows, columns = np.isin(held, sources).nonzero()
            if len(rows):
                target_of = dict(zip(event.blocks, event.targets))
                held[rows, columns] = [target_of[block] for block in held[rows, columns].tolist()]
                words = self._first_words[event.group][0] + rows * self._width + columns
                self._changed.update(words.tolist())
                self.has_lost_blocks = True

    def _swap(self, event: Deduplicated) -> None:
        """Forks of the sequence hold some of the same blocks, and swap them too."""
        held = self.table[event.group, : len(self.members), event.start :][:, : len(event.blocks)]
        swapped = held == np.frombuffer(event.blocks, np.int32)[: held.shape[1]]
        for row in swapped.any(axis=1).nonzero()[0].tolist():
            blocks = np.where(swapped[row], event.cached[: held.shape[1]], held[row])
            self._put(event.group, row, event.start, blocks.tolist())
            self.has_lost_blocks = True
