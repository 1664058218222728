import pytest

from kvstate import AttentionGroup, PluginError, PriorityRange, Retention
from kvstate.model import Tier
from kvstate.policies.lru import LeastRecentlyUsed
from tests.helpers import Clock, kinds, make_cache, record, run, span, start


def keep(priority, duration=None, **range_):
    return Retention(ranges=[PriorityRange(priority=priority, duration=duration, **range_)])


def priorities(cache):
    return [view.priority for view in cache.snapshot().runs for _ in view.blocks]


def test_blank_blocks_go_first_then_the_least_recently_used():
    cache = make_cache(5)
    run(cache, span(1, 8))
    run(cache, span(11, 18))
    run(cache, [*span(1, 8), 9], store=False)
    assert cache.num_cached_blocks == 4
    cache.match(span(11, 19))  # looking is not using
    cache.admit(span(21, 28))
    assert (cache.match(span(1, 9)), cache.match(span(11, 19))) == (8, 4)


class Interior(LeastRecentlyUsed):
    def victim(self):
        return super().victim().parent


def test_a_policy_that_names_an_interior_run_releases_its_subtree():
    cache = make_cache(3, factory=lambda group, size: Interior())
    run(cache, span(1, 8))
    run(cache, [*span(1, 4), *span(15, 18)])
    events = record(cache)
    cache.admit([50])
    assert kinds(events) == ["Admitted", "SubtreeReleased", "Allocated"]
    assert sorted(events[1].blocks) == [0, 1, 2]


class Raising(LeastRecentlyUsed):
    def offer(self, run):
        raise KeyError("broken")


@pytest.mark.parametrize("policy", [Interior, Raising])
def test_a_faulty_policy_gives_way_to_lru_and_is_reported(policy):
    cache = make_cache(2, factory=lambda group, size: policy())
    run(cache, span(1, 8))
    start(cache, span(11, 14))  # Interior names the root here
    assert cache.match(span(1, 9)) == 4
    with pytest.raises(PluginError, match=policy.__name__):
        cache.close()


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


def test_the_lowest_priority_goes_first_but_never_before_a_descendant():
    cache = make_cache(4)
    low_head = [PriorityRange(end=4, priority=0), PriorityRange(start=4, priority=90)]
    run(cache, span(1, 8), retention=Retention(ranges=low_head))
    for first in range(100, 200, 10):
        run(cache, span(first, first + 7))
    assert cache.match(span(1, 9)) == 8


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


def test_a_leaf_of_high_priority_is_copied_rather_than_taken_over():
    cache = make_cache()
    run(cache, span(1, 8), retention=keep(90))
    assert cache.admit([*span(1, 5), 50]).num_reused_tokens == 5
    assert cache.match(span(1, 9)) == 8


def test_evicted_blocks_move_to_the_host_and_come_back():
    cache = make_cache(3, host_blocks=8)
    run(cache, span(1, 8))
    run(cache, span(11, 22))
    assert [view.tier for view in cache.snapshot().runs] == [Tier.HOST, Tier.DEVICE]
    sequence = cache.admit(span(1, 9))
    assert sequence.num_reused_tokens == 8
    assert sorted(sequence.block_ids) == [0, 1, 2]
    stats = cache.stats()
    assert (stats.offloaded_blocks, stats.onboarded_blocks, stats.evicted_blocks) == (5, 2, 0)


@pytest.mark.parametrize(("priority", "hit"), [(29, 0), (30, 8)])
def test_only_priorities_at_the_threshold_are_offloaded(priority, hit):
    cache = make_cache(2, host_blocks=8)
    run(cache, span(1, 8), retention=keep(priority))
    run(cache, span(11, 18))
    assert cache.match(span(1, 9)) == hit


def test_the_host_keeps_a_higher_priority_against_a_lower_one():
    cache = make_cache(2, host_blocks=2)
    run(cache, span(1, 8), retention=keep(90))
    run(cache, span(11, 18))
    run(cache, span(21, 28))
    assert (cache.match(span(1, 9)), cache.match(span(11, 19))) == (8, 0)


def test_stats_count_evictions_by_age():
    clock = Clock()
    cache = make_cache(3, clock=clock)
    run(cache, span(1, 12))
    clock.now = 30
    cache.admit(span(21, 28))
    stats = cache.stats()
    assert (stats.evicted_blocks, stats.eviction_age_sum, stats.eviction_ages[60]) == (2, 60, 2)
    (group,) = stats.groups
    assert (group.blank, group.private, group.active, group.idle) == (0, 2, 0, 1)


def test_in_a_window_group_a_priority_covers_the_blocks_that_its_hit_needs():
    cache = make_cache(8, groups=[AttentionGroup(window=9)])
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


def test_a_prompt_offloaded_block_by_block_comes_back_in_one_move():
    cache = make_cache(51, host_blocks=200)
    run(cache, span(1, 200))
    decoding = start(cache, [0], store=False)
    for _ in range(203):
        cache.append([decoding], [0])
    cache.release(decoding)
    events = record(cache)
    assert cache.admit(span(1, 201)).num_reused_tokens == 200
    assert kinds(events) == ["Admitted", "Reused", "Moved", "Allocated"]
