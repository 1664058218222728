import random
from array import array

import numpy as np
import pytest

from kvstate import AttentionGroup, Media, ReuseScope
from kvstate.model import expected_hit
from kvstate.state import search
from tests.helpers import keep, kinds, make_cache, num_held, record, run, span, start


@pytest.mark.parametrize(("partial", "expected"), [(True, 10), (False, 8)])
@pytest.mark.parametrize("first_request", [run, start])
def test_reuse_goes_down_to_the_token(first_request, partial, expected):
    cache = make_cache(partial_reuse=partial)
    first_request(cache, span(1, 10))
    assert cache.match(span(1, 14)) == expected
    assert cache.admit(span(1, 14)).num_reused_tokens == expected


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("prompt", [[*span(1, 5), 50], [*span(1, 7), 50, 51]])
@pytest.mark.parametrize("room", [{"num_blocks": 8}, {"num_blocks": 3, "host_blocks": 1}])
def test_a_partial_hit_loses_no_cached_token_while_a_tier_has_room(room, prompt, store):
    cache = make_cache(**room)
    run(cache, span(1, 7))
    sequence = cache.admit(prompt, store=store)
    assert cache.match(span(1, 9)) == 7
    cache.commit(sequence)
    cache.release(sequence)
    assert cache.match(span(1, 9)) == 7


@pytest.mark.parametrize(("priority", "num_cached"), [(35, 3), (36, 4)])
def test_a_stored_copy_supersedes_its_source_unless_that_ranks_higher(priority, num_cached):
    cache = make_cache()
    run(cache, span(1, 6), retention=keep(priority))
    run(cache, span(1, 10))
    assert (cache.num_cached_blocks, cache.match([*span(1, 6), 50])) == (num_cached, 6)
    assert cache.stats().evicted_blocks == 0


@pytest.mark.parametrize("window", [None, 4])
def test_a_block_in_the_way_goes_to_the_host_with_all_below_it(window):
    cache = make_cache(3, host_blocks=2, groups=[AttentionGroup(window=window)])
    run(cache, span(1, 12))
    assert cache.admit([*span(1, 6), *span(51, 56)]).num_reused_tokens == 6
    assert (cache.match(span(1, 13)), cache.stats().evicted_blocks) == (12, 0)


def test_an_idle_leaf_is_taken_over_when_no_tier_has_room_for_a_copy():
    cache = make_cache(2)
    blocks = run(cache, span(1, 8))
    events = record(cache)
    sequence = cache.admit([*span(1, 6), 50])
    assert (sequence.num_reused_tokens, sequence.block_ids) == (6, blocks)
    assert kinds(events) == ["Admitted", "Reused", "Reused", "LeafFreed"]
    assert cache.match(span(1, 9)) == 4


@pytest.mark.parametrize(("first_request", "length"), [(start, 8), (run, 12)])
def test_a_block_in_use_or_with_children_is_copied(first_request, length):
    cache = make_cache()
    first_request(cache, span(1, length))
    events = record(cache)
    sequence = cache.admit([*span(1, 6), 50])
    (copied,) = [event for event in events if event.kind == "Copied"]
    assert (copied.source, copied.target, copied.num_tokens) == (1, sequence.block_ids[1], 2)
    assert cache.match(span(1, length + 1)) == length


def test_a_partial_hit_survives_a_pool_with_no_room_for_the_copy():
    cache = make_cache(3)
    run(cache, span(1, 12))
    prompt = [*span(1, 6), *span(51, 56)]
    assert cache.match(prompt) == cache.admit(prompt).num_reused_tokens == 6


def test_the_best_of_many_partial_matches_is_found_without_a_scan(monkeypatch):
    cache = make_cache(3000, verify=False)
    for child in range(2000):
        start(cache, [*span(1, 4), 9, child // 40, child % 40, 7])
    compared = []
    real = search.common_tokens
    monkeypatch.setattr(search, "common_tokens", lambda *a: compared.append(a) or real(*a))
    assert cache.match([*span(1, 4), 9, 17, 23, 8, 8]) == 7
    assert cache.match([*span(1, 4), 9, 17, 99, 8, 8]) == 6
    assert len(compared) <= 4


@pytest.mark.parametrize("window", [None, 5])
def test_hits_among_many_children_equal_the_brute_force_answer(window):
    cache, rng = make_cache(60, groups=[AttentionGroup(window=window)]), random.Random(0)
    for _ in range(1500):
        prompt = [rng.randrange(5) for _ in range(rng.randint(1, 14))]
        media = [Media(0, 1, bytes([rng.randrange(9)]))] if rng.random() < 0.1 else []
        packed = array("i", prompt).tobytes()
        expected = expected_hit(cache._journal.model, packed, ReuseScope(), media)
        assert cache.match(prompt, media=media) == expected
        run(cache, prompt, media=media)
    assert cache._state.groups[0].tree.roots[ReuseScope()].sorted_keys


def test_chunked_prefill_is_reusable_piece_by_piece():
    cache = make_cache()
    sequence = cache.admit(span(1, 14))
    assert cache.match(span(1, 15)) == 0
    for committed in (3, 6, 8, 14):
        cache.commit(sequence, committed)
        assert cache.match(span(1, 15)) == committed
    cache.commit(sequence, 4)
    assert sequence.num_committed_tokens == 14


def test_a_chunked_admission_takes_only_its_first_chunk_past_the_hit():
    cache = make_cache()
    run(cache, span(1, 8))
    sequence = cache.admit(span(1, 30), chunk_tokens=5)
    assert (sequence.num_reused_tokens, sequence.tokens) == (8, span(1, 13))
    assert num_held(cache) == 4


def test_requests_that_compute_the_same_prefix_at_once_leave_one_copy():
    cache = make_cache()
    first, second = cache.admit(span(1, 10)), cache.admit(span(1, 10))
    cache.commit(first)
    cache.commit(second)
    assert second.block_ids[:2] == first.block_ids[:2]
    cache.release(first)
    cache.release(second)
    assert cache.num_cached_blocks == 3


def test_decoded_tokens_are_stored_as_blocks_fill_and_at_release():
    cache = make_cache()
    sequence = start(cache, span(1, 5))
    events = record(cache)
    for token in (6, 7):
        cache.append([sequence], [token])
        cache.commit(sequence)
    assert events == []
    for token in (8, 9, 10):
        cache.append([sequence], [token])
        cache.commit_all([sequence])
    assert cache.match(span(1, 20)) == 8
    cache.append([sequence], [11])
    cache.release(sequence)
    assert cache.match(span(1, 20)) == 10


def test_append_returns_each_tokens_slot_step_after_step():
    cache = make_cache(32)
    batch = [start(cache, span(10 * row, 11 * row)) for row in range(1, 6)]
    for step in range(9):
        slots = cache.append(batch, [step] * 5)
        positions = [sequence.num_tokens - 1 for sequence in batch]
        assert slots.tolist() == [
            sequence.block_ids[at // 4] * 4 + at % 4
            for sequence, at in zip(batch, positions, strict=True)
        ]
        slots[:] = -7  # the caller owns the result
    assert batch[0].tokens == [10, 11, *range(9)]


def test_a_request_can_ask_not_to_be_stored():
    cache = make_cache()
    run(cache, span(1, 4))
    sequence = start(cache, span(1, 12), store=False)
    cache.release(sequence)
    assert sequence.num_reused_tokens == cache.match(span(1, 13)) == 4


def test_media_separate_from_their_first_block_on():
    cache = make_cache(16)
    prompt = [*span(1, 5), 0, 0, 0, 0, 0, *span(6, 10)]
    run(cache, prompt, media=[Media(5, 10, b"cat")])
    assert cache.match(prompt, media=[Media(5, 10, b"cat")]) == 14
    assert cache.match(prompt, media=[Media(5, 10, b"dog")]) == 4
    assert cache.match(prompt, media=[Media(5, 9, b"cat")]) == 4
    assert cache.match(prompt) == 4
    run(cache, prompt)
    assert cache.match(prompt, media=[Media(5, 10, b"dog")]) == 5


def test_empty_scopes_do_not_pile_up():
    cache = make_cache(2)
    for tenant in range(200):
        run(cache, span(1, 8), ReuseScope(salt=str(tenant)))
        cache.release(cache.admit([1], ReuseScope(lora=str(tenant))))
    assert len(cache._state.groups[0].tree.roots) == 1


def test_every_token_container_gives_the_same_hit():
    import torch

    cache = make_cache()
    run(cache, span(1, 9))
    tokens = span(1, 12)
    for form in (
        tuple(tokens),
        range(1, 13),
        array("q", tokens),
        array("H", tokens),
        np.array(tokens, np.uint64),
        np.array(tokens, ">i4"),
        np.repeat(np.array(tokens, np.int32), 2)[::2],
        list(np.array(tokens)),
        torch.tensor(tokens),
    ):
        assert cache.match(form) == 9


def test_the_cache_keeps_its_own_copy_of_the_tokens():
    cache = make_cache()
    tokens = np.arange(1, 10, dtype=np.int32)
    sequence = cache.admit(tokens)
    tokens[:] = 0
    cache.commit(sequence)
    assert cache.match(span(1, 10)) == 9
