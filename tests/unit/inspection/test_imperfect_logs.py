"""Torn, damaged, capped and redacted logs, and the index's own mishaps."""

import fcntl
import os
import stat
import tempfile

import pytest
from msgspec.structs import replace

from kvstate import CacheConfig, KVCacheManager, LogConfig, ReuseScope
from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.inspection import Inspector
from kvstate.inspection.index import builder
from kvstate.log import LogReader, LogWriter, replay
from kvstate.model import Evicted
from kvstate.model.terms import block_list
from tests.unit.inspection.workload import Recorded


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def ask_everything(log, page):
    """The summary and the warnings, after checking what must hold of any log."""
    with Inspector(log) as inspector:
        summary = inspector.summary()
        assert sum(summary.misses.values()) == summary.prompt_tokens - summary.reused_tokens
        assert summary.cached_after == sum(len(run.blocks) for run in inspector.tree().runs)
        admitted = [e for e in inspector.events(kinds="Admitted") if e.reason == "request"]
        assert summary.requests == len(admitted)
        inspector.holders()
        inspector.block(0)
        inspector.write_report(page)
        return summary, "\n".join(inspector.warnings)


def test_a_torn_log_is_shown_up_to_the_tear(begin, tmp_path):
    story = begin().churn(40)
    story.cache.close()
    os.truncate(story.log, story.log.stat().st_size * 2 // 3)
    summary, warnings = ask_everything(story.log, tmp_path / "page")
    assert 10 < summary.requests < 40
    assert "torn tail" in warnings


def test_damage_ends_a_log_that_has_no_later_checkpoint(begin, tmp_path):
    story = begin().churn(40)
    story.cache.close()
    assert ask_everything(story.log, tmp_path / "page")[0].requests == 40
    flip(story.log, story.log.stat().st_size // 2)
    summary, warnings = ask_everything(story.log, tmp_path / "page")
    assert 10 < summary.requests < 30
    assert "damaged at offset" in warnings
    assert "only what came before" in warnings


def test_damage_is_a_gap_if_a_checkpoint_follows(begin, tmp_path):
    story = begin(log={"checkpoint_events": 60}).churn(40)
    story.cache.close()
    flip(story.log, story.log.read_bytes().index(b"r15"))
    summary, warnings = ask_everything(story.log, tmp_path / "page")
    assert "damaged at offset" in warnings
    assert "are missing" in warnings
    assert summary.misses["unknown"] > 0
    with Inspector(story.log) as inspector:
        assert inspector.why("r39").misses[0].cause == "evicted"
        numbers = {event.number for event in inspector.events()}
        with pytest.raises(InvalidArgument, match="lacks events"):
            inspector.tree(min(set(range(inspector.now)) - numbers))


def test_damage_anywhere_leaves_answers_that_add_up(tmp_path):
    whole = tmp_path / "whole"
    Recorded(2, LogConfig(whole, checkpoint_events=40)).played(50).cache.close()
    data, outcomes = whole.read_bytes(), set()
    for offset in range(len(data) // 8, len(data), len(data) // 25):
        whole.write_bytes(data)
        flip(whole, offset)
        outcomes.add("are missing" in ask_everything(whole, tmp_path / "page")[1])
    assert outcomes == {True, False}


def test_a_capped_log_starts_from_its_checkpoint(begin, tmp_path):
    story = begin(log={"max_bytes": 16 << 10}, num_blocks=12)
    story.cache.admit([5, 5], request_id="ancient")
    story.churn(200).cache.close()
    summary, warnings = ask_everything(story.log, tmp_path / "page")
    assert 0 < summary.requests < 200
    assert "events 0 to" in warnings
    with Inspector(story.log) as inspector:
        assert inspector.why("r199").misses[0].cause == "evicted"
        for at in (inspector.reader.first_event - 1, None):
            (holder,) = inspector.holders(at).holders
            assert (holder.request, holder.age_seconds) == ("ancient", None)
        assert next(inspector.events(scope=ReuseScope())).number == inspector.reader.first_event


def test_a_capped_log_makes_up_nothing_about_what_it_has_lost(begin, run_cli):
    story = begin(log={"max_bytes": 16 << 10}, num_blocks=12)
    story.cache.admit([5, 5], request_id="ancient")
    story.churn(200).cache.close()
    with Inspector(story.log) as inspector:
        first, summary = inspector.reader.first_event, inspector.summary()
        assert summary.first_event == summary.periods[0].first_event == first
        assert (summary.cached_before > 0, list(summary.stored)) == (True, ["stored"])
        with pytest.raises(InvalidArgument, match=f"goes on with event {first}"):
            inspector.summary(stop=20)
        assert inspector.request("ancient").events == ()
        assert len(inspector.warnings) == 1
    assert run_cli("holders", story.log)[1].count(f"by {first - 1}") == 2


def test_a_summary_ends_before_a_gap_in_the_middle(begin):
    story = begin(log={"max_bytes": 1 << 20, "checkpoint_events": 60}).churn(60)
    story.cache.close()
    lost = LogReader(sorted(story.log.iterdir())[2])
    lost.path.unlink()
    with Inspector(story.log) as inspector:
        assert inspector.summary(stop=lost.first_event + 5).last_event == lost.first_event - 1
        with pytest.raises(InvalidArgument, match="lacks events"):
            inspector.summary(start=lost.first_event + 1, stop=lost.first_event + 5)


def test_a_bad_oldest_segment_is_a_gap(begin, tmp_path):
    story = begin(log={"max_bytes": 1 << 20, "checkpoint_events": 60}).churn(40)
    story.cache.close()
    flip(min(story.log.iterdir()), 60)
    summary, warnings = ask_everything(story.log, tmp_path / "page")
    assert 20 < summary.requests < 40
    assert "00000000.kvlog is damaged" in warnings


def test_holders_are_known_after_the_cap_has_taken_their_event(begin, monkeypatch):
    monkeypatch.setattr(builder, "_LEAST_WEIGHT", 10_000)  # the index's checkpoints outlive it
    story = begin(log={"max_bytes": 16 << 10}).churn(3)
    with Inspector(story.log) as inspector:
        event = inspector.why("r0").event + 2
        story.churn(300).cache.flush()
        (holder,) = inspector.holders(event).holders
    assert (holder.request, holder.age_seconds) == ("r0", 0.0)


def test_a_redacted_log_has_the_same_causes_and_refuses_a_prompt(begin, tmp_path):
    plain, _ = ask_everything(begin().churn(20).log, tmp_path / "page")
    log = begin(log={"redact": True}).churn(20).log
    hidden, warnings = ask_everything(log, tmp_path / "page")
    assert replace(hidden, wall_time=plain.wall_time) == plain
    assert "redacted" in warnings
    with Inspector(log) as inspector, pytest.raises(InvalidArgument, match="redacted"):
        inspector.why_prompt([1, 2])


def test_an_impossible_event_ends_the_answers(eviction, tmp_path):
    config, forged = CacheConfig(num_blocks=8, tokens_per_block=4), tmp_path / "forged"
    writer = LogWriter(forged, config, KVCacheManager(config).snapshot)
    for event in LogReader(eviction).events():
        is_evicted = isinstance(event, Evicted)
        writer([replace(event, blocks=block_list([7777])) if is_evicted else event])
    writer.close()
    with Inspector(forged) as inspector:
        assert inspector.why("first").num_tokens == 9
        assert inspector.tree().event == inspector.now == 6
        assert inspector.block(0)
        assert ["event 7 of" in warning for warning in inspector.warnings] == [True]


def test_a_log_without_events_is_refused(eviction):
    data = eviction.read_bytes()
    eviction.write_bytes(data[: data.index(b'"redacted":false}') + 20])
    with Inspector(eviction) as inspector, pytest.raises(UnreadableInput, match="no event"):
        inspector.summary()


def summary_of(log, **options):
    with Inspector(log, **options) as inspector:
        return inspector.summary()


def test_the_index_is_private_kept_and_rebuilt_when_the_log_grows(begin):
    story = begin().churn(3)
    index = story.log.with_name(story.log.name + ".kvindex")
    assert summary_of(story.log).requests == 3
    built = index.stat()
    assert stat.S_IMODE(built.st_mode) == 0o600
    summary_of(story.log)
    assert index.stat().st_mtime_ns == built.st_mtime_ns
    assert summary_of(story.churn(2).log).requests == 5
    assert sorted(story.log.parent.iterdir()) == [story.log, index]


@pytest.mark.parametrize(
    "harm",
    [
        lambda index: os.truncate(index, 0),
        lambda index: os.truncate(index, index.stat().st_size // 2),
        lambda index: flip(index, 17),
        lambda index: index.write_bytes(index.read_bytes().replace(b"flood", b"fluke")),
    ],
)
def test_a_damaged_index_is_rebuilt(eviction, harm):
    before = summary_of(eviction)
    harm(eviction.with_name(eviction.name + ".kvindex"))
    assert summary_of(eviction) == before


def test_what_a_killed_build_left_is_removed_and_a_running_one_s_is_not(eviction):
    killed, running = (eviction.with_name(f".{eviction.name}.kvindex.{n}.kvpartial") for n in "ab")
    killed.touch()
    with running.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        summary_of(eviction)
    assert (killed.exists(), running.exists()) == (False, True)


def test_a_read_only_folder_works_with_a_warning(eviction, monkeypatch):
    def refuse(*_):  # since permissions do not stop root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(tempfile, "mkdtemp", refuse)
    with Inspector(eviction) as inspector:
        assert inspector.why("again").misses[0].cause == "evicted"
        assert inspector.why_prompt(range(9)).misses[0].cause == "evicted"
        assert "cannot keep an index" in inspector.warnings[0]
    assert list(eviction.parent.iterdir()) == [eviction]


def test_a_chosen_index_replaces_no_other_file(eviction, tmp_path):
    data = eviction.read_bytes()
    with pytest.raises(InvalidArgument, match="is not an index"):
        summary_of(eviction, index=eviction)
    assert eviction.read_bytes() == data
    assert summary_of(eviction, index=tmp_path / "a?b#c").requests == 4
    assert set(tmp_path.iterdir()) == {eviction, tmp_path / "a?b#c"}


def test_the_index_s_own_checkpoints_give_the_tree_of_a_replay(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "_LEAST_WEIGHT", 50_000)
    Recorded(1, tmp_path / "log").played(40).cache.close()
    with Inspector(tmp_path / "log") as inspector:
        for event in range(0, inspector.now, 7):
            runs = replay(tmp_path / "log", event).snapshot().runs
            assert [run.blocks for run in inspector.tree(event).runs] == [r.blocks for r in runs]
