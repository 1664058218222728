"""Reading a log, whether it is finished, cut short, damaged or still growing."""

import os
import re
import time
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.log.errors import LogDamaged
from kvstate.log.format.codec import decode_checkpoint, decode_commands
from kvstate.log.format.records import (
    SEGMENT_PATTERN,
    Checkpoint,
    Gap,
    LogHeader,
    RecordHead,
    RecordKind,
    TornTail,
)
from kvstate.log.reading.segment import NoHeaderYet, Segment
from kvstate.log.writing.thread import drain_if_open
from kvstate.model import Event, InvariantViolation, Rule

Item: TypeAlias = list[Event] | Checkpoint | Gap

PATIENCE = 5.0  # seconds that following waits for a log that nobody is seen to write
_POLL_SECONDS = 0.05
_REMOVED = "their segment was removed"


class LogReader:
    """A view of a log file or folder as it was at the last `refresh`. It keeps no file open.

    Opening reads only the heads of records; payloads are read and checked when they are asked for.
    `wait` is how many seconds to wait for a log that has not begun yet.
    """

    def __init__(self, path: str | os.PathLike[str], *, wait: float = 0.0) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgument(f"a log is named by its path, not by {type(path).__name__}")
        self.path = Path(path)
        self._segments: list[Segment] = []
        self._bad_start: LogDamaged | None = None  # a segment before all that can be opened
        deadline = time.monotonic() + wait
        while not self._segments:
            try:
                self.refresh()
            except NoHeaderYet:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(_POLL_SECONDS)

    @property
    def header(self) -> LogHeader:
        return self._segments[0].header

    @property
    def first_event(self) -> int:
        """The first event that remains: 0, unless a size cap has removed segments."""
        heads = self._segments[0].heads
        return heads[0].next_event if heads else 0

    @property
    def last_event(self) -> int:
        """The last event that complete records account for; -1 if there is none."""
        return max(segment.last_event for segment in self._segments)

    @property
    def checkpoints(self) -> list[int]:
        """The events after which the log has a checkpoint."""
        return [
            head.next_event - 1
            for segment in self._segments
            for head in segment.heads
            if head.kind == RecordKind.CHECKPOINT
        ]

    @property
    def closed(self) -> bool:
        """Whether the writer closed the log, so that nothing is missing from its end."""
        return self._segments[-1].ended

    @property
    def is_being_written(self) -> bool:
        """Whether a living process is seen to have the log open."""
        return self._segments[-1].is_being_written()

    @property
    def torn_tail(self) -> TornTail | None:
        """An incomplete last record, unless a living writer may be about to complete it."""
        last = self._segments[-1]
        return None if last.torn_tail is None or last.is_being_written() else last.torn_tail

    def refresh(self) -> None:
        """Take in what has been written, and removed, since the last look."""
        try:
            drain_if_open(self.path)
            segments = self._scan()
        except FileNotFoundError:
            segments = []
        except UnreadableInput:
            raise
        except (OSError, RuntimeError, ValueError) as error:  # also a loop of links, a null byte
            cause = getattr(error, "strerror", error)
            raise UnreadableInput(f"cannot read {self.path}: {cause}") from error
        if not segments:
            what = "has no log segments" if self.path.is_dir() else "does not exist"
            raise NoHeaderYet(f"{self.path} {what}")
        self._segments = segments

    def events(
        self, start: int = 0, stop: int | None = None, *, follow: bool = False
    ) -> Iterator[Event]:
        """The events numbered from `start` up to `stop`, as far as the log has them."""
        if stop is not None and stop <= start:
            return
        for item in self.read(start, follow=follow, checkpoints=False):
            for event in item if isinstance(item, list) else ():
                if stop is not None and event.number >= stop:
                    return
                if event.number >= start:
                    yield event
                if event.number + 1 == stop:
                    return

    def read(
        self, start: int = 0, *, follow: bool = False, checkpoints: bool = True
    ) -> Iterator[Item]:
        """Yield each command's events as a list, and the checkpoints and gaps between them.

        It begins with the command that has event `start`, or with a checkpoint just before that.
        With `checkpoints=False`, it gives only those that a reader needs to know the state: after a
        gap, and at the start of what a size cap has left. `follow` goes on until the log is closed,
        or has had no writer for five seconds. Raises `LogDamaged` on reaching damage.
        """
        expected = None  # the next event, once the first record has been seen
        for segment, file, head in self._records(start, follow):
            if expected is None:
                expected = head.next_event if head.next_event <= start else start
            try:
                if head.kind == RecordKind.CHECKPOINT and head.next_event >= expected:
                    if checkpoints or head.next_event > expected:
                        yield from self._checkpoint(segment, file, head, expected, start)
                elif head.next_event != expected:
                    detail = f"{segment.path} goes from event {expected - 1} to {head.next_event}"
                    raise InvariantViolation(Rule.EVENTS_IN_ORDER, detail)
                elif head.kind == RecordKind.EVENTS:
                    commands = self._commands(segment, file, head)
                    yield from (command for command in commands if command[-1].number >= start)
            except UnreadableInput as error:
                raise LogDamaged(segment.path, head.offset, str(error), expected - 1) from None
            expected = head.next_event + head.num_events

    def _checkpoint(
        self, segment: Segment, file: BinaryIO, head: RecordHead, expected: int, start: int
    ) -> Iterator[Item]:
        checkpoint = decode_checkpoint(segment.payload(file, head))
        snapshot = checkpoint.snapshot
        if (snapshot.last_event + 1, snapshot.layout) != (head.next_event, segment.header.layout):
            raise UnreadableInput("the checkpoint is of another event or another cache")
        if head.next_event > expected:
            yield Gap(max(expected, start), snapshot.last_event, checkpoint.gap_cause or _REMOVED)
        yield checkpoint

    def _commands(
        self, segment: Segment, file: BinaryIO, head: RecordHead
    ) -> Iterator[list[Event]]:
        commands = decode_commands(segment.payload(file, head), segment.header.layout)
        if sum(map(len, commands)) != head.num_events:
            raise UnreadableInput(
                f"the record does not have the {head.num_events} events it claims"
            )
        number = head.next_event
        for command in commands:
            for event in command:
                if event.number != number:
                    detail = f"it cannot follow event {number - 1}"
                    raise InvariantViolation(Rule.EVENTS_IN_ORDER, detail, event=event)
                number += 1
            yield command

    def _records(self, start: int, follow: bool) -> Iterator[tuple[Segment, BinaryIO, RecordHead]]:
        """The records from the one that has event `start`, or from a checkpoint just before it."""
        if self._bad_start is not None and start < max(1, self.first_event):
            raise self._bad_start
        segment, index = self._locate(start)
        while True:
            try:
                with segment.open() as file:
                    while index < len(segment.heads):
                        yield segment, file, segment.heads[index]
                        index += 1
            except FileNotFoundError:  # the cap has removed it
                self.refresh()
            if segment.damage is not None:
                raise segment.damage
            later = [other for other in self._segments if _order(other.path) > _order(segment.path)]
            if later:
                segment, index = later[0], 0
            elif not (follow and self._wait_for_more()):
                return

    def _locate(self, start: int) -> tuple[Segment, int]:
        begun = [s for s in self._segments if s.heads and s.heads[0].next_event <= start]
        segment = begun[-1] if begun else self._segments[0]
        heads = segment.heads
        index = max(0, bisect_right(heads, start, key=lambda head: head.next_event) - 1)
        while index and heads[index - 1].next_event == start:
            index -= 1
        return segment, index

    def _wait_for_more(self) -> bool:
        def extent() -> tuple[object, ...]:
            last = self._segments[-1]
            return last.path, len(last.heads), last.torn_tail, last.damage is None

        before, seen_alive = extent(), time.monotonic()
        while not self.closed and time.monotonic() - seen_alive < PATIENCE:
            time.sleep(_POLL_SECONDS)
            if self._segments[-1].is_being_written():
                seen_alive = time.monotonic()
            self.refresh()
            if extent() != before:
                return True
        return False

    def _scan(self) -> list[Segment]:
        if not self.path.is_dir():
            return [self._scan_file(self.path, None)]
        segments: list[Segment] = []
        refused: dict[Path, UnreadableInput] = {}  # those before the first that opens
        tried: list[Path] = []
        while not segments and (paths := self._segment_paths()) != tried:  # a cap can remove all
            tried = paths
            for path in paths:
                try:
                    self._add_segment(segments, path)
                except UnreadableInput as error:
                    refused[path] = error
        oldest = next(iter(refused), None)
        if oldest is not None and not segments:
            raise refused[oldest]
        self._bad_start = None if oldest is None else _as_damage(oldest, refused[oldest], -1)
        return segments

    def _segment_paths(self) -> list[Path]:
        names = (name for name in os.listdir(self.path) if re.fullmatch(SEGMENT_PATTERN, name))
        return sorted((self.path / name for name in names), key=_order)

    def _add_segment(self, segments: list[Segment], path: Path) -> None:
        """A bad segment counts as damage at the end of the one before, which stays readable."""
        before = segments[-1] if segments else None
        if before is not None and (torn := before.torn_tail):
            cause = "the segment is cut short, though it is not the last"
            before.damage = LogDamaged(torn.path, torn.offset, cause, before.last_event)
        try:
            segments.append(self._scan_file(path, before))
        except FileNotFoundError:
            pass
        except UnreadableInput as error:
            if before is None:
                raise
            before.damage = before.damage or _as_damage(path, error, before.last_event)

    def _scan_file(self, path: Path, before: Segment | None) -> Segment:
        segment = next((known for known in self._segments if known.path == path), None)
        segment = segment or Segment(path)
        segment.scan()
        peer = self._segments[0] if self._segments else before
        if peer is not None and segment.header != peer.header:
            raise UnreadableInput(f"{path} is a segment of another log")
        return segment


def _as_damage(path: Path, error: UnreadableInput, last_event: int) -> LogDamaged:
    if isinstance(error, LogDamaged):
        return LogDamaged(path, error.offset, error.cause, last_event)
    return LogDamaged(path, 0, str(error).replace(str(path), "it"), last_event)


def _order(path: Path) -> tuple[int, str]:
    return len(path.name), path.name
