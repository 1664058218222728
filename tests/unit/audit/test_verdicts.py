import random
import tracemalloc

import pytest

from kvstate.audit import audit_capture
from tests.unit.audit.captures import (
    CLEARED,
    as_batches,
    audit,
    batches,
    block_removed,
    block_stored,
    created,
    history,
    json_lines,
    kinds,
    moved,
    numbered,
    removed,
    stored,
)


def tiers(result):
    return {(use.group, use.tier): use for stream in result.streams for use in stream.tiers}


@pytest.mark.parametrize("encode", [numbered, as_batches])
def test_a_healthy_engine_has_no_findings(tmp_path, encode):
    data, resident = history()
    result = audit(tmp_path, encode(data), capacity=20)
    assert (result.findings, result.warnings, result.live_blocks) == ((), (), len(resident))
    assert abs(result.streams[0].tiers[0].growth) < 0.05


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", ["silent descendants", "silent leaf takeover"])
def test_a_leak_is_proven_at_the_first_excess_and_its_fault_is_named(tmp_path, fault, seed):
    data, _ = history(fault, seed=seed)
    counts = [0]
    for item in data[1:]:
        counts.append(counts[-1] + len(item.get("blocks", ())) - len(item.get("block_hashes", ())))
    first = next(number for number, count in enumerate(counts) if count > 20)
    for result, event in (
        (audit(tmp_path, numbered(data)), first),
        (audit(tmp_path, as_batches(data), capacity=20), first - 1),
    ):
        proof = result.findings[0]
        assert (proof.level, proof.kind, proof.event, proof.fits) == ("proof", "leak", event, fault)
        assert (proof.count, result.live_blocks) == (max(counts) - 20, counts[-1])


def test_a_takeover_before_any_eviction_is_named(tmp_path):
    result = audit(tmp_path, numbered([created(2), stored(None, 1, 2), stored(1, 3)]))
    assert (result.first_bad_event, result.findings[0].fits) == (2, "silent leaf takeover")


def test_a_stream_without_removals_fits_dropped_events(tmp_path):
    data = [item for item in history()[0] if item["type"] != "removed"]
    result = audit(tmp_path, numbered(data))
    assert (result.findings[0].kind, result.findings[0].fits) == ("leak", "dropped events")
    assert result.streams[0].tiers[0].growth == 1


def test_without_a_capacity_a_leak_is_only_hinted_at(tmp_path):
    result = audit(tmp_path, as_batches(history("silent descendants")[0]))
    assert (result.ok, kinds(result)) == (True, ["orphans"])
    assert "--capacity" in result.warnings[0]


@pytest.mark.parametrize("encode", [numbered, as_batches])
@pytest.mark.parametrize("seed", range(10))
def test_losing_repeating_or_reordering_messages_blames_no_healthy_engine(tmp_path, encode, seed):
    rng, records = random.Random(seed), encode(history(seed=seed)[0])
    for _ in range(4):
        start = rng.randrange(len(records) - 20) * (rng.random() < 0.8)
        del records[start : start + rng.randint(1, 20)]
    lossy = audit(tmp_path, records, capacity=20)
    assert set() < set(kinds(lossy)) <= {"gap", "late_start", "over_capacity"}
    for _ in range(10):
        record = records.pop(rng.randrange(len(records)))
        for _ in range(rng.randint(1, 2)):
            records.insert(rng.randrange(len(records)), record)
    assert audit(tmp_path, records, capacity=20).ok


def test_after_a_gap_only_later_blocks_count_towards_a_proof(tmp_path):
    events = numbered([created(2), stored(None, 1, 2), removed(1, 2), stored(None, 3, 4)])
    del events[2]
    result = audit(tmp_path, events)
    assert [(f.kind, f.event, f.fits) for f in result.findings] == [
        ("gap", 3, "dropped events"),
        ("over_capacity", 3, "dropped events"),
    ]
    assert (result.ok, result.live_blocks, result.streams[0].missing) == (True, 4, 1)
    assert audit(tmp_path, events + numbered([stored(4, 5)], 4)).first_bad_event == 4


def test_unknown_parents_and_removals_are_hints_only_if_nothing_was_missed(tmp_path):
    events = [block_stored(1, 2), block_removed(9)]
    whole, late = audit(tmp_path, batches(*events)), audit(tmp_path, batches(*events, first=5))
    assert (kinds(whole), kinds(late)) == (["orphans", "unknown_removals"], ["late_start"])
    assert (whole.streams[0].tiers[0].orphans, late.streams[0].tiers[0].orphans) == (1, 0)
    assert kinds(audit(tmp_path, batches(CLEARED, *events, first=5))) == kinds(whole)


def test_a_restart_empties_the_cache_and_forgets_its_size(tmp_path):
    life = numbered([created(2), stored(None, 1, 2)])
    result = audit(tmp_path, life + life)
    assert (kinds(result), result.live_blocks, result.streams[0].restarts) == (["restart"], 2, 1)
    result = audit(tmp_path, life + numbered([stored(None, 5, 6, 7)], 1))
    assert (kinds(result), result.live_blocks) == (["restart", "gap"], 3)


def test_overlapping_polls_are_read_once(tmp_path):
    data, resident = history()
    result = audit(tmp_path, numbered(data)[:60] + numbered(data)[40:])
    assert (result.findings, result.live_blocks, result.events) == ((), len(resident), len(data))
    assert result.streams[0].repeated_messages == 20


def test_a_straggler_is_no_restart(tmp_path):
    a, b, c, d = batches(*(block_stored(None, block) for block in range(4)))
    result = audit(tmp_path, [a, c, b, d])
    assert (kinds(result), result.live_blocks) == (["gap", "out_of_order"], 4)


def test_ranks_and_topics_are_numbered_and_judged_apart(tmp_path):
    ranks = [
        numbered([created(size), stored(None, 1, 2)], attention_dp_rank=rank)
        for rank, size in enumerate([2, 1])
    ]
    result = audit(tmp_path, [event for pair in zip(*ranks) for event in pair])
    assert [(f.kind, f.rank, f.line) for f in result.findings] == [("leak", 1, 4)]
    store = block_stored(None, 1)
    workers = batches(store) + batches(store, rank=1) + batches(store, topic="other")
    result = audit(tmp_path, workers, capacity=1)
    assert (result.findings, result.live_blocks) == ((), 3)


def test_tensorrt_windows_share_numbers_but_not_pools(tmp_path):
    data = [created(2), created(2), stored(None, 1, 2), stored(None, 1, 2), removed(1), removed(1)]
    events = [{**e, "window_size": [64, 4096][e["event_id"] % 2]} for e in numbered(data)]
    assert audit(tmp_path, events[:5]).findings == ()
    assert [(f.kind, f.group) for f in audit(tmp_path, events).findings] == [
        ("orphans", "window 4096")
    ]


def test_tensorrt_blocks_move_between_tiers_and_leave_from_either(tmp_path):
    data = [created(2, 1), stored(None, 1, 2), moved(2, 0, 1), stored(1, 3), removed(2)]
    result = audit(tmp_path, numbered([*data, moved(3, 0, 1)]))
    assert result.findings == ()
    assert [(u.live, u.stored, u.removed) for u in tiers(result).values()] == [(1, 3, 2), (1, 2, 1)]
    proof = audit(tmp_path, numbered([*data[:4], moved(3, 0, 1)])).findings[0]
    assert (proof.kind, proof.tier, proof.event) == ("leak", "host", 4)


def test_tensorrt_tells_of_an_offload_before_the_removal_that_made_room(tmp_path):
    data = [created(2, 1), stored(None, 1), stored(None, 2), moved(1, 0, 1), moved(2, 0, 1)]
    assert audit(tmp_path, numbered([*data, removed(1), stored(None, 3)])).findings == ()
    assert audit(tmp_path, numbered([*data, stored(None, 3), removed(1)])).first_bad_event == 4


def test_the_move_of_a_block_that_was_never_stored_proves_nothing(tmp_path):
    assert audit(tmp_path, numbered([created(2, 1), moved(1, 0, 1), moved(2, 0, 1)])).ok


def test_the_capacity_stated_for_several_layer_groups_is_an_estimate(tmp_path):
    data = numbered([created(2), created(2), stored(None, 1, 2, 3)])
    events = [{**event, "layer_group_id": event["event_id"] % 2} for event in data]
    result = audit(tmp_path, events)
    assert (kinds(result), "estimate" in result.warnings[0]) == (["over_capacity"], True)
    assert kinds(audit(tmp_path, events, capacity=2)) == ["leak"]


def test_a_reported_hit_lists_blocks_behind_the_window_that_are_not_there(tmp_path):
    report = block_stored(None, 1, 2, kv_cache_spec_kind="sliding_window")
    records = batches(report, block_removed(1), {**report, "block_hashes": [3]}, report)
    assert kinds(audit(tmp_path, records, capacity=2)) == ["over_capacity"]


def test_hashes_may_be_signed_hexadecimal_or_bytes(tmp_path):
    data = [created(2), stored(None, -1, "ab" * 32), removed("AB" * 32, (1 << 64) - 1)]
    events = [block_stored(None, -1, b"\1" * 32), block_removed(b"\1" * 32, (1 << 64) - 1)]
    for records in numbered(data), batches(*events):
        result = audit(tmp_path, records)
        assert (result.findings, result.live_blocks) == ((), 0)


def test_a_repeated_store_is_a_hint_for_tensorrt_and_a_copy_for_vllm(tmp_path):
    data = [created(2), stored(None, 1), stored(None, 1), removed(1)]
    tensorrt, vllm = audit(tmp_path, numbered(data)), audit(tmp_path, as_batches(data))
    assert (kinds(tensorrt), tensorrt.live_blocks) == (["repeated_stores"], 0)
    assert (kinds(vllm), vllm.live_blocks, vllm.streams[0].tiers[0].repeated_stores) == ([], 1, 1)


@pytest.mark.parametrize(
    "events",
    [
        [block_stored(None, 1), block_stored(None, 1), block_removed(1), block_stored(None, 2)],
        [block_stored(None, 1), block_stored(None, 2, size=2)],
        [block_stored(None, 2, size=2), block_stored(None, 1)],
        [block_stored(None, 1), {"type": "BlockDropped"}, block_stored(None, 2)],
        [block_stored(None, 1), [block_stored(None, 2), block_removed(1)]],
    ],
    ids=[
        "store on a hit",
        "partial entry",
        "partial entry first",
        "unknown type",
        "within a batch",
    ],
)
def test_an_excess_that_a_legal_engine_could_show_is_no_proof(tmp_path, events):
    assert audit(tmp_path, batches(*events), capacity=1).ok


def test_vllm_groups_share_the_capacity_and_windows_may_have_orphans(tmp_path):
    window = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window"}
    records = batches(
        [block_stored(None, 1, 2), block_stored(None, 1, 2, **window)],
        block_removed(1, group_idx=1),
        block_stored(None, 1, size=0, medium="CPU"),
    )
    result = audit(tmp_path, records, capacity=4)
    assert result.findings == ()
    assert {key: (use.live, use.orphans) for key, use in tiers(result).items()} == {
        ("0", "device"): (2, 0),
        ("0", "host"): (1, 0),
        ("1", "device"): (1, 1),
    }
    proof = audit(tmp_path, records, capacity=3).findings[0]
    assert (proof.kind, proof.event, proof.batch) == ("leak", 1, 0)


def test_parents_may_come_first_within_one_removal(tmp_path):
    assert audit(tmp_path, batches(block_stored(None, 1, 2), block_removed(1, 2))).findings == ()


def test_storing_a_parent_again_ends_its_orphans(tmp_path):
    events = [block_stored(None, *range(1, 5000)), block_removed(1), block_stored(None, 1)]
    counts = [audit(tmp_path, batches(*events[:n])).streams[0].tiers[0].orphans for n in (2, 3)]
    assert counts == [4998, 0]


def test_the_users_capacity_replaces_the_stated_one(tmp_path):
    result = audit(tmp_path, numbered([created(1), stored(None, 1, 2)]), capacity=2)
    assert result.ok
    assert "replaces the 1 blocks" in result.warnings[0]


@pytest.mark.parametrize("seed", range(20))
def test_nonsense_with_cycles_is_counted_like_a_plain_set(tmp_path, seed):
    rng, data, live = random.Random(seed), [], set()
    for _ in range(200):
        blocks = rng.choices(range(7), k=rng.randint(0, 3))
        if rng.random() < 0.5:
            data.append(stored(rng.choice([None, *range(7)]), *blocks, level=rng.randrange(2)))
            live.update(blocks)
        else:
            data.append(removed(*blocks))
            live.difference_update(blocks)
    assert audit(tmp_path, numbered(data)).live_blocks == len(live)


def test_memory_follows_live_blocks_and_not_the_length(tmp_path):
    def peak(num_chains):
        chains = [range(n * 200 + 1, n * 200 + 200) for n in range(num_chains)]
        events = [[block_stored(c[0] - 1, *c, size=24), block_removed(*c)] for c in chains]
        (tmp_path / "capture").write_text(json_lines(batches(*events)))
        tracemalloc.start()
        try:
            assert audit_capture(tmp_path / "capture").live_blocks == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(300) < 1.2 * peak(100)
