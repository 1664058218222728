"""The writing thread's work: commands and checkpoints become records, and failures become gaps."""

import logging
import time
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from kvstate.diagnostics import report
from kvstate.log.codec import EventPacker, encode_checkpoint, encode_header
from kvstate.log.config import LogConfig
from kvstate.log.files import LogFiles, cause_of
from kvstate.log.records import FIRST_LINE, Checkpoint, Kind, LogHeader, pack_head, pack_record
from kvstate.log.redaction import Redactor
from kvstate.model import Event

Entry: TypeAlias = Sequence[Event] | Checkpoint

_USUAL_EVENTS = 64  # in a record; fewer at first, so that a short log that is cut keeps its start
_MOST_EVENTS = 512


class Recorder:
    """After a failure it drops commands until it is given a checkpoint that it can write."""

    def __init__(self, options: LogConfig, header: LogHeader) -> None:
        self._options = options
        self._layout = header.layout
        self._opening = FIRST_LINE + pack_record(Kind.HEADER, encode_header(header), 0)
        self._redactor = Redactor(header.layout) if options.redact else None
        self._synced_at = time.monotonic()
        self.files = LogFiles(options.path, options.max_bytes, self._opening)
        self.next_event = 0  # the first one that the log does not account for
        self.failure: str | None = None
        self.num_lost = 0  # events in the gaps that have ended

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
        if interval is not None and time.monotonic() - self._synced_at >= interval:
            self.sync()

    def sync(self) -> None:
        self._synced_at = time.monotonic()
        try:
            self.files.sync()
        except OSError as error:
            self._fail(error)

    def finish(self, *, complete: bool) -> None:
        """Close the log. Only one that accounts for every event is marked as ended."""
        try:
            if complete and self.failure is None:
                self.files.append([pack_record(Kind.END, b"", self.next_event)])
            self.sync()
        except OSError as error:
            self._fail(error)
        finally:
            self.files.close()

    def _record_commands(self, commands: list[Sequence[Event]]) -> None:
        if commands and self.failure is None:
            try:
                self.files.append(self._pack(commands))
            except Exception as error:
                self._fail(error)
            else:
                self.next_event = commands[-1][-1].number + 1

    def _pack(self, commands: list[Sequence[Event]]) -> list[bytes]:
        """Records of whole commands, cut where they do not part a prompt from its repetition."""
        parts: list[bytes] = []
        packer, count, first = EventPacker(self._layout), 0, commands[0][0].number
        for command in commands:
            packer.add(command if self._redactor is None else map(self._redactor.event, command))
            count += len(command)
            enough = not packer.awaited and count >= min(_USUAL_EVENTS, first // 16)
            if enough or count >= _MOST_EVENTS or command is commands[-1]:
                payload = packer.pack()
                parts += pack_head(Kind.EVENTS, payload, first, count), payload
                packer, count, first = EventPacker(self._layout), 0, command[-1].number + 1
        return parts

    def _record_checkpoint(self, checkpoint: Checkpoint) -> None:
        snapshot, next_event = checkpoint.snapshot, checkpoint.snapshot.last_event + 1
        num_lost = next_event - self.next_event
        cause = (self.failure or checkpoint.gap_cause) if num_lost else None
        try:
            if self._redactor is not None:
                snapshot = self._redactor.snapshot(snapshot)
            payload = encode_checkpoint(Checkpoint(snapshot, checkpoint.time, cause))
            parts = [pack_head(Kind.CHECKPOINT, payload, next_event, 0), payload]
            if self._options.max_bytes is None:
                self.files.append(parts)
            else:
                self.files.start_segment([self._opening, *parts])
        except Exception as error:
            self._fail(error)
            return
        self.num_lost += max(0, num_lost)
        self.next_event, self.failure = next_event, None
        if num_lost:
            path = str(self.files.path)
            report(logging.WARNING, "log resumed", path=path, lost_events=num_lost, cause=cause)

    def _fail(self, error: Exception) -> None:
        is_news, self.failure = self.failure is None, cause_of(error)
        if is_news:
            facts = {"path": str(self.files.path), "after_event": self.next_event - 1}
            report(logging.ERROR, "log interrupted", cause=self.failure, **facts)
