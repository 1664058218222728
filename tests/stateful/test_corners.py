"""Corners that short random runs miss. Each case catches a fault that the other tests let pass."""

from itertools import product

import pytest
from msgspec.structs import replace

from kvstate import (
    AttentionGroup,
    Budget,
    CacheConfig,
    Media,
    PriorityRange,
    RecurrentGroup,
    Retention,
)
from kvstate.model import Copied, InvariantViolation, fold
from specs.driver import Driver
from tests.helpers import Clock, keep, kinds, make_cache, run, span


def driver_of(num_blocks, size=2, window=None, **settings):
    groups = [AttentionGroup(window=window)]
    config = CacheConfig(num_blocks=num_blocks, tokens_per_block=size, groups=groups, **settings)
    return Driver(config, light=True)


def serve(driver, tokens, **options):
    driver.step("admit", tokens=tokens, **options)
    driver.step("commit", sequence=len(driver.sequences) - 1)
    driver.step("release", sequence=len(driver.sequences) - 1)


@pytest.mark.parametrize(("window", "chunk"), list(product([4, 5, 6], [2, 3, 4])))
def test_a_chunked_prompt_completes_in_the_smallest_pool_that_reserves_it(window, chunk):
    tokens, options = span(1, 24), {"chunk_tokens": chunk, "reserve": Budget()}
    drivers = (driver_of(num_blocks, 3, window) for num_blocks in range(1, 9))
    driver = next(driver for driver in drivers if driver.cache.can_admit(tokens, **options))
    driver.step("admit", tokens=tokens, **options)
    for done in range(chunk, len(tokens), chunk):
        driver.step("commit", sequence=0)
        driver.step("extend", sequence=0, tokens=tokens[done : done + chunk])
        assert not driver.refused


def test_a_reservation_leaves_out_the_blocks_behind_the_window_of_its_hit():
    driver = driver_of(4, window=2)
    serve(driver, span(1, 8))
    assert driver.cache.can_admit(span(1, 14), reserve=Budget())  # the hit's last block, and 3


def test_a_pin_may_take_the_last_block_beside_a_reservation():
    driver = driver_of(3)
    serve(driver, [1, 2])
    driver.step("admit", tokens=[7, 8], reserve=Budget(2))
    driver.step("pin", tokens=[1, 2])
    assert [(s.kind, s.storing) for s in driver.cache.snapshot().sequences] == [
        ("request", True),
        ("pin", False),
    ]


def test_taking_over_a_block_behind_a_window_spares_the_blocks_below_it():
    driver = driver_of(3, window=2)
    serve(driver, span(1, 6))
    driver.step("pin", tokens=span(1, 6))
    driver.step("admit", tokens=[1, 9, 9])
    assert "LeafFreed" in [event.kind for event in driver.events]
    assert driver.cache.match(span(1, 7)) == 6


def test_a_branch_survives_when_the_blocks_above_and_beside_it_go():
    driver = driver_of(4, 1, window=2, pin_budget=1)
    for tokens in ([1, 2], [1, 4]):
        serve(driver, tokens)
        driver.step("pin", tokens=tokens)
    serve(driver, [7, 7])  # evicts [1]
    serve(driver, [1, 2, 3])
    driver.step("pin", tokens=[1, 2, 3])
    driver.step("unpin", index=0)
    serve(driver, [8, 8])  # evicts [1, 2]
    assert [driver.cache.match(tokens) for tokens in ([1, 2, 3, 0], [1, 4, 0], [1, 2, 0])] == [
        3,
        2,
        0,
    ]


def test_a_commit_replaces_host_copies_and_fills_positions_without_a_block():
    for host_blocks in (0, 4):
        driver = driver_of(7, 1, window=2, host_blocks=host_blocks)
        driver.step("admit", tokens=[1, 2, 3])
        serve(driver, [1, 2, 3])
        driver.step("admit", tokens=[7, 7, 7])
        driver.step("commit", sequence=0)
        stored = [event for event in driver.events if event.kind == "Stored"]
        assert [len(stored[0].blocks), len(stored[0].replaced)] == [2, 2 if host_blocks else 0]


@pytest.mark.parametrize("level", [0, 100])
def test_reuse_may_set_the_lowest_and_the_highest_priority(level):
    driver = driver_of(4)
    serve(driver, [1, 2])
    serve(driver, span(1, 4), retention=Retention(ranges=[PriorityRange(priority=level)]))
    assert [run.priority for run in driver.cache.snapshot().runs] == [level]


@pytest.mark.parametrize("num_tokens", [0, 2])
def test_the_model_refuses_a_copy_of_nothing_or_of_a_whole_block(num_tokens):
    driver = driver_of(4)
    driver.step("admit", tokens=[1])
    driver.step("fork", sequence=0)
    before = driver.model.copy()
    driver.step("append", batch=[0], tokens=[2])
    (copy,) = driver.events
    assert isinstance(copy, Copied)
    with pytest.raises(InvariantViolation, match="well-formed"):
        fold(before, replace(copy, num_tokens=num_tokens))


def test_the_age_of_an_evicted_block_counts_from_its_release():
    cache = make_cache(1, clock=(clock := Clock()))
    clock.now = 100.0
    run(cache, span(1, 4))
    clock.now = 107.0
    run(cache, span(5, 8))
    assert cache.stats().eviction_age_sum == 7.0


def by_block(*levels, size=1):
    """A priority for each block, which makes each level a run of its own."""
    ranges = [
        PriorityRange(start=i * size, end=(i + 1) * size, priority=p) for i, p in enumerate(levels)
    ]
    return Retention(ranges=ranges)


def push_out(driver, num_tokens):
    serve(driver, [9] * num_tokens, store=False)


def test_a_hit_brings_back_several_runs_below_a_device_block():
    driver = driver_of(4, 1, host_blocks=4)
    serve(driver, [1, 2, 3], retention=by_block(50, 60, 70))
    push_out(driver, 3)
    driver.step("admit", tokens=[1, 2, 3, 4])
    assert kinds(driver.events).count("Moved") == 2


def test_a_block_makes_way_when_onboarding_leaves_no_room_for_a_copy():
    driver = driver_of(2, window=3, host_blocks=4)
    serve(driver, span(1, 4), retention=by_block(40, 90, size=2))
    push_out(driver, 1)
    driver.step("admit", tokens=[1, 2, 3, 9])
    assert kinds(driver.events).count("Moved") == 2
    assert driver.cache.match(span(1, 5)) == 4


def test_a_shorter_beam_copies_the_cached_tail_that_it_alone_holds():
    driver = driver_of(4, 4)
    serve(driver, span(1, 4))
    driver.step("admit", tokens=span(1, 7))
    driver.step("fork", sequence=0)
    driver.step("truncate", sequence=1, length=6)
    driver.step("commit", sequence=0)
    driver.step("release", sequence=0)
    driver.step("append", batch=[0], tokens=[9])
    assert kinds(driver.events) == ["Copied"]


def test_the_smaller_of_two_full_groups_sets_the_hit():
    groups = [AttentionGroup(), AttentionGroup(num_blocks=5)]
    driver = Driver(CacheConfig(num_blocks=12, tokens_per_block=1, groups=groups), light=True)
    serve(driver, span(1, 4), retention=by_block(50, 60))
    push_out(driver, 4)
    driver.step("admit", tokens=span(1, 5))
    assert driver.events[0].num_reused_tokens == 1


def test_a_sequence_whose_duplicates_a_transfer_holds_stores_nothing_more():
    driver = driver_of(6, 1)
    driver.step("admit", tokens=[1, 2, 3])
    driver.step("hold", sequence=0)
    serve(driver, [1, 2])
    driver.step("commit", sequence=0)
    assert kinds(driver.events) == ["Detached"]


@pytest.mark.parametrize("length", [2, 3])
def test_a_beam_follows_its_parent_to_the_cached_twins(length):
    driver = driver_of(6, 1)
    serve(driver, [1])
    driver.step("admit", tokens=[1, 2, 3])
    driver.step("fork", sequence=0)
    driver.step("truncate", sequence=1, length=length)
    serve(driver, [1, 2, 3])
    driver.step("commit", sequence=0)
    parent, beam = driver.handles([0, 1])
    assert (kinds(driver.events), beam.block_ids) == (["Deduplicated"], parent.block_ids[:length])


def test_a_partly_filled_block_grows_while_a_beam_holds_it():
    driver = driver_of(4, 4)
    driver.step("admit", tokens=[1, 2, 3])
    driver.step("commit", sequence=0, num_tokens=1)
    driver.step("fork", sequence=0)
    driver.step("commit", sequence=0, num_tokens=2)
    assert kinds(driver.events) == ["LeafFreed", "Stored"]
    driver.step("drain")


def test_twins_with_one_image_leave_one_copy_and_plain_tokens_do_not_stand_for_it():
    driver, image = driver_of(6), (Media(0, 2, b"cat"),)
    serve(driver, [1, 2])
    driver.step("admit", tokens=[1, 2], media=image)
    assert driver.events[0].num_reused_tokens == 0
    serve(driver, [1, 2], media=image)
    driver.step("commit", sequence=0)
    assert kinds(driver.events) == ["Deduplicated"]


@pytest.mark.parametrize("longer_first", [False, True])
def test_of_two_equal_partial_hits_the_block_that_is_used_up_is_taken(longer_first):
    driver = driver_of(4, 4, window=2)
    if longer_first:  # its position stays when its block goes, so the shorter is stored beside it
        serve(driver, span(1, 8))
        push_out(driver, 12)
    serve(driver, [1, 2])
    driver.step("pin", tokens=[1, 2])
    (shorter,) = driver.pins[0].handle.block_ids
    serve(driver, span(1, 4))
    driver.step("admit", tokens=[1, 2, 7, 7])
    assert [e.blocks.tolist() for e in driver.events if e.kind == "Reused"] == [[shorter]]


def test_a_priority_expires_on_both_sides_of_an_offload():
    driver = driver_of(2, host_blocks=2)
    serve(driver, span(1, 4), retention=keep(80, duration=1))
    push_out(driver, 1)
    driver.step("tick")
    driver.step("expire")
    assert [run.priority for run in driver.cache.snapshot().runs] == [35, 35]


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("in_transfer", [False, True])
@pytest.mark.parametrize(("own", "other"), [(3, 3), (2, 3), (3, 4), (4, 4), (6, 5)])
def test_a_pinned_partial_block_stays_cached_when_it_grows_into_a_duplicate(
    own, other, in_transfer, window
):
    driver = driver_of(6, 4, window, pin_budget=1.0)
    driver.step("admit", tokens=span(1, own))
    driver.step("admit", tokens=span(1, other))
    driver.step("commit", sequence=0, num_tokens=1)
    driver.step("pin", tokens=[1])
    driver.step("commit", sequence=1)
    if in_transfer:
        driver.step("hold", sequence=0)
    driver.step("commit", sequence=0)
    for _ in range(2):
        driver.step("release", sequence=0)
    for first in (100, 200, 300):
        serve(driver, span(first + 1, first + 4 * driver.cache.num_available_blocks))
    assert driver.cache.match([1, 0]) == 1


def test_beams_do_not_share_the_slots_of_tokens_that_each_could_name_differently():
    driver = driver_of(4)
    driver.step("admit", tokens=[1], unnamed_tokens=1)
    driver.step("fork", sequence=0)
    assert driver.refused


def test_pinning_a_prompt_does_not_vouch_for_the_blocks_of_a_step_that_has_not_run():
    driver = driver_of(8)
    driver.step("admit", tokens=span(1, 4), late=True)
    driver.step("schedule", sequence=0)
    driver.step("pin_prompts", prompts=[span(1, 5)])
    driver.step("retract", sequence=0)
    assert driver.cache.match(span(1, 5)) == 0


def test_with_a_lookahead_a_prompt_too_short_to_cache_is_refused_before_it_is_computed():
    driver = driver_of(4, 4, kv_lookahead=1)
    driver.step("pin_prompts", prompts=[span(1, 4)])
    assert (driver.refused, driver.events) == (True, [])


def test_with_a_lookahead_the_last_kv_is_not_written_again_under_a_transfer():
    driver = driver_of(4, kv_lookahead=1)
    driver.step("admit", tokens=span(1, 4))
    driver.step("hold", sequence=0)
    driver.step("truncate", sequence=0, length=2)
    assert driver.refused
    driver.step("extend", sequence=0, tokens=[9])


@pytest.mark.parametrize("chunk", [None, 2])
def test_with_a_lookahead_a_reservation_covers_the_window_that_lags_behind(chunk):
    tokens, options = span(1, 8 if chunk else 2), {"chunk_tokens": chunk, "reserve": Budget(6)}
    drivers = (driver_of(num_blocks, 1, 3, kv_lookahead=2) for num_blocks in range(1, 20))
    driver = next(driver for driver in drivers if driver.cache.can_admit(tokens, **options))
    driver.step("admit", tokens=tokens, **options)
    while (done := driver.sequences[0].length) < len(tokens) + 6:
        driver.step("commit", sequence=0)
        driver.step("extend", sequence=0, tokens=tokens[done:][:chunk] or [0])
        assert not driver.refused
    assert chunk or driver.cache.blocks_needed(2, max_new_tokens=6) == (driver.config.num_blocks,)


def test_a_beam_that_skips_ahead_does_not_make_its_parent_a_follower():
    driver = driver_of(12, 1)
    driver.step("admit", tokens=span(1, 6), chunk_tokens=1)
    driver.step("commit", sequence=0)
    driver.step("admit", tokens=span(1, 2))
    driver.step("schedule", sequence=1)
    driver.step("skip_ahead", sequence=0)
    driver.step("fork", sequence=0)
    driver.step("admit", tokens=span(1, 4))
    driver.step("schedule", sequence=3)
    driver.step("skip_ahead", sequence=2)
    driver.step("retract", sequence=3)
    assert [shadow.length for shadow in driver.sequences] == [2, 2, 4]


@pytest.mark.parametrize("sharer", ["fork", "hold", "pin"])
def test_a_stable_table_is_not_cut_within_a_cached_block_where_others_have_later_tokens(sharer):
    driver = driver_of(4, stable_tables=True)
    driver.step("admit", tokens=[1, 2])
    driver.step("commit", sequence=0, num_tokens=1)
    driver.step(sharer, **({"tokens": [1]} if sharer == "pin" else {"sequence": 0}))
    driver.step("truncate", sequence=0, length=1)
    assert driver.refused == (sharer != "pin")
    driver.step("append", batch=[0], tokens=[9])


def test_a_load_is_refused_if_a_beam_shares_any_block_of_its_gap():
    driver = driver_of(5, window=2)
    driver.step("admit", tokens=span(1, 6))
    driver.step("fork", sequence=0)
    driver.step("commit", sequence=0, num_tokens=5)
    driver.step("load", sequence=1, num_tokens=6)
    assert driver.refused


def test_a_hold_is_refused_if_it_would_anchor_a_chunk_that_its_reservation_needs():
    states = RecurrentGroup(shapes=((2, 2), (8, 4)), dtypes=("float32",), alignment=3)
    groups = [AttentionGroup(bytes_per_token=16), states]  # a chunk has 3 blocks, or 1 state
    config = CacheConfig(
        tokens_per_block=3, groups=groups, memory_bytes=8 * 144, partial_reuse=False
    )
    driver = Driver(config, light=True)
    driver.step("admit", tokens=span(1, 7))
    driver.step("commit", sequence=0)
    driver.step("fork", sequence=0)
    driver.step("admit", tokens=[1, 2, 3, 9, 9, 9], reserve=Budget(2, draft_tokens=1))
    driver.step("extend", sequence=1, tokens=[0])
    driver.step("commit_all", batch=[0, 1, 2])
    driver.step("hold", sequence=2)
    assert driver.refused


def test_a_hit_does_not_make_a_chunk_with_unnamed_tokens_too_large_for_a_window():
    driver = driver_of(4, window=2)
    serve(driver, [1, 2, 3])
    driver.step("admit", tokens=span(1, 8), chunk_tokens=4, unnamed_tokens=2)
    assert not driver.refused
    assert driver.sequences[0].num_reused == 3


def stall_a_leaf(driver):
    """The first sequence fills its cached leaf while the second has only scheduled that block."""
    driver.step("admit", tokens=span(1, 5), chunk_tokens=1)
    driver.step("admit", tokens=span(1, 5))
    driver.step("schedule", sequence=1)
    driver.step("commit", sequence=0)
    driver.step("extend", sequence=0, tokens=[2])
    driver.step("commit", sequence=0)


def test_a_sequence_does_not_skip_ahead_from_a_leaf_that_is_cached_only_in_part():
    stall_a_leaf(driver := driver_of(8))
    driver.step("commit", sequence=1)
    driver.step("skip_ahead", sequence=0)
    assert driver.refused


def test_no_state_is_saved_after_a_leaf_that_is_cached_only_in_part():
    groups = [AttentionGroup(), RecurrentGroup(shapes=((4,),), dtypes=("float32",), num_blocks=5)]
    driver = Driver(CacheConfig(num_blocks=8, tokens_per_block=2, groups=groups), light=True)
    stall_a_leaf(driver)
    driver.step("release", sequence=0)
    assert "Checkpointed" not in kinds(driver.events)


def test_a_release_stores_a_stalled_leaf_whole_once_nothing_is_in_its_way():
    stall_a_leaf(driver := driver_of(8))
    driver.step("retract", sequence=1)
    driver.step("release", sequence=0)
    assert driver.cache.match([1, 2, 9]) == 2
