"""The pool and the tables with one budget, resizing and recurrent states."""

import os
import sys
from functools import reduce
from math import nan

import pytest
import torch
from msgspec.structs import replace

from kvstate import (
    AttentionGroup,
    CacheConfig,
    ConfigError,
    InvalidArgument,
    KVCacheManager,
    RecurrentGroup,
    replay,
)
from kvstate.gpu import BatchTables, BlockPool, paged_attention
from kvstate.model import Created, Tier
from tests.helpers import record
from tests.hybrid_traffic import ARENA, FIXED, NEW_KINDS, STATES, traffic
from tests.unit.gpu.support import (
    as_on_an_accelerator,
    assert_reads_back,
    compute,
    make_pool,
    run,
    true_kv,
)


def advance(state, token):
    return (3 * state + token + 1) % 251


class Engine:
    """Writes only by its batches. Padding and a part of each state are NaN, for others to meet."""

    def __init__(self, config, **options):
        self.pool = make_pool(config, **options)
        self.cache = KVCacheManager(config, self.pool)
        self.tables = BatchTables(self.cache, max_sequences=4, max_length=48)

    def __call__(self, sequences, slots=None, **bounds):
        pool, tables = self.pool, self.tables
        batch = tables.update(sequences, **bounds) if bounds else tables.decode(sequences, slots)
        spans = list(zip(sequences, batch.starts.tolist(), batch.ends.tolist()))
        batch = batch.padded(len(sequences) + 1)
        truths = [true_kv(pool, sequence, end) for sequence, _, end in spans]
        new = [kv[:, :, start:] for kv, (_, start, _) in zip(truths, spans)]
        new = torch.cat([*new, torch.full_like(new[0][:, :, :1], nan)], 2)
        for layer, group in enumerate(pool.shape.layer_groups):
            pool.write(layer, batch.slot_mapping[group], *new[layer])
            output = paged_attention(pool, layer, torch.zeros_like(new[layer, 0]), batch)
            window = pool.layout.groups[group].window or 48
            for kv, last in zip(truths, batch.query_starts[1:] - 1):
                torch.testing.assert_close(output[last], kv[layer, 1, -window:].mean(0))
        written = iter(batch.slot_mapping[-1].tolist())
        tokens = [sequence.tokens[start:end] for sequence, start, end in spans]
        for source, own in zip(batch.states.tolist(), [*tokens, [0]], strict=True):
            for token, target in zip(own, written):
                for part in (0, 1):
                    pool.state(part)[target] = advance(pool.state(part)[source].double(), token)
                pool.state(2)[source := target] = nan
        for layer, group in enumerate(pool.shape.layer_groups):
            assert not pool.layer(layer)[batch.block_table[group]].isnan().any()
            assert not pool.layer(layer)[pool.layout.groups[group].num_blocks].any()

    def check(self, sequence):
        assert_reads_back(self.cache, sequence)
        for part in (0, 1):
            found = self.pool.state(part)[sequence.state]
            assert (found == reduce(advance, sequence.tokens, 0)).all()


@pytest.mark.parametrize(
    ("config", "options", "accelerated"),
    [
        (ARENA, {}, False),
        (ARENA, {"kv_layout": "HND"}, True),
        (FIXED, {"layer_major": True}, False),
    ],
    ids=["arena", "arena in torch", "fixed"],
)
def test_kv_and_states_read_back_and_no_kernel_meets_nan(config, options, accelerated, monkeypatch):
    if accelerated:
        as_on_an_accelerator(monkeypatch)
    engine = Engine(config, **options)
    events, address = record(engine.cache), engine.pool.layer(0).data_ptr()
    for running in traffic(engine.cache, accelerated, 200 if config is ARENA else 100, engine):
        for sequence in running:
            engine.check(sequence)
    seen = {(event.kind, event.group) for event in events}
    assert seen >= {(kind, 2) for kind in ("Reused", "Copied", "Moved", "Checkpointed")}
    if config is ARENA:
        assert {kind for kind, _ in seen} >= NEW_KINDS
    assert engine.pool.layer(0).data_ptr() == address


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_blocks_may_be_padded_by_less_than_a_token(kv_layout):
    layout = CacheConfig(memory_bytes=1 << 14, tokens_per_block=4).sized([144]).layout
    layout = replace(layout, arena=replace(layout.arena, chunk_bytes=576 + 8))
    pool = make_pool(layout, kv_layout=kv_layout)
    pool.apply([Created(0, 0.0, None, None, "start", 0, Tier.DEVICE, layout)])
    keys, values = torch.randn(2, 7, 2, 3)
    pool.write(1, [20, 21, 22, 23, 8, 9, 10], keys, values)
    assert torch.equal(torch.stack(pool.gather(1, [5, 2], 7)), torch.stack([keys, values]))
    block = pool.layer(1)[5, 0]
    assert torch.equal(block if kv_layout == "NHD" else block.transpose(0, 1), keys[:4])
    assert torch.equal(pool.read_blocks([5])[0, 1, 1], values[:4])


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is given the memory back")
def test_halving_under_load_returns_the_memory_and_keeps_the_contents(tmp_path):
    chunk, budget = 8 << 20, 160 << 20
    groups = [AttentionGroup(), RecurrentGroup(shapes=[(chunk,)], dtypes="uint8")]
    config = CacheConfig(memory_bytes=budget, max_memory_bytes=2 * budget, groups=groups)
    before = resident_bytes()
    pool = BlockPool(config, num_layers=1, num_kv_heads=1, head_dim=8192)
    assert pool.layout.arena.chunk_bytes == chunk
    kv, states = pool.layer(0), pool.state(0)
    with KVCacheManager(config, pool, log=tmp_path / "log") as cache:
        running = []
        for number in range(7):
            sequence = cache.admit([number] * 100)
            kv[list(sequence.block_ids)] = states[sequence.state] = number + 1
            cache.commit(sequence)
            running.append(sequence) if number > 4 else cache.release(sequence)
        events = record(cache)
        for size in (budget, budget // 2, budget * 3 // 2, budget // 2):
            cache.resize(size)
            assert abs(resident_bytes() - before - size) <= 2 * chunk
            assert size < pool.num_bytes <= size + 2 * chunk
            for sequence in running:
                for held in (*(kv[block] for block in sequence.block_ids), states[sequence.state]):
                    assert held.aminmax() == (sequence.tokens[0] + 1,) * 2
        assert {"Evicted", "Relocated"} <= {event.kind for event in events}
        snapshot = cache.snapshot()
    assert replay(tmp_path / "log", until=snapshot.last_event).snapshot() == snapshot


def test_a_batch_is_stale_once_its_blocks_have_moved():
    config = CacheConfig(memory_bytes=16 * 576, tokens_per_block=4)
    cache = KVCacheManager(config, make_pool(config))
    tables = BatchTables(cache, max_sequences=1, ragged=True)
    run(cache, range(40))
    compute(cache, sequence := cache.admit([7] * 10))
    batch, blocks = tables.update([sequence]), sequence.block_ids
    cache.commit(sequence)
    cache.resize(4 * 576)
    assert (batch.is_valid, sequence.block_ids == blocks) == (False, False)
    assert_reads_back(cache, sequence)
    batch = tables.decode([sequence], cache.append([sequence], [1]))
    assert batch.block_table[0, 0, :3].tolist() == list(sequence.block_ids)
    assert batch.indices[0, :3].tolist() == list(sequence.block_ids)


def test_a_draft_that_gets_the_live_states_old_place_starts_from_its_new_one():
    config = CacheConfig(memory_bytes=3 * 768, tokens_per_block=4, groups=ARENA.groups[::2])
    cache = KVCacheManager(config, make_pool(config, num_layers=2))
    tables, other, sequence = (
        BatchTables(cache, max_sequences=1),
        cache.admit([1]),
        cache.admit([2]),
    )
    cache.release(other)
    batch, old = tables.update([sequence]), sequence.state
    cache.commit(sequence)
    cache.resize(2 * 768)
    assert not batch.is_valid
    cache.resize(3 * 768)
    batch = tables.decode([sequence], cache.extend(sequence, [3], draft=True))
    assert (batch.states.item(), batch.slot_mapping[1].item()) == (sequence.state, old)
    assert sequence.state != old


def test_the_next_manager_gets_the_first_size_and_growth_needs_free_memory(monkeypatch):
    pool = make_pool(ARENA)
    first_size = pool.num_bytes
    with KVCacheManager(ARENA, pool) as cache:
        cache.resize(9000)
    assert pool.num_bytes < first_size
    cache = KVCacheManager(ARENA, pool)
    assert pool.num_bytes == first_size
    monkeypatch.setattr("kvstate.gpu.memory._free_on_host", lambda: 100)
    before = cache.snapshot()
    with pytest.raises(ConfigError, match="more bytes on cpu, where 100 are free"):
        cache.resize(24_000)
    assert cache.snapshot() == before


def test_a_device_that_cannot_give_memory_back_takes_the_maximum():
    pool = make_pool(ARENA, device="meta")
    with KVCacheManager(ARENA, pool) as cache:
        cache.resize(9000)
        assert pool.num_bytes > pool.layout.arena.max_chunks * pool.layout.arena.chunk_bytes


@pytest.mark.parametrize("config", [ARENA, FIXED], ids=["arena", "fixed"])
def test_states_leave_and_enter_as_bytes(config):
    pool = make_pool(config)
    assert pool.bytes_per_token == (96, 48)
    assert [(pool.state(i).shape[1:], pool.state(i).dtype) for i in (0, 1)] == [
        ((2, 3), torch.float32),
        ((5,), torch.bfloat16),
    ]
    pool.state(1)[3] = torch.arange(5)
    contents = pool.read_blocks([3], 2)
    assert (contents.shape, contents.dtype) == ((1, STATES.state_bytes), torch.uint8)
    pool.write_blocks([1], contents, 2)
    assert pool.state(1)[1].tolist() == [0, 1, 2, 3, 4]


def test_what_cannot_work_is_refused():
    with pytest.raises(ConfigError, match="layer_major needs num_blocks"):
        make_pool(ARENA, layer_major=True)
    for config in (ARENA, FIXED):
        with pytest.raises(ConfigError, match="gives group 0 96 bytes"):
            make_pool(config, head_dim=4)
    smaller = CacheConfig(**dict(ARENA) | {"memory_bytes": 9000})
    with pytest.raises(ConfigError, match="make both from one config"):
        KVCacheManager(smaller, make_pool(ARENA))
    with pytest.raises(InvalidArgument, match="no RecurrentGroup"):
        make_pool(CacheConfig(num_blocks=1)).state(0)
    engine = Engine(ARENA)
    engine.cache.commit(sequence := engine.cache.admit([1, 2, 3]))
    with pytest.raises(InvalidArgument, match="its recurrent state is that after 3 tokens"):
        engine.tables.update([sequence], starts=[2])
