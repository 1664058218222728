"""Logs of caches with one memory budget, resizing and a recurrent group."""

import numpy as np
import pytest

from kvstate import (
    AttentionGroup,
    LogConfig,
    RecurrentGroup,
)
from kvstate.inspection import Inspector
from kvstate.model import ModelState, Phase, fold, unpack_tokens
from tests.unit.inspection.oracle import cached_blocks, spell
from tests.unit.inspection.test_causes import why
from tests.unit.inspection.test_random import IS_LONG
from tests.unit.inspection.workload import RecordedHybrid

FULL, WINDOW = AttentionGroup(bytes_per_token=4), AttentionGroup(window=4, bytes_per_token=8)
STATES = RecurrentGroup(shapes=[(16,)], dtypes="float32")
CHUNK = 64  # bytes: four blocks of FULL, two of WINDOW or one state


def prefill(cache, name, tokens, **options):
    sequence = cache.admit(list(tokens), request_id=name, **options)
    for stop in sorted({*sequence.checkpoints, len(tokens)}):
        cache.commit(sequence, stop)
    return sequence


def serve(story, name, tokens, **options):
    story.cache.release(prefill(story.cache, name, tokens, **options))


@pytest.fixture(scope="module", params=range(60 if IS_LONG else 4))
def played(request, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("hybrid")
    log = LogConfig(tmp_path / "log", checkpoint_events=150)
    work = RecordedHybrid(request.param, log).played(90 if IS_LONG else 45)
    with work.cache, Inspector(tmp_path / "log") as inspector:
        yield work, inspector


def test_kv_without_a_state_is_named(begin, run_cli):
    story = begin(num_blocks=None, memory_bytes=30 * CHUNK, groups=(FULL, STATES))
    serve(story, "first", range(22))
    with Inspector(story.log) as inspector:
        assert inspector.why_prompt([*range(14), 91, 92]).misses[0].cause == "no_state"
    serve(story, "branch", [*range(14), 91, 92])
    serve(story, "again", [*range(14), 93, 94])
    assert why(story.log, "branch") == [(0, 14, "no_state", None), (14, 15, "differs", "first")]
    assert why(story.log, "again")[0] == (12, 14, "no_state", None)
    assert "its KV matched, but no recurrent state" in run_cli("why", story.log, "branch")[1]


def test_an_evicted_state_is_named_with_its_evictor(begin):
    story = begin(num_blocks=40, groups=(FULL, STATES.model_copy(update={"num_blocks": 3})))
    serve(story, "first", range(10))
    for number in (1, 2):
        serve(story, f"flood{number}", range(100 * number, 100 * number + 3))
    story.cache.admit([7], request_id="last straw")
    serve(story, "again", range(12))
    assert why(story.log, "again") == [
        (0, 10, "state_evicted", "last straw"),
        (10, 11, "never_seen", None),
    ]
    with Inspector(story.log) as inspector:
        assert inspector.summary().costliest_evictors[0].request == "last straw"


def test_a_resize_shows_in_every_command(begin, run_cli):
    story = begin(num_blocks=None, memory_bytes=32 * CHUNK, groups=(FULL, WINDOW, STATES))
    for number in range(4):
        serve(story, f"r{number}", range(100 * number, 100 * number + 12))
    prefill(story.cache, "running", range(900, 906))
    story.cache.resize(8 * CHUNK)
    serve(story, "again", range(3))
    assert why(story.log, "again") == [(0, 2, "evicted", None)]
    for command, line in (
        (["summary"], "blank of 512 B"),
        (["summary"], "then missed: no request (2)"),
        (["holders"], "160 B of 512 B held by 1 sequences"),
        (["events"], "to 8 chunks"),
        (["request", "r0"], "the state after 12 tokens"),
        (["tree", "--at", 30], "no state"),
    ):
        assert line in run_cli(command[0], story.log, *command[1:])[1]


def test_the_figures_are_those_of_the_cache_at_every_moment(played):
    work, inspector = played
    layout = work.cache.layout
    for event, stats in list(work.stats.items())[1::2]:
        snapshot = work.snapshots[event]
        summary, held = inspector.summary(stop=event + 1, periods=1), inspector.holders(event)
        for name in ("requests", "prompt_tokens", "reused_tokens", "evicted_blocks"):
            assert getattr(summary, name) == getattr(stats, name)
        assert sum(summary.misses.values()) == stats.prompt_tokens - stats.reused_tokens
        assert summary.cached_after == len(cached_blocks(snapshot))
        counts = np.array(
            [
                (g.blank, g.idle, g.private + g.active, g.host_idle, g.host_idle + g.host_blank)
                for g in stats.groups
            ]
        )
        assert [[s.blank, s.idle, s.held, s.on_host, s.host_blocks] for s in summary.occupancy] == [
            counts[groups].sum(axis=0).tolist() for groups in layout.spaces
        ]
        assert [r.blocks for r in inspector.tree(event).runs] == [r.blocks for r in snapshot.runs]
        tables = [
            {(g, block) for g, table in enumerate(s.tables) for block in table if block >= 0}
            for s in snapshot.sequences
        ]
        assert held.num_held_blocks == len(set().union(*tables))
        if arena := layout.arena:
            weights = [arena.chunk_bytes // group.per_chunk for group in layout.groups]
            sizes = [sum(weights[g] for g, _ in t) for t in (set().union(*tables), *tables)]
            assert [held.num_held_bytes, *(h.num_bytes for h in held.holders)] == sizes
            assert (summary.memory.num_bytes, summary.memory.held) == (stats.memory_bytes, sizes[0])
        before = work.random.choice(list(work.snapshots))
        gained = cached_blocks(snapshot).keys() - cached_blocks(work.snapshots[before]).keys()
        assert sum(len(change.blocks) for change in inspector.diff(before, event).added) == len(
            gained
        )


def test_each_state_s_and_block_s_story_is_the_model_s(played):
    """By brute force: what has left the tree is found by comparing it before and after an event."""
    work, inspector = played
    model, cached, history, phases = ModelState.empty(work.cache.layout), {}, {}, []
    for event in inspector.events(stop=inspector.now + 1):
        if (event.kind, event.reason) == ("Admitted", "request"):
            check_misses(inspector.why(event.request), event, cached, history, work.cache.layout)
        fold(model, event)
        before, cached = cached, cached_blocks(model.snapshot())
        history[event.number] = dict.fromkeys(before.keys() - cached.keys(), event)
        phases.append([list(group.phase) for group in model.groups])
    for group, block in ((0, 0), (0, 1), (len(model.groups) - 1, 0)):
        steps = {step.event.number: step.phase for step in inspector.block(block, group=group)}
        found = Phase.BLANK
        for number, expected in enumerate(phases):
            assert (found := steps.get(number, found)) == expected[group][block]


def check_misses(answer, event, cached, history, layout):
    left = {key: by for lost in history.values() for key, by in lost.items()}
    text = spell(unpack_tokens(event.tokens), event.media)
    start, end = event.num_reused_tokens, event.num_matched_tokens
    keys = [(layout.recurrent, event.scope, text[:at]) for at in range(start + 1, end + 1)]
    last = next((key for key in reversed(keys) if key in cached or key in left), None)
    for miss in answer.misses:
        if miss.start >= end:
            assert "state" not in miss.cause
            if miss.cause in ("evicted", "window"):
                size, lost = layout.tokens_per_block, (key[2] for key in history[miss.event])
                heads = [block[: (len(block) - 1) // size * size + 1] for block in lost]
                assert any(head == text[: len(head)] for head in heads)
        elif last is None or miss.start >= len(last[2]):
            assert (miss.cause, miss.end, miss.event) == ("no_state", end, None)
        elif last in cached:
            assert layout.groups[miss.group].window
        else:
            cause = "state_evicted" if left[last].reason == "pressure" else "no_state"
            assert (miss.cause, miss.end, miss.event) == (cause, len(last[2]), left[last].number)
