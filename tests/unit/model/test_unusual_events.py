"""Events that this manager never emits: the model must judge them, and the live state follow."""

from array import array

import pytest

from kvstate import AttentionGroup, Media, ReuseScope
from kvstate import model as ev
from kvstate.model import InvariantViolation, Rule, Tier, check_state
from kvstate.model.blocks import IDLE
from kvstate.model.terms import block_list as ids
from kvstate.state.sequence import Actor
from tests.helpers import keep, make_cache, run, span, start

UNSCOPED = ReuseScope()
WINDOW = [AttentionGroup(window=2)]


def packed(first, last):
    return array("i", span(first, last)).tobytes()


def emit(cache, kind, sequence, *fields, tier=Tier.DEVICE):
    """Through the model and then the live state, which must agree."""
    with (journal := cache._journal):
        journal.emit(kind, sequence and Actor(sequence, "r"), "request", 0, tier, *fields)
    assert cache.snapshot() == journal.model.snapshot()


def breaks(rule, block=None):
    def names_it(violation):
        return violation.rule == rule and block in (None, violation.block)

    return pytest.raises(InvariantViolation, check=names_it)


def test_a_block_just_past_the_host_tier_does_not_exist():
    with breaks(Rule.WELL_FORMED):
        emit(make_cache(2, host_blocks=1), ev.Evicted, None, ids([3]), tier=Tier.HOST)


def test_a_partial_hit_needs_partial_reuse():
    with breaks(Rule.HIT_IS_LONGEST):
        emit(make_cache(partial_reuse=False), ev.Admitted, 1, UNSCOPED, packed(1, 4), (), 1, True)


@pytest.mark.parametrize("hints", [[(2, 2)], [(), 1]], ids=["boundaries", "expected"])
def test_an_admission_s_hints_must_be_in_order(hints):
    usual = (UNSCOPED, packed(1, 4), (), 0, True, True, (), None, None, 0, 0)
    with breaks(Rule.WELL_FORMED):
        emit(make_cache(), ev.Admitted, 1, *usual, *hints)


def test_a_request_cannot_reuse_a_block_past_its_hit():
    cache = make_cache()
    blocks = run(cache, span(1, 8))
    emit(cache, ev.Admitted, 9, UNSCOPED, packed(1, 5), (), 4, True)
    with breaks(Rule.HIT_MATCHES_PROMPT, blocks[1]):
        emit(cache, ev.Reused, 9, 0, ids(blocks))


def test_the_only_holder_cannot_leave_a_private_block_by_copying_it():
    cache = make_cache()
    sequence = cache.admit([1])
    with breaks(Rule.FREED_IS_EXACT):
        emit(cache, ev.Copied, sequence.id, 0, 0, 1, 1)


def test_a_wrong_list_of_freed_blocks_names_the_one_left_out():
    cache = make_cache()
    sequence = cache.admit(span(1, 8))
    with breaks(Rule.FREED_IS_EXACT, block=1):
        emit(cache, ev.Released, sequence.id, 0, ids([0, 1]), ids([0]))


def test_with_a_window_too_only_the_last_cached_block_is_taken_over():
    cache = make_cache(groups=[AttentionGroup(window=9)])
    sequence = start(cache, span(1, 8))
    with breaks(Rule.CHILDREN_FIRST):
        emit(cache, ev.LeafFreed, sequence.id, ids([0]))


def test_nothing_is_stored_below_a_block_that_was_given_up():
    cache = make_cache(3, groups=WINDOW)
    sequence = cache.admit(span(1, 8))
    run(cache, span(11, 14))
    emit(cache, ev.Released, sequence.id, 0, ids([0]), ids([0]))
    stored = (1, ids([1]), -1, UNSCOPED, packed(5, 8), (), 35, None, ids())
    with breaks(Rule.PARENT_FIRST):
        emit(cache, ev.Stored, sequence.id, *stored)


def test_a_child_cannot_come_back_before_its_parent():
    cache = make_cache(3, host_blocks=2)
    run(cache, span(1, 8))
    cache.release(cache.admit([9] * 12))
    (view,) = cache.snapshot().runs
    emit(cache, ev.Admitted, 9, UNSCOPED, packed(1, 9), (), 8, True)
    emit(cache, ev.Reused, 9, 0, ids(view.blocks), tier=Tier.HOST)
    with breaks(Rule.TIERS_ORDERED):
        emit(cache, ev.Moved, 9, 1, ids(view.blocks[1:]), ids([0]), UNSCOPED, packed(5, 8), ())


def test_an_offload_that_leaves_a_child_on_the_device_is_found_in_the_state():
    cache = make_cache(2, host_blocks=2)
    run(cache, span(1, 8))
    emit(cache, ev.Moved, None, 0, ids([0]), ids([2]), UNSCOPED, packed(1, 4), (), tier=Tier.HOST)
    with breaks(Rule.TIERS_ORDERED, block=1):
        check_state(cache._journal.model)


def test_a_partly_filled_parent_is_found_far_down_in_a_window_group():
    cache = make_cache(groups=WINDOW)
    run(cache, span(1, 10))
    (group,) = cache._journal.model.groups
    group.put(3, group.tree.add(group.positions(2), packed(1, 4), ()))
    group.enter(IDLE, 3)
    with breaks(Rule.PARENT_FIRST, block=3):
        check_state(cache._journal.model)


@pytest.mark.parametrize("chosen", [[0, 2, 4, 5], [7, 0, 1, 3, 4, 5], [0, 1, 2, 7, 5]])
def test_a_priority_may_name_scattered_blocks(chosen):
    cache = make_cache(tokens_per_block=1)
    run(cache, span(1, 6))
    run(cache, [8, 9])
    emit(cache, ev.Reprioritized, None, ids(chosen), 80, None)
    raised = [b for view in cache.snapshot().runs if view.priority == 80 for b in view.blocks]
    assert sorted(raised) == sorted(chosen)


def test_one_move_may_span_several_runs():
    cache = make_cache(3, host_blocks=2)
    run(cache, span(1, 12), retention=keep(80, start=8))
    moved = (1, ids([1, 2]), ids([3, 4]), UNSCOPED, packed(5, 12), ())
    emit(cache, ev.Moved, None, *moved, tier=Tier.HOST)
    assert [list(view.blocks) for view in cache.snapshot().runs] == [[0], [3], [4]]


def test_one_store_may_fill_a_position_and_add_another():
    cache, image = make_cache(groups=WINDOW), (Media(0, 2, b"cat"),)
    prompt = [*span(1, 4), *span(21, 24)]
    late = cache.admit(prompt, media=image)
    run(cache, span(1, 8), media=image)
    emit(cache, ev.Evicted, None, ids(cache.snapshot().runs[0].blocks[:1]))
    tokens = array("i", prompt).tobytes()
    emit(
        cache,
        ev.Stored,
        late.id,
        0,
        ids(late.block_ids),
        None,
        UNSCOPED,
        tokens,
        image,
        35,
        None,
        ids(),
    )
    assert cache.admit([*prompt, 0], media=image).num_reused_tokens == 8


def test_an_event_may_take_any_blank_block():
    cache = make_cache(4)
    sequence = cache.admit([1])
    emit(cache, ev.Allocated, sequence.id, 1, ids([3, 1]))
    assert cache.admit([2]).block_ids == [2]
    assert cache.num_available_blocks == 0
