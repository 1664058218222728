"""The writing thread's work: commands and checkpoints become records, and failures become gaps."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from kvstate.diagnostics import report
from kvstate.log.config import LogConfig
from kvstate.log.format.codec import encode_checkpoint, encode_commands, encode_header
from kvstate.log.format.records import FIRST_LINE, Checkpoint, LogHeader, RecordKind, pack_record
from kvstate.log.writing.files import FileLost, LogFiles, cause_of
from kvstate.model import Admitted, Event

Entry: TypeAlias = Sequence[Event] | Checkpoint

_USUAL_EVENTS = 128  # in a record; fewer at first, so that a short log that is cut keeps its start
_MOST_EVENTS = 512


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
        self.owes_sync = False
        self.failure: str | None = None
        self.num_failures = 0
        self.num_lost = 0  # events in the gaps that have ended
        self._file_start = 0, 0  # `next_event` and `num_lost` when the newest file began

    def record(self, entries: Iterable[Entry]) -> None:
        commands: list[Sequence[Event]] = []
        for entry in entries:
            if isinstance(entry, Checkpoint):
                self._record_commands(commands)
                self._record_checkpoint(entry)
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
                self.files.append(list(map(self._pack, groups)))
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

    def _record_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self.failure is None:
            self.check()
        snapshot, next_event = checkpoint.snapshot, checkpoint.snapshot.last_event + 1
        num_lost = next_event - self.next_event
        cause = (self.failure or checkpoint.gap_cause) if num_lost else None
        try:
            _require_finite(checkpoint.time)
            if self._redactor is not None:
                snapshot = self._redactor.snapshot(snapshot)
            payload = encode_checkpoint(Checkpoint(snapshot, checkpoint.time, cause))
            parts = pack_record(RecordKind.CHECKPOINT, [payload], next_event)
            if self._options.max_bytes is None:
                self.files.append([parts])
            else:
                self.files.start_segment([self._opening, *parts])
        except Exception as error:
            self.fail(error)
            return
        self.num_lost += max(0, num_lost)
        self.next_event, self.failure = next_event, None
        if self._options.max_bytes is not None:
            self._file_start = next_event, self.num_lost
        if num_lost:
            path = str(self.files.path)
            report(logging.WARNING, "log resumed", path=path, lost_events=num_lost, cause=cause)

    def fail(self, error: BaseException) -> None:
        is_news, self.failure = self.failure is None, cause_of(error)
        self.num_failures += 1
        if isinstance(error, FileLost):
            self.next_event, self.num_lost = self._file_start
        if is_news:
            facts = {"path": str(self.files.path), "after_event": self.next_event - 1}
            report(logging.ERROR, "log interrupted", cause=self.failure, **facts)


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
