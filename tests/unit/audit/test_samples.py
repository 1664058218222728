"""Captures from real engines, beside an `expected.json` that was read from the engines' state."""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("KVSTATE_CAPTURES", ""))
SAMPLES = sorted(FOLDER.glob("*-*.json*")) if "KVSTATE_CAPTURES" in os.environ else []


@pytest.mark.skipif(not SAMPLES, reason="set KVSTATE_CAPTURES to the folder of sample captures")
@pytest.mark.parametrize("path", SAMPLES or [FOLDER], ids=lambda path: path.name)
def test_a_sample_agrees_with_its_engine(run_cli, path):
    name = "vllm-0.33.0-basic.jsonl" if "array" in path.name else path.name
    expected = json.loads((FOLDER / "expected.json").read_text())[name]
    needs_capacity = "capacity" in expected and path.suffix == ".jsonl"
    options = ["--capacity", expected["capacity"]] if needs_capacity else []
    status, out, _ = run_cli("audit", path, "--json", *options)
    result, leaked = json.loads(out), expected.get("leaked", [])

    def total(key):
        return sum(use[key] for stream in result["streams"] for use in stream["tiers"])

    assert (status, bool(result["findings"])) == (bool(leaked), bool(leaked))
    assert result["first_bad_event"] == expected.get("first_event_over_capacity")
    assert result["live_blocks"] == len(expected["resident_at_end"]) + len(leaked)
    assert result["events"] == expected["events"]
    assert total("stored") == expected["stored_blocks"]
    assert total("removed") == expected.get("removed_blocks", 0)
    assert total("repeated_stores") == expected["stored_while_live"]
    if "peak_live" in expected:
        assert total("peak") == expected["peak_live"]
        assert total("orphans") == expected["unreachable_at_end"]
    if leaked:
        assert result["findings"][0]["fits"] == "silent descendants"
