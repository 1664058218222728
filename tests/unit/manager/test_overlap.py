"""What an engine with overlapped scheduling and append-only tables needs."""

import pytest

from kvstate import AttentionGroup, ConfigError, InvalidArgument, Media, OutOfBlocks
from tests.helpers import kinds, make_cache, num_held, record, run, span, start

WINDOWED = [AttentionGroup(), AttentionGroup(window=4)]


@pytest.mark.parametrize("size", [1, 4])
def test_slots_are_taken_before_their_tokens_and_stay_where_they_are(size):
    cache = make_cache(64 // size, tokens_per_block=size)
    run(cache, span(900, 963))
    truth = [span(100, 113), span(200, 213)]
    batch = [start(cache, tokens[:3]) for tokens in truth]
    slots = [cache.grow(batch).tolist()]
    for position in range(3, 13):
        slots.append(cache.grow(batch).tolist())
        cache.resolve(batch, [tokens[position] for tokens in truth])
        cache.commit_all(batch)
    for row, (sequence, tokens) in enumerate(zip(batch, truth)):
        assert sequence.slots(3).tolist() == [step[row] for step in slots]
        assert (sequence.tokens, sequence.last_tokens(12)) == (tokens[:13], tokens[1:13])
        assert (sequence.num_unnamed_tokens, sequence.num_committed_tokens) == (1, 13)
        cache.release(sequence)
        assert cache.match(tokens) == 13


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda cache, one: cache.commit(one, 5), "only 3 tokens"),
        (lambda cache, one: cache.schedule(one, 5), "only 3 tokens"),
        (lambda cache, one: cache.append([one], [1]), "2 unnamed"),
        (lambda cache, one: cache.extend(one, [1]), "2 unnamed"),
        (lambda cache, one: cache.resolve([one], [1, 2, 3]), "has 2 unnamed"),
    ],
)
def test_unnamed_tokens_cannot_be_committed_or_built_on(call, cause):
    cache = make_cache()
    sequence = cache.admit([1, 2, 3], unnamed_tokens=2)
    with pytest.raises(InvalidArgument, match=cause):
        call(cache, sequence)
    assert (sequence.tokens, sequence.num_tokens) == ([1, 2, 3], 5)


@pytest.mark.parametrize("stable", [False, True])
def test_rejected_drafts_can_keep_their_blocks(stable):
    cache = make_cache(3, stable_tables=stable)
    sequence = start(cache, [1, 2, 3])
    slots = cache.extend(sequence, span(4, 12)).tolist()
    events = record(cache)
    cache.truncate(sequence, 4, keep_blocks=not stable)
    assert cache.extend(sequence, span(25, 32)).tolist() == slots[1:]
    assert events == []


@pytest.mark.parametrize("groups", [[AttentionGroup()], WINDOWED])
def test_a_stable_table_keeps_its_duplicates_and_still_caches_later_blocks(groups):
    cache = make_cache(8, stable_tables=True, groups=groups)
    first, second = cache.admit(span(1, 8)), cache.admit([*span(1, 8), *span(21, 24)])
    table = second.block_ids
    cache.commit_all([first, second])
    assert cache.match([*span(1, 8), *span(21, 25)]) == 12
    cache.release(first)
    assert second.block_ids == table
    assert cache.stats().groups[0].blank == 5
    assert cache.match([*span(1, 8), *span(21, 25)]) == 12


def test_a_stable_fork_copies_the_last_block_at_once():
    cache = make_cache(3, stable_tables=True)
    parent = start(cache, span(1, 6))
    beams = [parent, cache.fork(parent)]
    tables = [beam.block_ids for beam in beams]
    cache.append(beams, [7, 8])
    assert [beam.block_ids for beam in beams] == tables == [[0, 1], [0, 2]]
    cache.commit_all(beams)
    with pytest.raises(OutOfBlocks):
        cache.fork(parent)
    assert cache.reorder(beams, [0, 0])[1].block_ids == [0, 2]


def burst(cache, prompts):
    batch = []
    for prompt in prompts:
        batch.append(cache.admit(prompt))
        cache.schedule(batch[-1])
    return batch


def test_requests_of_one_step_compute_a_shared_prefix_once():
    cache = make_cache(1024, tokens_per_block=16)
    batch = burst(cache, [[*range(2000), *[5000 + i] * 8] for i in range(8)])
    assert sum(each.num_tokens - each.num_reused_tokens for each in batch) == 2064
    assert num_held(cache) == 133
    cache.commit_all(batch[::-1])
    assert cache.retract(batch[0]) == []


@pytest.mark.parametrize("groups", [[AttentionGroup()], WINDOWED])
def test_a_step_that_never_runs_leaves_nothing_matchable(groups):
    cache = make_cache(16, groups=groups)
    leader = start(cache, span(1, 13), chunk_tokens=5)
    cache.extend(leader, span(6, 13))
    cache.schedule(leader)
    followers = burst(cache, [span(1, 21), span(1, 25)])
    with pytest.raises(InvalidArgument, match="commit them if the step has run"):
        cache.release(leader)
    assert cache.retract(leader) == followers
    assert all(follower.is_released for follower in followers)
    assert cache.match(span(1, 25)) == 5
    cache.commit(leader)
    assert cache.match(span(1, 25)) == 13


def test_a_scheduled_block_is_not_copied_pinned_or_left_behind_a_window():
    cache = make_cache(16, groups=WINDOWED)
    (leader,) = burst(cache, [span(1, 16)])
    assert cache.match([*span(1, 6), 50]) == 4
    assert -1 not in leader.block_table(1)
    with pytest.raises(InvalidArgument, match="none of these tokens are cached"):
        cache.pin(span(1, 16))
    cache.commit(leader)
    assert cache.match([*span(1, 6), 50]) == 6


@pytest.mark.parametrize("chunk", [4, 6])
def test_a_chunked_follower_skips_ahead_when_its_prefix_arrives(chunk):
    cache = make_cache(16, groups=WINDOWED)
    leader, follower = cache.admit(span(1, 22)), cache.admit(span(1, 30), chunk_tokens=chunk)
    assert cache.skip_ahead(follower) == 0
    cache.commit_all([leader, follower])
    assert cache.skip_ahead(cache.fork(follower)) == cache.skip_ahead(follower) == 20 - chunk
    assert (follower.tokens, follower.num_committed_tokens) == (span(1, 20), 20)
    assert follower.block_ids == leader.block_ids[:5]
    assert cache.stats().reused_tokens == 20 - chunk


@pytest.mark.parametrize("media", [[], [Media(4, 8, b"picture")]])
def test_a_capped_hit_computes_all_and_serves_later_requests(media):
    cache = make_cache()
    run(cache, span(1, 4))
    assert cache.match(span(1, 12), media=media, max_reuse=3) == 3
    assert start(cache, span(1, 12), media=media, max_reuse=0).num_reused_tokens == 0
    assert cache.match(span(1, 13), media=media) == 12


@pytest.mark.parametrize(("after", "pressure", "hit"), [(2, 16, 4), (0, 0, 4), (2, 0, 15)])
def test_a_hit_does_not_end_inside_whole_media(after, pressure, hit):
    cache, image = make_cache(6, whole_media=True), [Media(4, 14, b"picture")]
    prompt = [1, 2, 3, 4, *[0] * 10, *[5] * after]
    run(cache, prompt, media=image)
    if pressure:
        cache.release(cache.admit(span(101, 100 + pressure)))
    assert cache.admit(prompt, media=image).num_reused_tokens == hit


def test_kv_that_depends_on_the_next_token_is_reused_only_with_that_token():
    cache = make_cache(16, kv_lookahead=1)
    theirs = run(cache, [*span(1, 8), 50])
    sequence = start(cache, [*span(1, 8), *span(60, 64)])
    assert (sequence.num_reused_tokens, sequence.num_committed_tokens) == (7, 12)
    assert sequence.block_ids[1] != theirs[1]
    assert cache.admit([*span(1, 8), *span(60, 65)]).block_ids[:3] == sequence.block_ids[:3]
    assert cache.match([9, *span(2, 8), 50]) == 0


def test_a_beam_that_skips_ahead_does_not_make_its_parent_a_follower():
    cache = make_cache(16)
    parent = start(cache, span(1, 20), chunk_tokens=4)
    cache.schedule(cache.admit(span(1, 9)))
    assert cache.skip_ahead(parent) == 4
    beam, leader = cache.fork(parent), cache.admit(span(1, 17))
    cache.schedule(leader)
    assert cache.skip_ahead(beam) == 8
    assert cache.retract(leader) == [beam]


def test_a_lookup_stays_current_and_says_what_is_on_the_host():
    cache = make_cache(4, host_blocks=4)
    run(cache, span(1, 10))
    found = cache.lookup(span(1, 11))
    assert (found.num_tokens, found.num_host_tokens) == (10, 0)
    run(cache, span(21, 32))
    assert (found.num_tokens, found.num_host_tokens) == (10, 6)
    assert [cache.can_admit(found, headroom=room) for room in (1, 2)] == [True, False]
    assert cache.admit(found).num_reused_tokens == 10
    with pytest.raises(InvalidArgument, match="another cache"):
        make_cache().admit(found)


def test_groups_can_share_one_space_with_reserved_ids():
    cache = make_cache(7, groups=WINDOWED, shared_blocks=True, reserved_blocks=1)
    assert (cache.num_available_blocks, cache.available_tokens()) == (6, 12)
    sequence = cache.admit(span(1, 12))
    assert sorted([*sequence.block_table(0), *sequence.block_table(1)]) == span(1, 6)
    cache.commit(sequence)
    cache.extend(sequence, [13])  # into the two that the window has left
    assert cache.num_available_blocks == 0
    with pytest.raises(ConfigError, match="sizes of their own"):
        make_cache(groups=[AttentionGroup(), AttentionGroup(num_blocks=2)], shared_blocks=True)


def test_loaded_tokens_take_no_blocks_behind_a_window():
    cache = make_cache(16, groups=[AttentionGroup(), AttentionGroup(window=4, num_blocks=2)])
    sequence, events = cache.admit(span(1, 41), loaded_tokens=40), record(cache)
    with pytest.raises(InvalidArgument, match="cannot commit only 8"):
        cache.commit(sequence, 8)
    cache.commit(sequence)
    assert "Bridged" in kinds(events)
    assert (cache.match(span(1, 42)), cache.match(span(1, 9))) == (41, 0)


def test_the_live_side_does_not_use_the_models_window_rule(monkeypatch):
    monkeypatch.delattr("kvstate.model.GroupLayout.first_needed_block")
    cache = make_cache(16, groups=WINDOWED, verify=False)
    run(cache, span(1, 20))
    assert cache.admit(span(1, 24)).block_table(1).tolist().count(-1) == 4
    assert cache.blocks_needed(8, max_new_tokens=20) == (7, 2)
