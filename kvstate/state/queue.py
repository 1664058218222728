"""A priority queue of runs from which any run can be taken out."""

from sortedcontainers import SortedList

from kvstate.state.run import Run


class RunQueue:
    """Lowest rank first, and first come first served within a rank."""

    def __init__(self) -> None:
        # Not a heap, whose stale entries would have to be cleared out all at once.
        self._entries: SortedList[tuple[float, int, Run]] = SortedList()
        self._entry_of: dict[Run, tuple[float, int, Run]] = {}
        self._next_ticket = 0

    def __len__(self) -> int:
        return len(self._entry_of)

    def __contains__(self, run: Run) -> bool:
        return run in self._entry_of

    def add(self, run: Run, rank: float) -> None:
        """Queue a run that is not queued."""
        self._next_ticket = ticket = self._next_ticket + 1
        entry = self._entry_of[run] = (rank, ticket, run)
        self._entries.add(entry)

    def discard(self, run: Run) -> None:
        if entry := self._entry_of.pop(run, None):
            self._entries.remove(entry)

    def first(self) -> tuple[float, int, Run]:
        """The lowest rank, a ticket and its run. The queue must not be empty."""
        return self._entries[0]
