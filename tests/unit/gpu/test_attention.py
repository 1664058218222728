from math import inf
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kvstate import AttentionGroup, CacheConfig, InvalidArgument, KVCacheManager
from kvstate.gpu import BatchTables, BlockPool, paged_attention
from kvstate.gpu.attention import plan

HEADS, KV_HEADS, DIM = 4, 2, 8


def dense_attention(query, keys, values, window, scale=None, softcap=None, sinks=None):
    """The definition, in fp64, for a whole sequence."""
    query, keys, values = (
        part.double().repeat_interleave(HEADS // part.shape[1], 1) for part in (query, keys, values)
    )
    scores = torch.einsum("qhd,khd->hqk", query, keys) * (scale or DIM**-0.5)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    weights = scores.masked_fill((distance < 0) | (distance >= (window or inf)), -inf).exp()
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, values).float()


class Rig:
    """Sequences with random queries, keys and values, in a pool whose blocks begin as NaN."""

    def __init__(self, window=None, kv_layout="NHD", size=4, dtype=torch.float32, **options):
        torch.manual_seed(0)
        groups = [AttentionGroup(window=window)]
        config = CacheConfig(num_blocks=1600 // size, tokens_per_block=size, groups=groups)
        self.heads = 1 if kv_layout == "MLA" else KV_HEADS
        self.pool = BlockPool(
            config,
            num_layers=2,
            num_kv_heads=self.heads,
            head_dim=DIM,
            kv_layout=kv_layout,
            dtype=dtype,
            layer_major=size == 16,
        )
        self.cache = KVCacheManager(config, self.pool)
        self.cache.admit([999])  # keeps the pool in use, or it would wipe the blocks
        self.cache.release(self.cache.admit([998] * (1600 - size), store=False))
        self.pool.layer(1)[: config.num_blocks] = torch.nan
        self.tables = BatchTables(self.cache, max_sequences=8)
        self.window, self.options, self.parts = window, options, {}

    def admit(self, length):
        sequence = self.cache.admit([len(self.parts)] * length)
        query, keys, values = (torch.randn(length + 9, n, DIM) for n in (HEADS, *[self.heads] * 2))
        self.parts[sequence] = query, keys, keys if self.heads == 1 else values
        return sequence

    def step(self, sequences, ends=None, padding=0, tolerance=1e-5):
        batch = self.tables.update(sequences, ends=ends).padded(len(sequences) + padding)
        spans = list(zip(sequences, batch.starts, batch.ends, strict=True))
        query, keys, values = (
            torch.cat([*(self.parts[s][i][a:b] for s, a, b in spans), torch.ones(padding, n, DIM)])
            for i, n in enumerate((HEADS, self.heads, self.heads))
        )
        new = {"keys": keys, "values": None if self.heads == 1 else values}
        if batch.ends.sum() % 2:  # both ways of writing get their turn
            self.pool.write(1, batch.slot_mapping[0], **new)
            new = {}
        found = paged_attention(self.pool, 1, query, batch, **new, **self.options)
        expected = [
            dense_attention(*(part[:b] for part in self.parts[s]), self.window, **self.options)[a:]
            for s, a, b in spans
        ]
        expected.append(torch.zeros(padding, HEADS, DIM))
        torch.testing.assert_close(found, torch.cat(expected), atol=tolerance, rtol=0)
        for sequence, _, end in spans:
            self.cache.commit(sequence, end)

    def prefill_and_decode(self, lengths, **options):
        sequences = [self.admit(length) for length in lengths]
        self.step(sequences, ends=[length // 2 for length in lengths], **options)
        self.step(sequences, **options)
        for _ in range(6):
            self.cache.append(sequences, [7] * len(sequences))
            self.step(sequences, **options)


@pytest.mark.parametrize("lengths", [[11], [9, 4, 1, 16], [2, 300, 3]])
@pytest.mark.parametrize("window", [None, 2, 7, 8])
@pytest.mark.parametrize("kv_layout", ["NHD", "HND", "MLA"])
def test_chunked_prefill_and_decoding_equal_dense_attention(kv_layout, window, lengths):
    Rig(window, kv_layout).prefill_and_decode(lengths)


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("kv_layout", ["NHD", "HND", "MLA"])
def test_padding_rows_give_zeros(kv_layout, window, size):
    Rig(window, kv_layout, size).prefill_and_decode([9, 16, 3], padding=3)


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize(
    "options", [{"scale": 0.1}, {"softcap": 1.5}, {"sinks": torch.tensor([0.0, 1.0, -2.0, 3.0])}]
)
def test_scale_softcap_and_sinks(options, window):
    Rig(window, **options).prefill_and_decode([13, 5, 8])


@pytest.mark.parametrize("window", [None, 100])
def test_a_prefill_longer_than_one_mask(window):
    rig = Rig(window)
    sequence = rig.admit(600)
    rig.step([sequence], ends=[30])
    rig.step([sequence])


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float16, 0.005), (torch.bfloat16, 0.03), (torch.float8_e4m3fn, 0.3)],
)
def test_narrow_storage_stays_close(dtype, tolerance):
    Rig(dtype=dtype).prefill_and_decode([9, 4, 12], tolerance=tolerance)


def test_decoding_rows_and_prefill_share_a_step():
    rig = Rig()
    first = rig.admit(6)
    rig.step([first])
    rig.cache.append([first], [3])
    rig.step([rig.admit(9), first, rig.admit(2)])


def test_a_stale_batch_or_a_misshapen_query_is_refused():
    rig = Rig()
    sequence = rig.admit(3)
    batch = rig.tables.update([sequence])
    with pytest.raises(InvalidArgument, match=r"3 tokens, a multiple of 2 heads, 8.*\(4, 3, 8\)"):
        paged_attention(rig.pool, 0, torch.zeros(4, 3, DIM), batch)
    rig.tables.update([sequence])
    with pytest.raises(InvalidArgument, match="last update"):
        paged_attention(rig.pool, 0, torch.zeros(3, HEADS, DIM), batch)


class Graph:
    """Stands for the `CUDAGraph` that is being captured."""


@pytest.fixture
def capturing(monkeypatch):
    capture = SimpleNamespace(graph=Graph())
    monkeypatch.setattr(plan, "is_capturing", lambda device: True)
    monkeypatch.setattr(plan, "capturing_graph", lambda: capture.graph)
    return capture


@pytest.fixture
def plans(monkeypatch):
    monkeypatch.setattr(plan, "_plan_step", spy := Mock(wraps=plan._plan_step))
    return spy


def test_a_step_is_planned_once_for_all_layers_and_equally_padded_views(plans):
    rig = Rig()
    batch = rig.tables.update([rig.admit(1), rig.admit(1)])
    for rows in (2, 4):
        for layer in range(2):
            paged_attention(rig.pool, layer, torch.ones(rows, HEADS, DIM), batch.padded(rows))
    assert plans.call_count == 2


def test_each_capture_is_planned_once_or_if_its_graph_is_unknown_for_each_layer(capturing, plans):
    rig, first, second, counts = Rig(), Graph(), Graph(), []
    batch = rig.tables.update([rig.admit(1)])
    steps = [(first, 0), (first, 1), (first, 0), (second, 1), (second, 0), (None, 0), (None, 1)]
    for capturing.graph, layer in steps:
        paged_attention(rig.pool, layer, torch.ones(1, HEADS, DIM), batch)
        counts.append(plans.call_count)
    assert counts == [1, 1, 2, 3, 3, 4, 5]


@pytest.mark.usefixtures("capturing")
@pytest.mark.parametrize("window", [None, 6])
def test_each_graph_of_a_batch_replays_later_steps_by_itself(window):
    """A trace stands for the graph: it repeats the operations, on the same buffers."""
    rig = Rig(window)
    rig.pool.layer(0).normal_()[-2] = 0
    running, query = [rig.admit(3), rig.admit(2)], torch.randn(2, HEADS, DIM)
    batch = rig.tables.update(running, starts=[2, 1])
    attend = make_fx(lambda query: paged_attention(rig.pool, 0, query, batch))
    graphs = [attend(query) for _ in range(2)]
    running = [rig.admit(21), rig.admit(4)]
    rig.tables.update(running, starts=[20, 3])
    for row, sequence in enumerate(running):
        keys, values = rig.pool.gather(0, sequence.block_table(), sequence.num_tokens)
        expected = dense_attention(query[row].expand(len(keys), -1, -1), keys, values, window)[-1]
        for graph in reversed(graphs):
            torch.testing.assert_close(graph(query)[row], expected)


@pytest.mark.usefixtures("capturing")
def test_a_graph_of_a_prefill_is_refused():
    rig = Rig()
    with pytest.raises(InvalidArgument, match="only with one token a row"):
        rig.step([rig.admit(3)])
