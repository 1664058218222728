"""What the guides to the log's tools show, and what the references to them claim."""

import json
import os
import re
import shlex
from datetime import UTC, datetime
from pathlib import Path

import pytest

from kvstate import CacheConfig, KVCacheManager
from kvstate.inspection import Cause, Inspector
from kvstate.log.format.versions import FORMATS
from kvstate.model import Event

DOCS = Path(__file__).parents[3] / "docs"
ALIAS = r"#[0-9a-f]{8}"  # each log has its own


def fenced(guide, language):
    page = (DOCS / "guides" / f"{guide}.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def row_of(reference, start):
    lines = (DOCS / "reference" / f"{reference}.md").read_text().splitlines()
    return next((line for line in lines if line.startswith(f"| {start}")), "")


@pytest.fixture
def run_programs(monkeypatch, tmp_path):
    def run_programs(guide):
        monkeypatch.chdir(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr("time.time", datetime(2026, 12, 1, 9, 30, tzinfo=UTC).timestamp)
            exec("\n".join(fenced(guide, "python")), {})

    return run_programs


@pytest.mark.parametrize("guide", ["audit", "debugging", "log", "prompts", "sizing", "what-if"])
def test_the_commands_print_what_the_guide_shows(run_cli, run_programs, guide):
    run_programs(guide)
    sessions = fenced(guide, "console")
    assert sessions
    for session in sessions:
        command, shown = re.sub(ALIAS, "#", session).split("\n", 1)
        _, out, _ = run_cli(*shlex.split(command.removeprefix("$ kvstate "), comments=True))
        assert shown.strip(".\n") in re.sub(ALIAS, "#", out)


@pytest.mark.slow
def test_the_events_load_into_duckdb_and_pandas(run_cli, run_programs):
    duckdb = pytest.importorskip("duckdb")
    pytest.importorskip("pandas")
    run_programs("debugging")
    Path("events.jsonl").write_text(run_cli("events", "run.kvlog", "--json")[1])
    summary = json.loads(run_cli("summary", "run.kvlog", "--json")[1])

    evictors = duckdb.sql(*fenced("queries", "sql")).fetchall()
    assert sum(count for _, count in evictors) == summary["removed"]["evicted"]
    exec(*fenced("queries", "py"), found := {})
    assert found["hit_rate"] == summary["hit_rate"]


def test_every_cause_is_described():
    assert [cause for cause in Cause if not row_of("answers", f"`{cause}`")] == []


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([*range(100), *range(500, 540)], Cause.NEVER_SEEN),
        ([*range(5), 999, *range(6, 140)], Cause.DIFFERS),
        ([*range(100), *range(500, 516)], Cause.DIFFERS),
    ],
    ids=["a new question", "another date", "a short ending"],
)
def test_new_text_is_told_from_a_change(tmp_path, prompt, cause):
    with KVCacheManager(CacheConfig(num_blocks=64), log=tmp_path / "log") as cache:
        cache.commit(cache.admit(list(range(140))))
        cache.admit(prompt, request_id="second")
    with Inspector(tmp_path / "log") as log:
        assert [miss.cause for miss in log.why("second").misses] == [cause, Cause.LAST_TOKEN]


@pytest.mark.parametrize("version", FORMATS)
def test_each_version_of_the_log_lists_its_events(version):
    kinds = [kind.__name__ for kind in FORMATS[version].rows if issubclass(kind, Event)]
    assert re.findall(r"`(\w+)`", row_of("log-format", f"{version}, for").split("|")[2]) == kinds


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
