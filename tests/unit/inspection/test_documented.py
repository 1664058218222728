"""What docs/guides/debugging.md shows and claims."""

import json
import os
import re
import shlex
from datetime import UTC, datetime
from pathlib import Path

import pytest

from kvstate.inspection import Cause

PAGE = (Path(__file__).parents[3] / "docs/guides/debugging.md").read_text()
ALIAS = r"#[0-9a-f]{8}"  # each log has its own


def fenced(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def run_programs(monkeypatch, folder):
    """All but the one that needs other libraries, which is returned."""
    monkeypatch.chdir(folder)
    *programs, last = fenced("python")
    with monkeypatch.context() as patch:
        patch.setattr("time.time", datetime(2026, 12, 1, 9, 30, tzinfo=UTC).timestamp)
        exec("\n".join(programs), {})
    return last


def test_the_walk_through_prints_what_the_page_shows(run_cli, tmp_path, monkeypatch):
    run_programs(monkeypatch, tmp_path)
    assert len(fenced("console")) == 4
    for session in fenced("console"):
        command, shown = re.sub(ALIAS, "#", session).split("\n", 1)
        status, out, _ = run_cli(*shlex.split(command.removeprefix("$ kvstate ")))
        assert status == 0
        assert shown.strip(".\n") in re.sub(ALIAS, "#", out)


@pytest.mark.slow
def test_the_events_load_into_duckdb_and_pandas(run_cli, tmp_path, monkeypatch):
    pytest.importorskip("duckdb")
    pytest.importorskip("pandas")
    program, found = run_programs(monkeypatch, tmp_path), {}
    Path("events.jsonl").write_text(run_cli("events", "run.kvlog", "--json")[1])
    exec(program, found)
    summary = json.loads(run_cli("summary", "run.kvlog", "--json")[1])
    assert found["hit_rate"] == summary["hit_rate"]
    assert sum(count for _, count in found["evictors"]) == summary["removed"]["evicted"]


def test_every_cause_is_described():
    assert [cause for cause in Cause if f"| `{cause}` |" not in PAGE] == []


@pytest.mark.slow
@pytest.mark.parametrize("tokens_per_block", [512, 16])
def test_the_causes_add_up_on_the_conversation_trace(run_cli, tmp_path, tokens_per_block):
    if "KVSTATE_TRACES" not in os.environ:
        pytest.skip("needs KVSTATE_TRACES, a folder with conversation_trace.jsonl")
    trace, log = Path(os.environ["KVSTATE_TRACES"]) / "conversation_trace.jsonl", tmp_path / "log"
    options = ["--pool-tokens", "3M", "--tokens-per-block", tokens_per_block, "--no-verify"]
    run = json.loads(run_cli("simulate", trace, *options, "--log", log, "--json")[1])
    misses = json.loads(run_cli("summary", log, "--json")[1])["misses"]
    for path in tmp_path.iterdir():  # over a gigabyte
        path.unlink()
    assert sum(misses.values()) == run["prompt_tokens"] - run["reused_tokens"]
    assert run["reused_tokens"] + misses["evicted"] == round(run["ceiling"] * run["prompt_tokens"])
