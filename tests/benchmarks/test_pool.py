"""The pool's and the tables' speed, each as a ratio to a baseline that takes turns with it.

pytest tests/benchmarks/test_pool.py -m slow --benchmark-enable -s
"""

import time
from functools import partial
from itertools import repeat
from math import inf

import numpy as np
import pytest
import torch

from kvstate import CacheConfig, KVCacheManager, ReuseScope
from kvstate.gpu import BatchTables, BlockPool, paged_attention
from kvstate.gpu.memory import allocate
from kvstate.model import Allocated, Evicted, Moved, Tier
from kvstate.model.terms import block_list
from tests.benchmarks import workloads as w
from tests.benchmarks.timing import in_turns

pytestmark = pytest.mark.slow
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = [  # other processes do not inflate CPU time; a GPU's work shows only in elapsed time
    pytest.param("cpu", marks=pytest.mark.benchmark(timer=time.process_time)),
    pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu]),
]
SHAPES = {  # layers, KV heads, head size, dtype
    "16KiB": (4, 2, 32, torch.float16),
    "smollm2-135m": (30, 3, 64, torch.float32),
    "llama-8b": (32, 8, 128, torch.bfloat16),
}


def finish(device):
    if device == "cuda":
        torch.cuda.synchronize()


def tiny_pool(config, device="cpu"):
    return BlockPool(config, num_layers=1, num_kv_heads=1, head_dim=8, device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", ["by_block", "by_layer"])
@pytest.mark.parametrize("tier", Tier, ids=["within_device", "to_host"])
@pytest.mark.parametrize("shape", SHAPES)
def test_copying_scattered_blocks(benchmark, shape, tier, order, device):
    """Against one contiguous copy of as many bytes, between the same kinds of memory."""
    layers, heads, dim, dtype = SHAPES[shape]
    block_bytes = layers * 2 * 16 * heads * dim * dtype.itemsize
    count = min(8192, ((1 << 30) if device == "cuda" else (128 << 20)) // block_bytes)
    whole, twin = (
        allocate([count * block_bytes], torch.device(place), pinned=place != device)[0].view(dtype)
        for place in (device, "cpu" if tier else device)
    )
    config = CacheConfig(num_blocks=2 * count + 1, host_blocks=count * tier)
    options = {"num_layers": layers, "num_kv_heads": heads, "head_dim": dim, "dtype": dtype}
    pool = BlockPool(config, **options, device=device, layer_major=order == "by_layer")
    rng = np.random.default_rng(0)
    sources, targets = map(block_list, rng.permutation(2 * count).reshape(2, -1).tolist())
    if tier is Tier.HOST:
        targets = block_list((config.num_blocks + rng.permutation(count)).tolist())

    def apply(kind, *fields):
        pool.apply([kind(pool.last_event + 1, 0.0, None, None, "pressure", 0, tier, *fields)])
        finish(device)

    def moves():
        apply(Allocated, 0, block_list([2 * count]))  # an empty pool would wipe blocks each time
        while True:
            apply(Allocated, 0, sources)
            yield partial(apply, Moved, 0, sources, targets, ReuseScope(), b"", ())
            apply(Evicted, targets)

    plain = repeat(lambda: (twin.copy_(whole), finish(device)))
    in_turns(benchmark, plain, moves(), 11, average=np.median)


def decode_steps(part, device, *, time_commit):
    """256 sequences, of which 16 open a block at each step. A new pool wipes those blocks."""
    config = CacheConfig(num_blocks=26_000, verify=False)
    cache = KVCacheManager(config, tiny_pool(config, device) if "pool" in part else None)
    if part == "pool":
        cache.admit([0])
        cache.release(cache.admit([1] * 16 * 25_999, store=False))
    prompts, tokens = enumerate(w.random_prompts(256, 1040, seed=0)), [1] * 256
    running = [cache.admit(prompt[: 1024 + i % 16]) for i, prompt in prompts]
    tables = "tables" in part and BatchTables(
        cache, max_sequences=256, max_length=2048, ragged="ragged" in part, device=device
    )

    def step():
        slots = cache.append(running, tokens)
        if tables:
            tables.decode(running, slots)
        if time_commit:
            cache.commit_all(running)

    while True:
        cache.commit_all(running)
        yield step


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("part", ["tables", "ragged_tables"])
def test_append_with_tables(benchmark, part, device):
    """Up to a ratio of 2, the update and the tables' share of the events cost less than append."""
    steps = (decode_steps(each, device, time_commit=False) for each in ("alone", part))
    in_turns(benchmark, *steps, 512, average=np.median)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("part", ["pool", "new_pool", "tables", "ragged_tables"])
def test_a_decode_step(benchmark, part, device):
    steps = (decode_steps(each, device, time_commit=True) for each in ("alone", part))
    in_turns(benchmark, *steps, 512, average=np.median)


@pytest.mark.benchmark(timer=time.process_time)
def test_prefill_with_a_pool(benchmark):
    def serve(cache, prompt):
        cache.commit(sequence := cache.admit(prompt))
        cache.release(sequence)

    def requests(pool):
        cache = KVCacheManager(config, pool)
        for prompt in w.random_prompts(160, 4096, seed=0):  # so that no block is new
            serve(cache, prompt)
        return (partial(serve, cache, prompt) for prompt in w.conversations())

    config = CacheConfig(num_blocks=40_000, verify=False)
    in_turns(benchmark, requests(None), requests(tiny_pool(config)), w.num_units("prefill"))


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("longest", [1024, 100_000])
def test_a_step_whose_batch_has_changed(benchmark, longest):
    """At each step one of 256 sequences ends and a new one joins. The first stays."""

    def steps(has_tables):
        rng = np.random.default_rng(0)
        cache = KVCacheManager(CacheConfig(num_blocks=40_000, verify=False))
        running = [cache.admit(rng.integers(0, 50_000, n)) for n in (longest, *[1024] * 255)]
        tables = has_tables and BatchTables(
            cache, max_sequences=256, max_tokens=256, max_length=1 << 17
        )

        def step():
            cache.release(running.pop(rng.integers(1, 256)))
            running.append(cache.admit(rng.integers(0, 50_000, 1024)))
            slots = cache.append(running, [1] * 256)
            if tables:
                tables.decode(running, slots)
            cache.commit_all(running)

        return repeat(step)

    in_turns(benchmark, steps(False), steps(True), 256, average=np.median)


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("way", ["as_chosen", "one_padded_call", "a_call_for_each"])
@pytest.mark.parametrize("longest", [64, 4096])
def test_attention_for_32_decoding_sequences(benchmark, monkeypatch, longest, way):
    """Neither way suits all batches, which is why `paged_attention` chooses."""
    benchmark.group = f"attention for 31 sequences of 64 tokens and one of {longest}"
    if way != "as_chosen":
        threshold = inf if way == "one_padded_call" else 0
        monkeypatch.setattr("kvstate.gpu.attention.plan._CALL_IN_TOKENS", threshold)
    config = CacheConfig(num_blocks=512)
    pool = BlockPool(config, num_layers=1, num_kv_heads=3, head_dim=64)
    cache, lengths = KVCacheManager(config, pool), [longest, *[64] * 31]
    running = [cache.admit([1] * length) for length in lengths]
    batch = BatchTables(cache, max_sequences=32).update(running, starts=[n - 1 for n in lengths])
    benchmark.pedantic(paged_attention, (pool, 0, torch.ones(32, 9, 64), batch), rounds=9)
