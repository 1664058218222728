import json
import os
import subprocess
import sys

import pytest

from kvstate import Media, ReuseScope
from kvstate.model.schema import event_from_json


@pytest.mark.parametrize(
    ("arguments", "line", "key", "value"),
    [
        (["summary"], "4 requests reused 5 of 57 tokens", "reused_tokens", 5),
        (["why", "again"], "for request flood, after 30.0 s idle", "num_tokens", 9),
        (["why", "--tokens", "100,101 102"], "2 of 3 tokens reused", "num_reused_tokens", 2),
        (["holders"], "3 of 8 blocks held by 1 sequences", "num_held_blocks", 3),
        (["tree", "--at", 3], "3 cached blocks in 1 runs", "event", 3),
        (["diff", 5, 11], "8 added, 3 removed, 0 moved", "moved", []),
        (["request", "again"], "it was never released", "is_released", False),
        (["block", 0], "Evicted", "warnings", []),
    ],
)
def test_each_question_has_a_table_and_json(run_cli, eviction, arguments, line, key, value):
    command, *rest = arguments
    status, out, err = run_cli(command, eviction, *rest)
    assert (status, err) == (0, "")
    assert line in out
    assert json.loads(run_cli(command, eviction, *rest, "--json")[1])[key] == value


def test_holders_are_sorted_by_age_or_size(run_cli, begin):
    story = begin()
    story.cache.commit(story.cache.admit(range(12), request_id="old"))
    story.cache.admit(range(13), request_id="large")
    story.cache.admit(range(100, 108), request_id="alone")
    for order, first in (("age", "old"), ("blocks", "large"), ("unshared", "alone")):
        assert run_cli("holders", story.log, "--sort", order)[1].splitlines()[2].startswith(first)


def test_events_are_filtered_and_are_json_lines(run_cli, eviction):
    def listed(*filters):
        out = run_cli("events", eviction, "--json", *filters)[1]
        return [event_from_json(json.loads(line)).number for line in out.splitlines()]

    assert listed("--start", 2, "--stop", 5) == [2, 3, 4]
    assert listed("--kind", "stored,Finished", "--request", "first") == [3, 5]
    assert listed("--block", 0, "--limit", 4) == [2, 3, 4, 7]
    assert listed("--salt", "nobody") == []
    assert listed("--unscoped", "--stop", 3) == [1, 2]
    table = run_cli("events", eviction, "--start", 7, "--stop", 8)[1].splitlines()
    assert table[1].split() == ["7", "30.000", "Evicted", "flood", "pressure", "0", "3", "[0-2]"]


def test_a_prompt_comes_from_a_file_with_its_scope_and_media(run_cli, begin, tmp_path):
    story = begin()
    story.serve("a", range(9), scope=ReuseScope("x", "y"), media=[Media(1, 3, b"\xab")])
    (prompt := tmp_path / "prompt.json").write_text(json.dumps(list(range(9))))
    options = ["--tokens-file", prompt, "--lora", "x", "--media", "1:3:ab"]
    assert "8 of 9 tokens reused" in run_cli("why", story.log, *options, "--salt", "y")[1]
    assert "first [lora=x salt=y] by request a" in run_cli("why", story.log, *options)[1]


def test_following_shows_events_as_they_come_and_needs_no_torch(begin):
    story = begin()
    story.serve("early", range(4))
    story.cache.flush()
    program = "import sys; sys.modules['torch'] = None; from kvstate.cli.main import main; main()"
    arguments = ["events", story.log, "--follow", "--kind", "Admitted", "--json"]
    command = [sys.executable, "-c", program, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["request"] == "early"
            story.serve("late", range(4))
            story.cache.flush()
            assert json.loads(follower.stdout.readline())["request"] == "late"
        finally:
            story.cache.close()
    assert follower.returncode == 0


def test_a_reader_that_has_seen_enough_is_no_fault(eviction):
    command = [sys.executable, "-m", "kvstate", "events", eviction]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as writer:
        writer.stdout.close()
        assert (writer.stderr.read(), writer.wait()) == (b"", 141)


def test_a_closed_standard_output_is_named(eviction):
    command = ["sh", "-c", '"$0" -m kvstate events "$1" >&-', sys.executable, eviction]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (2, "error: standard output is closed\n")


def test_names_stay_text_in_the_terminal(run_cli, begin):
    story, name = begin(), "\x1b[2J[bold]{x}\n"
    story.serve(name, range(9), scope=ReuseScope(name))
    story.cache.admit(list(range(9)), ReuseScope(name), request_id=name)
    story.cache.admit(list(range(9)), request_id="next")
    for command, *rest in (
        *(["events"], ["tree"], ["holders"], ["diff", 0], ["block", 0]),
        *(["request", name], ["why", "next"]),
    ):
        out = run_cli(command, story.log, *rest)[1]
        assert r"\x1b[2J[bold]{x}\n" in out
        assert "\x1b" not in out


def test_a_narrow_terminal_cuts_no_name_in_two(run_cli, begin, monkeypatch):
    story, name = begin(), "chatcmpl-" + "5f" * 16
    story.cache.admit([1, 2], request_id=name)
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert name in run_cli("holders", story.log)[1]


def test_a_name_that_the_locale_lacks_is_spelled_out(begin):
    story = begin()
    story.cache.admit([1, 2], request_id="\u8bf7")
    story.cache.flush()
    command = [sys.executable, "-m", "kvstate", "holders", story.log]
    locale = {**os.environ, "PYTHONIOENCODING": "latin-1"}
    assert rb"\u8bf7" in subprocess.run(command, env=locale, capture_output=True, check=True).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["why", "nobody"], "no admission of a request 'nobody'"),
        (["why"], "give one of"),
        (["why", "again", "--salt", "x"], "a request has its own"),
        (["why", "--tokens", "1,two"], "token 1 is 'two'"),
        (["why", "--tokens", ""], "at least one token"),
        (["why", "--tokens", "99999999999"], "too large"),
        (["why", "--tokens", "1", "--media", "x"], "START:END:HEX"),
        (["request", "nobody"], "no request or pin"),
        (["tree", "--at", 999], "there is no event 999"),
        (["tree", "--at", -1], "must be an integer from 0"),
        (["holders", "--at", 999], "known up to event"),
        (["block", 8], "from 0 to 7"),
        (["block", 0, "--group", 1], "from 0 to 0"),
        (["events", "--kind", "Lost"], "no kind of event 'Lost'"),
        (["watch", "--window", "nan"], "window must be above 0"),
        (["summary", "--start", 999], "the range has no events"),
    ],
)
def test_bad_questions_are_refused_by_name(run_cli, eviction, arguments, message):
    status, out, err = run_cli(arguments[0], eviction, *arguments[1:])
    assert (status, out) == (2, "")
    assert message in err


def test_a_report_is_private_and_replaces_only_a_report(run_cli, eviction, tmp_path):
    page, data = tmp_path / "page.html", eviction.read_bytes()
    for _ in range(2):
        status, out, _ = run_cli("report", eviction, "-o", page, "--json")
        assert (status, json.loads(out)["bytes"]) == (0, page.stat().st_size)
    assert page.stat().st_mode & 0o777 == 0o600
    for taken in (eviction, tmp_path, tmp_path / "nowhere" / "page.html"):
        assert run_cli("report", eviction, "-o", taken)[0] == 2
    assert eviction.read_bytes() == data
