"""A batch's decode step, in array operations. Python sees only the members at a block's edge."""

from array import array
from collections import deque
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvstate.manager.progress import Progress, Roster

_INT64 = np.dtype(np.int64)
_row, _tail = attrgetter("row"), attrgetter("tail")


def _view(column: "array[int]") -> NDArray[np.int64]:
    """Never kept, since an array that is being viewed cannot grow."""
    return np.frombuffer(column, _INT64)


class DecodeBatch:
    """Distinct running sequences. It is kept from step to step until one ends."""

    __slots__ = ("_counts", "_handles", "_rows", "_tails", "members", "num_ended")

    def __init__(self, roster: Roster, handles: list[Any], members: list[Progress]) -> None:
        self._handles = handles
        self.members = members
        self.num_ended = roster.num_ended
        self._counts = roster.counts
        self._rows = np.fromiter(map(_row, members), np.intp, len(members))
        self._tails: list[array[int]] = list(map(_tail, members))

    def is_of(self, handles: list[Any]) -> bool:
        try:
            return self._handles == handles
        except ValueError:  # they are arrays, say, which the caller's check will put better
            return False

    def unnamed(self) -> NDArray[np.int64]:
        return _view(self._counts.unnamed).take(self._rows)

    def to_plan(self, size: int) -> list[Progress]:
        """The members that cannot simply write into their next slot."""
        slots = _view(self._counts.next_slots[0]).take(self._rows)
        offsets = slots % size if size & (size - 1) else slots & (size - 1)  # numpy divides slowly
        if np.count_nonzero(offsets) == len(offsets):
            return []
        return list(map(self.members.__getitem__, (offsets == 0).nonzero()[0].tolist()))

    def advance(self, planned: list[Progress], size: int) -> NDArray[np.int64]:
        """Give each member one more slot, and return them. The `planned` have their blocks now."""
        rows, lengths, result = self._rows, self._counts.length, []
        for group, next_slots in enumerate(self._counts.next_slots):
            if group == self._counts.recurrent:
                for member in planned:
                    next_slots[member.row] = member.sequence.tables[group].blocks[-1]
                result.append(_view(next_slots).take(rows))
                continue
            for member in planned:
                index, offset = divmod(lengths[member.row], size)
                next_slots[member.row] = member.sequence.tables[group].blocks[index] * size + offset
            view = _view(next_slots)
            slots = view.take(rows)
            view[rows] = slots + 1
            result.append(slots)
        view = _view(lengths)
        view[rows] = view.take(rows) + 1
        return result[0] if len(result) == 1 else np.stack(result)

    def add_unnamed(self, count: int) -> None:
        self._counts.any_unnamed = True
        _view(self._counts.unnamed)[self._rows] += count

    def name(self, tokens: Iterable[int]) -> None:
        """One token for each member."""
        deque(map(array.append, self._tails, tokens), maxlen=0)

    def commit_within_blocks(self, shift: int) -> Iterable[tuple[Progress, int]]:
        """Commit the members that fill no block. Returns the others, with their tokens."""
        counts, rows = self._counts, self._rows
        ready = _view(counts.length).take(rows)
        if counts.any_unnamed:
            ready -= self.unnamed()
        if shift:
            ready = np.maximum(ready - shift, 0)
        places = (ready >= _view(counts.store_at).take(rows)).nonzero()[0]
        committed = _view(counts.committed)
        if not len(places):
            committed[rows] = ready
            return ()
        due = zip(map(self.members.__getitem__, places.tolist()), ready.take(places).tolist())
        ready[places] = committed.take(rows.take(places))
        committed[rows] = ready
        return due
