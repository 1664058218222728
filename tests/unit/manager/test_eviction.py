import pytest

from kvstate import PluginError, PriorityRange, Retention
from kvstate.model import Tier, unpack_tokens
from kvstate.policies.lru import LeastRecentlyUsed
from tests.helpers import Clock, keep, kinds, make_cache, record, run, span, start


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
    cache = make_cache(3, factory=lambda group, size: Interior(), clock=(clock := Clock()))
    clock.now = 100
    run(cache, span(1, 8))
    run(cache, [*span(1, 4), *span(15, 18)])
    clock.now, events = 107, record(cache)
    cache.admit([50])
    assert kinds(events) == ["Admitted", "SubtreeReleased", "Allocated"]
    assert sorted(events[1].blocks) == [0, 1, 2]
    assert (cache.stats().evicted_blocks, cache.stats().eviction_age_sum) == (3, 21)


def test_a_policy_is_told_the_committed_tokens_at_release():
    told = []

    class Listening(LeastRecentlyUsed):
        def releasing(self, scope, tokens, media, last):
            told.append(unpack_tokens(tokens))

    cache = make_cache(factory=lambda group, size: Listening())
    sequence = start(cache, span(1, 5))
    cache.extend(sequence, [6])
    cache.release(sequence)
    assert told == [span(1, 5)]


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


def test_the_lowest_priority_goes_first_but_never_before_a_descendant():
    cache = make_cache(4)
    low_head = [PriorityRange(end=4, priority=0), PriorityRange(start=4, priority=90)]
    run(cache, span(1, 8), retention=Retention(ranges=low_head))
    for first in range(100, 200, 10):
        run(cache, span(first, first + 7))
    assert cache.match(span(1, 9)) == 8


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


def test_the_host_evicts_only_what_it_lacks():
    cache = make_cache(3, host_blocks=4)
    for first in (1, 21):
        run(cache, span(first, first + 11))
    cache.admit(span(41, 48))
    assert cache.stats().evicted_blocks == 1


def test_a_partly_matching_host_block_is_copied_from_where_it_lies():
    cache = make_cache(4, host_blocks=8)
    run(cache, span(1, 12))
    cache.release(cache.admit(span(21, 32)))
    assert cache.admit([*span(1, 10), 50]).num_reused_tokens == 10
    assert cache.stats().onboarded_blocks == 1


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
