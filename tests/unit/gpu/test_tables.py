import random
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvstate import (
    AttentionGroup,
    CacheConfig,
    InvalidArgument,
    InvalidSequence,
    KVCacheManager,
)
from kvstate.gpu import BatchTables, paged_attention
from specs.workload import Workload
from tests.unit.gpu.support import as_on_an_accelerator, assert_batch_is_right, make_cache

FIELDS = "positions slot_mapping query_starts seq_lens block_table indptr indices last_page_len"


def bare_cache(num_blocks=16, windows=(None,), size=4, **settings):
    groups = [AttentionGroup(window=window) for window in windows]
    return KVCacheManager(
        CacheConfig(num_blocks=num_blocks, tokens_per_block=size, groups=groups, **settings)
    )


def test_a_worked_example():
    cache = bare_cache()
    tables = BatchTables(cache, max_sequences=3, max_tokens=16, max_length=12, ragged=True)
    first, second = cache.admit([1] * 8), cache.admit([2] * 5)
    cache.commit(first, 6)
    batch = tables.update([second, first]).padded(3)
    assert batch.positions.tolist() == [0, 1, 2, 3, 4, 6, 7, 0]
    assert batch.slot_mapping.tolist() == [[8, 9, 10, 11, 12, 6, 7, -1]]
    assert batch.query_starts.tolist() == [0, 5, 7, 7]
    assert batch.seq_lens.tolist() == [5, 8, 0]
    assert batch.block_table.tolist() == [[[2, 3, 16], [0, 1, 16], [16, 16, 16]]]
    assert batch.indptr.tolist() == [0, 2, 4, 4]
    assert batch.indices[0, :4].tolist() == [2, 3, 0, 1]
    assert batch.last_page_len.tolist() == [1, 4, 0]
    assert (batch.max_query_len, batch.max_seq_len) == (5, 8)
    dtypes = [getattr(batch, name).dtype for name in FIELDS.split()]
    assert dtypes == [torch.int64] * 2 + [torch.int32] * 6


@pytest.mark.parametrize("seed", range(12))
def test_any_part_of_any_batch_is_described_at_fixed_addresses(seed, monkeypatch):
    """The driver's own tables see only whole batches."""
    if seed % 3 == 0:
        as_on_an_accelerator(monkeypatch)
    rng, workload, addresses = random.Random(seed), Workload(seed, light=True), set()
    cache = workload.driver.cache
    tables = BatchTables(cache, max_sequences=7, max_tokens=1000, max_length=400, ragged=True)
    has_window = any(group.window for group in cache.layout.groups)

    def check(driver, _step):
        running = [shadow.handle for shadow in driver.sequences]
        chosen = rng.sample(running, rng.randint(0, min(7, len(running))))
        ends = [rng.randint(0, sequence.num_tokens) for sequence in chosen]
        least = [sequence.num_committed_tokens * has_window for sequence in chosen]
        starts = [rng.randint(min(low, end), end) for low, end in zip(least, ends)]
        batch = tables.update(chosen, starts=starts, ends=ends).padded(7, 1000)
        assert_batch_is_right(cache, chosen, batch)
        addresses.add(tuple(getattr(batch, name).data_ptr() for name in FIELDS.split()))

    workload.on_step = check
    workload.run(50)
    assert len(addresses) == 1


@pytest.mark.parametrize("windows", [(None,), (None, 5)])
def test_decoding_follows_copies_and_swapped_duplicates(windows):
    cache = bare_cache(64, windows)
    tables = BatchTables(cache, max_sequences=4, ragged=True)
    twins = [cache.admit([1, 2, 3, 4, 5, 6]) for _ in range(2)]
    beams = [*twins, cache.fork(twins[1]), cache.admit([9])]
    kinds = set()
    cache.subscribe(lambda events: kinds.update(event.kind for event in events))
    tables.update(beams)
    for step in range(14):
        cache.commit_all(beams)
        if step == 6:  # drafts that the tables are not told of, a whole block of them
            cache.extend(beams[3], [5] * 4)
        batch = tables.decode(beams, cache.append(beams, [7, 7, 8, 9]))
        assert batch.ends.tolist() == [beam.num_tokens for beam in beams]
        assert_batch_is_right(cache, beams, batch)
    assert {"Copied", "Deduplicated", "Allocated"} <= kinds


@pytest.mark.parametrize("stable_tables", [False, True])
@pytest.mark.parametrize("windows", [(None,), (None, 5)])
def test_decoding_runs_ahead_of_the_tokens_after_grow(windows, stable_tables):
    cache = bare_cache(64, windows, stable_tables=stable_tables)
    tables = BatchTables(cache, max_sequences=4, ragged=True)
    running = [cache.admit([token] * token) for token in (2, 4, 7)]
    cache.commit_all(running)
    for step, count in enumerate([1, 1, 1, 3, 1, 1, 6, 1, 1, 1, 1]):
        lengths = [sequence.num_tokens for sequence in running]
        batch = tables.decode(running, cache.grow(running, count))
        assert (batch.starts.tolist(), batch.num_tokens) == (lengths, 3 * count)
        assert_batch_is_right(cache, running, batch.padded(4))
        if step:  # the tokens of the step before arrive
            cache.resolve(running, [9] * 3 * (running[0].num_unnamed_tokens - count))
            cache.commit_all(running)
        if step == 4:
            cache.truncate(running[1], running[1].num_tokens - 1, keep_blocks=True)
            cache.grow(running[1:2])


class Uploads(TorchDispatchMode):
    """Records the size of each CPU tensor that an operation takes to the device."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta:
            given = [x for arg in args for x in (arg if isinstance(arg, list) else [arg])]
            self.sizes += [x.nbytes for x in given if isinstance(x, torch.Tensor) and x.is_cpu]
        return result


@pytest.mark.parametrize("windows", [(None,), (None, 6)])
def test_a_step_makes_one_upload_and_reads_nothing_back(windows):
    """The meta device has no values, so any read back raises."""
    cache = make_cache(4096, windows=windows, pool_options={"device": "meta"})
    pool, tables = cache.pool, BatchTables(cache, max_sequences=4, ragged=True)

    def step(update):
        with Uploads() as uploads:
            batch = update()
            query = torch.empty(batch.num_tokens, 2, 3, device="meta")
            for layer, group in enumerate(pool.shape.layer_groups):
                pool.write(layer, batch.slot_mapping[group], query, query)
                assert paged_attention(pool, layer, query, batch).shape == query.shape
        cache.commit_all(running)
        (size,) = uploads.sizes
        return size

    running = [cache.admit([token] * 4001) for token in range(2)]
    step(lambda: tables.update(running))
    running.append(cache.fork(running[0]))
    sizes = [
        step(lambda: tables.decode(running, cache.append(running, [1, 2, 3])).padded(4))
        for _ in range(9)
    ]
    assert max(sizes[1:]) < 1000  # the rows in use are 12 kB a group
    with pytest.raises(NotImplementedError, match="meta"):
        tables.update(running).seq_lens.tolist()


def test_a_long_sequence_adds_nothing_to_the_work_of_reseating_the_others():
    cache = bare_cache(21_000, size=1)
    tables = BatchTables(cache, max_sequences=65, max_length=20_000)
    running = [cache.admit([0] * 20_000), *(cache.admit([token] * 3) for token in range(1, 65))]
    cache.commit_all(running)
    tables.update(running)
    cache.release(running.pop(1))
    tracemalloc.start()
    try:
        tables.update(running)
        assert tracemalloc.get_traced_memory()[1] < 200_000  # the rows at full width take 5 MB
    finally:
        tracemalloc.stop()


def test_warm_up_sequences_fit_the_tables():
    cache = bare_cache(64)
    tables = BatchTables(cache, max_sequences=8, ragged=True)
    dummies = cache.add_dummy_sequences([7, 18], beam_width=3, draft_tokens=2)
    batch = tables.update(dummies, starts=[dummy.num_tokens - 3 for dummy in dummies])
    assert_batch_is_right(cache, dummies, batch)


def test_a_refused_update_leaves_the_last_batch_valid():
    cache, other = bare_cache(), bare_cache()
    tables = BatchTables(cache, max_sequences=2, max_tokens=10, max_length=12, ragged=True)
    short, medium, long, gone = (cache.admit([n] * n) for n in (2, 9, 13, 1))
    cache.release(gone)
    batch = tables.update([short])
    for message, sequences, options in [
        ("3 sequences.*max_sequences=2", [short, medium, long], {}),
        ("11 new tokens.*max_tokens=10", [short, medium], {}),
        ("13 tokens in a sequence.*max_length=12", [long], {"starts": [12]}),
        (r"ends\[0\] is 3, past that sequence's end at 2", [short], {"ends": [3]}),
        (r"starts\[0\] is 2, past", [short], {"starts": [2], "ends": [1]}),
        ("2 entries for 1 sequences", [short], {"starts": [0, 0]}),
        ("integers, not float64", [short], {"starts": [0.5]}),
        ("listed twice", [short, short], {}),
        ("was released", [short, gone], {}),
        ("another manager", [other.admit([1])], {}),
        ("expected a sequence", [[1, 2]], {}),
        ("expected a list", short, {}),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            tables.update(sequences, **options)
        assert batch.is_valid
        assert_batch_is_right(cache, [short], batch)
    with pytest.raises(InvalidArgument, match="what append returned for the 1 sequences"):
        tables.decode([short], np.zeros(2, np.int64))
    with pytest.raises(InvalidArgument, match="num_sequences must be an integer from 1 to 2"):
        batch.padded(3)


def test_decoding_stops_at_the_length_limit_and_at_a_released_member():
    cache = bare_cache()
    tables = BatchTables(cache, max_sequences=2, max_length=8)
    running = [cache.admit([1] * 6), cache.admit([2])]
    for _ in range(2):
        tables.decode(running, cache.append(running, [0, 0]))
    slots = cache.append(running, [0, 0])
    with pytest.raises(InvalidArgument, match="max_length=8"):
        tables.decode(running, slots)
    cache.release(running[0])
    with pytest.raises(InvalidSequence, match="released"):
        tables.decode(running, slots)
    assert tables.update(running[1:]).seq_lens.tolist() == [4]


def test_closed_tables_and_missing_arrays_say_so():
    cache = bare_cache()
    with BatchTables(cache, max_sequences=1) as tables:
        sequence = cache.admit([1])
        with pytest.raises(InvalidArgument, match="ragged=True"):
            _ = tables.update([sequence]).indptr
    with pytest.raises(InvalidArgument, match="closed"):
        tables.update([sequence])
    with pytest.raises(InvalidArgument, match="over 4 GiB"):
        BatchTables(cache, max_sequences=1 << 20, max_length=1 << 20)
    with pytest.raises(InvalidArgument, match="expected a KVCacheManager"):
        BatchTables(cache.config, max_sequences=1)
