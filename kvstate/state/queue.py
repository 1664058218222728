"""A priority queue of runs from which any run can be taken out."""

from msgspec import Struct
from sortedcontainers import SortedList

from kvstate.state.run import Run


class _Entry(Struct, order=True, gc=False):
    """Not a tuple, which the garbage collector would track until its next pass."""

    rank: float
    ticket: int
    run: Run


class RunQueue:
    """Lowest rank first, and first come first served within a rank."""

    def __init__(self) -> None:
        # Not a heap, whose stale entries would have to be cleared out all at once.
        self._entries: SortedList[_Entry] = SortedList()
        self._entry_of: dict[Run, _Entry] = {}
        self._next_ticket = 0

    def __len__(self) -> int:
        return len(self._entry_of)

    def __contains__(self, run: Run) -> bool:
        return run in self._entry_of

    def add(self, run: Run, rank: float) -> None:
        """Queue a run that is not queued."""
        self._next_ticket = ticket = self._next_ticket + 1
        entry = self._entry_of[run] = _Entry(rank, ticket, run)
        self._entries.add(entry)

    def discard(self, run: Run) -> None:
        if entry := self._entry_of.pop(run, None):
            self._entries.remove(entry)

    def first(self) -> tuple[float, int, Run]:
        """The lowest rank, a ticket and its run. The queue must not be empty."""
        entry = self._entries[0]
        return entry.rank, entry.ticket, entry.run
