"""The default policy."""

from kvstate.state.policy import EvictionPolicy
from kvstate.state.queue import RunQueue
from kvstate.state.run import Run

_EVENT_NUMBER_BITS = 52


class LeastRecentlyUsed(EvictionPolicy):
    """The lowest priority first. Within it passed windows, and then what has been idle longest."""

    def __init__(self) -> None:
        self._queue = RunQueue()

    def offer(self, run: Run) -> None:
        self._queue.add(
            run, (2 * run.priority + (not run.passed)) << _EVENT_NUMBER_BITS | run.last_used
        )

    def withdraw(self, run: Run) -> None:
        self._queue.discard(run)

    def victim(self) -> Run:
        return self._queue.first()[2]
