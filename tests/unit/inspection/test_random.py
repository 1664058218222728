"""Every answer against a brute-force one, on random workloads."""

import os
from collections import Counter

import numpy as np
import pytest

from kvstate import CacheConfig
from kvstate.arguments import pack_prompt
from kvstate.inspection import Cause, Inspector
from kvstate.log import LogConfig, LogReader
from kvstate.model import Admitted, ModelState, Phase, Rematched, fold, unpack_tokens
from kvstate.planning.prompt import prompt_of
from tests.unit.inspection.oracle import Oracle, cached_blocks, spell
from tests.unit.inspection.workload import Recorded

IS_LONG = os.environ.get("KVSTATE_FUZZ") == "long"
SEEDS = range(600 if IS_LONG else 30)
CRAMPED = CacheConfig(num_blocks=3, tokens_per_block=4)  # only a full pool has takeovers


def by_token(explanation):
    missed = [
        (at, (m.cause.value, None if m.cause is Cause.OTHER_SCOPE else m.event, m.request))
        for m in explanation.misses
        for at in range(m.start, m.end)
    ]
    assert len(missed) == explanation.num_tokens - explanation.num_reused_tokens
    return missed


def skipped_tokens(events, request):
    return {
        len(event.tokens) // 4 - back - 1
        for event in events
        if isinstance(event, Rematched) and event.request == request
        for back in range(event.num_skipped_tokens)
    }


def check_causes(seed, log):
    work = Recorded(seed, log).played(90) if seed % 5 else Recorded(seed, log, CRAMPED).served(60)
    prompts = [work.prompt(least_new=1) for _ in range(4)]
    matches = [work.cache.match(tokens, scope, media=media) for tokens, scope, media in prompts]
    events, stats = list(work.events), work.cache.stats()
    work.cache.close()
    oracle, totals = Oracle(next(LogReader(log).events())), Counter()
    with Inspector(log) as inspector:
        for event in events:
            if isinstance(event, Admitted) and event.reason == "request":
                text = spell(unpack_tokens(event.tokens), event.media)
                hit, skipped = event.num_reused_tokens, skipped_tokens(events, event.request)
                causes = oracle.explain(event.scope, text, hit, event.max_reuse)
                expected = [(at, why) for at, why in enumerate(causes, hit) if at not in skipped]
                answer = inspector.why(event.request)
                assert by_token(answer) == expected, (seed, event)
                totals.update(why[0] for _, why in expected if event.counted)
                for miss in answer.misses:
                    idle = {loss[4] for loss in oracle.losses if loss[2] == miss.event}
                    assert miss.idle_seconds in (idle or {None}), (seed, miss)
            oracle.apply(event)
        for (tokens, scope, media), match in zip(prompts, matches):
            answer = inspector.why_prompt(tokens, scope, media=media)
            assert answer.num_reused_tokens == match
            keyed = prompt_of(oracle.layout, pack_prompt(tokens, len(tokens)), scope, media)
            causes = oracle.explain(scope, spell(unpack_tokens(keyed.keys), keyed.key_media), match)
            assert by_token(answer) == list(enumerate(causes, match)), seed
        summary = inspector.summary()
    assert Counter(summary.misses) == totals
    assert totals.total() == stats.prompt_tokens - stats.reused_tokens
    assert summary.cached_after == len(oracle.cached)
    for name in ("requests", "prompt_tokens", "reused_tokens", "evicted_blocks"):
        assert getattr(summary, name) == getattr(stats, name), (seed, name)
    assert sum(summary.removed.values()) == sum(loss[1] != "not_stored" for loss in oracle.losses)
    phases = np.array([(g.blank, g.idle, g.private + g.active) for g in stats.groups])
    assert [[space.blank, space.idle, space.held] for space in summary.occupancy] == [
        phases[groups].sum(axis=0).tolist() for groups in oracle.layout.spaces
    ]
    ages = sorted(loss[4] for loss in oracle.losses if loss[1] in ("evicted", "window"))
    if found := summary.eviction_ages:
        assert (found.least, found.median, found.most) == (
            ages[0],
            ages[(len(ages) - 1) // 2],
            ages[-1],
        )
    assert len(ages) == (found.num_blocks if found else 0)
    return totals


def test_each_token_has_the_cause_that_brute_force_gives(tmp_path):
    totals = sum((check_causes(seed, tmp_path / str(seed)) for seed in SEEDS), Counter())
    rare = set() if IS_LONG else {Cause.PARTIAL_MEDIA, Cause.RETRACTED}  # stories have them too
    assert set(totals) | rare == set(Cause) - {Cause.UNKNOWN, Cause.NO_STATE, Cause.STATE_EVICTED}


@pytest.mark.parametrize("partial_reuse", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_evicted_means_that_a_larger_pool_would_have_served_it(tmp_path, seed, partial_reuse):
    def summary(num_blocks):
        log = tmp_path / str(num_blocks)
        config = CacheConfig(num_blocks=num_blocks, tokens_per_block=3, partial_reuse=partial_reuse)
        Recorded(seed, log, config, without=["chunks", "reserve"]).served(80).cache.close()
        with Inspector(log) as inspector:
            answer = inspector.summary()
        return answer.reused_tokens + answer.misses["taken_over"], answer.misses["evicted"]

    (served, evicted), (served_by_large, evicted_by_large) = summary(8), summary(1000)
    assert evicted > 0 == evicted_by_large
    assert served + evicted == served_by_large


@pytest.fixture(params=range(10))
def played(request, tmp_path):
    work = Recorded(request.param, LogConfig(tmp_path / "log", checkpoint_events=60)).played(70)
    with work.cache, Inspector(tmp_path / "log") as inspector:
        yield work, inspector


def test_the_tree_and_its_holders_are_those_of_the_live_cache(played):
    work, inspector = played
    for event, snapshot in list(work.snapshots.items())[::4]:
        tree, held = inspector.tree(event), inspector.holders(event)
        assert [(r.group, r.scope, r.parent, r.blocks, r.tier) for r in tree.runs] == [
            (r.group, r.scope, r.parent, r.blocks, r.tier) for r in snapshot.runs
        ]
        for run in tree.runs:
            ids = set(run.blocks)
            ids |= {d.block for d in snapshot.duplicates if d.group == run.group and d.twin in ids}
            holding = (s for s in snapshot.sequences if ids.intersection(s.tables[run.group]))
            assert set(run.holders) == {sequence.request for sequence in holding}
        tables = [
            {(g, block) for g, table in enumerate(s.tables) for block in table if block >= 0}
            for s in snapshot.sequences
        ]
        counts = Counter(block for table in tables for block in table)
        assert held.num_held_blocks == len(counts)
        assert [(h.sequence, h.num_blocks, h.num_unshared_blocks) for h in held.holders] == [
            (s.id, len(table), sum(counts[block] == 1 for block in table))
            for s, table in zip(snapshot.sequences, tables)
        ]
        for holder in held.holders:
            own = [e for e in work.events if e.sequence == holder.sequence]
            assert holder.age_seconds == work.events[event - 1].time - own[0].time
            assert holder.released_at == (own[-1].number if own[-1].kind == "Finished" else None)


def test_a_difference_is_that_of_the_sets_of_prefixes(played):
    work, inspector = played

    def ids(changes):
        return sorted((change.group, block) for change in changes for block in change.blocks)

    for _ in range(20):
        before, after = work.random.choices(list(work.snapshots), k=2)
        old, new = (cached_blocks(work.snapshots[event]) for event in (before, after))
        answer = inspector.diff(before, after)
        assert ids(answer.added) == sorted((k[0], new[k][0]) for k in new.keys() - old.keys())
        assert ids(answer.removed) == sorted((k[0], old[k][0]) for k in old.keys() - new.keys())
        moved = (k for k in old.keys() & new.keys() if old[k][1] != new[k][1])
        assert ids(answer.moved) == sorted((k[0], new[k][0]) for k in moved)


def test_a_block_s_life_has_every_change_that_the_model_makes(played):
    work, inspector = played
    model, phases, counts = ModelState.empty(work.cache.layout), [], []
    space = work.cache.layout.spaces[0]
    for event in inspector.events():
        fold(model, event)
        phases.append(list(model.groups[0].phase))
        tables = (s.tables[group] for s in model.sequences.values() for group in space)
        counts.append(Counter(block for table in tables for block in table))
    for block in range(len(phases[0])):
        steps = {s.event.number: (s.phase, s.num_holders) for s in inspector.block(block)}
        found = (Phase.BLANK, 0)
        for number, expected in enumerate(phases):
            found = steps.get(number, found)
            assert found == (expected[block], counts[number][block])


def test_a_request_s_life_has_all_its_events(played):
    work, inspector = played
    for name in {event.request for event in work.events[::9]} - {None}:
        own = tuple(event for event in work.events if event.request == name)
        assert inspector.request(name).events == own == tuple(inspector.events(request=name))
