import subprocess
import sys
import tracemalloc

import pytest
from msgspec import msgpack

from kvstate import AttentionGroup, CacheClosed, InvalidArgument, Media, ReuseScope
from kvstate.router import RouterFeed
from kvstate.router.publish import feed as feed_module
from kvstate.router.wire.encoding import EventEncoder
from specs.driver.mirror import StrictRouter, full_blocks
from specs.workload import Workload
from tests.helpers import make_cache, run, span
from tests.unit.router.peers import events_of


@pytest.mark.parametrize("seed", range(12))
def test_a_feed_that_lags_or_starts_late_still_leads_to_the_cached_full_blocks(seed):
    workload = Workload(seed, light=True)
    cache, lagger, newcomer = workload.driver.cache, StrictRouter(), StrictRouter()
    lagging = RouterFeed(cache, max_backlog_bytes=400)
    for _ in range(12):
        workload.run(5)
        late = RouterFeed(cache)
        newcomer.read(late.drain())
        late.close()
        lagger.read(lagging.drain())
        assert newcomer.blocks() == lagger.blocks() == full_blocks(cache.snapshot())
    cache.close()
    lagger.read(lagging.drain())
    assert lagger.live == {}


@pytest.mark.parametrize("seed", range(12))
def test_a_feed_that_spreads_its_work_ends_exact(seed, monkeypatch):
    monkeypatch.setattr(feed_module, "_WORK_PER_DRAIN", 1)
    monkeypatch.setattr(feed_module, "_SPREAD_BATCH_BYTES", 200)
    workload, router = Workload(seed, light=True), StrictRouter()
    for limit in (None, 600) * 3:
        workload.run(8)
        feed = RouterFeed(workload.driver.cache, spread=True, max_backlog_bytes=limit)
        for _ in range(4):
            router.read(feed.drain())
            workload.run(1)
        while router.read(feed.drain()):
            pass
        assert router.blocks() == full_blocks(workload.driver.cache.snapshot())
        feed.close()


@pytest.mark.parametrize(("num_blocks", "is_whole"), [(1 << 19, True), (1 + (1 << 19), False)])
def test_only_a_large_pool_takes_several_drains_and_serving_helps(num_blocks, is_whole):
    cache, router = make_cache(num_blocks, verify=False), StrictRouter()
    for number in range(100):
        run(cache, [number] * 4)
    feed = RouterFeed(cache)
    router.read(feed.drain())
    assert (len(router.live) == 100) == is_whole
    for number in range(100, 200):
        run(cache, [number] * 4)
    router.read(feed.drain())
    assert (router.blocks(), feed.drain()) == (full_blocks(cache.snapshot()), None)


def test_a_drain_that_is_interrupted_starts_over(monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    cache, router = make_cache(), StrictRouter()
    run(cache, span(1, 8))
    feed = RouterFeed(cache, spread=True)
    monkeypatch.setattr(EventEncoder, "stored", interrupt)
    with pytest.raises(KeyboardInterrupt):
        feed.drain()
    router.read(feed.drain())
    assert router.blocks() == full_blocks(cache.snapshot())


def test_a_batch_has_vllms_fields_and_only_full_blocks():
    cache = make_cache()
    feed = RouterFeed(cache, rank=3)
    assert events_of(feed.drain()) == [{"type": "AllBlocksCleared"}]
    run(cache, span(1, 9), ReuseScope(lora="adapter", salt="tenant"))
    time, [event], rank = msgpack.decode(feed.drain())
    assert (type(time), rank, len(event.pop("block_hashes"))) == (float, 3, 2)
    assert event == {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": span(1, 8),
        "block_size": 4,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": "adapter",
        "cache_salt": "tenant",
        "extra_keys": [["tenant"], None],
    }
    assert feed.drain() is None


def test_array_events_list_the_fields_in_vllms_order():
    cache = make_cache(groups=[AttentionGroup(window=64)])
    feed = RouterFeed(cache, shape="array")
    run(cache, span(1, 4), ReuseScope(lora="adapter"))
    cache.clear()
    _, stored, removed = events_of(feed.drain())
    hashes, group = stored[1], [0, "sliding_window", 64]
    assert stored == [
        "BlockStored",
        hashes,
        None,
        span(1, 4),
        4,
        None,
        "GPU",
        "adapter",
        None,
        *group,
    ]
    assert removed == ["BlockRemoved", hashes, "GPU", *group]


def test_long_runs_keep_their_tokens_and_leave_children_first():
    cache = make_cache(5000, tokens_per_block=16)
    feed, tokens = RouterFeed(cache), [0, 127, 128, 65_536, 2**31 - 1] * 14_001
    run(cache, tokens)
    cache.clear()
    _, stored, removed = events_of(feed.drain())
    assert stored["token_ids"] == tokens[:70_000]
    assert removed["block_hashes"] == stored["block_hashes"][::-1]


def test_an_offload_is_stored_on_the_host_before_it_is_removed_from_the_device():
    cache = make_cache(2, host_blocks=4)
    feed = RouterFeed(cache)
    run(cache, span(1, 8))
    first, second = events_of(feed.drain())[1]["block_hashes"]
    cache.admit(span(21, 24))
    stored, removed = events_of(feed.drain())
    assert (stored["medium"], stored["block_hashes"]) == ("CPU", [second])
    assert (stored["parent_block_hash"], stored["token_ids"]) == (first, span(5, 8))
    assert removed == {"type": "BlockRemoved", "block_hashes": [second], "medium": "GPU"}


def test_every_block_of_an_image_names_it_however_it_was_committed():
    cache = make_cache()
    feed = RouterFeed(cache)
    sequence = cache.admit([1, 2, *[0] * 8, *span(3, 8)], media=[Media(2, 10, b"\xab")])
    for length in (4, 8, 16):
        cache.commit(sequence, length)
    keys = [event.get("extra_keys") for event in events_of(feed.drain())[1:]]
    assert keys == [[[["ab", 2]]], [[["ab", -2]]], [[["ab", -6]], None]]


def test_an_undrained_feed_stays_small_and_then_starts_over():
    cache = make_cache(64, tokens_per_block=64, verify=False)
    feed, router = RouterFeed(cache, max_backlog_bytes=100_000), StrictRouter()
    tracemalloc.start()
    for number in range(150):  # 3 MB of events
        run(cache, [number] * 4000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
    router.read(feed.drain())
    assert (router.num_clears, router.blocks()) == (1, full_blocks(cache.snapshot()))


def test_an_earlier_sink_may_drain():
    cache, router = make_cache(200), StrictRouter()
    cache.subscribe(lambda events: router.read(feed.drain()))
    feed = RouterFeed(cache, max_backlog_bytes=1000)
    sequence = cache.admit(span(1, 600))
    cache.commit(sequence, 596)  # overflows
    cache.commit(sequence)  # is in the snapshot before the feed hears of it
    assert feed.drain() is None
    assert (router.num_clears, router.blocks()) == (2, full_blocks(cache.snapshot()))
    cache.close()


def test_a_closed_feed_keeps_what_it_had_and_hears_no_more():
    cache = make_cache()
    feed = RouterFeed(cache)
    run(cache, span(1, 4))
    feed.close()
    run(cache, span(5, 8))
    assert [event["token_ids"] for event in events_of(feed.drain())[1:]] == [span(1, 4)]


@pytest.mark.parametrize(
    "options",
    [{"shape": "list"}, {"rank": -1}, {"rank": True}, {"max_backlog_bytes": 0}, {"spread": "yes"}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        RouterFeed(make_cache(), **options)


def test_a_feed_needs_an_open_cache():
    with pytest.raises(InvalidArgument, match="KVCacheManager"):
        RouterFeed("cache")
    cache = make_cache()
    cache.close()
    with pytest.raises(CacheClosed):
        RouterFeed(cache)


def test_the_feed_needs_neither_zmq_nor_torch():
    program = "import sys, kvstate.router; sys.exit('zmq' in sys.modules or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
