"""Logs that are still being written: the index goes on where it stopped, and `watch` follows."""

import json
import os
import pty
import subprocess
import sys

import pytest

from kvstate import LogConfig, ReuseScope
from kvstate.inspection import Inspector
from kvstate.inspection.index.builder import Builder
from tests.unit.inspection.test_random import IS_LONG
from tests.unit.inspection.workload import Recorded, RecordedHybrid


@pytest.fixture
def indexed(monkeypatch):
    """The numbers of the events that any builder takes in."""
    numbers, real = [], Builder._observe

    def observe(builder, event):
        numbers.append(event.number)
        real(builder, event)

    monkeypatch.setattr(Builder, "_observe", observe)
    return numbers


@pytest.mark.parametrize("seed", range(100 if IS_LONG else 4))
def test_an_index_built_in_steps_answers_as_one_built_at_once(tmp_path, indexed, seed):
    log = tmp_path / "log"
    work = (RecordedHybrid if seed % 4 > 1 else Recorded)(
        seed, LogConfig(log, max_bytes=1 << 30, checkpoint_events=90) if seed % 2 else log
    )
    for _ in range(8):
        work.played(9)
        with Inspector(log) as inspector:
            now = inspector.now
    assert indexed == list(range(now + 1))
    prompt, scope, media = work.prompt(least_new=1)
    work.cache.close()
    answers = []
    for index in (None, tmp_path / "fresh"):
        with Inspector(log, index=index) as inspector:
            names = [
                e.request for e in work.events if (e.kind, e.reason) == ("Admitted", "request")
            ]
            answers.append(
                [
                    *(inspector.summary(), inspector.summary(stop=now // 2), inspector.holders()),
                    inspector.why_prompt(prompt, scope, media=media),
                    *map(inspector.why, names),
                ]
            )
    assert answers[0] == answers[1]


def test_an_index_forgets_what_the_cap_has_taken(begin):
    story = begin(log={"max_bytes": 16 << 10}).churn(3)
    for count in (0, 300):
        with Inspector(story.churn(count).log) as inspector:
            summary = inspector.summary()
    assert summary.first_event == inspector.reader.first_event > 0


def test_watching_shows_the_last_seconds_and_reads_each_event_once(begin, indexed):
    story = begin(num_blocks=64).churn(100)
    with Inspector(story.log) as inspector:
        moments = inspector.watch(window=10, interval=0.001, show_salts=False)
        first = next(moments)
        story.now += 60
        story.cache.admit(range(900, 940), ReuseScope(salt="secret"), request_id="leak")
        second = next(moments)
        story.cache.close()
        (last,) = moments
    assert (first.recent.requests, first.recent.hit_rate, first.is_last) == (10, 7 / 8, False)
    assert (second.recent.requests, second.recent.hit_rate) == (1, 0)
    assert second.wall_time - first.wall_time == pytest.approx(60)
    assert [(h.request, h.num_blocks) for h in last.holdings.holders] == [("leak", 10)]
    assert "secret" not in repr(last)
    assert indexed == list(range(last.holdings.event + 1))


def test_watching_a_capped_log_outlasts_its_segments(begin):
    story = begin(log={"max_bytes": 16 << 10}).churn(3)
    with Inspector(story.log) as inspector:
        moments = inspector.watch(window=5, interval=0.001)
        for count in (10, 150, 400, 10):
            story.churn(count)
            inspector.reader.refresh()
            moment = next(moments)
            assert moment.holdings.event == story.cache.snapshot().last_event
            assert moment.recent.requests == 5


def test_watching_ends_when_the_writer_is_gone(begin, run_cli, monkeypatch, tmp_path):
    monkeypatch.setattr("kvstate.inspection.questions.live.PATIENCE", 0.05)
    story = begin().churn(3)
    story.cache.flush()
    (orphan := tmp_path / "orphan").write_bytes(story.log.read_bytes())
    status, out, _ = run_cli("watch", orphan, "--interval", 0.01, "--json")
    views = [json.loads(line) for line in out.splitlines()]
    assert (status, views[-1]["is_last"], views[-1]["recent"]["requests"]) == (0, True, 3)
    assert len(views) <= 2


def test_a_terminal_gets_one_view_that_is_drawn_again(begin):
    story = begin().churn(3)
    story.cache.flush()
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "kvstate", "watch", story.log, "--interval", "0.05"]
    settings = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
    with subprocess.Popen(command, stdout=terminal, env=settings) as watcher:
        os.close(terminal)
        try:
            for wanted in (b"3 requests", b"[bold]late"):
                shown = b""
                while wanted not in shown:
                    shown += os.read(screen, 1 << 16)
                story.cache.admit([1, 2], request_id="[bold]late")
                story.cache.flush()
        finally:
            story.cache.close()
    os.close(screen)
    assert (watcher.returncode, b"\x1b[2K" in shown) == (0, True)
