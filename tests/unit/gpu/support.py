"""A stand-in for a model, whose KV for a token depends on all that precedes it."""

from itertools import accumulate
from zlib import crc32

import torch

from kvstate import AttentionGroup, CacheConfig, KVCacheManager, RecurrentGroup
from kvstate.gpu import BlockPool
from kvstate.gpu.tables import ragged
from kvstate.gpu.tables.device_buffer import DeviceBuffer
from kvstate.model import Created, Tier
from specs.workload import Workload

NUM_LAYERS = 3


def make_cache(num_blocks=16, *, windows=(None,), pool_options=(), **settings):
    settings.setdefault("tokens_per_block", 4)
    groups = [AttentionGroup(window=window) for window in windows]
    config = CacheConfig(num_blocks=num_blocks, groups=groups, **settings)
    return KVCacheManager(config, make_pool(config, **dict(pool_options)))


def make_pool(config, **options):
    options = {"num_layers": NUM_LAYERS, "num_kv_heads": 2, "head_dim": 3, **options}
    count = sum(not isinstance(group, RecurrentGroup) for group in config.groups)
    layer_groups = [layer % count for layer in range(options["num_layers"])]
    return BlockPool(config, layer_groups=layer_groups, **options)


def as_on_an_accelerator(monkeypatch):
    """Pools and tables made from now on do in torch what they would do in numpy on the CPU."""

    def init(self, *arguments, plain=DeviceBuffer.__init__):
        plain(self, *arguments)
        self._in_memory = None

    monkeypatch.setattr(DeviceBuffer, "__init__", init)
    monkeypatch.setattr("kvstate.gpu.pool.storage._BlocksInMemory", lambda *tiers: None)
    monkeypatch.setattr(ragged, "_JoinedRows", ragged._GatheredRows)


def true_kv(pool, holder, num_tokens):
    """`[layers, 2, tokens, heads, dim]`, of small integers that every dtype but fp8 keeps."""
    state, labels = crc32(repr(holder.scope).encode()), []
    media = {item.start: item.digest for item in holder.media}
    for position, token in enumerate(holder.tokens[:num_tokens]):
        state = crc32(b"%d," % token + media.get(position, b""), state)
        labels.append(state)
    shape = pool.shape
    places = torch.arange(shape.num_layers * 2 * shape.num_kv_heads * shape.head_dim)
    places = places.view(shape.num_layers, 2, 1, shape.num_kv_heads, shape.head_dim)
    labels = torch.tensor(labels, dtype=torch.int64)[:, None, None]
    return (labels // (places + 1) % 251).to(pool.device, pool.dtype)


def compute(cache, sequence, end=None):
    """Write the uncommitted tokens' KV, up to `end`."""
    pool, start = cache.pool, sequence.num_committed_tokens
    end = sequence.num_tokens if end is None else end
    for layer, (keys, values) in enumerate(true_kv(pool, sequence, end)[:, :, start:]):
        slots = sequence.slots(start, end, group=pool.shape.layer_groups[layer])
        pool.write(layer, slots, keys, None if pool.shape.kv_layout == "MLA" else values)


def assert_reads_back(cache, holder, num_tokens=None):
    """Each committed token that is not behind a window has its true KV."""
    pool = cache.pool
    count = holder.num_committed_tokens if num_tokens is None else num_tokens
    for layer, (keys, values) in enumerate(true_kv(pool, holder, count)):
        group = pool.shape.layer_groups[layer]
        held = torch.from_numpy(holder.slots(0, count, group=group) >= 0).to(pool.device)
        found = torch.stack(pool.gather(layer, holder.block_table(group), count))
        expected = torch.stack([keys, keys if pool.shape.kv_layout == "MLA" else values])
        assert torch.equal(found, expected * held[:, None, None])


def run(cache, tokens, scope=None, **options):
    """Admit, check what was reused, compute, commit and release. Returns the tokens reused."""
    sequence = cache.admit(list(tokens), scope, **options)
    assert_reads_back(cache, sequence)
    compute(cache, sequence)
    cache.commit(sequence)
    cache.release(sequence)
    return sequence.num_reused_tokens


class LabelStore:
    """For the driver: every layer, part and head of a slot has the label's bytes, each shifted."""

    def __init__(self, pool):
        self.pool = pool

    def write(self, group, slots, labels):
        digits = torch.tensor(labels)[:, None, None] >> torch.arange(0, 48, 8)
        kv = ((digits + self._shifts()) % 256).float()
        for layer, parts in zip((group, group + self.pool.shape.num_groups), kv):
            self.pool.write(layer, slots, *parts)

    def read(self, group, blocks):
        digits = (self.pool.read_blocks(blocks, group).long() - self._shifts()) % 256
        labels = (digits << torch.arange(0, 48, 8)).sum(-1)
        low, high = labels.amin((1, 2, 4)), labels.amax((1, 2, 4))
        return low.where(low == high, -1).flatten().tolist()

    def _shifts(self):
        parts, heads = self.pool.shape.num_parts, self.pool.shape.num_kv_heads
        return torch.arange(2 * parts * heads).view(2, parts, 1, heads, 1)


def busy_engine(seed, **options):
    """A workload whose driver also reads every slot back from a pool with these options."""
    groups = [AttentionGroup(), AttentionGroup(window=5)][: 1 + seed % 4 // 2]
    config = CacheConfig(num_blocks=10, tokens_per_block=4, host_blocks=6, groups=groups)
    heads = 1 if options.get("kv_layout") == "MLA" else 2
    pool = make_pool(config, num_layers=2 * len(groups), num_kv_heads=heads, head_dim=6, **options)
    workload = Workload(seed, config, light=True)
    pool.apply([Created(0, 0.0, None, None, "start", 0, Tier.DEVICE, config.layout)])
    workload.driver.cache.subscribe(pool.apply)
    workload.driver.stores.append(LabelStore(pool))
    return workload


def assert_batch_is_right(cache, sequences, batch):
    """Compare every array, padding included, with what the sequences themselves say."""
    size, rows = cache.layout.tokens_per_block, batch.num_sequences
    spans = list(zip(sequences, batch.starts.tolist(), batch.ends.tolist(), strict=True))

    def padded(values, length, filler):
        return values + [filler] * (length - len(values))

    def running_total(counts):
        return list(accumulate(padded(counts, rows, 0), initial=0))

    positions = [position for _, start, end in spans for position in range(start, end)]
    pages = [-(-end // size) for _, _, end in spans]
    assert batch.positions.tolist() == padded(positions, batch.num_tokens, 0)
    assert batch.query_starts.tolist() == running_total([end - start for _, start, end in spans])
    assert batch.seq_lens.tolist() == padded([end for _, _, end in spans], rows, 0)
    assert batch.key_starts.tolist() == running_total([end for _, _, end in spans])
    for name, on_host in batch.host_arrays()._asdict().items():
        assert torch.equal(on_host, getattr(batch, name).cpu())
    assert batch.indptr.tolist() == running_total(pages)
    last = [end and (end % size or size) for _, _, end in spans]
    assert batch.last_page_len.tolist() == padded(last, rows, 0)
    for group, layout in enumerate(cache.layout.groups):
        slots = []
        for (sequence, start, end), written in zip(spans, batch.write_starts.tolist()):
            assert start <= written <= max(start, sequence.num_committed_tokens)
            slots += [-1] * (written - start) + sequence.slots(written, end, group=group).tolist()
        assert batch.slot_mapping[group].tolist() == padded(slots, batch.num_tokens, -1)
        zeros, width = layout.num_blocks, batch.block_table.shape[2]
        held = [[zeros if b < 0 else b for b in s.block_table(group).tolist()] for s in sequences]
        table = [padded(row, width, zeros) for row in padded(held, rows, [])]
        assert batch.block_table[group].tolist() == table
        indices = [block for row, count in zip(held, pages, strict=True) for block in row[:count]]
        assert batch.indices[group, : len(indices)].tolist() == indices
