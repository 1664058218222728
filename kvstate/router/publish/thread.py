"""The publisher's thread: it alone uses the batches and the sockets."""

import logging
import math
import threading
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Final

from kvstate.diagnostics import report
from kvstate.io.pacing import paced
from kvstate.log.writing.frozen import FrozenState
from kvstate.router.publish.batches import Numbered, NumberedBatches
from kvstate.router.publish.handover import Handover

if TYPE_CHECKING:
    from kvstate.router.publish.endpoints import Endpoints

_GATHER_SECONDS: Final = 0.002  # while the cache is busy, commands this close share a batch
_JOIN_PAUSE_FACTOR: Final = 10  # joins can take about a tenth of the thread's time, no more
_MIN_JOIN_PAUSE_SECONDS: Final = 0.1


class PublishingThread(threading.Thread):
    def __init__(
        self,
        handover: Handover,
        batches: NumberedBatches,
        start: FrozenState,
        endpoints: "Endpoints",
        *,
        heartbeat_seconds: float,
        resync_seconds: float,
        resync_on_join: bool,
    ) -> None:
        super().__init__(name="kvstate-publisher", daemon=True)
        self.failure: Exception | None = None
        self.stopping = False
        self.flushes: deque[threading.Event] = deque()  # each is set once all before it is sent
        self.num_joins = self.num_resyncs = self.num_replays = 0
        self._handover = handover
        self._batches = batches
        self._start = start
        self._endpoints = endpoints
        self._heartbeat_seconds = heartbeat_seconds
        self._resync_seconds = resync_seconds
        self._resync_on_join = resync_on_join
        self._heartbeat_at = self._resync_at = self._joins_wait_until = math.inf

    def run(self) -> None:
        try:
            self._resync(self._start)
            while not self.stopping:
                self._turn()
            self._catch_up()
            self._publish(self._batches.farewell())
        except Exception as error:
            self.failure = error
            report(logging.ERROR, "publisher stopped", error=repr(error))
        finally:
            self._endpoints.close()

    def _turn(self) -> None:
        flushes = [self.flushes.popleft() for _ in range(len(self.flushes))]
        was_busy = self._catch_up()
        self._hear_subscribers()
        if monotonic() >= self._resync_at:
            self._resync()
        elif monotonic() >= self._heartbeat_at:
            self._publish(self._batches.heartbeat())
        for flush in flushes:
            flush.set()
        pause = _GATHER_SECONDS
        if not was_busy and not self._endpoints.is_replaying:
            self._handover.fall_asleep()  # first, so that work from now on rings the alarm
            if not (self._handover or self.flushes or self.stopping):
                pause = min(self._heartbeat_at - monotonic(), self._resync_at - monotonic(), 60)
        if self._endpoints.wait(self._handover.fileno(), pause):
            self._handover.silence_alarm()

    def _catch_up(self) -> bool:
        """Publish what is queued now. Returns whether there was anything."""
        count = len(self._handover)
        for _ in paced(range(count)):
            item = self._handover.take()
            if isinstance(item, FrozenState):
                self._resync(item)
            elif item is not None:
                self._publish(self._batches.follow(item))
        self._publish(self._batches.flush())
        return count > 0

    def _hear_subscribers(self) -> None:
        if joins := self._endpoints.count_joins():
            self.num_joins += joins
            if self._resync_on_join:
                self._resync_at = min(self._resync_at, self._joins_wait_until)
            else:
                self._heartbeat_at = 0  # its number prompts the newcomer to ask for a replay
        self.num_replays += self._endpoints.serve_replays(self._batches.replay)

    def _resync(self, frozen: FrozenState | None = None) -> None:
        began = monotonic()
        self._publish(self._batches.resync(frozen))
        now = monotonic()
        pause = max(_MIN_JOIN_PAUSE_SECONDS, _JOIN_PAUSE_FACTOR * (now - began))
        self._joins_wait_until = now + pause if self.num_joins else now
        self._resync_at = now + self._resync_seconds
        self.num_resyncs += 1

    def _publish(self, batches: list[Numbered]) -> None:
        if batches:
            self._endpoints.publish(batches)
            self._heartbeat_at = monotonic() + self._heartbeat_seconds
