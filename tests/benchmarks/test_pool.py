"""The pool's speed. Each figure is a ratio within one run, kept in the benchmark's `extra_info`.

pytest tests/benchmarks/test_pool.py -m slow --benchmark-enable -s
"""

import time
from statistics import median

import numpy as np
import pytest
import torch

from kvstate import CacheConfig, KVCacheManager, ReuseScope
from kvstate.gpu import BatchTables, BlockPool
from kvstate.model import Allocated, Evicted, Moved, Tier
from kvstate.model.terms import block_list

pytestmark = pytest.mark.slow
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])]
SHAPES = {  # layers, KV heads, head size, dtype
    "16KiB": (4, 2, 32, torch.float16),
    "smollm2-135m": (30, 3, 64, torch.float32),
    "llama-8b": (32, 8, 128, torch.bfloat16),
}


def seconds(action, device):
    """CPU time on the CPU, which other processes do not inflate; elapsed time on a GPU."""
    on_gpu = device == "cuda"
    clock = time.perf_counter if on_gpu else time.process_time
    if on_gpu:
        torch.cuda.synchronize()
    start = clock()
    action()
    if on_gpu:
        torch.cuda.synchronize()
    return clock() - start


def report(benchmark, **figures):
    benchmark.extra_info.update(figures)
    print(f"\n{benchmark.name}:", ", ".join(f"{name} {x:.2f}" for name, x in figures.items()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tier", Tier, ids=["within_device", "to_host"])
@pytest.mark.parametrize("layer_major", [False, True], ids=["by_block", "by_layer"])
@pytest.mark.parametrize("shape", SHAPES)
def test_copying_scattered_blocks(benchmark, shape, layer_major, tier, device):
    layers, heads, dim, dtype = SHAPES[shape]
    block_bytes = layers * 2 * 16 * heads * dim * dtype.itemsize
    count = min(8192, ((1 << 30) if device == "cuda" else (128 << 20)) // block_bytes)
    config = CacheConfig(num_blocks=2 * count + 1, host_blocks=count * tier)
    options = {"num_layers": layers, "num_kv_heads": heads, "head_dim": dim, "dtype": dtype}
    pool = BlockPool(config, **options, device=device, layer_major=layer_major)
    rng = np.random.default_rng(0)
    sources, targets = map(block_list, rng.permutation(2 * count).reshape(2, -1).tolist())
    if tier is Tier.HOST:
        targets = block_list((2 * count + 1 + rng.permutation(count)).tolist())
    whole = torch.ones(count * block_bytes // 4, device=device)
    twin = torch.ones(len(whole), pin_memory=device == "cuda") if tier else whole.clone()
    shares = []

    def apply(kind, *fields):
        pool.apply([kind(pool.last_event + 1, 0.0, None, None, "pressure", 0, tier, *fields)])

    apply(Allocated, 0, block_list([2 * count]))  # an empty pool would wipe blocks in each round

    def compare():
        apply(Allocated, 0, sources)
        batched = seconds(lambda: apply(Moved, 0, sources, targets, ReuseScope(), b"", ()), device)
        apply(Evicted, targets)
        shares.append(seconds(lambda: twin.copy_(whole), device) / batched)

    benchmark.pedantic(compare, rounds=15)
    report(benchmark, share_of_one_contiguous_copy=median(shares))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("verify", [False, True], ids=["unverified", "verified"])
@pytest.mark.parametrize("ragged", [False, True], ids=["padded", "ragged"])
def test_tables_for_a_decode_step_of_256_sequences(benchmark, ragged, verify, device):
    """Two equal caches take turns, one with tables. The difference includes following events."""
    prompts = np.random.default_rng(0).integers(0, 50_000, (256, 1040))
    caches = [KVCacheManager(CacheConfig(num_blocks=26_000, verify=verify)) for _ in range(2)]
    batches = [[c.admit(p[: 1024 + i % 16]) for i, p in enumerate(prompts)] for c in caches]
    tables = BatchTables(
        caches[1], max_sequences=256, max_length=2048, ragged=ragged, device=device
    )
    tokens, times = [1] * 256, []

    def timed_step(cache, running, tables):
        start = time.thread_time()
        slots = cache.append(running, tokens)
        appended = time.thread_time()
        if tables:
            tables.decode(running, slots)
        cache.commit_all(running)
        return appended - start, time.thread_time() - start

    def compare():
        times.append(
            timed_step(caches[0], batches[0], None) + timed_step(caches[1], batches[1], tables)
        )

    benchmark.pedantic(compare, rounds=512, warmup_rounds=2)
    append, step, _, _ = np.median(times, axis=0) * 1e6
    extra = median(with_tables - without for _, without, _, with_tables in times) * 1e6
    report(
        benchmark,
        tables_us=extra,
        share_of_append_and_commit=extra / step,
        share_of_append_alone=extra / append,
    )


@pytest.mark.parametrize("longest", [1024, 100_000])
def test_tables_for_a_step_whose_batch_has_changed(benchmark, longest):
    """At each step one of 256 sequences ends and a new one joins. The first stays."""
    rng, cache = (
        np.random.default_rng(0),
        KVCacheManager(CacheConfig(num_blocks=40_000, verify=False)),
    )
    running = [cache.admit(rng.integers(0, 50_000, n)) for n in (longest, *[1024] * 255)]
    tables = BatchTables(cache, max_sequences=256, max_tokens=256, max_length=1 << 17)
    times = []

    def step():
        prompt, start = rng.integers(0, 50_000, 1024), time.thread_time()
        cache.release(running.pop(rng.integers(1, 256)))
        running.append(cache.admit(prompt))
        slots = cache.append(running, [1] * 256)
        cache.commit_all(running)
        managed = time.thread_time()
        tables.decode(running, slots)
        times.append((time.thread_time() - managed) / (managed - start))

    benchmark.pedantic(step, rounds=256, warmup_rounds=2)
    report(benchmark, share_of_the_managers_step=median(times))
