"""Which priority each block gets, and for how long."""

import pytest

from kvstate import AttentionGroup, ConfigError, PriorityRange, Retention
from tests.helpers import Clock, keep, make_cache, record, run, span, start


def priorities(cache):
    return [view.priority for view in cache.snapshot().runs for _ in view.blocks]


@pytest.mark.parametrize(
    ("range_", "expected"),
    [
        ({"start": 0, "end": 5}, [80, 80, 35]),
        ({"start": 1, "end": 4}, [35, 35, 35]),
        ({"start": 4}, [35, 80, 80]),
        ({"start": 8, "end": 999}, [35, 35, 80]),
    ],
)
def test_a_block_takes_the_range_that_holds_its_first_token(range_, expected):
    cache = make_cache()
    run(cache, span(1, 12), retention=keep(80, **range_))
    assert priorities(cache) == expected


def test_decoded_blocks_have_their_own_priority():
    cache = make_cache()
    retention = Retention(ranges=[PriorityRange(priority=60)], decode_priority=5)
    sequence = start(cache, span(1, 6), retention=retention)
    cache.extend(sequence, span(7, 12))
    cache.commit(sequence)
    assert priorities(cache) == [60, 60, 5]


def test_reuse_overwrites_a_priority_only_when_it_names_one():
    cache = make_cache()
    run(cache, span(1, 8), retention=keep(80, duration=5))
    run(cache, span(1, 9), store=False)
    assert [(view.priority, view.duration) for view in cache.snapshot().runs] == [(80, None)]
    run(cache, span(1, 9), store=False, retention=keep(10, end=4))
    assert priorities(cache) == [10, 80]


@pytest.mark.parametrize("priority", [5, 80])
def test_a_duration_runs_from_each_release_and_ends_in_an_event(priority):
    clock = Clock()
    cache = make_cache(clock=clock)
    sequence = start(cache, span(1, 8), retention=keep(priority, duration=10))
    clock.now = 50
    cache.release(sequence)
    clock.now = 59
    events = record(cache)
    cache.expire()
    assert priorities(cache) == [priority] * 2
    clock.now = 60
    cache.admit([99])
    assert (events[0].kind, events[0].reason) == ("Reprioritized", "expire")
    assert priorities(cache) == [35, 35]


@pytest.mark.parametrize("window", [6, 9])
def test_in_a_window_group_a_priority_covers_the_blocks_that_its_hit_needs(window):
    cache = make_cache(8, groups=[AttentionGroup(window=window)])
    run(cache, span(1, 20), retention=keep(100, start=16))
    assert priorities(cache) == [35, 35, 35, 100, 100]
    for first in range(100, 200, 20):
        run(cache, span(first, first + 15))
    assert cache.match(span(1, 21)) == 20


def test_a_partly_filled_block_is_demoted_with_the_rest_of_its_prompt():
    cache = make_cache()
    run(cache, span(1, 10), retention=keep(100))
    run(cache, span(1, 10), retention=keep(0))
    assert priorities(cache) == [0, 0, 0]


def test_priorities_expire_when_every_token_has_a_duration():
    cache = make_cache(clock=(clock := Clock()))
    ranges = [PriorityRange(priority=80, duration=1)]
    run(cache, span(1, 4), retention=Retention(ranges=ranges, decode_duration=1))
    clock.now = 2
    cache.expire()
    assert priorities(cache) == [35]


@pytest.mark.parametrize("pushed_out", [0, 3], ids=["on the device", "on the host"])
def test_a_late_twin_sets_the_priorities_that_it_names_and_keeps_the_others(pushed_out):
    cache = make_cache(8, host_blocks=4)
    run(cache, span(1, 4), retention=keep(90))
    late = cache.admit(span(1, 16), retention=keep(70, start=4, end=8))
    run(cache, span(1, 16), retention=keep(50, start=4))
    cache.release(cache.admit([99] * 4 * (1 + pushed_out)))
    assert cache.stats().offloaded_blocks == pushed_out
    cache.commit(late)
    assert priorities(cache) == [90, 70, 50, 50]


@pytest.mark.parametrize("pushed_out", [0, 1], ids=["on the device", "on the host"])
def test_a_partly_filled_twin_gets_the_priority(pushed_out):
    cache = make_cache(5, host_blocks=1)
    late = cache.admit(span(1, 6), retention=keep(70, start=4))
    run(cache, span(1, 6))
    cache.release(cache.admit([99] * 4 * (1 + pushed_out)))
    assert cache.stats().offloaded_blocks == pushed_out
    cache.commit(late)
    assert priorities(cache) == [35, 70]


def test_a_range_takes_its_fields_in_order_too():
    named = PriorityRange(start=0, end=64, priority=80, duration=600)
    assert PriorityRange(0, 64, 80, 600) == PriorityRange(0, 64, duration=600, priority=80) == named
    with pytest.raises(ConfigError, match="each once"):
        PriorityRange(0, 64, 80, end=3)


def test_many_priorities_expire_a_few_at_a_time_and_none_is_honoured_late():
    clock = Clock()
    cache = make_cache(201, clock=clock)
    for number in range(200):
        run(cache, [number] * 4, retention=keep(80, 60))
    clock.now = 61
    run(cache, [500] * 4)
    assert sum(run.priority == 80 for run in cache.snapshot().runs) > 100
    assert cache.admit([199] * 5).num_reused_tokens == 4
    cache.admit([600] * 4 * 150)
    cache.expire()
    assert {run.priority for run in cache.snapshot().runs} == {35}
    assert cache.match([500] * 5) == 4
