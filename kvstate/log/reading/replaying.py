"""Rebuilding the tree and its holders from a log."""

import logging
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager

from kvstate.diagnostics import report
from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.log.format.checks import require_memory
from kvstate.log.format.records import Checkpoint, Gap
from kvstate.log.reading.reader import LogReader
from kvstate.model import Admitted, Allocated, Event, Rematched, Reused, Snapshot
from kvstate.planning.questions import CacheQuestions
from kvstate.planning.stats import CacheStats
from kvstate.state import LiveState

_STATE_BYTES_PER_BLOCK = 8
# What the live state, which trusts its events, raises when it is given impossible ones.
IMPOSSIBLE = (LookupError, ValueError, TypeError, AttributeError, AssertionError, OverflowError)


class Replay(CacheQuestions):
    """A cache's state after some event of its log. It can be moved on with `apply`.

    It answers `match`, `can_admit` and the other questions as the live cache did at that event.
    """

    def __init__(self, reader: LogReader) -> None:
        """The state before the first event."""
        require_memory(reader.header.layout, bytes_per_block=_STATE_BYTES_PER_BLOCK)
        super().__init__(LiveState(reader.header.layout), reader.header.config["max_tokens"])
        self.reader = reader
        self._prompt_bytes = 0
        self._has_every_event = True

    @property
    def state(self) -> LiveState:
        return self._state

    @property
    def last_event(self) -> int:
        """The number of the event after which it stands."""
        return self._state.last_event

    def snapshot(self) -> Snapshot:
        """Return the tree and its holders after that event."""
        with self._guard(self.last_event):
            return self._state.snapshot()

    def stats(self) -> CacheStats:
        """Return the counters as they were then. The log must have every event."""
        whole = self if self._has_every_event else Replay(self.reader)
        items = self.reader.read(0, checkpoints=False)
        while whole.last_event < self.last_event:
            if not isinstance(item := next(items, None), list):
                raise InvalidArgument(f"{self.reader.path} lacks events, so it has no totals")
            for event in item[: self.last_event - whole.last_event]:
                whole.apply(event)
        return CacheStats.of(whole.state)

    def apply(self, event: Event) -> None:
        """Apply the next event, unchecked. One that cannot be applied is an `UnreadableInput`."""
        try:
            if isinstance(event, Admitted | Rematched):
                self._prompt_bytes = len(event.tokens)
            elif isinstance(event, Reused | Allocated) and event.start > self._prompt_bytes:
                table = self._state.groups[event.group].tables[event.sequence]
                if event.start > len(table.blocks):
                    raise ValueError("it would make a table longer than its prompt")
            self._state.apply(event)
        except IMPOSSIBLE as error:
            raise self._impossible(event.number) from error

    def restore(self, checkpoint: Checkpoint) -> None:
        """Jump to a checkpoint's state."""
        with self._guard(checkpoint.snapshot.last_event):
            self._state, self._has_every_event = LiveState.restore(checkpoint.snapshot), False

    @contextmanager
    def _guard(self, number: int) -> Iterator[None]:
        try:
            yield
        except IMPOSSIBLE as error:
            raise self._impossible(number) from error

    def _impossible(self, number: int) -> UnreadableInput:
        return UnreadableInput(
            f"{self.reader.path} describes an impossible cache by event {number}; "
            "`kvstate verify` names the rule that it breaks"
        )


def replay(log: str | os.PathLike[str] | LogReader, until: int | None = None) -> Replay:
    """Return the cache's state just after event `until`, which by default is the log's last."""
    if until is not None and (isinstance(until, bool) or not hasattr(until, "__index__")):
        raise InvalidArgument(f"until must be the number of an event, not {until!r:.60}")
    reader = log if isinstance(log, LogReader) else LogReader(log)
    target = reader.last_event if until is None else operator.index(until)
    if until is not None and target < 0:
        raise InvalidArgument(f"there is no event {target}: events are numbered from 0")
    start = max((number + 1 for number in reader.checkpoints if number <= target), default=0)
    result = Replay(reader)
    for item in reader.read(start):
        if isinstance(item, Gap) and until is not None:
            raise InvalidArgument(
                f"{reader.path} lacks events {item.first_event} to {item.last_event} "
                f"({item.cause}); it can be replayed again from event {item.last_event} on"
            )
        if isinstance(item, Checkpoint):
            result.restore(item)
        elif isinstance(item, list):
            for event in item if until is None else item[: target - result.last_event]:
                result.apply(event)
        if until is not None and result.last_event == target:
            return result
    torn = reader.torn_tail
    if until is not None:
        ending = f" and a torn tail at offset {torn.offset}" if torn else ""
        raise InvalidArgument(
            f"there is no event {target}: {reader.path} ends with event {result.last_event}{ending}"
        )
    if torn:
        report(logging.WARNING, "log has a torn tail", path=str(torn.path), offset=torn.offset)
    return result
