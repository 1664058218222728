"""A reservation sets aside what its request needs, and no more."""

import pytest

from kvstate import AttentionGroup, Budget, OutOfBlocks
from tests.helpers import make_cache, run, span, start


def spare_blocks(cache):
    return cache.available_tokens() // cache.config.tokens_per_block


def test_a_chunked_request_beside_a_reservation_needs_only_its_chunk():
    cache = make_cache(4)
    cache.admit([1], reserve=Budget(7))
    assert cache.can_admit(span(11, 26), chunk_tokens=8)
    assert not cache.can_admit(span(11, 26), chunk_tokens=9)


def test_a_partly_matching_host_block_is_not_counted_as_kept():
    cache = make_cache(5, host_blocks=2)
    run(cache, span(1, 8))
    run(cache, span(21, 36), store=False)  # moves the first prompt's second block to the host
    cache.admit([50], reserve=Budget(11))
    assert cache.admit([*span(1, 6), 9]).num_reused_tokens == 6


@pytest.mark.parametrize(
    ("window", "chunk", "budget", "claim"),
    [(5, 1, Budget(), 2), (5, 5, Budget(), 3), (5, 1, Budget(draft_tokens=1, beam_width=2), 4)],
)
def test_a_chunked_window_claims_its_window_a_chunk_and_the_beams(window, chunk, budget, claim):
    cache = make_cache(12, groups=[AttentionGroup(window=window)])
    cache.admit(span(1, 40), chunk_tokens=chunk, reserve=budget)
    assert spare_blocks(cache) == 12 - claim


def test_a_window_keeps_its_claim_for_drafts_after_the_prompt():
    cache = make_cache(12, groups=[AttentionGroup(window=5)])
    start(cache, span(1, 16), reserve=Budget(draft_tokens=5))
    assert spare_blocks(cache) == 12 - 3


def test_a_copy_on_write_is_within_the_claim():
    cache = make_cache(4)
    first = cache.admit([1], reserve=Budget(2, beam_width=2))
    cache.append([first, cache.fork(first)], [2, 3])
    assert spare_blocks(cache) == 2


def test_a_block_left_to_a_transfer_leaves_the_claim():
    cache = make_cache(4)
    sequence = cache.admit([1], reserve=Budget(2))
    hold = cache.hold(sequence)
    cache.append([sequence], [2])
    cache.release_hold(hold)
    assert spare_blocks(cache) == 3


def test_a_beam_beyond_the_budget_enlarges_the_claim():
    cache = make_cache(4)
    first = cache.admit([1], reserve=Budget(2))
    cache.fork(first)
    cache.append([first], [2])
    assert spare_blocks(cache) == 2


def test_a_request_that_outgrows_its_budget_cannot_take_anothers_blocks():
    cache = make_cache(3)
    greedy = cache.admit(span(1, 4), reserve=Budget())
    cache.admit([9], reserve=Budget(7))
    with pytest.raises(OutOfBlocks):
        cache.append([greedy], [5])
