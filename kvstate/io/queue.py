"""The bounded queue between a cache's thread and one that does I/O for it.

It is bounded in bytes, since one command may carry a whole prompt. Putting never waits and takes no
lock. What to do about a full queue is the producer's choice: wait for room, or drop and start over.
"""

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar, cast

from kvstate.io.pacing import Litter
from kvstate.model import EVENT_TYPES, Event
from kvstate.untracking import MOST_TRACKED, untracked

Item = TypeVar("Item")

_ID_BYTES = 4
_WITH_TOKENS = frozenset(kind for kind in EVENT_TYPES if "tokens" in kind.__struct_fields__)
_WITH_BLOCKS = frozenset(kind for kind in EVENT_TYPES if "blocks" in kind.__struct_fields__)


def weigh(events: Sequence[Event], bytes_each: int) -> int:
    """The bytes of the events' tokens and block lists, and `bytes_each` for the rest of each."""
    size = bytes_each * len(events)
    for event in events:
        kind = type(event)
        if kind in _WITH_BLOCKS:
            size += _ID_BYTES * len(event.blocks)  # type: ignore[attr-defined]
        if kind in _WITH_TOKENS:
            size += len(event.tokens)  # type: ignore[attr-defined]
    return size


class BoundedQueue(Generic[Item]):
    """For one producer, and one consumer at a time. An item takes room until `done` is called."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: deque[tuple[Item, int]] = deque()  # each with the total up to it
        self._bytes_put = self._bytes_taken = self._bytes_done = 0
        self._busy_since: float | None = None
        self._progress = threading.Condition()
        self._litter: Litter[tuple[Item, int]] = Litter()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def num_bytes(self) -> int:
        return self._bytes_put - self._bytes_done

    def put(self, item: Item, num_bytes: int) -> int:
        """Returns the bytes that the queue now has, which may be more than `max_bytes`."""
        if len(self._entries) > MOST_TRACKED and isinstance(item, list):  # a command's events
            item = cast("Item", untracked(item))
        total = self._bytes_put + num_bytes
        self._entries.append((item, total))
        self._bytes_put = total
        if self._litter.heaps:
            self._litter.sweep()
        return total - self._bytes_done

    def replace_all(self, item: Item) -> None:
        """Put an item that makes all others needless, and that takes no room."""
        with self._progress:
            self._litter.sweep()
            self._litter.heaps.append(self._entries)
            self._entries = deque([(item, self._bytes_put)])
            self._bytes_taken = self._bytes_done = self._bytes_put

    def wait_for_room(self, max_stall: float) -> bool:
        """Wait for a consumer that is slow, but not for one whose work has lasted `max_stall`."""
        began = time.monotonic()
        with self._progress:
            while self.num_bytes >= self.max_bytes:
                patience = (self._busy_since or began) + max_stall - time.monotonic()
                if patience <= 0:
                    return False
                self._progress.wait(patience)
        return True

    def note_progress(self) -> None:
        """The consumer's work is long, but it is not stuck."""
        self._busy_since = time.monotonic()

    def take(self, num_bytes: int = 0) -> list[Item]:
        """The oldest item, if there is one, and more until they have `num_bytes` together."""
        items: list[Item] = []
        with self._progress:
            self._busy_since, goal = time.monotonic(), self._bytes_taken + num_bytes
            while self._entries and (not items or self._bytes_taken < goal):
                item, self._bytes_taken = self._entries.popleft()
                items.append(item)
        return items

    def done(self) -> None:
        """Give back the room of all that was taken."""
        with self._progress:
            self._busy_since, self._bytes_done = None, self._bytes_taken
            self._progress.notify_all()
