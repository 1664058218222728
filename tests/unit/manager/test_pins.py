import pytest

from kvstate import AttentionGroup, InvalidArgument, OutOfBlocks, PinBudgetExceeded
from tests.helpers import Clock, make_cache, num_held, run, span, start


def flood(cache, num_tokens):
    for first in range(1000, 1000 + num_tokens, 16):
        run(cache, span(first, first + 15))


def test_known_prompts_and_resumed_requests_stay_out_of_the_hit_rate():
    cache = make_cache(16)
    cache.pin_prompts([span(1, 8)], lambda sequence: None)
    run(cache, span(1, 16))
    assert start(cache, span(1, 17), counted=False).num_reused_tokens == 16
    stats = cache.stats()
    assert (stats.requests, stats.prompt_tokens, stats.reused_tokens) == (1, 16, 8)


def test_pinned_prompts_survive_a_flood_of_ten_pools():
    cache = make_cache(16)
    computed = []
    prompts = [span(1, 10), [*span(1, 8), 50, 51, 52]]
    pins = cache.pin_prompts(
        prompts, lambda s: computed.append(s.tokens[s.num_reused_tokens :]), names=["a", "b"]
    )
    assert computed == [span(1, 10), [50, 51, 52]]
    flood(cache, 10 * 16 * 4)
    for _ in range(2):  # using a pinned prompt must not use it up
        for prompt in prompts:
            assert cache.match([*prompt, 7]) == len(prompt)
            run(cache, [*prompt, 7], store=False)
    assert [pin.name for pin in cache.pins] == ["a", "b"]
    assert (cache.unpin("a"), cache.unpin(pins[0]), cache.unpin(pins[1])) == (True, False, True)
    flood(cache, 16 * 4)
    assert cache.match(span(1, 11)) == 0


def test_the_budget_counts_shared_blocks_once_and_is_checked_before_any_work():
    cache = make_cache(8)
    cache.pin_prompts([span(1, 12), [*span(1, 8), 50]], lambda s: None, names=["a", "b"])
    before = cache.snapshot()
    with pytest.raises(PinBudgetExceeded, match=r"hold 5 blocks .* budget is 4 .*'a', 'b'"):
        cache.pin_prompts([span(1, 4), [60]], pytest.fail)
    with pytest.raises(InvalidArgument, match="named 'a' already"):
        cache.pin(span(1, 4), name="a")
    assert cache.snapshot() == before


def test_a_failing_prefill_leaves_nothing_held_and_nothing_unwritten_cached():
    def prefill(sequence):
        if sequence.tokens[0] == 11:
            raise RuntimeError("out of memory")

    cache = make_cache()
    with pytest.raises(RuntimeError, match="out of memory"):
        cache.pin_prompts([span(1, 4), span(11, 14)], prefill)
    assert (cache.pins, num_held(cache), cache.match(span(11, 15))) == ((), 0, 0)


def test_a_pin_is_named_in_a_refusal_until_it_expires():
    clock = Clock()
    cache = make_cache(4, clock=clock)
    run(cache, span(1, 8))
    cache.pin(span(1, 8), name="catalogue", duration=60)
    with pytest.raises(OutOfBlocks, match="pin 'catalogue': 2"):
        cache.admit(span(11, 22))
    cache.pin(span(1, 4), name="later", duration=90)
    clock.now = 60
    assert cache.can_admit(span(11, 22))
    assert [pin.name for pin in cache.pins] == ["later"]
    clock.now = 90
    cache.expire()
    assert cache.pins == ()


def test_pinning_brings_blocks_back_from_the_host():
    cache = make_cache(4, host_blocks=8)
    run(cache, span(1, 7))
    flood(cache, 16)
    pin = cache.pin(span(1, 20))
    assert pin.tokens == span(1, 7)
    assert max(pin.block_ids) < 4


def test_dropping_a_prefix_ends_its_pin():
    cache = make_cache()
    (pin,) = cache.pin_prompts([span(1, 8)], lambda s: None)
    cache.release_subtree(span(1, 8))
    assert (pin.is_released, cache.pins, num_held(cache)) == (True, (), 0)


def test_a_hold_ends_once_however_late_the_second_word_comes():
    cache = make_cache(2)
    sequence = cache.admit(span(1, 8))
    hold = cache.hold(sequence)
    cache.release(sequence)
    assert cache.release_hold(hold)
    successor = start(cache, span(11, 18))
    assert not cache.release_hold(hold)
    assert num_held(cache) == len(successor.block_ids) == 2


def test_blocks_under_a_hold_are_not_swapped_for_cached_twins():
    cache = make_cache()
    sequence = cache.admit(span(1, 8))
    hold = cache.hold(sequence)
    table = hold.block_ids
    run(cache, span(1, 8))
    cache.commit(sequence)
    assert hold.block_ids == sequence.block_ids == table


@pytest.mark.parametrize("length", range(28, 33))
def test_a_pin_keeps_all_that_a_hit_needs_in_a_window_group(length):
    cache = make_cache(16, groups=[AttentionGroup(window=6)])
    cache.pin_prompts([span(1, length)], lambda s: None)
    flood(cache, 200)
    assert cache.match(span(1, 40)) == length


def test_a_long_prompt_is_pinned_chunk_by_chunk_through_a_small_window_group():
    cache = make_cache(64, groups=[AttentionGroup(), AttentionGroup(window=8, num_blocks=6)])
    computed = []
    cache.pin_prompts(
        [span(1, 100)],
        lambda s: computed.extend(s.tokens[s.num_committed_tokens :]),
        chunk_tokens=8,
    )
    assert (computed, cache.match(span(1, 101))) == (span(1, 100), 100)


async def awaited(sequence):
    pass


def iterated(sequence):
    yield


@pytest.mark.parametrize("prefill", [awaited, iterated])
def test_a_prefill_that_has_not_run_caches_nothing(prefill):
    cache = make_cache()
    with pytest.raises(InvalidArgument, match="when it returns"):
        cache.pin_prompts([span(1, 8)], prefill)
    assert (cache.num_cached_blocks, num_held(cache)) == (0, 0)


def test_a_prompt_too_short_to_cache_is_not_pinned_in_silence():
    with pytest.raises(InvalidArgument, match="must fill a block"):
        make_cache(partial_reuse=False).pin_prompts([[1, 2, 3]], pytest.fail)


def test_without_partial_reuse_a_prompts_last_tokens_cost_no_budget():
    cache = make_cache(4, partial_reuse=False)
    (pin,) = cache.pin_prompts([span(1, 11)], lambda sequence: None)
    assert pin.num_tokens == 8


def test_with_a_window_each_pin_costs_its_own_blocks():
    cache = make_cache(8, groups=[AttentionGroup(window=5)], pin_budget=0.25)
    prompts = [[*span(1, 4), *[last] * 4] for last in (7, 8, 9)]
    cache.pin_prompts(prompts[:2], lambda sequence: None)
    with pytest.raises(PinBudgetExceeded, match="would hold 3 blocks"):
        cache.pin_prompts(prompts[2:], lambda sequence: None)


@pytest.mark.parametrize("computed", [False, True])
def test_pins_of_equal_tokens_in_different_blocks_each_count(computed):
    cache = make_cache(64, pin_budget=0.25)
    for turn in range(50, 0, -1):
        run(cache, [1, 1, turn, 0])
        if len({block for pin in cache.pins for block in pin.block_ids}) == 16:
            break
        cache.pin([1, 1])
    pins = cache.pins
    with pytest.raises(PinBudgetExceeded, match="hold 17 blocks"):
        cache.pin_prompts([[1, 1]], lambda sequence: None) if computed else cache.pin([1, 1])
    assert cache.pins == pins
