"""`expect` brings a waiting request's KV back from a store."""

import pytest

from kvstate import OutOfBlocks, ReuseScope
from tests.unit.gpu.support import run
from tests.unit.stores.support import PROMPT, attach, publish


@pytest.mark.parametrize("by_handle", [True, False])
def test_an_expected_request_hits_what_another_cache_saved(tmp_path, by_handle):
    publish(tmp_path, PROMPT)
    cache, _ = attach(tmp_path)
    with cache:
        waiting = cache.expect([*PROMPT, 7])
        hit = cache.admit(waiting).num_reused_tokens if by_handle else run(cache, [*PROMPT, 7])
        assert (hit, waiting.is_waiting, cache.stats().requests) == (len(PROMPT), False, 1)


def test_it_is_read_once_there_is_room_and_cached_before_its_admission(tmp_path):
    publish(tmp_path, PROMPT)
    cache, _ = attach(tmp_path)
    with cache:
        running = cache.admit([9] * cache.available_tokens())
        waiting, before = cache.expect([*PROMPT, 7]), cache.snapshot()
        with pytest.raises(OutOfBlocks):
            cache.admit(waiting)
        assert (cache.snapshot(), waiting.is_ready) == (before, True)
        cache.release(running)
        while not waiting.is_ready:
            pass
        run(cache, [5])
        assert (waiting.num_tokens, waiting.is_waiting) == (len(PROMPT), True)


def test_a_floor_that_protects_nothing_yet_does_not_stand_in_the_way(tmp_path):
    publish(tmp_path, PROMPT)
    cache, _ = attach(tmp_path)
    with cache:
        cache.set_quota("absent", floor_tokens=cache.available_tokens())
        assert cache.admit(cache.expect([*PROMPT, 7])).num_reused_tokens == len(PROMPT)


def test_a_cancelled_request_or_a_limit_loads_nothing(tmp_path):
    publish(tmp_path, PROMPT, scope=(scope := ReuseScope(salt="s")))
    cache, store = attach(tmp_path)
    with cache:
        cache.set_quota("s", max_held_tokens=4)
        assert store.prefetch(PROMPT, scope).finish() == 0
        cache.expect(PROMPT, scope).cancel()
        cache.set_quota("s")
        run(cache, [5])
        assert cache.match(PROMPT, scope) == 0
