import base64
import gzip
import io
import json
import sys

import pytest

from kvstate import InvalidArgument
from kvstate.audit import audit_capture
from tests.unit.audit.captures import (
    as_batches,
    batches,
    block_stored,
    created,
    history,
    json_lines,
    line,
    numbered,
    stored,
)

LEAKING = history("silent descendants", requests=30)[0]
SAVED = {
    "array": lambda records: json.dumps(records).encode(),
    "pretty": lambda records: json.dumps(records, indent=2).encode(),
    "polls": lambda records: f"{json.dumps(records[:9])}[]\n{json.dumps(records[9:])}".encode(),
    "bom and crlf": lambda records: json_lines(records).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda records: json_lines(records).encode("utf-16"),
    "gzip": lambda records: gzip.compress(json_lines(records).encode()),
    "cut off": lambda records: json_lines([*records, records[-1]]).encode()[:-9],
}


@pytest.fixture
def run(run_cli, tmp_path):
    def run(content, *options):
        (tmp_path / "capture").write_bytes(content.encode() if type(content) is str else content)
        return run_cli("audit", tmp_path / "capture", *options)

    return run


def test_payloads_in_hex_give_the_same_result(run):
    records, flags = as_batches(LEAKING), ("--capacity", 20, "--json")
    in_hex = [
        {
            "seq": record["seq"],
            "topic_hex": record["topic"].encode().hex(),
            "payload_hex": base64.b64decode(record["payload_b64"]).hex(),
        }
        for record in records
    ]
    assert run(json_lines(in_hex), *flags) == run(json_lines(records), *flags)
    in_hex[1]["payload_hex"] += "x"
    assert "line 2: `payload_hex` is not hexadecimal" in run(json_lines(in_hex))[2]


@pytest.mark.parametrize("encode", [numbered, as_batches])
@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_result(run, encode, form):
    def outcome(content):
        status, out, err = run(content, "--json", "--capacity", 20)
        result = json.loads(out)
        events = [(finding["kind"], finding["event"]) for finding in result["findings"]]
        return (status, result["live_blocks"], result["streams"], events), err

    expected, _ = outcome(json_lines(encode(LEAKING)))
    found, err = outcome(SAVED[form](encode(LEAKING)))
    assert found == expected
    assert found[0] == 1
    assert ("cut off" in err) == (form == "cut off")


def test_the_report_names_the_event_and_the_fault(run):
    first = json.loads(run(json_lines(numbered(LEAKING)), "--json")[1])["first_bad_event"]
    status, out, err = run(json_lines(numbered(LEAKING)))
    assert (status, err) == (1, "")
    assert f"proof: leak at event {first} (line {first + 1}, rank 0, group 0, device)" in out
    assert "the pattern fits: silent descendants" in out


def test_unknown_keys_are_ignored_and_unknown_types_are_warned_of(run):
    events = numbered([created(2), {"type": "Stored"}], latency=float("nan"))
    status, out, err = run(json_lines(events))
    assert (status, err) == (0, "warning: events of an unknown type were not audited: 1\n")
    assert "hint: unknown events at event 1" in out


def test_standard_input_is_read(run_cli, monkeypatch):
    content = json_lines(numbered([created(2), stored(None, 1)])).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    status, out, _ = run_cli("audit", "-")
    assert (status, out.splitlines()[-1]) == (0, "ok: no fault is proven")


def test_names_from_a_capture_stay_text(run):
    name = "\x1b[2j[bold]"
    _, out, _ = run(json_lines(batches(block_stored(1, 2, medium=name), topic=name)))
    assert "\x1b" not in out
    assert out.count("\\x1b[2j[bold]") == 4


GOOD = json_lines(numbered([created(2)]))
BAD = {
    "empty": ("", "holds no events"),
    "empty poll": ("[]", "holds no events"),
    "other JSON": ('{"timestamp": 0}', "line 1: not a KV event"),
    "text": (GOOD + "INFO started\n", "line 2: expected a JSON object"),
    "broken line": (GOOD + '{"event_id": 1, "data"\n' + GOOD, "line 2: not valid JSON"),
    "no blocks": (GOOD + '{"event_id":1,"data":{"type":"stored"}}', "line 2: the event lacks"),
    "bad hash": (GOOD + json_lines(numbered([stored(None, "xyz")], 1)), "line 2: a block hash"),
    "rounded hash": (json_lines(numbered([stored(None, 1.3e19)])), "blocks[0].block_hash"),
    "mixed": (GOOD + json_lines(batches([])), "line 2: Object missing required field `event_id`"),
    "not base64": ('{"seq": 0, "payload_b64": "!"}', "line 1: Invalid base64"),
    "not a batch": (json_lines([line(0, b"\x01")]), "line 1: not a batch of KV events"),
    "deep": (GOOD + '{"a":' * 100, "line 2: nested more than 64 levels"),
    "deep payload": (json_lines([line(0, b"\x92\x01" + b"\x91" * 99_999)]), "line 1: not a batch"),
    "many tiers": (json_lines(numbered([created(*[1] * 17)])), "more than 16 tiers"),
    "printed": ("Received event batch at 1.0:\n  - BlockRemoved()", "`kvstate record ENDPOINT`"),
    "many groups": (
        json_lines(batches([block_stored(None, 1, group_idx=n) for n in range(257)])),
        "more than 256 groups",
    ),
    "many topics": (
        json_lines(batches([], topic=str(n))[0] for n in range(4097)),
        "line 4097: more than 4,096 ranks and topics",
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_unreadable_input_gets_its_line_and_cause(run, name):
    content, cause = BAD[name]
    status, out, err = run(content)
    assert (status, out) == (2, "")
    assert cause in err


def test_bad_arguments_are_refused(run, run_cli, tmp_path):
    assert run(GOOD, "--capacity", 0)[0] == 2
    assert "No such file" in run_cli("audit", tmp_path / "absent")[2]
    assert "no log segments" in run_cli("audit", tmp_path)[2]
    with pytest.raises(InvalidArgument, match="path"):
        audit_capture(3)
