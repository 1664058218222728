"""`expect`: what waiting requests want is evicted last."""

import gc
import tracemalloc
import weakref

import pytest

from kvstate import (
    AttentionGroup,
    CacheClosed,
    CacheConfig,
    InvalidArgument,
    InvalidTokens,
    KVCacheManager,
    Media,
    RecurrentGroup,
    ReuseScope,
)
from kvstate.planning.line import PATIENCE
from specs.driver.rig import ParentOfOldest
from tests.helpers import keep, kinds, make_cache, num_held, record, run, span, start

A, B, C = span(100, 108), span(200, 208), span(300, 308)  # two whole blocks, and a token
POLICIES = [{"policy": "lru"}, {"policy": "adaptive"}, {"factory": lambda *_: ParentOfOldest()}]
STATE = RecurrentGroup(shapes=[(16,)], dtypes=["float32"])


def flood(cache, count=12, length=8, first=1000):
    for index in range(count):
        run(cache, span(first + 100 * index, first + 100 * index + length - 1))


def prefill(cache, tokens, **options):
    sequence = cache.admit(tokens, **options)
    for stop in (*sequence.checkpoints, None):
        cache.commit(sequence, stop)
    cache.release(sequence)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_wanted_prefix_outlives_a_flood_until_it_is_admitted(policy):
    cache = make_cache(**policy)
    run(cache, A)
    waiting = cache.expect([*A, 7])
    flood(cache)
    sequence = start(cache, waiting)
    assert (sequence.num_reused_tokens, waiting.is_waiting) == (9, False)
    cache.release(sequence)
    flood(cache)
    assert cache.match(A) == 0
    cache.close()


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("shared", "num_kept"), [(8, 2), (10, 3), (2, 1)])
def test_only_the_wanted_part_of_a_run_stays(policy, shared, num_kept):
    cache = make_cache(**policy)
    run(cache, span(1, 20))
    waiting = cache.expect([*span(1, shared), 77, 78])
    flood(cache)
    assert (waiting.num_tokens, cache.match(span(1, 20))) == (shared, 4 * num_kept)


def test_blocks_that_are_cached_after_the_call_stay_too():
    cache = make_cache()
    flood(cache)
    waiting = cache.expect([*A, 7])
    run(cache, A)
    flood(cache)
    assert waiting.num_tokens == 9


@pytest.mark.parametrize(("ranks", "left"), [((0, 0, 0), (8, 4, 0)), ((1, 0, -1), (0, 4, 8))])
def test_when_all_is_wanted_the_furthest_back_goes_first(ranks, left):
    cache = make_cache(6)
    for prompt in (A, B, C):
        run(cache, prompt[:8])
    queue = [cache.expect(prompt, rank=rank) for prompt, rank in zip((A, B, C), ranks)]
    start(cache, span(1, 12))
    assert tuple(waiting.num_tokens for waiting in queue) == left


def test_a_run_is_given_up_only_as_far_as_the_later_request_wants_it():
    cache = make_cache(6)
    run(cache, span(1, 16))
    run(cache, B[:8])
    queue = [cache.expect(prompt) for prompt in ([*span(1, 8), 0], B, span(1, 17))]
    start(cache, span(50, 61))
    assert [waiting.num_tokens for waiting in queue] == [8, 4, 8]


def test_being_wanted_counts_for_more_than_a_priority():
    cache = make_cache(4)
    run(cache, A[:8], retention=keep(0))
    run(cache, B[:8], retention=keep(100))
    waiting = cache.expect(A)
    run(cache, C[:8])
    assert (waiting.num_tokens, cache.match(B)) == (8, 0)


@pytest.mark.parametrize(
    ("scope", "digest", "limit", "kept"),
    [("s", b"p", None, 8), ("other", b"p", None, 0), ("s", b"q", None, 4), ("s", b"p", 4, 4)],
)
def test_only_what_the_request_could_hit_is_wanted(scope, digest, limit, kept):
    cache, own = make_cache(), {"scope": ReuseScope(salt="s"), "media": [Media(5, 7, b"p")]}
    run(cache, A, **own)
    asked = {"media": [Media(5, 7, digest)], "max_reuse": limit}
    waiting = cache.expect(A, ReuseScope(salt=scope), **asked)
    flood(cache)
    assert (cache.match(A, **own), waiting.is_waiting) == (kept, True)


def test_of_a_window_only_the_blocks_where_the_hit_ends_stay():
    cache = make_cache(12, groups=[AttentionGroup(), AttentionGroup(window=5)])
    run(cache, span(1, 32))
    waiting = cache.expect([*span(1, 20), 0])
    flood(cache)
    windows = [r for r in cache.snapshot().runs if r.group and r.blocks and r.start > 1]
    assert (waiting.num_tokens, [(r.start, len(r.blocks)) for r in windows]) == (20, [(4, 1)])
    assert cache.match(span(1, 17)) == 0


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
@pytest.mark.parametrize("size", [{"memory_bytes": 64 * 24}, {"num_blocks": 12}])
def test_of_the_states_only_the_one_where_the_hit_ends_stays(policy, size):
    groups = [AttentionGroup(bytes_per_token=16), STATE]
    cache = KVCacheManager(CacheConfig(tokens_per_block=4, groups=groups, policy=policy, **size))
    prefill(cache, span(1, 23), boundaries=[8, 16])
    waiting = cache.expect([*span(1, 18), 0])
    assert waiting.num_tokens == 16
    for index in range(1, 60):
        prefill(cache, span(100 * index, 100 * index + 6))
    assert (waiting.num_tokens, cache.match(span(1, 24))) == (16, 16)
    assert policy == "adaptive" or cache.match(span(1, 12)) == 0


def test_it_holds_no_block_and_changes_no_answer():
    cache = make_cache()
    run(cache, span(1, 32))
    before, events = cache.snapshot(), record(cache)
    waiting = cache.expect(span(1, 32))
    assert (cache.snapshot(), events, cache.available_tokens()) == (before, [], 32)
    start(cache, span(51, 82))
    assert waiting.num_tokens == 0


@pytest.mark.parametrize("ending", ["cancel", "drop", "admit the tokens", "lapse"])
def test_a_hint_ends(ending):
    cache = make_cache(verify=False)
    run(cache, A)
    waiting = cache.expect(A)
    flood(cache)
    assert (cache.match(A), cache.stats().waiting_requests) == (8, 1)
    if ending == "cancel":
        waiting.cancel()
        waiting.cancel()
    elif ending == "drop":
        del waiting
    elif ending == "lapse":
        flood(cache, 2 * PATIENCE, length=1)
    else:
        run(cache, A)
    assert cache.stats().waiting_requests == 0
    flood(cache)
    assert cache.match(A) == 0


def test_a_refused_request_keeps_its_place_and_an_ended_handle_can_still_be_admitted():
    cache = make_cache(3)
    running, waiting, twin = start(cache, B), cache.expect(A), cache.expect(A)
    assert not cache.can_admit(waiting)
    with pytest.raises(Exception, match="needs 3 blocks"):
        cache.admit(waiting)
    assert waiting.is_waiting
    cache.release(running)
    waiting.cancel()
    assert (cache.admit(waiting).tokens, twin.is_waiting) == (A, True)


def test_hints_that_nobody_consumes_leak_nothing():
    cache, system = make_cache(verify=False), span(1, 500)
    kept = cache.expect(system)
    tracemalloc.start()
    for index in range(1000):
        cache.expect([*system[: index % 500], 1000 + index] * 2, ReuseScope(salt=str(index % 3)))
        cache.expect([*system[: index % 500], 1000 + index])
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (size < 30_000, cache.stats().waiting_requests) == (True, 1)
    cache.close()
    assert not kept.is_waiting
    gone = weakref.ref(cache)
    del cache
    gc.collect()
    assert gone() is None


def test_wanted_blocks_come_back_from_the_host_when_there_is_room():
    cache = make_cache(6, host_blocks=16)
    for prompt in (A, B, C):
        run(cache, prompt[:8])
    running = start(cache, span(1, 24))
    first, second, third = queue = [cache.expect(prompt) for prompt in (A, B, C)]
    assert [waiting.num_host_tokens for waiting in queue] == [8, 8, 8]
    cache.release(running)
    assert [waiting.num_host_tokens for waiting in queue] == [0, 0, 8]
    assert (num_held(cache), cache.pins, cache.stats().requests) == (0, (), 4)
    events = record(cache)
    sequence = cache.admit(first)
    assert "Moved" not in kinds(events[:2])
    cache.release(sequence)
    assert (second.num_host_tokens, third.num_host_tokens, third.num_tokens) == (0, 0, 8)


def test_the_host_keeps_wanted_blocks_whatever_their_priority():
    cache = make_cache(4, host_blocks=2)
    run(cache, A[:8], retention=keep(0))
    blocker, waiting = cache.expect(span(1, 99)), cache.expect(A)  # so that nothing comes back
    flood(cache, length=16)
    assert (waiting.num_host_tokens, blocker.num_tokens) == (8, 0)


def test_mistakes_are_refused():
    cache = make_cache()
    with pytest.raises(InvalidTokens, match="at least one token"):
        cache.expect([])
    for rank in (0.5, 1 << 64):  # a log could not carry that
        with pytest.raises(InvalidArgument, match="rank must be an integer"):
            cache.expect(A, rank=rank)
    for call in (cache.expect, cache.admit):
        with pytest.raises(InvalidArgument, match="another cache"):
            call(make_cache().expect(A))
    cache.close()
    with pytest.raises(CacheClosed):
        cache.expect(A)
