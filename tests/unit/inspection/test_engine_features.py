"""Logs of engines that schedule ahead, load KV, limit reuse or share their ids, as vLLM does."""

import pytest

from kvstate import AttentionGroup, KVCacheManager, LogConfig, Media
from kvstate.inspection import Inspector
from kvstate.model import Phase
from tests.helpers import start
from tests.story import STABLE, SWAPPING, tell
from tests.unit.inspection.test_causes import why


@pytest.mark.parametrize("redact", [False, True])
@pytest.mark.parametrize("config", [SWAPPING, STABLE], ids=["swapping", "stable"])
def test_a_summary_agrees_with_the_counters(tmp_path, config, redact):
    with KVCacheManager(config, log=LogConfig(tmp_path / "log", redact=redact)) as cache:
        list(tell(cache))
        stats = cache.stats()
    with Inspector(tmp_path / "log") as inspector:
        summary, held = inspector.summary(), inspector.holders()
        inspector.write_report(tmp_path / "report.html")
    for name in ("requests", "prompt_tokens", "reused_tokens", "evicted_blocks"):
        assert getattr(summary, name) == getattr(stats, name) > 0
    assert sum(summary.misses.values()) == stats.prompt_tokens - stats.reused_tokens
    assert sum(space.num_blocks for space in summary.occupancy) == held.num_blocks == 24
    assert sum(space.blank for space in summary.occupancy) == sum(g.blank for g in stats.groups)


def test_an_uncounted_admission_is_explained_but_not_added_up(begin, run_cli):
    story = begin()
    for counted in (True, False):
        story.serve("r", range(9), counted=counted)
    with Inspector(story.log) as inspector:
        summary, answer = inspector.summary(), inspector.why("r")
    assert (summary.requests, summary.reused_tokens, summary.prompt_tokens) == (1, 0, 9)
    assert (answer.num_reused_tokens, answer.counted) == (8, False)
    assert "left out of the hit rate" in run_cli("why", story.log, "r")[1]


def test_tokens_past_max_reuse_are_missed_on_request(begin):
    story = begin()
    story.serve("a", range(8))
    story.serve("logprobs", range(12), max_reuse=5)
    story.cache.clear()
    story.serve("cold", range(12), max_reuse=5)
    assert why(story.log, "logprobs") == [(5, 11, "max_reuse", None)]
    assert why(story.log, "cold") == [(0, 5, "dropped", None), (5, 11, "max_reuse", None)]


def test_half_an_image_is_of_no_use(begin):
    story, media = begin(whole_media=True), [Media(4, 10, b"cat")]
    story.cache.commit(story.cache.admit(range(12), media=media, request_id="slow"), 8)
    story.serve("b", range(12), media=media)
    assert why(story.log, "b") == [(4, 8, "partial_media", None), (8, 11, "not_committed", "slow")]


def test_scheduled_blocks_are_shown_and_their_retraction_is_a_cause(begin, run_cli):
    story = begin()
    story.cache.schedule(leader := story.cache.admit(range(9), request_id="leader"))
    story.cache.admit([0, 1, 2, 3, 4, 5, 99], request_id="follower")
    assert "scheduled" in run_cli("tree", story.log)[1]
    story.cache.retract(leader)
    story.serve("after", range(9))
    assert why(story.log, "follower") == [(4, 6, "partial_block", None)]
    assert why(story.log, "after") == [(0, 8, "retracted", "leader")]


def test_skipped_tokens_count_as_reused(begin, run_cli):
    story = begin(num_blocks=16)
    story.serve("old", [0, 1, 99, 99])
    late = start(story.cache, range(15), chunk_tokens=2, request_id="late")
    story.serve("early", range(13))
    assert story.cache.skip_ahead(late) == 8
    assert why(story.log, "late") == [(2, 4, "differs", "old"), (12, 14, "differs", "old")]
    with Inspector(story.log) as inspector:
        answer = inspector.why("late")
    assert (answer.num_reused_tokens, answer.skipped) == (10, ((4, 12),))
    assert str(answer.misses[1]).startswith("differs at token 2 ")
    assert "skipping ahead" in run_cli("why", story.log, "late")[1].splitlines()[3]


def test_a_loaded_prompt_has_nothing_behind_its_window(begin, run_cli):
    story = begin(num_blocks=16, groups=[AttentionGroup(), AttentionGroup(window=4)])
    start(story.cache, range(17), loaded_tokens=16, request_id="loaded")
    story.serve("whole", range(18))
    story.serve("branch", [*range(8), 99])
    assert why(story.log, "whole") == []
    assert why(story.log, "branch") == [(0, 8, "not_stored", "loaded")]
    assert "tokens 0-15 was to be copied in" in run_cli("why", story.log, "loaded")[1]


def test_a_duplicate_takes_the_place_and_the_history_of_its_twin(begin):
    story = begin(stable_tables=True, num_blocks=6)
    first, twin = story.cache.admit(range(9)), story.cache.admit(range(9))
    block = twin.block_ids[0]
    story.cache.commit_all([first, twin])
    story.cache.release(first)
    story.cache.release(twin)
    story.serve("flood", range(100, 124))
    story.serve("again", range(9))
    assert why(story.log, "again") == [(0, 8, "evicted", "flood")]
    with Inspector(story.log) as inspector:
        steps = [(step.event.kind, step.phase) for step in inspector.block(block)[:5]]
    assert steps == [
        *(("Allocated", Phase.PRIVATE), ("Advanced", Phase.PRIVATE), ("Promoted", Phase.ACTIVE)),
        *(("Released", Phase.IDLE), ("Evicted", Phase.BLANK)),
    ]


def test_a_shared_block_s_life_goes_through_every_group(begin):
    story = begin(num_blocks=4, groups=[{}, {}], shared_blocks=True)
    story.serve("a", range(4))
    story.serve("b", range(100, 108))
    with Inspector(story.log) as inspector:
        assert {step.event.group for step in inspector.block(1)} == {0, 1}


@pytest.mark.parametrize("media", [(), [Media(1, 3, b"cat")]])
def test_lookahead_is_told_in_the_prompt_s_own_tokens(begin, media):
    story = begin(num_blocks=16, kv_lookahead=2)
    story.serve("a", range(10, 22), media=media)
    story.serve("changed", [*range(10, 18), 99, 99, 99, 99], media=media)
    story.serve("other start", [99, *range(11, 22)], media=media)
    story.cache.admit([5], request_id="short")
    assert why(story.log, "other start") == [(0, 10, "never_seen", None)]
    assert why(story.log, "short") == []
    with Inspector(story.log) as inspector:
        differs, last = inspector.why("changed").misses
        assert (differs.start, differs.differs_at, last.start) == (6, 8, 10)
        assert inspector.why_prompt(range(10, 22), media=media).misses == (last,)
        runs, added = inspector.tree().runs, inspector.diff(0).added
    for found in (runs, added):
        assert [run.first_tokens[:3] for run in found[:2]] == [(10, 11, 12), (14, 15, 16)]
    assert len(runs[0].media) == len(media)
