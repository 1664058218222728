"""What docs/debugging.md shows and claims."""

import json
import os
import re
import shlex
from datetime import UTC, datetime
from pathlib import Path

import pytest

from kvstate.inspection import Cause

PAGE = (Path(__file__).parents[3] / "docs" / "debugging.md").read_text()


def fenced(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def test_the_walk_through_prints_what_the_page_shows(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("time.time", datetime(2026, 12, 1, 9, 30, tzinfo=UTC).timestamp)
        for program in fenced("python"):
            exec(program, {})
    assert len(fenced("console")) == 3
    for session in fenced("console"):
        command, *shown = session.splitlines()
        status, out, _ = run_cli(*shlex.split(command.removeprefix("$ kvstate ")))
        assert (status, [line.rstrip() for line in out.splitlines()]) == (0, shown)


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
