import random
from itertools import islice

import pytest

from kvstate import CacheConfig, KVCacheManager
from kvstate.router import Mirror, RouterFeed
from tests.helpers import record, run, span
from tests.hybrid_traffic import ARENA, FIXED, NEW_KINDS, requests, traffic
from tests.unit.router.peers import events_of


@pytest.mark.parametrize("config", [ARENA, FIXED], ids=["arena", "fixed"])
def test_a_mirror_predicts_the_hits_of_a_cache_with_states(config):
    cache = KVCacheManager(CacheConfig(**dict(config) | {"partial_reuse": False}))
    feed, events, prompts = RouterFeed(cache), record(cache), requests(random.Random(0))
    num_hits = 0
    with Mirror() as mirror:
        mirror.add("steady")
        mirror.add("late")
        for _ in traffic(cache, 0, 200 if config is ARENA else 100):
            if batch := feed.drain():
                mirror.apply("steady", batch)
            late = RouterFeed(cache)
            mirror.apply("late", late.drain())
            late.close()
            for prompt in islice(prompts, 3):
                hit = cache.match(**prompt | {"tokens": [*prompt["tokens"], 9]})
                assert set(mirror.overlap(**prompt).values()) == {(hit, True)}
                num_hits += hit > 0
    assert num_hits > 50
    assert config is FIXED or {event.kind for event in events} >= NEW_KINDS


def test_a_state_is_announced_as_its_last_block_and_one_inside_a_block_is_not():
    cache = KVCacheManager(ARENA)
    feed = RouterFeed(cache)
    run(cache, span(1, 8))
    run(cache, span(11, 16))
    _, full, *others = events_of(feed.drain())
    [state] = [event for event in others if event["group_idx"] == 2]
    assert state["kv_cache_spec_kind"] == "mamba"
    assert [state["parent_block_hash"], *state["block_hashes"]] == full["block_hashes"]
    assert (state["token_ids"], state["block_size"]) == (span(5, 8), 4)
    assert cache.match(span(11, 17)) == 6


def test_routers_hear_nothing_of_blocks_that_move_within_a_tier():
    cache = KVCacheManager(ARENA)
    run(cache, range(40))
    run(cache, span(101, 108))
    cache.release_subtree(range(4))
    feed, events = RouterFeed(cache), record(cache)
    stored = events_of(feed.drain())[1:]
    cache.resize(4000)
    assert "Relocated" in {event.kind for event in events}
    assert feed.drain() is None
    cache.clear()
    assert blocks_in(events_of(feed.drain())) == blocks_in(stored)


def blocks_in(events):
    return sorted((e["group_idx"], block) for e in events for block in e["block_hashes"])
