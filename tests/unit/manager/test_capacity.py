"""Each capacity answer is compared with really allocating."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstate import AttentionGroup, Budget, InvalidArgument, OutOfBlocks, WarmupPlan
from tests.helpers import kinds, make_cache, num_held, record, run, span, start

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
sizes = st.integers(1, 5)
windows = st.lists(st.none() | st.integers(2, 12), min_size=1, max_size=2)
shapes = st.fixed_dictionaries(
    {
        "beam_width": st.integers(1, 4),
        "draft_tokens": st.integers(0, 4),
        "extra_tokens": st.integers(0, 2),
    }
)


def cache_with(num_blocks, size, group_windows):
    groups = [AttentionGroup(window=window) for window in group_windows]
    return make_cache(num_blocks, tokens_per_block=size, groups=groups)


def fits(cache, lengths, shape):
    dummies = cache.add_dummy_sequences(lengths, **shape)
    for dummy in dummies or ():
        cache.release(dummy)
    return dummies is not None


def generate(cache, first, new_tokens, shape, after_each_step=lambda: None):
    """Beam search in which all beams differ and every draft is rejected."""
    lookahead = [0] * (shape["draft_tokens"] + shape["extra_tokens"])
    beams = cache.reorder([first], [0] * shape["beam_width"])
    for step in range(new_tokens + 1):
        if step:
            cache.append(beams, range(500, 500 + len(beams)))
        length = beams[0].num_tokens
        for beam in beams:
            cache.extend(beam, lookahead)
        after_each_step()
        for beam in beams:
            cache.truncate(beam, length)
        cache.commit_all(beams)
    return beams


@seeded
@given(st.integers(1, 24), sizes, windows, shapes, st.integers(0, 12), st.integers(0, 2))
def test_available_tokens_is_the_last_length_before_the_first_misfit(
    num_blocks, size, group_windows, shape, busy_tokens, num_beside
):
    cache = cache_with(num_blocks, size, group_windows)
    run(cache, span(1, size))
    if busy_tokens and cache.can_admit([7] * busy_tokens):
        start(cache, [7] * busy_tokens)
    beside = [1] * num_beside
    longest = cache.available_tokens(**shape, beside=beside)
    assert longest >= 0
    assert all(fits(cache, [*beside, length], shape) for length in range(1, longest + 1))
    assert not fits(cache, [*beside, longest + 1], shape)
    longest = cache.available_tokens()
    assert not longest or cache.can_admit([900] * longest)
    assert not cache.can_admit([900] * (longest + 1))


@seeded
@given(sizes, windows, st.integers(1, 30), st.integers(1, 20), shapes)
def test_blocks_needed_is_the_peak_of_a_real_run(size, group_windows, length, new_tokens, shape):
    cache = cache_with(200, size, group_windows)
    held = []

    def note():
        held.append([group.private + group.active for group in cache.stats().groups])

    dummies = cache.add_dummy_sequences([length], **shape)
    note()
    assert tuple(held[0]) == cache.blocks_needed(length, **shape)
    for dummy in dummies:
        cache.release(dummy)
    generate(cache, cache.admit(span(1, length)), new_tokens, shape, note)
    peak = tuple(map(max, zip(*held, strict=True)))
    assert peak == cache.blocks_needed(length, max_new_tokens=new_tokens, **shape)


@seeded
@given(sizes, windows, st.integers(1, 30), st.integers(0, 20), shapes, st.integers(0, 3))
def test_a_reserved_request_completes_among_greedy_ones(
    size, group_windows, length, new_tokens, shape, spare
):
    probe = cache_with(1, size, group_windows)
    needed = max(probe.blocks_needed(length, max_new_tokens=new_tokens, **shape))
    budget = Budget(new_tokens, **shape)
    if needed > 1:
        assert not cache_with(needed - 1, size, group_windows).can_admit(
            [1] * length, reserve=budget
        )
    cache = cache_with(needed + spare, size, group_windows)
    first = cache.admit(span(1, length), reserve=budget)

    def grab_the_rest():
        for prompt in ([*first.tokens, 0], [0]):
            while cache.can_admit(prompt):
                cache.admit(prompt)

    beams = generate(cache, first, new_tokens, shape, grab_the_rest)
    assert {beam.num_tokens for beam in beams} == {length + new_tokens}


@pytest.mark.parametrize("num_blocks", [5, 9])
def test_a_refusal_counts_no_reserved_block_as_available(num_blocks):
    cache = make_cache(10)
    cache.admit(span(1, 8), reserve=Budget(12))
    other = cache.admit(span(50, 53))
    assert cache.available_tokens() == 16
    tokens = range(100, 100 + 4 * num_blocks)
    for call in (lambda: cache.admit(tokens), lambda: cache.extend(other, tokens)):
        with pytest.raises(OutOfBlocks, match=f"needs {num_blocks} blocks and has 4 available"):
            call()


def test_reserved_requests_share_a_prefix_and_are_named_in_refusals():
    cache = make_cache(10)
    run(cache, span(1, 16))
    admitted = [cache.admit([*span(1, 16), n], reserve=Budget(7)) for n in (50, 51, 52)]
    assert cache.available_tokens() == 0
    with pytest.raises(OutOfBlocks, match="reservations: 6"):
        cache.admit([9])
    with pytest.raises(InvalidArgument, match="rests on the prompt"):
        cache.truncate(admitted[0], 16)
    cache.release(admitted[0])
    assert cache.available_tokens() == 8


def test_a_window_reservation_shrinks_once_the_prompt_is_committed():
    cache = cache_with(12, 4, [4])
    sequence = cache.admit(span(1, 40), reserve=Budget(100))
    assert cache.available_tokens() == 8
    cache.commit(sequence)
    assert cache.available_tokens() == 40


def test_the_reported_warm_up_figures():
    assert make_cache(32, tokens_per_block=32).available_tokens(beam_width=32) == 32
    assert not fits(make_cache(62, tokens_per_block=32), [1023], {"beam_width": 32})
    cache = make_cache(63, tokens_per_block=32)
    assert len(cache.add_dummy_sequences([1023], beam_width=32)) == 32
    assert cache.num_available_blocks == 0
    shape = {"max_new_tokens": 50, "beam_width": 4, "draft_tokens": 3, "extra_tokens": 2}
    assert cache.blocks_needed(100, **shape) == (11,)


def test_the_reported_engine_starts_and_completes():
    cache = make_cache(8192 // 32, tokens_per_block=32)
    with WarmupPlan(cache, [1, 2, 4, 8], 1024, beam_width=32) as plan:
        assert [batch.lengths[-1] for batch in plan] == [1024, 1024, 1024, 32]
    shape = {"beam_width": 32, "draft_tokens": 0, "extra_tokens": 0}
    waiting, rounds = [span(1000 * n, 1000 * n + 899) for n in range(1, 9)], 0
    while waiting:
        batch = []
        while waiting and cache.can_admit(waiting[-1], reserve=Budget(64, 32)):
            batch.append(cache.admit(waiting.pop(), reserve=Budget(64, 32)))
        for beam in [beam for first in batch for beam in generate(cache, first, 64, shape)]:
            cache.release(beam)
        rounds += 1
    assert (rounds, cache.num_available_blocks) == (4, 256)


def test_dummies_are_all_or_nothing_and_leave_no_trace():
    cache = make_cache()
    run(cache, [0] * 8)
    before, events = cache.snapshot(), record(cache)
    assert cache.add_dummy_sequences([8, 8, 17]) is None
    assert events == []
    for dummy in cache.add_dummy_sequences([9, 6], beam_width=1):
        cache.commit(dummy)
        cache.release(dummy)
    assert set(kinds(events)) == {"Admitted", "Allocated", "Released", "Finished"}
    assert cache.snapshot().runs == before.runs
    assert (cache.num_available_blocks, cache.stats().requests) == (8, 1)


def test_a_warm_up_plan_fits_both_caches_and_says_what_it_skips():
    target, draft = make_cache(16), make_cache(6)
    plan = WarmupPlan(target, [1, 2, 4], 100, draft=draft, beam_width=2, draft_tokens=1)
    seen = [(b.lengths, len(b.sequences), len(b.draft_sequences), num_held(draft)) for b in plan]
    assert seen == [((19,), 2, 2, 6), ((1, 11), 4, 4, 6)]
    assert "the draft cache has no room for 4 requests" in plan.skipped[4]
    assert num_held(target) == num_held(draft) == 0


def test_a_warm_up_plan_holds_nothing_after_an_exception():
    target, draft = make_cache(), make_cache()

    def capture():
        with WarmupPlan(target, [2], 8, draft=draft) as plan:
            batches = iter(plan)
            next(batches)
            raise RuntimeError("capture failed")

    with pytest.raises(RuntimeError):
        capture()
    assert num_held(target) == num_held(draft) == 0


def test_dummies_and_their_drafts_stay_within_the_length_limit():
    cache = make_cache(max_tokens=6)
    assert [fits(cache, [length], {"draft_tokens": 2}) for length in (4, 5)] == [True, False]


def test_adding_nothing_needs_nothing():
    cache = make_cache(1)
    sequence = cache.admit([1])
    cache.fork(sequence)
    assert cache.can_append([sequence], 0)
    assert len(cache.extend(sequence, [])) == len(cache.append([], [])) == 0


def serve_in_chunks(cache, prompt, chunk):
    sequence = start(cache, prompt, chunk_tokens=chunk)
    while sequence.num_tokens < len(prompt):
        cache.extend(sequence, prompt[sequence.num_tokens :][:chunk])
        cache.commit(sequence)
    cache.release(sequence)
    return sequence.num_reused_tokens


@pytest.mark.parametrize(("chunk", "window_blocks"), [(8, 3), (4, 2), (6, 3), (2, 2)])
def test_a_hit_never_makes_a_request_too_large(chunk, window_blocks):
    groups = [AttentionGroup(), AttentionGroup(window=4, num_blocks=window_blocks)]
    for num_cached in range(1, 30):
        cache = make_cache(32, groups=groups)
        serve_in_chunks(cache, span(1, num_cached), chunk)
        assert serve_in_chunks(cache, span(1, 40), chunk) == num_cached


def test_an_exact_first_chunk_is_refused_rather_than_shortened():
    groups = [AttentionGroup(), AttentionGroup(window=4, num_blocks=3)]
    cache = make_cache(32, groups=groups)
    serve_in_chunks(cache, span(1, 5), 8)
    assert not cache.can_admit(span(1, 40), chunk_tokens=8, exact_chunk=True)
    assert cache.can_admit(span(1, 40), chunk_tokens=8)
    assert cache.admit(span(1, 40), chunk_tokens=7, exact_chunk=True).num_tokens == 12


def test_requests_that_share_an_id_are_not_taken_for_beams():
    cache = make_cache(4)
    batch = [cache.admit([token] * 8, request_id="same") for token in (1, 2)]
    with pytest.raises(OutOfBlocks) as refusal:
        cache.append(batch, [1, 1])
    assert refusal.type is OutOfBlocks
