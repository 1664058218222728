"""How events reach a publisher's thread: a queue, and an alarm that it can poll for."""

import logging
import socket
from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

from kvstate.diagnostics import report
from kvstate.io.queue import BoundedQueue, weigh
from kvstate.log.writing.frozen import FrozenState
from kvstate.model import Event

Item: TypeAlias = Sequence[Event] | FrozenState

_EVENT_OVERHEAD_BYTES: Final = 256


class Handover:
    """Putting never waits. Past the limit, a frozen state replaces all that is queued."""

    def __init__(self, freeze: Callable[[], FrozenState], max_bytes: int) -> None:
        self.num_overflows = 0
        self._freeze = freeze
        self._num_put = self._num_taken = self._num_dropped = 0  # events, counted by their numbers
        self._queue: BoundedQueue[Item] = BoundedQueue(max_bytes)
        self._asleep = False
        self._alarm, self._bell = socket.socketpair()

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def num_events(self) -> int:
        return max(0, self._num_put - max(self._num_taken, self._num_dropped))

    def put(self, events: Sequence[Event]) -> None:
        size = weigh(events, _EVENT_OVERHEAD_BYTES)
        if not self._num_put:
            self._num_dropped = events[0].number  # those from before the publisher
        self._num_put = events[-1].number + 1
        if self._queue.num_bytes + size > self._queue.max_bytes:
            self._replace_all()
        else:
            self._queue.put(events, size)
        self.wake()

    def take(self) -> Item | None:
        items = self._queue.take()
        self._queue.done()
        if items and not isinstance(items[0], FrozenState):
            self._num_taken = items[0][-1].number + 1
        return items[0] if items else None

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
        self._queue, self._num_dropped = BoundedQueue(0), self._num_put
        self._alarm.close()
        self._bell.close()

    def _replace_all(self) -> None:
        self._queue.replace_all(self._freeze())
        self._num_dropped = self._num_put
        self.num_overflows += 1
        if self.num_overflows.bit_count() == 1:  # ever more rarely, if it keeps happening
            report(logging.WARNING, "publisher fell behind and resyncs", times=self.num_overflows)
