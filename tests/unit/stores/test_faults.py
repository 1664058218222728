"""Whatever happens to a store, a request gets true KV or a miss."""

import errno
import fcntl
import gc
import os
import random
import shutil
import signal
import stat
import threading
import time

import pytest

from kvstate.stores import FolderStore, prefixes, workers
from tests.helpers import num_held
from tests.unit.gpu.support import run
from tests.unit.stores.support import (
    PATIENT,
    PROMPT,
    GatedStore,
    attach,
    failures,
    objects,
    publish,
    restart,
    serve,
)

OBJECT_BYTES = 64 + 16 + 576  # its header, tokens and KV


def warnings_in(caplog):
    return [record.message for record in caplog.records if "store failed" in record.message]


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def flip(rng, data, other):
    at = rng.randrange(len(data)) if rng.random() < 0.5 else rng.randrange(64)
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def cut(rng, data, other):
    return data[: rng.randrange(len(data))]


def mix(rng, data, other):
    """As when a file system hands out another file's sectors, or a key is confused."""
    at = rng.choice([0, 48, 64, 80, rng.randrange(len(data))])
    return rng.choice([data[:at] + other[at:], data[:at].ljust(len(data), b"\0"), data + b"\0"])


def in_a_child(work):
    if (child := os.fork()) == 0:
        status = 1
        try:
            work()
            status = 0
        finally:
            os._exit(status)
    return child


def kill_a_writer(folder, rng, prompt):
    shutil.rmtree(folder)
    ready, tell = os.pipe()

    def write():
        cache, store = attach(folder, windows=(None, 6))
        run(cache, prompt)
        store.save(prompt)
        os.write(tell, b"!")
        store.flush()

    child = in_a_child(write)
    os.close(tell)
    assert os.read(ready, 1)
    os.close(ready)
    until = time.monotonic() + 5
    num_written = rng.randrange(15)
    while len(os.listdir(folder / "kvstate-store/objects")) < num_written:
        assert time.monotonic() < until
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


@pytest.mark.parametrize("count", [3, pytest.param(340, marks=pytest.mark.slow)])
def test_a_killed_writer_leaves_nothing_wrong(tmp_path, count):
    """`serve` compares all that is reused with the true KV."""
    rng, prompt = random.Random(0), [*PROMPT, 7]
    for _ in range(count):
        kill_a_writer(tmp_path, rng, PROMPT)
        cache, store = attach(tmp_path, windows=(None, 6))
        with cache:
            serve(cache, store, prompt)
            store.save(PROMPT)
            assert (store.flush(), failures(cache)) == (True, {})
        assert restart(tmp_path, prompt, windows=(None, 6)) == 30


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_every_flip_and_cut_is_caught_before_the_pool(tmp_path, count):
    publish(tmp_path, PROMPT)
    rng, files = random.Random(0), [*objects(tmp_path), *objects(tmp_path, markers=True)]
    sound = {path: path.read_bytes() for path in files}
    for _ in range(count):
        victim, other = rng.sample(files, 2)
        spoiled = rng.choice([flip, flip, cut, cut, mix])(rng, sound[victim], sound[other])
        victim.write_bytes(spoiled)
        cache, store = attach(tmp_path)
        with cache:
            found = serve(cache, store, [*PROMPT, 7]), failures(cache)
        hit = max(0, 28 - 4 * files.index(victim))
        assert found == ((30, {}) if spoiled == sound[victim] else (hit, {"damaged": 1}))
        victim.write_bytes(sound[victim])


def test_damage_is_deleted_counted_logged_once_and_repaired(tmp_path, caplog):
    other = list(range(50, 80))
    publish(tmp_path, PROMPT, other)
    for victim in objects(tmp_path)[3::8]:
        victim.write_bytes(victim.read_bytes()[:-1] + b"\1")
    cache, store = attach(tmp_path)
    assert [serve(cache, store, prompt) for prompt in (PROMPT, other)] == [16, 16]
    assert (failures(cache), len(warnings_in(caplog))) == ({"damaged": 2}, 1)
    assert len(objects(tmp_path)) == 14
    store.save(PROMPT)
    cache.close()
    assert restart(tmp_path, PROMPT) == 29


def test_a_deadline_yields_the_checked_prefix_and_a_late_read_changes_nothing(tmp_path):
    publish(tmp_path, PROMPT)
    cache, store = attach(gated := GatedStore(tmp_path, "get_into", after=3))
    fetch = store.prefetch(PROMPT)
    gated.reached.wait()
    assert (fetch.poll(), cache.stats().events) == (False, 1)
    fetch._deadline = 0
    assert (fetch.poll(), fetch.finish(), failures(cache)) == (True, 12, {"deadline": 1})
    before = cache.pool.read_blocks(range(16))
    gated.open.set()
    assert (store.flush(), fetch.finish()) == (True, 12)
    assert cache.pool.read_blocks(range(16)).equal(before)
    assert run(cache, PROMPT) == 12


def test_a_store_that_keeps_failing_is_left_alone_for_a_while(tmp_path, monkeypatch, caplog):
    publish(tmp_path, PROMPT)
    cache, store = attach(gated := GatedStore(tmp_path, "markers"))
    for _ in range(3):
        assert store.prefetch(PROMPT, deadline=0.005).finish() == 0
    assert store.prefetch(PROMPT).poll()
    assert (failures(cache), len(warnings_in(caplog))) == ({"deadline": 3, "paused": 1}, 1)
    gated.open.set()
    monkeypatch.setattr(workers, "_PAUSE_SECONDS", 0)
    assert serve(cache, store, PROMPT) == 29


def test_a_stuck_writer_holds_no_block_and_its_queue_is_bounded(tmp_path):
    cache, store = attach(gated := GatedStore(tmp_path, "put"), 8, max_queue_bytes=10_000)
    prompts = [list(range(start, start + 32)) for start in (0, 100, 200)]
    counts = []
    for prompt in prompts:  # each evicts the one before
        run(cache, prompt)
        counts.append(store.save(prompt))
    assert (counts, num_held(cache), failures(cache)) == ([32, 12, 0], 0, {"queue_full": 2})
    assert (store.prefetch(prompts[0]).finish(), cache.stats().store_lost_blocks) == (0, 0)
    gated.open.set()
    assert (store.flush(), store.flush()) == (False, True)
    assert [restart(tmp_path, [*prompt, 7]) for prompt in prompts] == counts


def test_reads_that_wait_for_finish_are_bounded(tmp_path):
    prompts = [PROMPT, list(range(50, 80))]
    publish(tmp_path, *prompts)
    cache, store = attach(tmp_path, max_queue_bytes=6000)
    first = store.prefetch(prompts[0])
    while not first.poll():
        pass
    second = store.prefetch(prompts[1])
    while not second._lacks_room:
        time.sleep(0.001)
    assert (second.poll(), first.finish(), second.finish(), failures(cache)) == (False, 29, 29, {})


def test_a_full_disk_stops_only_the_writes(tmp_path, monkeypatch, caplog):
    publish(tmp_path, PROMPT)
    cache, store = attach(tmp_path, 32)

    def write_half(self, draft, buffers, write=FolderStore._write):
        write(self, draft, buffers[:1])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "_write", write_half)
        for start in (100, 200):
            run(cache, range(start, start + 8))
            store.save(range(start, start + 8))
        assert (store.flush(), serve(cache, store, PROMPT)) == (False, 29)
    assert (failures(cache), len(warnings_in(caplog))) == ({"full": 2}, 1)
    assert not list((tmp_path / "kvstate-store/drafts").iterdir())
    store.save(range(100, 108))
    assert (store.flush(), restart(tmp_path, range(100, 109))) == (True, 8)


def test_a_vanished_folder_is_reported_and_filled_again(tmp_path, caplog):
    cache, store = attach(folder := tmp_path / "store")
    run(cache, PROMPT)
    store.save(PROMPT)
    store.flush()
    shutil.rmtree(folder)
    assert serve(cache, store, range(50, 60)) == 0
    assert (failures(cache), "had vanished" in warnings_in(caplog)[0]) == ({"error": 1}, True)
    store.save(PROMPT)
    assert (store.flush(), cache.stats().store_lost_blocks) == (True, 8)
    assert restart(folder, PROMPT) == 29


def test_files_are_private_and_others_in_the_folder_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    previous = os.umask(0)
    try:
        publish(FolderStore(tmp_path, max_bytes=2000), PROMPT)
    finally:
        os.umask(previous)
    own = [tmp_path / "kvstate-store", *(tmp_path / "kvstate-store").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in own} == {0o600, 0o700}
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_cap_survives_a_restart_and_tails_go_before_heads(tmp_path):
    first, second, third = (list(range(start, start + 32)) for start in (0, 100, 200))
    cap = 20 * OBJECT_BYTES + 200
    publish(FolderStore(tmp_path, max_bytes=cap), first, second)
    cache, store = attach(tmp_path)
    serve(cache, store, first)
    while objects(tmp_path)[-1].read_bytes()[64] != first[0]:  # it is touched behind the request
        time.sleep(0.001)
    (tmp_path / "kvstate-store/drafts/left").write_bytes(bytes(5000))
    os.utime(tmp_path / "kvstate-store/drafts/left", (0, 0))
    publish(tmp_path, third)
    assert bytes_in(tmp_path) <= cap
    assert [restart(tmp_path, [*prompt, 7]) for prompt in (first, second, third)] == [32, 16, 32]


def test_a_prefix_larger_than_the_cap_keeps_its_head(tmp_path):
    publish(FolderStore(tmp_path, max_bytes=2 * OBJECT_BYTES + 200), PROMPT)
    assert restart(tmp_path, PROMPT) == 8


def test_two_writers_stay_within_the_cap(tmp_path):
    cap, payload = 100_000, [memoryview(bytes(1000))]
    FolderStore(tmp_path, max_bytes=cap)
    usage = tmp_path / "kvstate-store/usage"

    def write():
        FolderStore(tmp_path).put([(f"{os.getpid()}-{index}", payload) for index in range(400)])

    children, sizes = {in_a_child(write) for _ in range(2)}, []
    while children:
        with usage.open() as lock:  # or a file could be counted with the one that replaces it
            fcntl.flock(lock, fcntl.LOCK_EX)
            sizes.append(1000 * sum(len(names) for _, _, names in os.walk(usage.parent)) - 1000)
        for child in list(children):
            ended, status = os.waitpid(child, os.WNOHANG)
            assert not status
            children.discard(ended)
        time.sleep(0.002)
    assert max(sizes) <= 1.05 * cap
    assert 0.95 * cap <= bytes_in(tmp_path) <= 1.05 * cap


def test_a_program_that_closes_nothing_still_writes_its_saves(tmp_path):
    def program():
        cache, store = attach(gated := GatedStore(tmp_path, "put"))
        run(cache, PROMPT)
        store.save(PROMPT)
        threading.Timer(0.05, gated.open.set).start()
        prefixes._finish_writes()  # as at exit

    assert os.waitpid(in_a_child(program), 0)[1] == 0
    assert restart(tmp_path, PROMPT) == 29


def test_a_store_that_is_dropped_unclosed_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    store = attach(tmp_path)[1]
    started = set(threading.enumerate()) - before
    del store
    gc.collect()
    for thread in started:
        thread.join(PATIENT)
    assert {thread.is_alive() for thread in started} == {False}
