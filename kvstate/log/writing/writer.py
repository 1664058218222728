"""The sink that logs: the serving thread's share of the work.

That share is to weigh each command, queue it, and now and then freeze the state. Checkpoints are
spaced by the size of the last one, so that they stay a small part of the cost on any pool.
"""

import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Iterable, Sequence

from kvstate.config import CacheConfig
from kvstate.diagnostics import report
from kvstate.errors import ConfigError
from kvstate.io.queue import weigh
from kvstate.log.config import LogConfig
from kvstate.log.errors import LogWriteError
from kvstate.log.format.records import LogHeader
from kvstate.log.format.versions import FORMAT
from kvstate.log.writing.frozen import FrozenState, count_runs
from kvstate.log.writing.recorder import DueCheckpoint, Recorder
from kvstate.log.writing.thread import WritingThread
from kvstate.model import Event, RunView, Snapshot
from kvstate.model.terms import Blocks
from kvstate.state import LiveState

_ITEM_BYTES = 128  # an event, run or sequence, without its tokens and blocks
_ID_BYTES = 4
_FEW_RUNS, _FEW_BYTES = 64, 1 << 20  # a tree within both is copied at once
_MOST_FROZEN = 8  # in the queue, since every edit of the tree serves each of them

# A checkpoint follows this much, or this many times the last one if that is more.
_LEAST_BYTES, _BYTES_RATIO = 384 << 20, 32
_LEAST_EVENTS, _EVENTS_RATIO = 32_768, 8
_FIRST_RETRY, _LAST_RETRY = 0.05, 10.0  # seconds between attempts to resume


class LogWriter:
    """A sink that writes a new log. `snapshot` gives the state after the latest command.

    Given the `state` too, it leaves the snapshot of a large tree to the writing thread.
    """

    def __init__(
        self,
        log: str | os.PathLike[str] | LogConfig,
        config: CacheConfig,
        snapshot: Callable[[], Snapshot],
        clock: Callable[[], float] = time.monotonic,
        *,
        state: LiveState | None = None,
    ) -> None:
        if not isinstance(log, str | os.PathLike | LogConfig):
            raise ConfigError(f"log must be a path or a LogConfig, not {type(log).__name__}")
        self._options = options = log if isinstance(log, LogConfig) else LogConfig(log)
        if not math.isfinite(now := float(clock())):
            raise ConfigError(f"the clock must give a finite number of seconds, not {now}")
        header = LogHeader(
            format=FORMAT,
            log_id=uuid.uuid4().hex,
            config=config.model_dump(mode="json"),
            layout=config.layout,
            wall_time=time.time(),
            clock_time=now,
            redacted=options.redact,
        )
        self._recorder = Recorder(options, header)
        self._thread = WritingThread(self._recorder, options.flush_interval, options.queue_bytes)
        self._snapshot, self._state = snapshot, state
        self._last: Event | None = None
        self._has_room = True
        self._gap_cause: str | None = None  # why commands are skipped until the next checkpoint
        self._num_failures = 0  # those of the recorder that a checkpoint has been offered for
        self._closed = False
        self._retry_at, self._retry_delay = 0.0, _FIRST_RETRY
        self._plan_checkpoint(next_event=0, num_bytes=0, num_items=0)

    def __repr__(self) -> str:
        return f"LogWriter({str(self._options.path)!r})"

    def __call__(self, events: Sequence[Event]) -> None:
        if self._closed or self._thread.inherited:
            if self._thread.inherited and all(event.reason == "close" for event in events):
                return  # a forked child may leave through `with cache:`
            raise self._unusable()
        if not events:
            return
        self._last = last = events[-1]
        if self._recorder.num_failures != self._num_failures or not self._has_room:
            self._gap_cause = self._gap_cause or self._obstacle()
        if self._gap_cause:
            self._retry()
            return
        size = weigh(events, _ITEM_BYTES + len(last.request or ""))
        self._has_room = self._thread.put(events, size)
        self._bytes_left -= size
        if self._bytes_left <= 0 or last.number >= self._checkpoint_event:
            self._checkpoint()

    @property
    def backlog(self) -> int:
        """Events that were taken and are not yet in the log or in one of its gaps."""
        last = self._last
        return 0 if last is None else max(0, last.number + 1 - self._recorder.next_event)

    @property
    def lost_events(self) -> int:
        """Events that the log will never have."""
        interrupted = self._gap_cause or self._recorder.failure
        return self._recorder.num_lost + (self.backlog if interrupted else 0)

    def flush(self, *, sync: bool = False) -> None:
        """Return once other processes can read every event so far; with `sync`, after a power cut.

        An interrupted log is resumed first. Raises `LogWriteError` if that is still impossible.
        """
        if self._thread.inherited:
            raise self._unusable()
        if not self._closed:
            self._catch_up(sync=sync)
            self._require_written()

    def close(self) -> None:
        """Write the rest and sync it. Raises `LogWriteError` if the end of the log is missing."""
        if self._closed or self._thread.inherited:
            return
        self._closed = True
        try:
            self._catch_up(sync=False)
        finally:
            self._thread.close(complete=not self.backlog)
        self._require_written()

    def _obstacle(self) -> str | None:
        """Why a gap must begin, unless a full queue gets room in time."""
        if self._recorder.num_failures != self._num_failures:
            return self._recorder.failure or "a write failed"
        if self._thread.wait_for_room(self._options.max_stall):
            return None
        cause = "the disk did not keep up"
        report(logging.ERROR, "log interrupted", path=str(self._options.path), cause=cause)
        return cause

    def _retry(self) -> None:
        """Offer a checkpoint to resume from, ever more rarely, since each costs a snapshot."""
        now = time.monotonic()
        if now >= self._retry_at and self._thread.wait_for_room(0):
            is_same_trouble = now < self._retry_at + _LAST_RETRY
            self._retry_delay = (
                min(2 * self._retry_delay, _LAST_RETRY) if is_same_trouble else _FIRST_RETRY
            )
            self._retry_at = now + self._retry_delay
            self._checkpoint()

    def _catch_up(self, *, sync: bool) -> None:
        self._thread.drain()
        self._thread.check()
        if self.backlog or self._recorder.failure:
            self._checkpoint()
        self._thread.drain(sync=sync)

    def _checkpoint(self) -> None:
        if self._last is None:
            return
        runs: Iterable[RunView]
        state = self._state
        num_runs, size = (0, 0) if state is None else self._estimate(state)
        if state is None or (num_runs <= _FEW_RUNS and size <= _FEW_BYTES):
            snapshot = self._snapshot()
            runs, num_runs = snapshot.runs, len(snapshot.runs)
            size = queued = sum(_weigh(run.blocks) + len(run.tokens) for run in runs)
        else:
            frozen = FrozenState(state)
            snapshot, runs = frozen.rest, frozen.runs()
            queued = self._options.queue_bytes // _MOST_FROZEN
        rest = sum(_weigh(*view.tables) for view in snapshot.sequences)
        cause, self._gap_cause = self._gap_cause or "a command was cut short", None
        self._num_failures = self._recorder.num_failures
        due = DueCheckpoint(snapshot, runs, self._last.time, cause)
        self._has_room = self._thread.put(due, queued + rest)
        self._plan_checkpoint(
            snapshot.last_event + 1, size + rest, num_runs + len(snapshot.sequences)
        )

    def _estimate(self, state: LiveState) -> tuple[int, int]:
        """The number of runs, and their bytes, without a pass over them."""
        trees = [group.tree for group in state.groups]
        num_runs = count_runs(state)
        size = _ITEM_BYTES * num_runs
        size += sum(sum(tree.num_cached) * (tree.block_bytes + _ID_BYTES) for tree in trees)
        if any(tree.evicts_interior for tree in trees):  # it keeps tokens that have no block
            size = max(size, self._recorder.checkpoint_bytes)
        return num_runs, size

    def _plan_checkpoint(self, next_event: int, num_bytes: int, num_items: int) -> None:
        """Set when the next is due, given the size of the one just taken."""
        num_events = self._options.checkpoint_events
        num_events = num_events or max(_LEAST_EVENTS, _EVENTS_RATIO * num_items)
        self._checkpoint_event = next_event + num_events - 1
        self._bytes_left = max(_LEAST_BYTES, _BYTES_RATIO * num_bytes)
        if (cap := self._options.max_bytes) is not None:  # two segments must fit while one begins
            fitting = min(_BYTES_RATIO * num_bytes, cap // 2 - num_bytes)
            self._bytes_left = min(self._bytes_left, max(cap // 8, num_bytes // 2, fitting))

    def _require_written(self) -> None:
        if self._recorder.failure:
            raise LogWriteError(
                f"cannot write {self._options.path} past event {self._recorder.next_event - 1}: "
                f"{self._recorder.failure}"
            )

    def _unusable(self) -> LogWriteError:
        why = "was opened before a fork; open one in each process"
        return LogWriteError(
            f"{self._options.path} {why if self._thread.inherited else 'is closed'}"
        )


def _weigh(*block_lists: Blocks) -> int:
    return _ITEM_BYTES + _ID_BYTES * sum(map(len, block_lists))
