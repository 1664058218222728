import pytest

from kvstate import AttentionGroup, InvalidArgument, InvalidSequence
from tests.helpers import kinds, make_cache, num_held, record, run, span, start


def test_reorder_keeps_forks_and_prunes_in_one_call():
    cache = make_cache()
    beams = cache.reorder([start(cache, span(1, 6))], [0, 0, 0])
    cache.append(beams, [7, 8, 9])
    after = cache.reorder(iter(beams), [2, 0, 2])
    assert [beam.tokens[-1] for beam in after] == [9, 7, 9]
    assert (after[0], after[1]) == (beams[2], beams[0])
    assert num_held(cache) == 3
    with pytest.raises(InvalidSequence):
        cache.commit(beams[1])


def test_forking_before_the_commit_stores_the_prompt_once_for_all():
    cache = make_cache()
    first = cache.admit(span(1, 10))
    second = cache.fork(first)
    assert cache.match(span(1, 11)) == 0
    cache.commit(second)
    events = record(cache)
    cache.commit(first)
    assert (events, cache.match(span(1, 11)), num_held(cache)) == ([], 10, 3)


def test_a_fork_cut_back_into_a_stored_block_writes_to_a_copy():
    cache = make_cache()
    first = cache.admit(span(1, 8))
    second = cache.fork(first)
    cache.truncate(second, 6)
    cache.commit(first)
    cache.release(first)
    events = record(cache)
    cache.append([second], [50])
    assert kinds(events) == ["Copied"]
    assert cache.match(span(1, 9)) == 8


def test_a_fork_between_two_steps_of_one_batch_is_noticed():
    cache = make_cache()
    batch = [start(cache, span(1, 5))]
    cache.append(batch, [6])
    sibling = cache.fork(batch[0])
    (slot,) = cache.append(batch, [7])
    assert slot // 4 not in sibling.block_ids


def test_a_long_sequence_holds_a_bounded_number_of_window_blocks():
    cache = make_cache(300, groups=[AttentionGroup(), AttentionGroup(window=8, num_blocks=3)])
    sequence = start(cache, span(1, 6))
    for token in range(7, 1001):
        slots = cache.append([sequence], [token])
        cache.commit(sequence)
    assert slots.shape == (2, 1)
    assert (sequence.block_table(1) >= 0).nonzero()[0].tolist() == [248, 249]
    assert len(cache._state.groups[1].tree.runs) <= 3
    cache.release(sequence)
    assert (cache.match(span(1, 1001)), cache.match(span(1, 500))) == (1000, 0)


def test_a_prompt_longer_than_the_window_pool_goes_in_by_chunks():
    cache = make_cache(5, groups=[AttentionGroup(window=8)])
    prompt = span(1, 200)
    assert not cache.can_admit(prompt)
    sequence = start(cache, prompt, chunk_tokens=8)
    while (done := sequence.num_tokens) < 200:
        cache.extend(sequence, prompt[done : done + 8])
        cache.commit(sequence)
    cache.release(sequence)
    assert cache.admit([*prompt, 0]).num_reused_tokens == 200


def test_recomputed_window_blocks_fill_the_positions_that_lost_theirs():
    cache = make_cache(5, groups=[AttentionGroup(window=4)], partial_reuse=False)
    run(cache, span(1, 16))
    run(cache, span(101, 116), store=False)
    assert (cache.match(span(1, 13)), cache.match(span(1, 17))) == (0, 16)
    run(cache, span(1, 12))
    assert (cache.match(span(1, 13)), cache.match(span(1, 17))) == (12, 16)


def test_kv_copied_in_without_its_window_heads_is_hit_only_where_it_was_written():
    cache = make_cache(16, groups=[AttentionGroup(), AttentionGroup(window=4)])
    copied = cache.admit(span(1, 20))
    run(cache, span(1, 4))
    hold = cache.hold(copied)
    with pytest.raises(InvalidArgument, match="shares the unwritten blocks"):
        cache.commit(copied, within_windows=True)
    cache.release_hold(hold)
    cache.commit(copied, within_windows=True)
    assert [cache.match(span(1, n + 1)) for n in (4, 8, 16, 20)] == [4, 4, 4, 20]
