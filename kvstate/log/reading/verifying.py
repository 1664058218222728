"""Running a log through the reference model."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from kvstate.log.errors import LogDamaged
from kvstate.log.format.checks import require_memory
from kvstate.log.format.records import Checkpoint, Gap, TornTail
from kvstate.log.reading.reader import PATIENCE, Item, LogReader
from kvstate.model import InvariantViolation, ModelState, Rule, Snapshot, check_state, fold

_MODEL_BYTES_PER_BLOCK = 32


@dataclass(slots=True)
class Verification:
    """The result of `verify_log`. The counts are of what passed, up to any violation or damage."""

    events: int = 0
    checkpoints: int = 0
    last_event: int = -1
    gaps: list[Gap] = field(default_factory=list)
    closed: bool = False
    torn_tail: TornTail | None = None
    violation: InvariantViolation | None = None
    damage: LogDamaged | None = None

    @property
    def ok(self) -> bool:
        """Whether all that the log has is readable and legal. Gaps and a torn tail are no fault."""
        return self.violation is None and self.damage is None


def verify_log(
    log: str | os.PathLike[str] | LogReader,
    *,
    follow: bool = False,
    progress: Callable[[Verification], object] | None = None,
) -> Verification:
    """Check every event, and every checkpoint against the model's own state.

    `progress` is called after each command, checkpoint and gap. A file that is no log at all
    raises `UnreadableInput`.
    """
    reader = log if isinstance(log, LogReader) else LogReader(log, wait=PATIENCE * follow)
    require_memory(reader.header.layout, bytes_per_block=_MODEL_BYTES_PER_BLOCK)
    model, result = ModelState.empty(reader.header.layout), Verification()
    try:
        for item in reader.read(follow=follow):
            model = _check(model, item, result)
            if progress is not None:
                progress(result)
        check_state(model)
    except InvariantViolation as violation:
        result.violation = violation
    except LogDamaged as damage:
        result.damage = damage
    result.closed, result.torn_tail = reader.closed, reader.torn_tail
    return result


def _check(model: ModelState, item: Item, result: Verification) -> ModelState:
    if isinstance(item, Gap):
        result.gaps.append(item)
    elif isinstance(item, Checkpoint):
        if item.snapshot.last_event == model.last_event:
            _require_equal(model.snapshot(), item.snapshot)
        else:
            model = ModelState.restore(item.snapshot)
        check_state(model)
        result.checkpoints += 1
        result.last_event = model.last_event
    else:
        for event in item:
            fold(model, event)
            result.events += 1
            result.last_event = event.number
    return model


def _require_equal(expected: Snapshot, found: Snapshot) -> None:
    """A difference means that the cache changed without an event, or ignored one."""
    if expected == found:
        return
    wanted, actual = _facts_by_block(expected), _facts_by_block(found)
    differing = (key for key in wanted.keys() | actual.keys() if wanted.get(key) != actual.get(key))
    group, block = min(differing, default=(None, None))
    what = "holders" if expected.runs == found.runs else "tree"
    place = "" if group is None else f" in group {group}"
    detail = f"the checkpoint after event {found.last_event} and the events differ on the {what}"
    raise InvariantViolation(Rule.CHECKPOINT_AGREES, detail + place, block)


def _facts_by_block(snapshot: Snapshot) -> dict[tuple[int, int], object]:
    return {
        (run.group, block): (run.scope, depth, run.priority, run.duration)
        for run in snapshot.runs
        for depth, block in enumerate(run.blocks, run.start)
    }
