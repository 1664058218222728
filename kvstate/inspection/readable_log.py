"""Reading as much of a log as can be read, and saying what could not."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from kvstate.errors import UnreadableInput
from kvstate.log import Checkpoint, Gap, LogDamaged, LogReader, Replay
from kvstate.log.reading.replaying import IMPOSSIBLE
from kvstate.model import Event, InvariantViolation
from kvstate.state import LiveState

Warn: TypeAlias = Callable[[str], None]


def readable(
    reader: LogReader, warn: Warn, start: int = 0, *, follow: bool = False
) -> Iterator[list[Event] | Checkpoint | Gap]:
    """Commands from event `start` on. Damage becomes a gap, if there is a checkpoint after it."""
    next_event = start
    while True:
        try:
            for item in reader.read(next_event, follow=follow, checkpoints=False):
                if isinstance(item, list):
                    next_event = item[-1].number + 1
                elif isinstance(item, Gap):
                    next_event = _announced(item, warn).last_event + 1
                yield item
            return
        except (LogDamaged, InvariantViolation) as error:
            later = (number for number in reader.checkpoints if number >= next_event)
            checkpoint = first_checkpoint(reader, later)
            warn(f"{error}{'' if checkpoint else '; only what came before is shown'}")
        if checkpoint is None:
            return
        last = checkpoint.snapshot.last_event
        yield _announced(Gap(next_event, last, "the log is damaged"), warn)
        yield checkpoint
        next_event = last + 1


def replayed(
    reader: LogReader,
    warn: Warn,
    start: int = 0,
    *,
    follow: bool = False,
    before: Callable[[Event, LiveState], Any] = lambda event, state: None,
) -> Iterator[tuple[Event, LiveState, Any]]:
    """Events from the checkpoint before `start` on, with the state after each.

    The third item is what `before` made of the event and the state before it.
    """
    replay = Replay(reader)
    earlier = (number for number in reversed(reader.checkpoints) if number < start)
    if checkpoint := first_checkpoint(reader, earlier):
        replay.restore(checkpoint)
    for item in readable(reader, warn, replay.last_event + 1, follow=follow):
        if isinstance(item, Checkpoint):
            replay.restore(item)
        for event in item if isinstance(item, list) else ():
            try:
                note = before(event, replay.state)
                replay.apply(event)
            except IMPOSSIBLE:
                warn(impossible(reader, event.number))
                return
            yield event, replay.state, note


def first_checkpoint(reader: LogReader, events: Iterable[int]) -> Checkpoint | None:
    """The checkpoint after the first of these events whose one is intact."""
    for number in events:
        with suppress(UnreadableInput, InvariantViolation):
            item = next(reader.read(number + 1), None)
            if isinstance(item, Checkpoint):
                return item
    return None


def warn_of_ending(reader: LogReader, warn: Warn) -> None:
    if torn := reader.torn_tail:
        warn(
            f"torn tail: {torn.path} ends {torn.num_bytes:,} bytes into the record at offset "
            f"{torn.offset}, which is left out"
        )


def impossible(reader: LogReader, number: int) -> str:
    return (
        f"event {number} of {reader.path} cannot happen, so only what came before is shown; "
        "`kvstate verify` names the rule that it breaks"
    )


def _announced(gap: Gap, warn: Warn) -> Gap:
    warn(
        f"events {gap.first_event} to {gap.last_event} are missing ({gap.cause}); "
        "prompts seen only there count as new"
    )
    return gap
