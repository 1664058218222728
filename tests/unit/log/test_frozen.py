"""Snapshots that are read while the cache goes on, and the checkpoints that are made of them."""

import gc
import threading

import pytest
from msgspec.structs import replace

from kvstate import CacheConfig, KVCacheManager, ReuseScope, replay
from kvstate.log import LogConfig, verify_log
from kvstate.log.writing import frozen, recorder, writer
from kvstate.log.writing.frozen import FrozenState
from kvstate.state import LiveState
from kvstate.state.tree import Tree
from specs.workload import FEATURES, Workload
from tests.unit.log.support import record, serve, serve_many

WIDE = CacheConfig(num_blocks=400, tokens_per_block=4, verify=False)


@pytest.mark.parametrize("seed", range(16))
def test_a_frozen_state_is_the_snapshot_of_its_moment(seed):
    workload, moments = Workload(seed, light=True), []
    workload.features = set(FEATURES)
    cache = workload.driver.cache
    for _ in range(40):
        workload.run(2)
        moments.append((cache.snapshot(), FrozenState(cache._state), FrozenState(cache._state)))
    cache.close()
    for snapshot, first, second in moments:
        assert replace(first.rest, runs=tuple(first.runs())) == snapshot
        pieces = tuple(second.pieces())
        assert LiveState.restore(replace(second.rest, runs=pieces)).snapshot() == snapshot


def test_blocks_that_are_written_later_stay_unwritten_in_it():
    cache = KVCacheManager(WIDE)
    cache.schedule(sequence := cache.admit(list(range(8))))
    snapshot, state = cache.snapshot(), FrozenState(cache._state)
    cache.commit(sequence)
    assert tuple(state.runs()) == snapshot.runs != cache.snapshot().runs


def test_it_outlives_a_cache_that_is_dropped_unclosed():
    cache = KVCacheManager(WIDE)
    serve_many(cache, range(5))
    snapshot, state = cache.snapshot(), FrozenState(cache._state)
    del cache
    gc.collect()
    assert tuple(state.runs()) == snapshot.runs


def test_many_siblings_are_sorted_while_they_are_evicted_and_the_tree_is_let_go(monkeypatch):
    monkeypatch.setattr(frozen, "_SORTED_AT_ONCE", 8)
    cache, runs = KVCacheManager(WIDE), []
    for number in range(200):
        serve(cache, [number * 7 % 200] * 8, scope=ReuseScope(salt=str(number % 3)))
    snapshot = cache.snapshot()
    for number, run in enumerate(FrozenState(cache._state).runs()):
        runs.append(run)
        serve(cache, [1000 + number] * 16)
    assert tuple(runs) == snapshot.runs
    serve(cache, [1] * 16)
    assert type(cache._state.groups[0].tree) is Tree


@pytest.mark.parametrize("redact", [False, True])
def test_frozen_checkpoints_agree_with_the_model(tmp_path, monkeypatch, redact):
    monkeypatch.setattr(writer, "_FEW_RUNS", 0)
    record(LogConfig(tmp_path / "log", checkpoint_events=30, redact=redact))
    result = verify_log(tmp_path / "log")
    assert (result.ok, result.gaps, result.checkpoints > 5) == (True, [], True)


def test_the_serving_thread_leaves_a_large_tree_to_the_writer_and_the_cap_holds(
    tmp_path, monkeypatch
):
    readers, runs = set(), FrozenState.runs

    def noting(self):
        readers.add(threading.current_thread().name)
        yield from runs(self)

    monkeypatch.setattr(FrozenState, "runs", noting)
    log = LogConfig(tmp_path / "log", max_bytes=128 << 10, flush_interval=0.001)
    with KVCacheManager(WIDE, log=log) as cache:
        serve_many(cache, range(150))
        monkeypatch.setattr(cache._log, "_snapshot", None)
        serve_many(cache, range(150, 900))
        assert replay(log.path).snapshot() == cache.snapshot()
        assert sum(path.stat().st_size for path in log.path.iterdir()) <= log.max_bytes
        assert (cache.stats().log_lost_events, "kvstate-log" in readers) == (0, True)
        monkeypatch.setattr(cache._log, "_snapshot", cache.snapshot)
    assert verify_log(log.path).ok


def test_a_slow_checkpoint_is_not_taken_for_a_hung_disk(tmp_path, monkeypatch):
    now, encode = [0.0], recorder._encode

    def slowly(value):
        now[0] += 1
        threading.Event().wait(0.0005)
        return encode(value)

    monkeypatch.setattr(recorder, "_encode", slowly)
    monkeypatch.setattr("kvstate.io.queue.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    log = LogConfig(tmp_path / "log", queue_bytes=8000, max_stall=20, checkpoint_events=500)
    with KVCacheManager(WIDE, log=log) as cache:
        serve_many(cache, range(200))
    result = verify_log(log.path)
    assert (result.ok, result.gaps, now[0] > 100) == (True, [], True)
