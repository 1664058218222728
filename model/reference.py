"""The reference model: a deterministic function of the events, with no I/O or clock."""

from collections.abc import Sequence

from .effects import EFFECTS
from .effects.memory import require_owned
from .events import Advanced, Bridged, Created, Deduplicated, Event, Stored, blocks_taken
from .lookup import longest_hit, num_reusable
from .rules import InvariantViolation, Rule
from .state import ModelState
from .terms import TOKEN_BYTES, Media, ReuseScope


def fold(state: ModelState, event: Event) -> None:
    """Apply the event in place, or raise `InvariantViolation` and change nothing."""
    number, kind = event.number, type(event)
    try:
        if number != state.last_event + 1 or (kind is Created) != (not number):
            detail = f"it cannot follow event {state.last_event}"
            raise InvariantViolation(Rule.EVENTS_IN_ORDER, detail)
        if not 0 <= event.group < len(state.groups):
            raise InvariantViolation(Rule.WELL_FORMED, f"there is no group {event.group}")
        if state.bridge is not None and (
            not isinstance(event, Stored | Deduplicated | Advanced)
            or (event.sequence, event.group, event.start) != state.bridge[:3]
        ):
            raise InvariantViolation(Rule.NO_DEAD_BRANCH, "a bridged path is not continued")
        if state.owners and (taken := blocks_taken(event)):
            require_owned(state, event.group, taken)
        EFFECTS[kind](state, event)
    except InvariantViolation as violation:
        raise InvariantViolation(violation.rule, violation.detail, violation.block, event) from None
    state.last_event = number
    if kind is not Bridged:
        state.bridge = None


def step(state: ModelState, event: Event) -> ModelState:
    """Return the state after the event, as `fold` would make it, and leave `state` as it was."""
    successor = state.copy()
    fold(successor, event)
    return successor


def expected_hit(
    state: ModelState,
    tokens: bytes,
    scope: ReuseScope,
    media: Sequence[Media] = (),
    *,
    max_reuse: int | None = None,
) -> int:
    """Return the length of the hit that a correct manager gives this prompt in this state.

    `tokens` are little-endian int32 bytes, as in events.
    """
    usable = tokens[: num_reusable(state.layout, tokens, max_reuse) * TOKEN_BYTES]
    return longest_hit(state.layout, state.groups, scope, usable, media)
