"""Twenty-four faults that real KV caches had, each shrunk to a few operations."""

import gc

import numpy as np
import pytest

from kvstate import (
    AttentionGroup,
    InvalidSequence,
    InvalidTokens,
    Media,
    OutOfBlocks,
    PinBudgetExceeded,
    ReuseScope,
    RouterFeed,
)
from kvstate.model import Evicted, Tier
from kvstate.model.terms import block_list
from specs.driver.mirror import StrictRouter, full_blocks
from tests.helpers import kinds, make_cache, run, span
from tests.scenarios.world import World
from tests.unit.router.peers import events_of


def refused(world, tokens):
    before = world.cache.snapshot()
    assert not world.cache.can_admit(tokens)
    with pytest.raises(OutOfBlocks) as refusal:
        world.cache.admit(tokens)
    assert world.cache.snapshot() == before
    return refusal.value


def test_01_two_copies_of_one_block_one_evicted():
    world = World(8)
    a, b = world.admit(span(1, 8)), world.admit(span(1, 8))
    world.on(a, "commit")
    world.on(b, "commit")
    world.on(a, "release")
    world.start(span(101, 124))
    assert (world.lookup(span(1, 9)), world.removed) == (8, [])


def test_02_the_same_tokens_in_every_block():
    world = World(8)
    world.run([7] * 12 + [9])
    assert len(set(world.stored)) == 3
    assert list(world.router.live.values()) == [None, *world.stored[:2]]
    assert world.lookup([7, 7, 7, 7, 1, 2, 3, 4, 5]) == 4


def test_03_a_subscriber_that_starts_late():
    world = World(8)
    for tokens in (span(1, 9), span(21, 25), span(31, 35), span(41, 45)):
        world.run(tokens)
    feed, late = RouterFeed(world.cache), StrictRouter()
    late.read(feed.drain())
    world.run(span(1, 13))
    late.read(feed.drain())
    assert late.blocks() == full_blocks(world.cache.snapshot())
    assert (len(late.live), world.lookup(span(1, 13))) == (6, 12)


def test_04_an_adapter_name_equal_to_a_salt():
    world = World(8)
    world.run(span(1, 9), ReuseScope(lora="x"))
    world.run(span(1, 9), ReuseScope(lora="ab", salt="c"))
    scopes = [ReuseScope(salt="x"), ReuseScope("a", "bc"), ReuseScope(), ReuseScope(lora="x")]
    assert [world.lookup(span(1, 9), scope) for scope in scopes] == [0, 0, 0, 8]


def test_05_two_images_behind_the_same_placeholder_tokens():
    world, prompt = World(8), [1, 2, 3, 4, 0, 0, 0, 0, 5]
    p, q = Media(4, 8, bytes(32)), Media(4, 8, bytes(16) + b"\1" + bytes(15))
    world.run(prompt, media=[p])
    assert (world.lookup(prompt, media=[p]), world.lookup(prompt, media=[q])) == (8, 4)


def test_06_keys_that_collide():
    world = World(8)
    world.run([1, 23, 4, 5, 9])
    assert world.lookup([12, 3, 4, 5, 9]) == 0
    for token in (5 + 2**32, 5 + 2**61 - 1):
        for container in (list, np.array):
            with pytest.raises(InvalidTokens, match="token 3 is too large"):
                world.lookup(container([1, 23, 4, token, 9]))


def test_07_an_index_entry_that_outlives_its_block():
    world = World(3)
    world.run(span(1, 9))
    world.run(span(21, 32))
    assert (world.lookup(span(1, 9)), world.lookup(span(21, 33))) == (0, 12)
    assert sorted(world.removed) == sorted(world.stored[:2])
    for first in range(100, 200):
        world.run(span(first, first + 4))
    assert len(world.router.live) == world.cache.num_cached_blocks <= 3
    world.step("drain")  # which requires every index to be empty


def test_08_blocks_allocated_but_never_written():
    world = World(8)
    a = world.on(world.admit(span(1, 13)), "commit", num_tokens=6)
    assert world.lookup(span(1, 13)) == 4
    world.on(a, "release")
    assert (world.lookup(span(1, 13)), len(world.stored), world.available) == (4, 1, 8)


@pytest.mark.parametrize(("partial", "hit"), [(False, 4), (True, 7)])
def test_09_the_whole_prompt_is_cached(partial, hit):
    world = World(8, partial_reuse=partial)
    a, b = world.start(span(1, 8)), world.admit(span(1, 8))
    assert b.num_reused_tokens == hit
    assert not set(b.slots() // 4) & set(a.block_ids)
    world.on(b, "commit")
    world.on(a, "release")
    world.on(b, "release")
    assert world.available == 8


@pytest.mark.parametrize(("partial", "hit"), [(False, 4), (True, 7)])
def test_10_a_rejected_draft_sits_in_the_last_slot(partial, hit):
    world = World(8, partial_reuse=partial)
    a = world.start(span(1, 6))
    world.on(a, "extend", tokens=[7, 50, 51])
    assert world.held == 3
    world.on(a, "truncate", length=7)
    assert world.held == 2
    world.on(a, "commit")
    world.step("append", batch=[0], tokens=[8])
    world.on(a, "release")
    assert world.lookup(span(1, 9)) == world.lookup([*span(1, 7), 50, 51]) == hit
    assert len(world.stored) == 1


@pytest.mark.parametrize(("between", "hit"), [([], 8), ([span(21, 40)], 4)])
def test_11_a_preempted_request_meets_its_own_blocks(between, hit):
    world = World(6)
    a = world.start(span(1, 6))
    for token in (7, 8, 9):
        world.step("append", batch=[0], tokens=[token])
    world.on(a, "commit", num_tokens=8)
    world.on(a, "release")
    for tokens in between:
        world.run(tokens)
    resumed = world.admit(span(1, 9))
    assert (resumed.num_reused_tokens, len(resumed.block_ids)) == (hit, 3)


def test_12_abort_while_a_transfer_is_writing():
    world = World(4)
    a = world.admit(span(1, 8))
    world.on(a, "hold")
    world.on(a, "release")
    assert refused(world, span(21, 32)).available == 2
    world.step("release_hold", index=0)
    world.admit(span(21, 32))
    assert (world.lookup(span(1, 9)), world.stored) == (0, [])


def test_13_a_refused_admission_keeps_references():
    world = World(8)
    world.run(span(1, 9))
    r = world.admit(span(21, 40))
    for _ in range(100):
        refused(world, span(1, 24))
    assert (world.available, world.lookup(span(1, 9)), world.removed) == (3, 8, [])
    world.on(r, "release")
    assert len(world.admit(span(101, 132)).block_ids) == 8


def test_14_release_called_twice():
    world = World(4)
    a, b = world.start(span(1, 5)), world.admit([1, 2, 3, 4, 9])
    world.on(a, "release")
    with pytest.raises(InvalidSequence, match="was released"):
        world.cache.release(a)
    c = world.admit(span(21, 28))
    assert sorted(b.block_ids + c.block_ids) == [0, 1, 2, 3]
    refused(world, [41])


def test_15_matched_blocks_counted_as_free_too():
    world = World(4)
    world.run(span(1, 9))
    world.admit(span(21, 24))
    refusal = refused(world, span(1, 13))
    assert (world.available, refusal.needed, refusal.available) == (3, 2, 1)
    assert world.cache.can_admit(span(1, 12))
    assert world.admit(span(1, 12)).num_reused_tokens == 8


def test_16_a_chain_released_all_at_once():
    world = World(3)
    world.run(span(1, 12))
    world.admit(span(21, 23))
    assert (world.lookup(span(1, 13)), world.removed) == (8, [world.stored[2]])


@pytest.mark.parametrize(("full", "window", "hit"), [(3, 1, 8), (3, 2, 12), (2, 2, 0)])
def test_17_layer_groups_that_disagree_about_the_hit(full, window, hit):
    cache = make_cache(8, partial_reuse=False, groups=[AttentionGroup(), AttentionGroup(window=4)])
    run(cache, span(1, 13))
    journal = cache._journal
    with journal:  # the evictions that pressure would bring, chosen so as to reach each state
        for group, gone in enumerate([range(full, 3), {0, 1, 2} - {window}]):
            for block in gone:
                journal.emit(Evicted, None, "pressure", group, Tier.DEVICE, block_list([block]))
    assert cache.match(span(1, 13)) == cache.admit(span(1, 13)).num_reused_tokens == hit


def test_18_two_offloads_aimed_at_one_host_slot():
    hits = []
    for prompt in (span(1, 5), span(11, 15)):
        world = World(2, host_blocks=1)
        world.run(span(1, 4))
        world.run(span(11, 14))
        world.run(span(21, 28), store=False)
        assert len(world.router.live) == 1
        sequence = world.admit(prompt)
        hits.append(sequence.num_reused_tokens)
    assert hits == [0, 4]


def test_19_reset_while_a_request_is_running():
    world = World(8)
    world.run(span(1, 9))
    a = world.start(span(1, 13))
    world.step("clear")
    world.on(a, "extend", tokens=span(14, 17))
    world.on(a, "commit")
    assert world.lookup(span(1, 17)) == 0
    world.on(a, "release")
    assert (world.lookup(span(1, 17)), world.router.live, world.available) == (0, {}, 8)


def test_20_a_very_deep_tree():
    cache = make_cache(6000, tokens_per_block=1)
    feed, sequence = RouterFeed(cache), cache.admit(span(1, 5000))
    for length in span(1, 5000):
        cache.commit(sequence, length)
    cache.release(sequence)
    assert cache.match(span(1, 5001)) == cache.stats().groups[0].idle == 5000
    stored = [value for event in events_of(feed.drain())[1:] for value in event["block_hashes"]]
    cache.release(cache.admit(span(10_001, 16_000)))
    assert (cache.clear(), cache.clear()) == (0, 0)
    removed = [value for event in events_of(feed.drain()) for value in event["block_hashes"]]
    assert (len(set(stored)), removed) == (5000, stored[::-1])


def test_21_collector_pauses_on_a_full_pool():
    cache = make_cache(100_000, tokens_per_block=16, verify=False, partial_reuse=False)
    feed = RouterFeed(cache)

    def turn_over(turn):
        for prompt in np.arange(turn * 1_600_000, (turn + 1) * 1_600_000).reshape(-1, 256):
            run(cache, prompt)
            feed.drain()

    turn_over(0)
    gc.collect()
    tracked = len(gc.get_objects())
    gc.disable()
    try:
        for turn in (1, 2, 3):
            turn_over(turn)
        in_cycles = gc.collect()
    finally:
        gc.enable()
    assert in_cycles < 100  # of 18,750 evicted runs; other threads may leave a few objects
    assert len(gc.get_objects()) < tracked + 500


def test_22_beams_that_split_inside_a_block():
    def split(num_blocks):
        world = World(num_blocks)
        world.start(span(1, 6))
        world.step("reorder", batch=[0], parents=[0, 0, 0])
        world.step("append", batch=[0, 1, 2], tokens=[7, 8, 9])
        return world

    world = split(8)
    assert (kinds(world.history).count("Copied"), world.held) == (2, 4)
    world.step("release", sequence=0)
    assert world.held == 3
    world = split(3)
    assert (world.refused, world.held) == (True, 2)


def test_23_pins_fill_the_pool():
    world = World(4)
    world.step("pin_prompts", prompts=[span(1, 8)])
    with pytest.raises(PinBudgetExceeded):
        world.cache.pin_prompts([span(21, 28)], print)
    world.run(span(41, 45))

    world = World(4, pin_budget=1)
    world.step("pin_prompts", prompts=[span(1, 8), span(21, 28)])
    assert refused(world, span(41, 45)).holders == {f"pin {p.name!r}": 2 for p in world.cache.pins}
    world.step("unpin", index=0)
    world.run(span(41, 45))


def test_24_retries_inflate_the_hit_rate():
    world = World(4)
    world.run(span(1, 9))
    r = world.admit(span(21, 28))
    for _ in range(10):
        refused(world, span(1, 9))
    world.on(r, "release")
    world.admit(span(1, 9))
    stats = world.cache.stats()
    assert (stats.requests, stats.prompt_tokens, stats.reused_tokens) == (3, 26, 8)
    assert stats.refusals == 10
