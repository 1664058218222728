"""The bounded queue between the cache's thread and a publisher's."""

import logging
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

from kvstate.diagnostics import report
from kvstate.model import Event, Snapshot

Item: TypeAlias = Sequence[Event] | Snapshot

_EVENT_OVERHEAD_BYTES: Final = 256
_BLOCK_ID_BYTES: Final = 4


class Handover:
    """Putting never waits. Past the limit, one snapshot takes the place of all that is queued."""

    def __init__(self, snapshot: Callable[[], Snapshot], max_bytes: int) -> None:
        self.num_events = 0
        self.num_overflows = 0
        self._snapshot = snapshot
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._items: deque[tuple[Item, int, int]] = deque()  # with its bytes and events
        self._bytes = 0
        self._asleep = False
        self._alarm, self._bell = socket.socketpair()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, events: Sequence[Event]) -> None:
        size = 0
        for event in events:
            size += _EVENT_OVERHEAD_BYTES + len(getattr(event, "tokens", b""))
            size += _BLOCK_ID_BYTES * len(getattr(event, "blocks", ()))
        if self._bytes + size > self._max_bytes:
            self._replace_all()
        else:
            with self._lock:
                self._items.append((events, size, len(events)))
                self._bytes += size
                self.num_events += len(events)
        self.wake()

    def take(self) -> Item | None:
        with self._lock:
            if not self._items:
                return None
            item, size, num_events = self._items.popleft()
            self._bytes -= size
            self.num_events -= num_events
            return item

    def fileno(self) -> int:
        """Turns readable when `wake` is called after `fall_asleep`."""
        return self._alarm.fileno()

    def fall_asleep(self) -> None:
        """Ask for the alarm. A reader that is awake polls, which spares the cache a system call."""
        self._asleep = True

    def wake(self) -> None:
        if self._asleep:
            self._asleep = False
            self._bell.send(b"\0")

    def silence_alarm(self) -> None:
        self._alarm.recv(4096)

    def close(self) -> None:
        self._asleep = False
        self._items.clear()
        self._alarm.close()
        self._bell.close()

    def _replace_all(self) -> None:
        snapshot = self._snapshot()
        with self._lock:
            self._items = deque([(snapshot, 0, 0)])
            self._bytes = self.num_events = 0
        self.num_overflows += 1
        if self.num_overflows.bit_count() == 1:  # ever more rarely, if it keeps happening
            report(logging.WARNING, "publisher fell behind and resyncs", times=self.num_overflows)
