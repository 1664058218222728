"""A priority queue of runs from which any run can be taken out."""

from heapq import heapify, heappop, heappush

from kvstate.state.run import Run


class RunQueue:
    """Lowest rank first, and first come first served within a rank."""

    def __init__(self) -> None:
        # Entries name a run by ticket, so stale ones keep none alive and the collector skips them.
        self._heap: list[tuple[float, int]] = []
        self._run_of: dict[int, Run] = {}
        self._ticket_of: dict[Run, int] = {}
        self._next_ticket = 0

    def __len__(self) -> int:
        return len(self._run_of)

    def __contains__(self, run: Run) -> bool:
        return run in self._ticket_of

    def add(self, run: Run, rank: float) -> None:
        """Queue a run that is not queued."""
        self._next_ticket = ticket = self._next_ticket + 1
        self._run_of[ticket] = run
        self._ticket_of[run] = ticket
        heappush(self._heap, (rank, ticket))
        if len(self._heap) > 2 * len(self._run_of) + 64:
            self._heap = [entry for entry in self._heap if entry[1] in self._run_of]
            heapify(self._heap)

    def discard(self, run: Run) -> None:
        if ticket := self._ticket_of.pop(run, 0):
            del self._run_of[ticket]

    def first(self) -> tuple[float, Run]:
        """The lowest rank and its run. The queue must not be empty."""
        heap, run_of = self._heap, self._run_of
        while heap[0][1] not in run_of:
            heappop(heap)
        rank, ticket = heap[0]
        return rank, run_of[ticket]
