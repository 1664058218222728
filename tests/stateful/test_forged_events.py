"""The model as a judge: real events with one field changed, and events out of their place."""

from array import array
from random import Random

from msgspec.structs import replace

from kvstate.model import InvariantViolation, ModelState, Rule, Tier, check_state, fold
from tests.stateful.histories import history

COMMON_RULES = set(Rule) - {
    *(Rule.HOLDERS_COUNTED, Rule.NO_DEAD_BRANCH, Rule.CHECKPOINT_AGREES, Rule.TIERS_ORDERED),
    *(Rule.HELD_STAYS_PUT, Rule.FLOORS_HOLD),
}
LEFT_TO_CHECK_STATE = {("Moved", Rule.TIERS_ORDERED)}  # as the spec says


def other_values(value, random):
    if isinstance(value, Tier):
        return [Tier(1 - value)]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, value - 1, -1, 1000]
    if isinstance(value, array):
        stranger = array("i", [random.randrange(8)])
        return [value[1:], value[:-1], value[::-1], value + value, value + stranger, stranger]
    if isinstance(value, bytes):
        return [value[:-4], value[:-1], value + bytes(4), b"\x07\0\0\0" + value[4:]]
    return []


def forgeries(event, earlier, random):
    for name in event.__struct_fields__:
        for value in other_values(getattr(event, name), random):
            if value != getattr(event, name):
                yield replace(event, **{name: value})
    for old in earlier[-6:]:
        yield replace(old, number=event.number)


def violation_of(check, *arguments):
    try:
        check(*arguments)
    except InvariantViolation as violation:
        return violation
    return None


def test_a_forged_event_is_refused_with_nothing_changed_or_leaves_a_sound_state():
    random, rules = Random(0), set()
    for seed in range(20):
        earlier = []
        for state, event in history(seed, 30, overlapped=seed % 2 == 1, hybrid=seed >= 16):
            trial = state.copy()
            for forged in forgeries(event, earlier, random):
                if violation := violation_of(fold, trial, forged):
                    rules.add(violation.rule)
                    assert violation.event is forged
                    assert trial == state, forged
                    continue
                if violation := violation_of(check_state, trial):
                    assert (forged.kind, violation.rule) in LEFT_TO_CHECK_STATE, forged
                else:
                    assert ModelState.restore(trial.snapshot()).snapshot() == trial.snapshot()
                trial = state.copy()
            earlier.append(event)
    assert rules >= COMMON_RULES
