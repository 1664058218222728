"""What a store costs: `make bench-stores`. Rivals take turns, so that noise hits them alike."""

import logging
import mmap
import os
import select
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import torch

from kvstate import CacheConfig, KVCacheManager
from kvstate.adapters.transformers import PagedModel
from kvstate.cli.commands.demo import DEFAULT_MODEL
from kvstate.demo.models import TINY, load
from kvstate.gpu import BlockPool
from kvstate.stores import FolderStore, PrefixStore
from kvstate.stores.shelf import Name, Shelf
from tests.unit.stores.support import objects, valkey_server

LLAMA_8B = {"num_layers": 32, "num_kv_heads": 8, "head_dim": 128, "dtype": torch.bfloat16}
BLOCK_BYTES, NUM_BLOCKS = 2 << 20, 128
PROMPT = list(range(16 * NUM_BLOCKS))


def llama_cache():
    config = CacheConfig(num_blocks=NUM_BLOCKS + 1)
    return KVCacheManager(config, BlockPool(config, **LLAMA_8B))


def publish(place):
    with llama_cache() as cache:
        sequence = cache.admit(PROMPT)
        cache.commit(sequence)
        store = PrefixStore(cache, place, model="m")
        store.save(sequence)
        assert store.flush()


def lmcache_reader(folder, buffers):
    """Its file adapter, through the calls that its own controller makes."""
    os.environ["LMCACHE_TRACK_USAGE"], os.environ["LMCACHE_LOG_LEVEL"] = "false", "ERROR"
    from lmcache.v1.distributed.api import ObjectKey
    from lmcache.v1.distributed.l2_adapters.fs_l2_adapter import FSL2Adapter, FSL2AdapterConfig

    adapter = FSL2Adapter(FSL2AdapterConfig(str(folder)))
    keys = [ObjectKey(index.to_bytes(32), "m", 0) for index in range(len(buffers))]
    values = [SimpleNamespace(byte_array=buffer) for buffer in buffers]
    adapter.submit_store_task(keys, values)
    select.select([adapter.get_store_event_fd()], [], [])

    def read():
        task, signal = adapter.submit_load_task(keys, values), adapter.get_load_event_fd()
        select.select([signal], [], [])
        os.read(signal, 8)
        assert len(adapter.query_load_result(task).get_indices_list()) == len(keys)

    return read


def reads(folder):
    """2 MiB objects from the page cache. The first three fill the same buffers."""
    # Aligned to pages: some CPUs copy several times slower to a buffer that is just past one.
    buffers = [memoryview(mmap.mmap(-1, BLOCK_BYTES, mmap.MAP_PRIVATE)) for _ in range(NUM_BLOCKS)]
    shelf = Shelf(FolderStore(folder / "bare"), "m")
    names = [Name(f"{index:064x}", bytes(64)) for index in range(NUM_BLOCKS)]
    shelf.write(names, buffers)
    paths = objects(folder / "bare")
    publish(folder / "whole")
    cache = llama_cache()
    store = PrefixStore(cache, folder / "whole", model="m", deadline=60)

    def plain():
        for path, buffer in zip(paths, buffers):
            with open(path, "rb", buffering=0) as file:
                file.readinto(buffer)

    def checked():
        assert set(shelf.read(names, buffers)) == {"sound"}

    def into_the_pool():
        assert store.prefetch([*PROMPT, 0]).finish() == len(PROMPT)
        cache.release_subtree(PROMPT[:1])

    rivals = {"plain read": plain, "kvstate, checked": checked}
    if find_spec("lmcache"):
        rivals["LMCache, unchecked"] = lmcache_reader(folder / "lmcache", buffers)
    rivals["kvstate, a whole prefetch into the pool"] = into_the_pool
    times = {name: [] for name in rivals}
    for _ in range(9):
        for name, read in rivals.items():
            read()  # or it would pay for the one before it, or profit from it
            cpu, wall = time.process_time(), time.perf_counter()
            read()
            times[name].append((time.process_time() - cpu, time.perf_counter() - wall))
    for name, pairs in times.items():
        cpu, wall = NUM_BLOCKS * BLOCK_BYTES / 1e9 / np.median(pairs, axis=0)
        print(f"{name}: {cpu:.2f} GB for each CPU second, {wall:.2f} GB/s")


def writes(folder):
    """New prompts of 256 tokens, each computed and then saved or not."""
    rng = np.random.default_rng(0)
    for name, rounds in ((DEFAULT_MODEL, 3), (TINY, 40)):
        with PagedModel(load(name).model, CacheConfig(num_blocks=128)) as paged:
            store, cache = PrefixStore(paged.cache, folder, model=name), paged.cache
            times = {False: [], True: []}
            for saves in [False, True] * (rounds + 1):
                cpu, wall = time.thread_time(), time.perf_counter()
                for _ in range(4):
                    sequence = cache.admit(rng.integers(256, size=256))
                    paged.forward([sequence])
                    cache.commit(sequence)
                    if saves:
                        store.save(sequence)
                    cache.release(sequence)
                times[saves].append((time.thread_time() - cpu, time.perf_counter() - wall))
                assert store.flush()
        base, saving = (np.median(pairs[1:], axis=0) for pairs in times.values())
        cpu, wall = saving / base - 1
        print(
            f"writing behind {name}, whose prefill takes {base[0] / 4 * 1e3:,.1f} ms: "
            f"{cpu:+.1%} CPU on the serving thread, {wall:+.1%} wall time"
        )


def first_token(folder):
    """SmolLM2, for a known prefix and a new suffix of 8 tokens. The CPU time has all threads'."""
    rng, model = np.random.default_rng(0), load(DEFAULT_MODEL).model
    with PagedModel(model, CacheConfig(num_blocks=160), store=folder) as paged:
        paged.store.deadline = 60
        for length in (128, 512, 2048):
            prefix, times = rng.integers(256, size=length).tolist(), {}
            for source in ["recomputed", *["from the store", "in memory"] * 5]:
                if source == "from the store":
                    paged.cache.release_subtree(prefix[:1])
                prompt, began = prefix + rng.integers(256, size=8).tolist(), time.process_time()
                (done,) = paged.generate([prompt], max_new_tokens=1, store=False)
                times.setdefault(source, []).append(time.process_time() - began)
                assert (done.num_reused_tokens >= length) != (source == "recomputed")
                if source == "recomputed":
                    paged.generate([prefix], max_new_tokens=1)
                    assert paged.store.flush()
            figures = (f"{median(each) * 1e3:,.0f} ms {source}" for source, each in times.items())
            print(f"the first token after {length:,}: {', '.join(figures)}")


def frozen(folder):
    deadline, overruns = 0.05, []
    logging.getLogger("kvstate").setLevel(logging.ERROR)  # each store would warn
    with valkey_server(folder) as server, llama_cache() as cache, server.frozen():
        for _ in range(20):  # a new store each time, or it would pause and cost nothing
            store = PrefixStore(cache, server.url, model="m", deadline=deadline)
            start = time.perf_counter()
            assert store.prefetch(PROMPT).finish() == 0
            overruns.append((time.perf_counter() - start - deadline) * 1e3)
            store.close()
    print(
        f"a frozen server: {median(overruns):.1f} ms past the deadline, {max(overruns):.1f} at most"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in (reads, writes, first_token, frozen):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with TemporaryDirectory() as temporary:
                part(Path(temporary))
