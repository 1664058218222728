"""The model refuses each kind of illegal event by the right rule, and is left unchanged."""

import pytest
from msgspec.structs import replace

from kvstate import AttentionGroup, Budget, KVCacheManager, PriorityRange, Retention, ReuseScope
from kvstate.model import (
    EVENT_TYPES,
    Created,
    InvariantViolation,
    ModelState,
    Rule,
    Tier,
    check_state,
    fold,
    step,
)
from kvstate.model.blocks import PRIVATE
from kvstate.model.events import StoreEvent
from kvstate.model.terms import block_list as ids
from tests.helpers import make_cache, record, run, span, start
from tests.story import HYBRID, WITH_A_STORE, tell, tell_of_a_store
from tests.unit.gpu.support import make_pool


def plain_calls(cache):
    first, twin = cache.admit(span(1, 10)), cache.admit(span(1, 8))
    cache.commit(first)
    cache.commit(twin)
    beam = cache.fork(first)
    cache.append([first], [11])
    for sequence in (beam, first, twin):
        cache.release(sequence)
    retention = Retention(ranges=[PriorityRange(end=4, priority=50)])
    grown = start(cache, span(1, 11), retention=retention)
    cache.append([grown], [12])
    cache.commit(grown)
    cache.release(grown)
    run(cache, span(21, 44))
    start(cache, span(1, 9))
    cache.clear()


def overlapped_calls(cache):
    late = start(cache, span(1, 13), chunk_tokens=4)
    leader, twin = cache.admit(span(1, 13)), cache.admit(span(1, 8), max_reuse=0)
    cache.schedule(leader)
    cache.skip_ahead(late)
    cache.commit_all([leader, twin])
    for sequence in (leader, late):
        cache.release(sequence)
    start(cache, span(21, 33), loaded_tokens=12, reserve=Budget())


def steps_of(cache, calls):
    events = record(cache)
    calls(cache)
    state = ModelState.empty(cache.layout)
    fold(state, Created(0, 0.0, None, None, "start", 0, Tier.DEVICE, cache.layout))
    for event in events:
        yield state, event
        state = step(state, event)
        check_state(state)
    assert state.snapshot() == cache.snapshot()


@pytest.fixture(scope="module")
def history():
    """Every kind of event, each with the state before it."""
    stable = make_cache(16, stable_tables=True, groups=[AttentionGroup(window=6)])
    with_a_store = steps_of(KVCacheManager(WITH_A_STORE, make_pool(WITH_A_STORE)), tell_of_a_store)
    steps = [
        *steps_of(stable, overlapped_calls),
        *steps_of(make_cache(6, host_blocks=2), plain_calls),
        *steps_of(KVCacheManager(HYBRID), lambda cache: list(tell(cache))),
        *(pair for pair in with_a_store if isinstance(pair[1], StoreEvent)),
    ]
    assert {type(event) for _, event in steps} == set(EVENT_TYPES) - {Created}
    return sorted(
        steps,
        key=lambda pair: (
            bool(pair[0].layout.arena),
            pair[0].layout == stable.layout,
        ),
    )


ILLEGAL = [
    ("Admitted", 0, {"number": 5}, Rule.EVENTS_IN_ORDER),
    ("Admitted", 0, {"group": 1}, Rule.WELL_FORMED),
    ("Admitted", 1, {"sequence": 1}, Rule.KNOWN_SEQUENCE),
    ("Admitted", 0, {"num_reused_tokens": 4}, Rule.HIT_IS_LONGEST),
    ("Admitted", 2, {"num_reused_tokens": 4}, Rule.HIT_IS_LONGEST),
    ("Admitted", 2, {"scope": ReuseScope(salt="x")}, Rule.HIT_IS_LONGEST),
    ("Allocated", 0, {"blocks": ids([0, 0])}, Rule.WELL_FORMED),
    ("Allocated", 0, {"blocks": ids([6])}, Rule.WELL_FORMED),
    ("Allocated", 0, {"blocks": ids([-1])}, Rule.WELL_FORMED),
    ("Allocated", 0, {"blocks": ids()}, Rule.WELL_FORMED),
    ("Allocated", 1, {"blocks": ids([4, 0])}, Rule.LIFE_CYCLE),
    ("Allocated", 0, {"start": 1}, Rule.TABLE_AGREES),
    ("Allocated", 0, {"sequence": 9}, Rule.KNOWN_SEQUENCE),
    ("Stored", 0, {"blocks": ids([3, 4])}, Rule.TABLE_AGREES),
    ("Stored", 0, {"blocks": ids([5])}, Rule.LIFE_CYCLE),
    ("Stored", 0, {"tokens": bytes(16)}, Rule.WELL_FORMED),
    ("Stored", 0, {"start": 1, "blocks": ids([1]), "tokens": bytes(16)}, Rule.PARENT_FIRST),
    ("Stored", 0, {"parent": 3}, Rule.PARENT_FIRST),
    ("Stored", 0, {"scope": ReuseScope(lora="x")}, Rule.WELL_FORMED),
    ("Stored", 0, {"priority": 101}, Rule.WELL_FORMED),
    ("Stored", 0, {"replaced": ids([6])}, Rule.ONE_COPY),
    ("Deduplicated", 0, {"cached": ids([1, 0])}, Rule.HIT_MATCHES_PROMPT),
    ("Deduplicated", 0, {"tokens": bytes(32)}, Rule.HIT_MATCHES_PROMPT),
    ("Forked", 0, {"parent": 9}, Rule.KNOWN_SEQUENCE),
    ("Copied", 0, {"target": 0}, Rule.LIFE_CYCLE),
    ("Copied", 0, {"start": 1, "source": 1}, Rule.TABLE_AGREES),
    ("Copied", 0, {"num_tokens": 4}, Rule.WELL_FORMED),
    ("Released", 0, {"blocks": ids([0])}, Rule.TABLE_AGREES),
    ("Released", 0, {"freed": ids([2])}, Rule.FREED_IS_EXACT),
    ("Released", 1, {"freed": ids()}, Rule.FREED_IS_EXACT),
    ("Finished", 0, {"sequence": 1}, Rule.TABLE_AGREES),
    ("Reused", 0, {"blocks": ids([0, 2])}, Rule.HIT_MATCHES_PROMPT),
    ("Reused", 0, {"blocks": ids([5])}, Rule.LIFE_CYCLE),
    ("Reused", 0, {"start": 1}, Rule.TABLE_AGREES),
    ("LeafFreed", 0, {"blocks": ids([1])}, Rule.CHILDREN_FIRST),
    ("LeafFreed", 0, {"blocks": ids([1, 2])}, Rule.WELL_FORMED),
    ("Reprioritized", 0, {"blocks": ids([5])}, Rule.LIFE_CYCLE),
    ("Moved", 0, {"tokens": bytes(32)}, Rule.WELL_FORMED),
    ("Moved", 0, {"targets": ids([0])}, Rule.WELL_FORMED),
    ("Evicted", 1, {"blocks": ids([0]), "tier": Tier.DEVICE}, Rule.CHILDREN_FIRST),
    ("SubtreeReleased", -1, {"freed": ids()}, Rule.FREED_IS_EXACT),
    ("Reserved", 0, {"claims": (17,)}, Rule.WELL_FORMED),
    ("Reserved", 0, {"firm": (0, 0)}, Rule.WELL_FORMED),
    ("Advanced", 0, {"tokens": bytes(16)}, Rule.HIT_MATCHES_PROMPT),
    ("Promoted", 0, {"cached": ids([2])}, Rule.ONE_COPY),
    ("Bridged", 0, {"tokens": bytes(32)}, Rule.TABLE_AGREES),
    ("Written", 0, {"blocks": ids([2])}, Rule.UNWRITTEN_STAYS_PUT),
    ("Written", 0, {"blocks": ids([0])}, Rule.WELL_FORMED),
    ("Rematched", 0, {"tokens": bytes(48)}, Rule.HIT_MATCHES_PROMPT),
    ("Saved", 0, {"first_token": 1}, Rule.WELL_FORMED),
    ("Saved", 0, {"sequence": 1}, Rule.WELL_FORMED),
    ("Loaded", 0, {"tokens": bytes(48)}, Rule.HIT_MATCHES_PROMPT),
    ("StoreFailed", 0, {"first_token": 99}, Rule.WELL_FORMED),
    ("Forgotten", 0, {"extent": "all"}, Rule.WELL_FORMED),
]


def find(history, kind, occurrence):
    return [pair for pair in history if pair[1].kind == kind][occurrence]


@pytest.mark.parametrize(("kind", "occurrence", "changes", "rule"), ILLEGAL)
def test_an_illegal_event_names_its_rule_and_changes_nothing(
    history, kind, occurrence, changes, rule
):
    before, event = find(history, kind, occurrence)
    state = before.copy()
    with pytest.raises(InvariantViolation, match=rf"\({kind}\) breaks rule '{rule}'"):
        fold(state, replace(event, **changes))
    assert state == before


@pytest.mark.parametrize(("kind", "storing"), [("Stored", False), ("SubtreeReleased", True)])
def test_dropped_blocks_and_storing_exclude_each_other(history, kind, storing):
    with_host = [pair for pair in history if pair[0].layout.groups[0].host_blocks]
    before, event = find([pair for pair in with_host if not pair[0].layout.arena], kind, -1)
    state = before.copy()
    for sequence in state.sequences.values():
        sequence.storing = storing
    with pytest.raises(InvariantViolation, match=Rule.DETACHED_STORES_NOTHING):
        fold(state, event)


def lose_a_reference(group):
    group.add_holders(0, -1)


def forget_a_phase(group):
    group.enter(PRIVATE, 0)


def bare_leaf(group):
    group.tree.add(group.tree.root(ReuseScope()), bytes(16), ())


def second_position(group):
    tree = group.tree
    tree.add(tree.root(ReuseScope()), tree.tokens_at(group.positions(0)), ())


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (lose_a_reference, Rule.HOLDERS_COUNTED),
        (forget_a_phase, Rule.HOLDERS_COUNTED),
        (bare_leaf, Rule.NO_DEAD_BRANCH),
        (second_position, Rule.ONE_COPY),
    ],
)
def test_a_damaged_state_is_noticed(history, damage, rule):
    state = find(history, "Forked", 0)[0].copy()
    damage(state.groups[0])
    with pytest.raises(InvariantViolation, match=rule):
        check_state(state)


def test_a_snapshot_restores_positions_that_outlived_their_blocks():
    cache = make_cache(4, groups=[AttentionGroup(window=4)])
    start(cache, span(1, 16))
    cache.admit(span(21, 28))
    snapshot = cache.snapshot()
    assert [len(view.blocks) for view in snapshot.runs] == [1, 0, 1]
    state = ModelState.restore(snapshot)
    check_state(state)
    assert state.snapshot() == snapshot
