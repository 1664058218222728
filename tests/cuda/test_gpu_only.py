"""What has no counterpart on the CPU: stalls, the allocator, large offsets, NCCL and kernels."""

from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from kvstate import AttentionGroup, CacheConfig, InvalidArgument, KVCacheManager
from kvstate.gpu import BatchTables, BlockPool, KVShape, free_memory, paged_attention
from kvstate.gpu.attention import plan
from kvstate.parallel import Leader
from tests.cuda.test_cuda import POOLS, cache_on, capture, forward, needs_gpu
from tests.unit.gpu.support import run

pytestmark = [pytest.mark.cuda, needs_gpu]
LLAMA_8B = {"num_layers": 32, "num_kv_heads": 8, "head_dim": 128, "dtype": torch.bfloat16}


def peak_bytes(action):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before


def random_kv(batch, heads=(32, 8, 8)):
    return (torch.randn(batch.num_tokens, n, 128, device="cuda").bfloat16() for n in heads)


@pytest.mark.parametrize("options", POOLS, ids=str)
def test_the_host_tier_is_pinned_and_a_step_never_waits_for_the_device(options):
    cache = cache_on("cuda", 4, host_blocks=8, **options)
    assert cache.pool._groups[0]._on_host.is_pinned()
    tables = BatchTables(cache, max_sequences=2, ragged=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for label in (1, 2, 1):
            sequence = cache.admit([label] * 14)
            batch = tables.update([sequence])
            inputs = torch.ones(3, 2, batch.num_tokens, 2, 8, device="cuda")
            forward(cache.pool, batch, inputs)
            assert batch.host_arrays().indptr.tolist() == [0, 4]
            cache.commit(sequence)
            slots = cache.append([sequence], [0])
            cache.pool.write(0, slots, *inputs[0, :, :1])
            cache.pool.gather(0, sequence.block_table(), 15)
            forward(
                cache.pool,
                tables.decode([sequence], slots).padded(2),
                inputs[:, :, :1].repeat(1, 1, 2, 1, 1),
            )
            cache.release(sequence)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.stats().onboarded_blocks


def test_a_graph_is_captured_while_nothing_has_waited_for_the_copies():
    cache = cache_on("cuda", 4, host_blocks=8, overlap_copies=True)
    run(cache, [1] * 16)
    sequence, new = cache.admit([2] * 3), torch.ones(3, 2, 8, device="cuda")
    batch, graph = BatchTables(cache, max_sequences=1).update([sequence]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache.pool.write(0, batch.slot_mapping[0], new, new)
        with pytest.raises(InvalidArgument, match="indices on the CPU"):
            cache.pool.write(0, sequence.slots(), new, new)
    cache.pool.wait_for_copies()
    graph.replay()
    assert torch.equal(cache.pool.gather(0, sequence.block_table(), 3)[0], new)


@pytest.mark.skipif(
    not hasattr(torch.cuda.CUDAGraph, "get_currently_capturing_graph"), reason="needs a newer torch"
)
def test_a_graph_holds_one_plan_for_all_layers(monkeypatch):
    cache = cache_on("cuda", 4)
    batch = BatchTables(cache, max_sequences=1).update([cache.admit([1])])
    inputs = torch.ones(3, 2, 1, 2, 8, device="cuda")
    expected = forward(cache.pool, batch, inputs)
    monkeypatch.setattr(plan, "_plan_step", plans := Mock(wraps=plan._plan_step))
    replays = [capture(cache.pool, batch, inputs) for _ in range(2)]
    assert plans.call_count == 2
    for replay in reversed(replays):
        torch.testing.assert_close(replay(batch), expected)


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_deterministic_writes_are_right_and_copy_no_pool(kv_layout):
    pool = BlockPool(CacheConfig(num_blocks=128), **LLAMA_8B, kv_layout=kv_layout, device="cuda")
    keys, values = torch.randn(2, 35, 8, 128, device="cuda").bfloat16()
    torch.use_deterministic_algorithms(True)
    try:
        taken = peak_bytes(lambda: pool.write(3, [*range(16, 48), -1, -1, -1], keys, values))
    finally:
        torch.use_deterministic_algorithms(False)
    assert taken < pool.num_bytes / 16
    assert torch.equal(torch.stack(pool.gather(3, [1, 2], 32)), torch.stack([keys, values])[:, :32])


def test_a_pool_fits_in_the_free_memory_that_a_profiling_pass_leaves():
    torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
    kept = torch.empty(2 << 20, dtype=torch.uint8, device="cuda")  # splits that segment
    shape = KVShape(**LLAMA_8B)
    config = CacheConfig(num_blocks=shape.blocks_in(free_memory("cuda") - (64 << 20)))
    assert BlockPool.from_shape(config, shape, device="cuda").num_bytes > kept.nbytes
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_prefill_builds_no_matrix_of_all_tokens_by_all(dtype):
    config, count = CacheConfig(num_blocks=1024), 16_384
    pool = BlockPool(config, num_layers=1, num_kv_heads=2, head_dim=64, dtype=dtype, device="cuda")
    cache = KVCacheManager(config, pool)
    batch = BatchTables(cache, max_sequences=1).update([cache.admit([1] * count)])
    query, new = (torch.ones(count, heads, 64, dtype=dtype, device="cuda") for heads in (8, 2))
    taken = peak_bytes(lambda: paged_attention(pool, 0, query, batch, keys=new, values=new))
    assert taken < 8 * count * count


def test_the_leaders_messages_pass_through_nccl(tmp_path):
    """NCCL takes one rank for each GPU, so this group has no follower."""
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with cache_on("cuda", 4) as cache:
            tables = BatchTables(cache, max_sequences=1)
            leader = Leader(cache, tables)
            leader.send(tables.update([cache.admit([1, 2])]), [1, 2])
            assert leader._relay._channel._device.type == "cuda"
    finally:
        dist.destroy_process_group()


def far_cache(window=None, **options):
    """A pool of 8 GiB, whose next blocks lie beyond 2^32 elements. The others hold NaN."""
    if free_memory("cuda") < 10 << 30:
        pytest.skip("needs 10 GiB")
    config = CacheConfig(num_blocks=4200, host_blocks=64, groups=[AttentionGroup(window=window)])
    cache = KVCacheManager(config, BlockPool(config, **LLAMA_8B, device="cuda", **options))
    cache.admit([0] * 4096 * 16)
    cache.pool.layer(31)[:4096] = torch.nan
    return cache


@pytest.mark.parametrize("options", [{}, *POOLS[2:]], ids=str)
def test_blocks_beyond_2_to_the_32_elements_are_written_copied_and_read(options):
    cache = far_cache(**options)
    sequence = cache.admit([1] * 40)
    assert min(sequence.block_ids) >= 4096
    batch = BatchTables(cache, max_sequences=1).update([sequence])
    query, keys, values = random_kv(batch)
    found = paged_attention(cache.pool, 31, query, batch, keys=keys, values=values)
    dense = (part.transpose(0, 1)[None] for part in (query, keys, values))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *dense, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(found, expected[0].transpose(0, 1), atol=0.02, rtol=0)
    cache.commit(sequence)
    cache.release(sequence)
    cache.release(cache.admit([2] * 104 * 16))  # sends it to the host
    sequence = cache.admit([1] * 40)
    assert cache.stats().onboarded_blocks
    assert torch.equal(cache.pool.gather(31, sequence.block_table(), 39)[1], values[:39])


@pytest.mark.parametrize(
    ("wrapper", "window", "options"),
    [
        ("prefill", None, {}),
        ("prefill", 20, {"kv_layout": "HND"}),
        ("decode", None, {"kv_layout": "HND", "layer_major": True}),
        ("decode", 20, {}),
        ("BatchAttention", None, {"layer_major": True}),
        pytest.param(
            "BatchAttention",
            None,
            {},
            marks=pytest.mark.xfail(raises=AssertionError, reason="32-bit offsets"),
        ),
    ],
    ids=str,
)
def test_flashinfer_takes_the_pool_and_the_tables_as_documented(wrapper, window, options):
    flashinfer = pytest.importorskip("flashinfer")
    cache, layout = far_cache(window, **options), options.get("kv_layout", "NHD")
    pool, tables = cache.pool, BatchTables(cache, max_sequences=4, max_length=128, ragged=True)
    running = [cache.admit([1] * 70), cache.admit([2] * 9)]
    for step in range(2):
        if step:
            cache.commit_all(running)
            cache.extend(running[0], [3] * (1 if wrapper == "decode" else 11))
            cache.extend(running[1], [3])
        batch = tables.update(running)
        query, keys, values = random_kv(batch)
        expected = paged_attention(pool, 31, query, batch, keys=keys, values=values)
    host, indices = batch.host_arrays(), batch.indices[0]
    settings = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}
    if wrapper == "BatchAttention":
        kernel = flashinfer.BatchAttention(layout)
        arrays = host.query_starts, host.indptr, indices, host.seq_lens
        kernel.plan(*arrays, 32, 8, 128, 128, 16, causal=True, **settings)
        found = kernel.run(query, pool.layer(31))[0]
    else:
        room = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
        arrays = host.indptr, indices, host.last_page_len
        settings["window_left"] = window - 1 if window else -1
        if wrapper == "decode":
            kernel = flashinfer.BatchDecodeWithPagedKVCacheWrapper(room, layout)
        else:
            kernel = flashinfer.BatchPrefillWithPagedKVCacheWrapper(room, layout, backend="fa2")
            arrays, settings["causal"] = (host.query_starts, *arrays), True
        kernel.plan(*arrays, 32, 8, 128, 16, **settings)
        found = kernel.run(query, pool.layer(31))
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
