"""Real processes: killed, forked, exiting without closing, and followed."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

from kvstate import KVCacheManager, replay
from kvstate.log import LogConfig, LogReader, verify_log
from kvstate.log.reading import reader as reader_module
from tests.unit.log.support import PLAIN, serve_many

PRELUDE = """
import atexit, itertools, multiprocessing, os, sys, threading, time
from kvstate import *

def start(suffix="", **options):
    log = LogConfig(sys.argv[1] + suffix, **options)
    return KVCacheManager(CacheConfig(num_blocks=64, verify=False), log=log)

def serve(cache, numbers):
    for number in numbers:
        sequence = cache.admit([number % 3] * 100 + [number] * 300)
        cache.commit(sequence)
        cache.release(sequence)
"""


@pytest.fixture
def spawn(tmp_path):
    children = []

    def start(script=None, *, command=None):
        command = command or ["-c", PRELUDE + textwrap.dedent(script), tmp_path / "log"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        children.append(subprocess.Popen([sys.executable, *command], text=True, **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


def num_requests(path):
    assert verify_log(path).ok
    return sum(event.kind == "Finished" for event in LogReader(path).events())


@pytest.mark.parametrize("options", ["", "max_bytes=200_000"])
def test_after_a_kill_everything_flushed_is_there(tmp_path, spawn, options):
    child = spawn(f"""
        cache = start(flush_interval=0.001, {options})
        serve(cache, range(200))
        cache.flush()
        print(cache.snapshot().last_event, flush=True)
        serve(cache, itertools.count())
    """)
    flushed, reader = int(child.stdout.readline()), LogReader(tmp_path / "log")
    next(reader.events(flushed + 100, follow=True))
    child.kill()
    assert child.wait() == -signal.SIGKILL
    result = verify_log(tmp_path / "log")
    assert (result.ok, result.closed) == (True, False)
    assert replay(tmp_path / "log").last_event == result.last_event >= flushed + 100


def test_a_process_that_never_closes_its_logs_exits_and_loses_nothing(tmp_path, spawn):
    child = spawn("""
        def run(suffix):
            serve(start(suffix), range(30))

        def outlive_main():
            threading.main_thread().join()
            run("-late")

        worker = multiprocessing.get_context("fork").Process(target=run, args=["-worker"])
        worker.start()
        worker.join()
        atexit.register(run, "-atexit")
        threading.Thread(target=outlive_main).start()
        endless = start("-daemon", max_bytes=100_000)
        threading.Thread(target=serve, args=[endless, itertools.count()], daemon=True).start()
        serve(start("-patient", flush_interval=10), range(30))
        run("-main")
        raise SystemExit(7)
    """)
    assert child.communicate(timeout=120) == ("", "")
    assert child.returncode == 7
    for name in ("worker", "atexit", "late", "patient", "main"):
        assert num_requests(tmp_path / f"log-{name}") == 30
    assert verify_log(tmp_path / "log-daemon").ok


def test_a_forked_child_cannot_write_to_its_parents_log(tmp_path, spawn):
    child = spawn("""
        cache = start()
        serve(cache, range(5))
        if not os.fork():
            serve(cache, range(50))
            try:
                cache.close()
            except PluginError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        serve(cache, range(5))
        cache.close()
    """)
    assert "opened before a fork" in child.communicate(timeout=120)[0]
    assert num_requests(tmp_path / "log") == 10


def test_a_forked_child_leaves_quietly_and_touches_no_log(tmp_path, spawn):
    child = spawn("""
        moved = start(flush_interval=10)
        os.rename(sys.argv[1], sys.argv[1] + "-moved")
        with moved, start(flush_interval=10) as cache, start("-capped", max_bytes=10**6) as capped:
            for each in (moved, cache, capped):
                serve(each, range(5))
            if not os.fork():
                sys.exit(7)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert child.communicate(timeout=120)[0] == "7\n"
    assert [num_requests(tmp_path / name) for name in ("log", "log-moved", "log-capped")] == [5] * 3


def test_following_outlasts_an_idle_writer_and_ends_with_a_dead_one(tmp_path, spawn, monkeypatch):
    monkeypatch.setattr(reader_module, "PATIENCE", 0.1)
    child = spawn("""
        cache = start()
        print(flush=True)
        sys.stdin.readline()
        time.sleep(0.5)
        serve(cache, range(10))
        cache.flush()
        os.kill(os.getpid(), 9)
    """)
    child.stdout.readline()
    print(file=child.stdin, flush=True)
    result = verify_log(tmp_path / "log", follow=True)
    assert (result.ok, result.closed) == (True, False)
    assert result.events == verify_log(tmp_path / "log").events > 40


@pytest.mark.parametrize("ending", ["close", "terminate"])
def test_verify_follows_a_live_engine_from_another_process(tmp_path, spawn, ending):
    log = LogConfig(tmp_path / "log", max_bytes=1 << 20, checkpoint_events=50)
    with KVCacheManager(PLAIN.model_copy(update={"verify": False}), log=log) as cache:
        serve_many(cache, range(20))
        cache.flush()
        (log.path / "00000000.kvlog").unlink()  # its warning shows that the follower has begun
        first = LogReader(log.path).first_event
        child = spawn(command=["-m", "kvstate", "verify", "--follow", "--json", log.path])
        assert "gap" in child.stderr.readline()
        serve_many(cache, range(50))
        if ending == "terminate":
            child.terminate()
            child.wait(timeout=120)
    result = json.loads(child.communicate(timeout=120)[0])
    assert (child.returncode, result["ok"], result["closed"]) == (0, True, ending == "close")
    assert ending == "terminate" or result["events"] == cache.stats().events - first
