"""Long work that shares the interpreter with a cache's thread, and must not hold it up."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Final, Generic, TypeVar

Item = TypeVar("Item")

_TURN_SECONDS: Final = 0.001
_HANDOVER_SECONDS: Final = 0.00005  # long enough for a waiting thread to wake
_SWEPT_AT_ONCE: Final = 32


def paced(items: Iterable[Item]) -> Iterator[Item]:
    """The items, with the interpreter's lock offered to other threads every millisecond.

    Python would take it away only after five, and anew each time the other thread lets go of it.
    """
    turn_ends = time.monotonic() + _TURN_SECONDS
    for item in items:
        yield item
        if time.monotonic() >= turn_ends:
            time.sleep(_HANDOVER_SECONDS)
            turn_ends = time.monotonic() + _TURN_SECONDS


class Litter(Generic[Item]):
    """Backlogs that were given up. Freeing one takes milliseconds, so it is done bit by bit."""

    def __init__(self) -> None:
        self.heaps: list[list[Item] | deque[Item]] = []

    def sweep(self) -> None:
        if self.heaps:
            heap = self.heaps[-1]
            for _ in range(min(len(heap), _SWEPT_AT_ONCE)):
                heap.pop()
            if not heap:
                self.heaps.pop()
