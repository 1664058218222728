import json

import pytest
from msgspec.structs import replace

from kvstate import KVCacheManager
from kvstate.log import LogConfig, LogWriter
from kvstate.log.reading import verifying
from kvstate.model import Created, Evicted, Released, Stored, Tier, fold
from tests.unit.log.support import PLAIN, join, record, serve_many, split


def faulty_log(path, *, change=lambda event: event, misreport=lambda snapshot: snapshot):
    """The log of a cache whose events or snapshots are tampered with on their way."""
    with KVCacheManager(PLAIN) as cache:
        log = LogConfig(path, checkpoint_events=30)
        writer = LogWriter(log, PLAIN, lambda: misreport(cache.snapshot()))
        writer([Created(0, 0.0, None, None, "start", 0, Tier.DEVICE, PLAIN.layout)])
        cache.subscribe(lambda events: writer(list(filter(None, map(change, events)))))
        serve_many(cache, range(30))
    writer.close()


def test_a_sound_log(tmp_path, run_cli):
    events, _ = record(LogConfig(tmp_path / "log", checkpoint_events=100))
    status, out, err = run_cli("verify", tmp_path / "log", "--json")
    result = json.loads(out)
    assert (status, err, result["events"], result["closed"]) == (0, "", len(events) + 1, True)
    assert result["checkpoints"] > 2
    status, out, _ = run_cli("verify", tmp_path / "log", "--follow")
    assert (status, out.split()[:3]) == (0, ["ok:", str(len(events) + 1), "events"])


@pytest.mark.parametrize(
    ("rule", "change"),
    [
        ("events-in-order", lambda e: None if isinstance(e, Evicted) else e),
        ("freed-is-exact", lambda e: replace(e, freed=e.blocks) if isinstance(e, Released) else e),
        ("parent-first", lambda e: replace(e, parent=63) if isinstance(e, Stored) else e),
    ],
)
def test_an_illegal_event_is_a_fault(tmp_path, run_cli, rule, change):
    faulty_log(tmp_path / "log", change=change)
    status, out, err = run_cli("verify", tmp_path / "log", "--json")
    result = json.loads(out)
    assert (status, result["ok"], result["violation"]["rule"]) == (1, False, rule)
    assert rule in err
    assert 0 < result["events"] <= result["violation"]["event"]


def test_a_change_without_an_event_is_caught_at_the_next_checkpoint(tmp_path, run_cli):
    lost = []

    def lose_a_leaf(snapshot):
        lost.extend(run.blocks for run in snapshot.runs[-1:])
        return replace(snapshot, runs=snapshot.runs[:-1])

    faulty_log(tmp_path / "log", misreport=lose_a_leaf)
    status, out, _ = run_cli("verify", tmp_path / "log", "--json")
    violation = json.loads(out)["violation"]
    assert (status, violation["rule"], violation["block"]) == (1, "checkpoint-agrees", min(lost[0]))


def test_a_missing_record_is_a_fault(tmp_path, run_cli):
    record(tmp_path / "log")
    records = split((tmp_path / "log").read_bytes())
    (tmp_path / "log").write_bytes(join(records[:-2] + records[-1:]))
    status, _, err = run_cli("verify", tmp_path / "log")
    assert status == 1
    assert "events-in-order" in err


def test_a_torn_tail_is_a_warning_and_damage_an_error(tmp_path, run_cli):
    record(tmp_path / "log")
    data = (tmp_path / "log").read_bytes()
    head, _ = split(data)[5]
    (tmp_path / "torn").write_bytes(data[: head.end - 1])
    (tmp_path / "damaged").write_bytes(data[: head.end - 9] + b"nonsense!" + data[head.end :])
    for name, key, expected in [("torn", "torn_tail", 0), ("damaged", "damage", 2)]:
        status, out, err = run_cli("verify", tmp_path / name, "--json")
        result = json.loads(out)
        assert (status, result["events"]) == (expected, head.next_event)
        assert result[key]["offset"] == head.offset
        assert name in err.replace(str(tmp_path / name), "")
        assert f"offset {head.offset}" in err


def test_what_is_no_log_is_bad_input(tmp_path, run_cli):
    (tmp_path / "notes").write_text("hello")
    for name in ("notes", "missing\x1b[2J"):
        status, out, err = run_cli("verify", tmp_path / name, "--json")
        assert (status, out, err.count("\n")) == (2, "", 1)
        assert "\x1b" not in err


def test_a_follower_that_is_stopped_says_how_much_it_left(tmp_path, run_cli, monkeypatch):
    def fold_until_stopped(model, event):
        if event.number == 40:
            raise KeyboardInterrupt
        fold(model, event)

    events, _ = record(tmp_path / "log")
    monkeypatch.setattr(verifying, "fold", fold_until_stopped)
    status, _, err = run_cli("verify", tmp_path / "log", "--follow")
    assert status == 0
    assert err == f"warning: stopped after event 39, {len(events) - 39} short of the end\n"
