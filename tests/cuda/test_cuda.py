"""Graph replay, and copies that race with kernels.

Each test also runs on the CPU, with the graph replaced by calling the function again, so that a
failure on a GPU points at CUDA and not at the test.
"""

import random
from contextlib import nullcontext

import pytest
import torch

from kvstate import WarmupPlan
from kvstate.gpu import BatchTables, paged_attention
from kvstate.transfer import Export, import_sequence, load_prefixes, save_prefixes
from tests.unit.gpu.support import (
    assert_batch_is_right,
    assert_reads_back,
    busy_engine,
    compute,
    make_cache,
    run,
    true_kv,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
POOLS = [{}, {"overlap_copies": True}, {"layer_major": True, "kv_layout": "HND"}]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])])
def device(request):
    return request.param


def cache_on(device, num_blocks, *, windows=(None,), host_blocks=0, **options):
    options = {"device": device, "head_dim": 8, **options}
    return make_cache(num_blocks, windows=windows, host_blocks=host_blocks, pool_options=options)


def forward(pool, batch, inputs):
    """`inputs` is `[layers, 2, tokens, heads, dim]`: the keys and values. Keys serve as queries."""
    outputs = []
    for layer, (keys, values) in enumerate(inputs):
        pool.write(layer, batch.slot_mapping[pool.shape.layer_groups[layer]], keys, values)
        outputs.append(paged_attention(pool, layer, keys / 4096, batch))
    return torch.stack(outputs)


def capture(pool, batch, inputs):
    """A function that repeats the step on the buffers' present contents."""
    if not inputs.is_cuda:
        return lambda present: forward(pool, present, inputs)
    warm_up, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        forward(pool, batch, inputs)
    torch.cuda.current_stream().wait_stream(warm_up)
    with torch.cuda.graph(graph):
        output = forward(pool, batch, inputs)

    def replay(_present):
        pool.wait_for_copies()
        graph.replay()
        return output.clone()

    return replay


@pytest.mark.parametrize("options", [{}, {"overlap_copies": True, "kv_layout": "HND"}])
@pytest.mark.parametrize("windows", [(None,), (None, 6)])
def test_graphs_captured_over_warm_up_batches_replay_real_steps(device, windows, options):
    cache = cache_on(device, 64, windows=windows, **options)
    pool, tables, graphs = cache.pool, BatchTables(cache, max_sequences=8, max_length=64), {}
    with WarmupPlan(cache, [2, 8], 64, beam_width=1) as plan:
        for warm_up in plan:
            dummies = warm_up.sequences
            batch = tables.update(dummies, starts=[dummy.num_tokens - 1 for dummy in dummies])
            inputs = torch.zeros(3, 2, len(dummies), 2, 8, device=device)
            graphs[len(dummies)] = inputs, capture(pool, batch, inputs)
    running = [cache.admit([token] * (3 + 2 * token)) for token in range(4)]
    for sequence in running:
        compute(cache, sequence)
    cache.commit_all(running)
    running.append(cache.fork(running[0]))
    for step in range(10):
        if step in (3, 5, 6, 8):
            cache.release(running.pop(1))
        inputs, replay = graphs[2 if len(running) <= 2 else 8]
        batch = tables.decode(running, cache.append(running, range(len(running))))
        inputs.fill_(torch.nan)  # what the padding rows write
        for row, sequence in enumerate(running):
            inputs[:, :, row] = true_kv(pool, sequence, sequence.num_tokens)[:, :, -1]
        replayed = replay(batch.padded(inputs.shape[2]))[:, : len(running)]
        for sequence in running:
            assert_reads_back(cache, sequence, sequence.num_tokens)
        eager = forward(pool, batch, inputs[:, :, : len(running)])
        torch.testing.assert_close(replayed, eager, atol=0.05, rtol=1e-3)
        cache.commit_all(running)


def stall(device):
    """Keep the current stream busy, so that a copy that does not wait for it runs too early."""
    if device == "cuda":
        torch.cuda._sleep(5_000_000)


def on(stream):
    return nullcontext() if stream is None else torch.cuda.stream(stream)


@pytest.mark.parametrize("options", POOLS, ids=str)
@pytest.mark.parametrize("own_stream", [False, True])
def test_offload_under_load(device, own_stream, options):
    """Nothing synchronizes until the end, so only the streams' order keeps the bytes right.

    With `own_stream`, the model runs on a stream that the cache's commands know nothing of.
    """
    head_dim = 1 << 14 if device == "cuda" else 8  # blocks of 3 MiB, whose copies take a while
    cache = cache_on(device, 4, host_blocks=32, head_dim=head_dim, **options)
    pool, tables = cache.pool, BatchTables(cache, max_sequences=1)
    rng, wrong = random.Random(0), torch.zeros((), dtype=torch.int64, device=device)
    stream = torch.cuda.Stream() if own_stream and device == "cuda" else None
    for _ in range(30):
        label = rng.randrange(1, 7)
        sequence = cache.admit([label] * 14)
        with on(stream):
            batch = tables.update([sequence])
            stall(device)
            for layer in range(3):
                new = torch.full((batch.num_tokens, 2, head_dim), label + layer / 4, device=device)
                pool.write(layer, batch.slot_mapping[0], new, new)
                found = torch.stack(pool.gather(layer, batch.block_table[0, 0], 14))
                wrong += (found != label + layer / 4).sum()
        cache.commit(sequence)
        cache.release(sequence)
    assert cache.stats().onboarded_blocks > 30
    with on(stream):
        assert wrong.item() == 0


@pytest.mark.parametrize("options", POOLS, ids=str)
def test_every_byte_and_every_table_under_a_busy_engine(device, options):
    workload = busy_engine(2, device=device, **options)
    cache = workload.driver.cache
    tables = BatchTables(
        cache, max_sequences=8, max_tokens=512, ragged=True, max_length=256, device=device
    )

    def check(driver, _step):
        running = [shadow.handle for shadow in driver.sequences[:8]]
        assert_batch_is_right(cache, running, tables.update(running).padded(8))

    workload.on_step = check
    workload.run(200 if device == "cuda" else 10)


@pytest.mark.parametrize("layer_major", [False, True])
def test_kv_leaves_the_device_and_its_host_tier_for_a_cpu_pool(device, layer_major, tmp_path):
    cache, on_cpu = cache_on(device, 4, host_blocks=8, layer_major=layer_major), cache_on("cpu", 16)
    run(cache, range(14))
    stall(device)
    sequence = cache.admit([50] * 14)
    save_prefixes(cache, tmp_path / "saved", [range(14)], model="m")
    compute(cache, sequence)
    cache.commit(sequence)
    with Export(cache, sequence, model="m") as export:
        assert_reads_back(on_cpu, import_sequence(on_cpu, export.read(), model="m"), 14)
    for target in (on_cpu, cache_on(device, 4, layer_major=not layer_major)):
        load_prefixes(target, tmp_path / "saved", model="m")
        assert run(target, range(15)) == 14


def test_a_pool_whose_memory_was_discarded_serves_again_after_clear(device):
    cache = cache_on(device, 16, windows=(None, 5), overlap_copies=True)
    tables, outputs = BatchTables(cache, max_sequences=3, max_length=16), []
    for _ in range(2):
        running = [cache.admit(range(14)), cache.admit([21, 22])]
        for sequence in running:
            compute(cache, sequence)
        cache.commit_all(running)
        batch = tables.decode(running, cache.append(running, [7, 8])).padded(3)
        outputs.append(forward(cache.pool, batch, torch.ones(3, 2, 3, 2, 8, device=device)))
        for layer, group in enumerate(cache.pool.shape.layer_groups):
            assert cache.pool.layer(layer)[batch.block_table[group]].isfinite().all()
        for sequence in running:
            cache.release(sequence)
        cache.clear()
        stall(device)
        for layer in range(3):
            cache.pool.layer(layer).fill_(torch.nan)
    torch.testing.assert_close(*outputs)


def test_a_step_that_repeats_a_hit_writes_nothing_to_it(device):
    cache = cache_on(device, 16)
    run(cache, range(12))
    sequence = cache.admit(range(14))
    batch = BatchTables(cache, max_sequences=1).update([sequence], starts=[0])
    forward(cache.pool, batch, torch.ones(3, 2, 14, 2, 8, device=device))
    assert_reads_back(cache, sequence, 12)
