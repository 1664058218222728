"""Who may write where, and what a failing or slow disk does."""

import errno
import os
import resource
import shutil
import signal
import stat
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from kvstate import CacheConfig, ConfigError, InvalidArgument, KVCacheManager, PluginError, replay
from kvstate.log import Gap, LogConfig, LogExists, LogReader, LogWriteError, LogWriter, verify_log
from kvstate.model import Created, Tier
from tests.unit.log.support import PLAIN, serve_many


@contextmanager
def disk_with_room_for(num_bytes):
    """Real short writes and real errors, from the kernel's limit on the size of a file."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("max_bytes", [None, 1 << 20])
def test_an_existing_log_is_never_overwritten_or_shared(tmp_path, max_bytes):
    log = LogConfig(tmp_path / "log", max_bytes=max_bytes)
    with KVCacheManager(PLAIN, log=log) as cache:
        serve_many(cache, range(3))
        with pytest.raises(LogExists, match="already exists"):
            KVCacheManager(PLAIN, log=log)
    events = list(LogReader(log.path).events())
    for other in (log.path, LogConfig(log.path, max_bytes=1 << 20)):
        with pytest.raises(FileExistsError):
            KVCacheManager(PLAIN, log=other)
    assert list(LogReader(log.path).events()) == events


@pytest.mark.parametrize("max_bytes", [None, 1 << 20])
def test_one_of_many_racing_writers_wins(tmp_path, max_bytes):
    log, barrier, caches = (
        LogConfig(tmp_path / "log", max_bytes=max_bytes),
        threading.Barrier(8),
        [],
    )

    def start():
        barrier.wait()
        try:
            caches.append(KVCacheManager(PLAIN, log=log))
        except LogExists:
            caches.append(None)

    threads = [threading.Thread(target=start) for _ in range(8)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert caches.count(None) == 7
    next(filter(None, caches)).close()
    assert verify_log(log.path).events == 1


def test_links_are_not_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(LogExists):
        KVCacheManager(PLAIN, log=tmp_path / "link")
    assert not (tmp_path / "elsewhere").exists()


def test_logs_are_private_even_in_an_empty_file_that_was_not(tmp_path):
    (tmp_path / "empty").touch(0o644)
    usual = os.umask(0)
    try:
        for log in (tmp_path / "new", tmp_path / "empty"):
            KVCacheManager(PLAIN, log=log).close()
        with KVCacheManager(PLAIN, log=LogConfig(tmp_path / "capped", max_bytes=16384)) as cache:
            serve_many(cache, range(20))
    finally:
        os.umask(usual)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(False, 0o600), (True, 0o700)}


def test_bad_places_and_options_are_named(tmp_path):
    with pytest.raises(LogWriteError, match="No such file or directory"):
        KVCacheManager(PLAIN, log=tmp_path / "missing" / "log")
    with pytest.raises(ConfigError, match="path or a LogConfig"):
        KVCacheManager(PLAIN, log=True)
    with pytest.raises(ConfigError, match="max_bytes"):
        LogConfig(tmp_path / "log", max_bytes=100)
    with disk_with_room_for(10), pytest.raises(LogWriteError, match="too large"):
        KVCacheManager(PLAIN, log=tmp_path / "log")
    assert not any(tmp_path.iterdir())


def test_events_reach_the_file_unasked_and_not_on_the_serving_thread(tmp_path, monkeypatch):
    threads, writev = set(), os.writev
    with KVCacheManager(PLAIN, log=tmp_path / "log") as cache:
        monkeypatch.setattr(
            os, "writev", lambda *args: (threads.add(threading.current_thread()), writev(*args))[1]
        )
        for _ in range(2):  # the second time, the thread has ended and must start again
            serve_many(cache, range(3))
            wait_until(lambda: cache.stats().sink_backlog == 0)
            wait_until(lambda: not any(thread.is_alive() for thread in threads))
        assert len(threads) >= 2
        assert threading.current_thread() not in threads


def test_when_data_is_synced(tmp_path, monkeypatch):
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    with KVCacheManager(PLAIN, log=tmp_path / "usual") as cache:
        cache.flush()
        assert not syncs
        cache.flush(sync=True)
        assert syncs
        syncs.clear()
    assert syncs
    for interval in (0, 1000):  # a writer that goes idle does not wait for the interval
        syncs.clear()
        with KVCacheManager(PLAIN, log=LogConfig(tmp_path / str(interval), sync_interval=interval)):
            wait_until(lambda: syncs)


@pytest.mark.parametrize("redact", [False, True])
@pytest.mark.parametrize("room", [0, 20, 1500])
def test_a_full_disk_leaves_a_marked_gap_and_serving_goes_on(tmp_path, caplog, room, redact):
    path = tmp_path / "log"
    with KVCacheManager(PLAIN, log=LogConfig(path, redact=redact, flush_interval=10)) as cache:
        serve_many(cache, range(20))
        cache.flush()
        written = cache.snapshot().last_event
        with disk_with_room_for(path.stat().st_size + room):
            serve_many(cache, range(20, 60))
            with pytest.raises(LogWriteError, match="too large"):
                cache.flush()
            serve_many(cache, range(60, 70))
            assert verify_log(path).ok
            assert cache.stats().log_lost_events > 0
        cache.flush()
        serve_many(cache, range(50, 80))
        live, lost = cache.snapshot(), cache.stats().log_lost_events
    result = verify_log(path)
    (gap,) = result.gaps
    assert (result.ok, result.closed, gap.cause) == (True, True, "File too large")
    assert (gap.first_event > written + 1) == (room == 1500)  # complete records are kept
    assert gap.last_event - gap.first_event + 1 == lost
    assert redact or replay(path, until=live.last_event).snapshot() == live
    with pytest.raises(
        InvalidArgument, match=f"lacks events {gap.first_event} to {gap.last_event}"
    ):
        replay(path, until=gap.first_event)
    assert replay(path, until=gap.last_event).last_event == gap.last_event
    assert caplog.text.count("log interrupted") == caplog.text.count("log resumed") == 1


@pytest.mark.parametrize("max_bytes", [None, 1 << 16])
def test_a_disk_that_fails_on_and_off_is_resumed_unasked(tmp_path, monkeypatch, max_bytes):
    writes, writev = [], os.writev

    def flaky(descriptor, parts):
        writes.append(descriptor)
        if len(writes) in (2, 4, 5, 9):
            os.write(descriptor, parts[0][:9])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return writev(descriptor, parts)

    log = LogConfig(
        tmp_path / "log", max_bytes=max_bytes, flush_interval=0.002, checkpoint_events=9
    )
    with KVCacheManager(PLAIN, log=log) as cache:
        monkeypatch.setattr(os, "writev", flaky)
        for number in range(10**6):
            serve_many(cache, [number])
            result = verify_log(log.path)
            assert result.ok
            if result.gaps and result.events and len(writes) > 12:
                break
            time.sleep(0.005)
        serve_many(cache, [0])
        cache.flush()
        assert replay(log.path).snapshot() == cache.snapshot()
        assert cache.stats().log_lost_events > 0
    assert not list(tmp_path.rglob("*.kvpartial"))


def test_a_log_whose_end_is_lost_makes_close_raise(tmp_path):
    cache = KVCacheManager(PLAIN, log=tmp_path / "log")
    cache.flush()
    with disk_with_room_for((tmp_path / "log").stat().st_size):
        serve_many(cache, range(3))
        with pytest.raises(PluginError, match=r"past event 0: File too large"):
            cache.close()
    result = verify_log(tmp_path / "log")
    assert (result.ok, result.events, result.closed) == (True, 1, False)


def replace_with_another(path):
    path.with_name("other").write_text("another program's")
    path.with_name("other").replace(path)


@pytest.mark.parametrize("num_later", [0, 3])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (os.unlink, "deleted or replaced"),
        (lambda path: shutil.rmtree(path.parent), "deleted or replaced"),
        (replace_with_another, "deleted or replaced"),
        (lambda path: os.truncate(path, 0), "cut or overwritten"),
        (lambda path: path.write_bytes(b"?" * 100_000), "cut or overwritten"),
    ],
)
def test_a_log_that_is_taken_away_is_reported(tmp_path, caplog, spoil, cause, num_later):
    (path := tmp_path / "logs" / "log").parent.mkdir()
    cache = KVCacheManager(PLAIN, log=path)
    serve_many(cache, range(3))
    cache.flush()
    spoil(path)
    left = path.exists() and path.read_bytes()
    serve_many(cache, range(num_later))
    with pytest.raises(LogWriteError, match=cause):
        cache.flush()
    assert cache.stats().log_lost_events == cache.stats().events
    with pytest.raises(PluginError, match=cause):
        cache.close()
    assert caplog.text.count("log interrupted") == 1
    assert (path.exists() and path.read_bytes()) == left


def test_a_moved_log_is_reported_once_and_stays_whole(tmp_path, caplog):
    with KVCacheManager(PLAIN, log=tmp_path / "log") as cache:
        (tmp_path / "log").rename(tmp_path / "moved")
        serve_many(cache, range(3))
    result = verify_log(tmp_path / "moved")
    assert (result.ok, result.closed, result.events) == (True, True, cache.stats().events)
    assert caplog.text.count("log was moved") == 1


def test_a_capped_log_goes_on_after_its_newest_segment_is_deleted(tmp_path):
    log = LogConfig(tmp_path / "log", max_bytes=1 << 20, checkpoint_events=20)
    with KVCacheManager(PLAIN, log=log) as cache:
        serve_many(cache, range(6))
        cache.flush()
        first = LogReader(newest := max(log.path.iterdir())).first_event
        newest.unlink()
        cache.flush()
        live, lost = cache.snapshot(), cache.stats().log_lost_events
    (gap,) = verify_log(log.path).gaps
    assert gap == Gap(first, live.last_event, "the log's file was deleted or replaced")
    assert lost == live.last_event + 1 - first > 0
    assert replay(log.path, until=live.last_event).snapshot() == live


def test_a_capped_log_leaves_the_one_that_took_its_place_alone(tmp_path):
    log = LogConfig(tmp_path / "log", max_bytes=16 << 10, checkpoint_events=20)
    cache = KVCacheManager(PLAIN, log=log)
    log.path.rename(tmp_path / "moved")
    with KVCacheManager(PLAIN, log=log) as successor:
        serve_many(successor, range(10))
    files = {path: path.read_bytes() for path in log.path.iterdir()}
    serve_many(cache, range(100))
    with pytest.raises(PluginError, match="folder was deleted, moved or replaced"):
        cache.close()
    assert {path: path.read_bytes() for path in log.path.iterdir()} == files


@pytest.mark.parametrize("odd", [float("nan"), float("inf")])
def test_a_time_that_is_no_number_never_reaches_the_file(tmp_path, odd):
    cache = KVCacheManager(PLAIN)
    with pytest.raises(ConfigError, match="finite"):
        LogWriter(tmp_path / "log", PLAIN, cache.snapshot, lambda: odd)
    writer = LogWriter(tmp_path / "log", PLAIN, cache.snapshot)
    writer([Created(0, odd, None, None, "start", 0, Tier.DEVICE, PLAIN.layout)])
    with pytest.raises(LogWriteError, match=f"clock gave {odd}"):
        writer.flush()
    cache.subscribe(writer)
    serve_many(cache, range(3))
    cache.close()
    result = verify_log(tmp_path / "log")
    assert (result.ok, result.closed, len(result.gaps)) == (True, True, 1)


def test_a_slow_disk_holds_serving_back_and_loses_nothing(tmp_path, monkeypatch):
    writev = os.writev
    monkeypatch.setattr(os, "writev", lambda *args: time.sleep(0.002) or writev(*args))
    log = LogConfig(tmp_path / "log", queue_bytes=2000, max_stall=600)
    with KVCacheManager(PLAIN, log=log) as cache:
        for number in range(40):
            serve_many(cache, [number])
            assert cache.stats().sink_backlog < 25
    result = verify_log(log.path)
    assert (result.ok, result.gaps, result.events) == (True, [], cache.stats().events)


def test_a_long_queue_is_written_in_parts(tmp_path, monkeypatch):
    sizes, healed, writev = [], threading.Event(), os.writev

    def held_up(descriptor, parts):
        healed.wait(60)
        sizes.append(writev(descriptor, parts))
        return sizes[-1]

    config = CacheConfig(num_blocks=8, tokens_per_block=1 << 15, verify=False)
    with KVCacheManager(config, log=tmp_path / "log") as cache:
        monkeypatch.setattr(os, "writev", held_up)
        for _ in range(24):
            cache.release(cache.admit(np.zeros(1 << 18, np.int32)))
        healed.set()
    assert sum(sizes) > 24 << 20
    assert max(sizes) < 10 << 20


def test_a_hung_disk_does_not_stop_serving(tmp_path, monkeypatch, caplog):
    log = LogConfig(tmp_path / "log", queue_bytes=2000, max_stall=0.01)
    healed, writev = threading.Event(), os.writev
    with KVCacheManager(PLAIN, log=log) as cache:
        monkeypatch.setattr(os, "writev", lambda *args: healed.wait(60) and writev(*args))
        serve_many(cache, range(100))
        assert "did not keep up" in caplog.text
        healed.set()
        cache.flush()
        assert replay(log.path).snapshot() == cache.snapshot()
    result = verify_log(log.path)
    assert result.ok
    assert result.events < 50
    assert result.gaps[0].cause == "the disk did not keep up"


def test_ctrl_c_during_a_flush_leaves_a_sound_log(tmp_path, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with KVCacheManager(PLAIN, log=LogConfig(tmp_path / "log", flush_interval=10)) as cache:
        serve_many(cache, range(3))
        monkeypatch.setattr(os, "writev", interrupt)
        with pytest.raises(KeyboardInterrupt):
            cache.flush()
        serve_many(cache, range(3))
    result = verify_log(tmp_path / "log")
    assert (result.ok, result.closed, len(result.gaps)) == (True, True, 1)
