"""The pool's speed. Each group has a baseline, which the table's ratios compare with.

pytest tests/benchmarks/test_pool.py -m slow --benchmark-enable
"""

import time
from math import inf

import numpy as np
import pytest
import torch

from kvstate import CacheConfig, KVCacheManager, ReuseScope
from kvstate.gpu import BatchTables, BlockPool, paged_attention
from kvstate.model import Allocated, Evicted, Moved, Tier
from kvstate.model.terms import block_list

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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", ["one_copy", "by_block", "by_layer"])
@pytest.mark.parametrize("tier", Tier, ids=["within_device", "to_host"])
@pytest.mark.parametrize("shape", SHAPES)
def test_copying_scattered_blocks(benchmark, shape, tier, order, device):
    benchmark.group = f"copying {shape} blocks on {device} to the {tier.name.lower()} tier"
    layers, heads, dim, dtype = SHAPES[shape]
    block_bytes = layers * 2 * 16 * heads * dim * dtype.itemsize
    count = min(8192, ((1 << 30) if device == "cuda" else (128 << 20)) // block_bytes)
    if order == "one_copy":
        whole = torch.ones(count * block_bytes // 4, device=device)
        twin = torch.ones(len(whole), pin_memory=device == "cuda") if tier else whole.clone()
        benchmark.pedantic(lambda: (twin.copy_(whole), finish(device)), rounds=9, warmup_rounds=1)
        return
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

    apply(Allocated, 0, block_list([2 * count]))  # an empty pool would wipe blocks in each round
    benchmark.pedantic(
        lambda: apply(Moved, 0, sources, targets, ReuseScope(), b"", ()),
        setup=lambda: apply(Allocated, 0, sources),
        teardown=lambda: apply(Evicted, targets),
        rounds=9,
        warmup_rounds=1,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("part", ["manager_alone", "pool", "new_pool", "tables", "ragged_tables"])
def test_a_decode_step_of_256_sequences(benchmark, part, device):
    """A new pool wipes each block when it is first allocated."""
    benchmark.group = f"a decode step on {device}"
    config, pool, tables = CacheConfig(num_blocks=26_000, verify=False), None, None
    if "pool" in part:
        pool = BlockPool(config, num_layers=1, num_kv_heads=1, head_dim=8, device=device)
    cache, prompts = (
        KVCacheManager(config, pool),
        np.random.default_rng(0).integers(0, 50_000, (256, 1040)),
    )
    if part == "pool":
        cache.admit([0])
        cache.release(cache.admit([1] * 16 * 25_999, store=False))
    running = [cache.admit(prompt[: 1024 + i % 16]) for i, prompt in enumerate(prompts)]
    if "tables" in part:
        ragged = part == "ragged_tables"
        tables = BatchTables(
            cache, max_sequences=256, max_length=2048, ragged=ragged, device=device
        )

    def step():
        slots = cache.append(running, [1] * 256)
        if tables:
            tables.decode(running, slots)
        cache.commit_all(running)

    benchmark.pedantic(step, rounds=512, warmup_rounds=2)


@pytest.mark.benchmark(group="a step whose batch has changed", timer=time.process_time)
@pytest.mark.parametrize(("has_tables", "longest"), [(False, 1024), (True, 1024), (True, 100_000)])
def test_a_step_whose_batch_has_changed(benchmark, has_tables, longest):
    """At each step one of 256 sequences ends and a new one joins. The first stays."""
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

    benchmark.pedantic(step, rounds=256, warmup_rounds=2)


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
