"""Each decoding sequence's next slot, kept in one array so that a step needs no loop in Python.

This is a shortcut, not block state. A slot at the start of a block means "look at this sequence
before it writes": it needs a new block, or something has happened that may call for a copy.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from kvstate.errors import InvalidSequence
from kvstate.manager.sequence import Running, SequenceHandle

_LOOK_AGAIN = 0
_FIRST_CAPACITY = 64


class DecodeBatch:
    __slots__ = ("handles", "members", "rows", "tails")

    def __init__(self, handles: list[SequenceHandle], members: list[Running]) -> None:
        self.handles = handles
        self.members = members
        self.rows = np.array([member.row for member in members], np.intp)
        self.tails = [member.tail for member in members]


class NextSlots:
    def __init__(self, num_groups: int, tokens_per_block: int, max_tokens: int) -> None:
        self._size = tokens_per_block
        self._last_safe_length = max_tokens - tokens_per_block
        self._slots = [np.zeros(_FIRST_CAPACITY, np.int64) for _ in range(num_groups)]
        self._running_of: dict[SequenceHandle, Running] = {}
        self._handle_at: dict[int, SequenceHandle] = {}
        self._free_rows: list[int] = []
        self._last_batch: DecodeBatch | None = None

    def batch(
        self, handles: list[SequenceHandle], check: Callable[[SequenceHandle], Running]
    ) -> DecodeBatch:
        """The batch of these handles. `check` sees the ones that have no row yet."""
        last = self._last_batch
        if last is not None and last.handles == handles:
            return last
        try:
            members = list(map(self._running_of.get, handles))
        except TypeError:  # not even hashable, which `check` will put better
            members = [None] * len(handles)
        known = [m or self._enrol(h, check(h)) for m, h in zip(members, handles)]
        require_distinct(known)
        last = self._last_batch = DecodeBatch(handles, known)
        return last

    def due(self, batch: DecodeBatch) -> list[Running]:
        """The members that cannot simply write into their next slot."""
        slots, size = self._slots[0].take(batch.rows), self._size
        offsets = slots % size if size & (size - 1) else slots & (size - 1)  # numpy divides slowly
        if np.count_nonzero(offsets) == len(offsets):
            return []
        places = (offsets == 0).nonzero()[0]
        return list(map(batch.members.__getitem__, places.tolist()))

    def advance(
        self, batch: DecodeBatch, due: list[Running], lengths: list[int], tokens: Iterable[int]
    ) -> NDArray[np.int64]:
        """Give each member its token and return the slots. The `due` have their blocks by now."""
        size, result = self._size, []
        for group, next_slots in enumerate(self._slots):
            if due:
                cells = next_slots.data  # sets one item faster than numpy does
                for member, length in zip(due, lengths):
                    last_block = member.holder.tables[group].blocks[-1]
                    cells[member.row] = last_block * size + length % size  # type: ignore[index]
            slots = next_slots.take(batch.rows)
            next_slots[batch.rows] = slots + 1
            result.append(slots)
        deque(map(array.append, batch.tails, tokens), maxlen=0)
        if lengths and max(lengths) > self._last_safe_length:  # check these against the limit
            for member in due:
                self.look_again(member)
        return result[0] if len(result) == 1 else np.stack(result)

    def look_again(self, running: Running) -> None:
        if running.row is not None:
            self._slots[0][running.row] = _LOOK_AGAIN

    def look_again_at_all(self) -> None:
        self._slots[0].fill(_LOOK_AGAIN)

    def forget(self, row: int) -> None:
        del self._running_of[self._handle_at.pop(row)]
        self._free_rows.append(row)
        self._last_batch = None

    def _enrol(self, handle: SequenceHandle, running: Running) -> Running:
        if running.row is None:
            row = running.row = self._free_rows.pop() if self._free_rows else len(self._handle_at)
            if row == len(self._slots[0]):
                self._slots = [np.concatenate([slots, slots]) for slots in self._slots]
            self._running_of[handle], self._handle_at[row] = running, handle
            self.look_again(running)
        return running


def require_distinct(members: list[Running]) -> None:
    if len(set(members)) != len(members):
        raise InvalidSequence("a sequence is listed twice; list each once")
