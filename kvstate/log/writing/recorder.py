"""The writing thread's work: commands and checkpoints become records, and failures become gaps."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from msgspec.structs import replace

from kvstate.diagnostics import report
from kvstate.io.pacing import paced
from kvstate.log.config import LogConfig
from kvstate.log.format.codec import _encode, encode_checkpoint, encode_commands, encode_header
from kvstate.log.format.records import FIRST_LINE, Checkpoint, LogHeader, RecordKind, pack_record
from kvstate.log.writing.files import FileLost, LogFiles, cause_of
from kvstate.model import Admitted, Event, RunView, Snapshot


@dataclass(frozen=True, slots=True)
class DueCheckpoint:
    """`runs` stands in for the snapshot's own, and may do its work only as it is read."""

    snapshot: Snapshot
    runs: Iterable[RunView]
    time: float
    gap_cause: str


Entry: TypeAlias = Sequence[Event] | DueCheckpoint

_USUAL_EVENTS = 128  # in a record; fewer at first, so that a short log that is cut keeps its start
_MOST_EVENTS = 512
_NO_RUNS = _encode("runs") + _encode([])


class Recorder:
    """After a failure it drops commands until it is given a checkpoint that it can write."""

    def __init__(self, options: LogConfig, header: LogHeader) -> None:
        self._options = options
        self._layout = header.layout
        self._opening = b"".join(
            [FIRST_LINE, *pack_record(RecordKind.HEADER, [encode_header(header)], 0)]
        )
        self._redactor = None
        if options.redact:
            from kvstate.log.writing.redaction import Redactor  # `cryptography` is slow to import

            self._redactor = Redactor(header.layout)
        self._synced_at = time.monotonic()
        self.files = LogFiles(options.path, options.max_bytes, self._opening)
        self.next_event = 0  # the first one that the log does not account for
        self.owes_sync = self.is_checkpointing = False
        self.checkpoint_bytes = 0  # of the latest
        self.failure: str | None = None
        self.num_failures = 0
        self.num_lost = 0  # events in the gaps that have ended
        self._file_start = 0, 0  # `next_event` and `num_lost` when the newest file began

    def record(self, entries: Iterable[Entry], note_progress: Callable[[], None]) -> None:
        commands: list[Sequence[Event]] = []
        for entry in entries:
            if isinstance(entry, DueCheckpoint):
                self._record_commands(commands)
                self._record_checkpoint(entry, note_progress)
                commands = []
            else:
                commands.append(entry)
        self._record_commands(commands)
        interval = self._options.sync_interval
        self.owes_sync = interval is not None
        if interval is not None and time.monotonic() - self._synced_at >= interval:
            self.sync()

    def sync(self) -> None:
        self._synced_at, self.owes_sync = time.monotonic(), False
        try:
            self.files.sync()
        except OSError as error:
            self.fail(error)

    def check(self) -> None:
        """Notice a file that is gone, also when there is nothing to write to it."""
        try:
            self.files.require_intact()
        except OSError as error:
            self.fail(error)

    def finish(self, *, complete: bool) -> None:
        """Close the log. Only one that accounts for every event is marked as ended."""
        try:
            if complete and self.failure is None:
                self.files.append([pack_record(RecordKind.END, [], self.next_event)])
            self.sync()
        except OSError as error:
            self.fail(error)
        finally:
            self.owes_sync = False
            self.files.close()

    def _record_commands(self, commands: list[Sequence[Event]]) -> None:
        if not commands or self.failure is not None:
            return
        groups, before = list(_by_record(commands)), self.files.num_appended
        try:
            try:
                self.files.append(list(map(self._pack, paced(groups))))
            finally:
                if num_written := self.files.num_appended - before:
                    self.next_event = groups[num_written - 1][-1][-1].number + 1
        except Exception as error:
            self.fail(error)

    def _pack(self, commands: list[Sequence[Event]]) -> list[bytes]:
        for command in commands:
            _require_finite(command[0].time)
        if (redactor := self._redactor) is not None:
            commands = [list(map(redactor.event, command)) for command in commands]
        payload = encode_commands(commands, self._layout)
        return pack_record(
            RecordKind.EVENTS, payload, commands[0][0].number, sum(map(len, commands))
        )

    def _record_checkpoint(
        self, checkpoint: DueCheckpoint, note_progress: Callable[[], None]
    ) -> None:
        if self.failure is None:
            self.check()
        next_event = checkpoint.snapshot.last_event + 1
        num_lost = next_event - self.next_event
        cause = (self.failure or checkpoint.gap_cause) if num_lost else None
        try:
            self.is_checkpointing = True
            payload = self._encode_checkpoint(checkpoint, cause, note_progress)
            parts = pack_record(RecordKind.CHECKPOINT, payload, next_event)
            if self._options.max_bytes is None:
                self.files.append([parts])
            else:
                self.files.start_segment([self._opening, *parts])
        except Exception as error:
            self.fail(error)
            return
        finally:
            self.is_checkpointing = False
        self.checkpoint_bytes = sum(map(len, parts))
        for _ in paced(range(len(payload))):  # freeing them all at once would take a while
            del payload[-1], parts[-1]
        self.num_lost += max(0, num_lost)
        self.next_event, self.failure = next_event, None
        if self._options.max_bytes is not None:
            self._file_start = next_event, self.num_lost
        if num_lost:
            path = str(self.files.path)
            report(logging.WARNING, "log resumed", path=path, lost_events=num_lost, cause=cause)

    def _encode_checkpoint(
        self, due: DueCheckpoint, cause: str | None, note_progress: Callable[[], None]
    ) -> list[bytes]:
        def steadily(runs: Iterable[RunView]) -> Iterator[RunView]:
            for run in paced(runs):
                note_progress()
                yield run

        _require_finite(due.time)
        snapshot, runs = due.snapshot, due.runs
        if self._redactor is not None:
            snapshot = self._redactor.snapshot(snapshot, steadily(runs))
            runs = snapshot.runs
        checkpoint = Checkpoint(replace(snapshot, runs=()), due.time, cause)
        return _in_parts(checkpoint, steadily(runs))

    def fail(self, error: BaseException) -> None:
        is_news, self.failure = self.failure is None, cause_of(error)
        self.num_failures += 1
        if isinstance(error, FileLost):
            self.next_event, self.num_lost = self._file_start
        if is_news:
            facts = {"path": str(self.files.path), "after_event": self.next_event - 1}
            report(logging.ERROR, "log interrupted", cause=self.failure, **facts)


def _in_parts(checkpoint: Checkpoint, runs: Iterable[RunView]) -> list[bytes]:
    """The payload that the checkpoint would have with these runs, each encoded by itself."""
    parts = list(map(_encode, runs))
    nils = _encode([None] * len(parts))
    before, _, after = encode_checkpoint(checkpoint).partition(_NO_RUNS)
    return [before + _encode("runs") + nils[: len(nils) - len(parts)], *parts, after]


def _require_finite(seconds: float) -> None:
    """A reader would take such a time for damage, and read nothing after it."""
    if not math.isfinite(seconds):
        raise ValueError(f"the cache's clock gave {seconds}")


def _by_record(commands: list[Sequence[Event]]) -> Iterator[list[Sequence[Event]]]:
    """Cut before admissions where possible, so as not to part a prompt from its repetition."""
    start = count = usual = 0
    for index, command in enumerate(commands):
        if count > usual and (type(command[0]) is Admitted or count > _MOST_EVENTS):
            yield commands[start:index]
            start, count = index, 0
        if not count:
            usual = min(_USUAL_EVENTS, command[0].number // 16)
        count += len(command)
    yield commands[start:]
