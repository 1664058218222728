import numpy as np
import pytest
import torch

from kvstate import AttentionGroup, CacheConfig, ConfigError, InvalidArgument, KVCacheManager
from kvstate.gpu import BlockPool, KVShape, OutOfStep
from kvstate.gpu.pool.waves import stretches, waves_of
from kvstate.gpu.tables.device_buffer import upload
from kvstate.model import Allocated, Copied, Evicted, Tier
from kvstate.model.terms import block_list
from tests.unit.gpu.support import (
    as_on_an_accelerator,
    busy_engine,
    compute,
    make_cache,
    make_pool,
    run,
)

CONFIG = CacheConfig(num_blocks=4, tokens_per_block=4)
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def event(kind, number, *fields, group=0):
    return kind(number, 0.0, None, None, "request", group, Tier.DEVICE, *fields)


@pytest.mark.parametrize("seed", range(9))
def test_every_slot_reads_back_under_a_busy_engine(seed, monkeypatch):
    if seed in (1, 2, 4):
        as_on_an_accelerator(monkeypatch)
    workload = busy_engine(
        seed,
        kv_layout=["NHD", "HND", "MLA"][seed % 3],
        dtype=[torch.float32, torch.float16, torch.bfloat16][seed // 3],
        layer_major=seed % 2 == 1,
    )
    workload.run(40)


@pytest.mark.parametrize(("prompt", "reused"), [([1, 2, 3, 4, 5], 0), ([11, 12, 13, 14, 15], 4)])
def test_two_offloads_aimed_at_one_host_block(prompt, reused):
    cache = make_cache(2, host_blocks=1)
    run(cache, [1, 2, 3, 4])
    run(cache, [11, 12, 13, 14])
    sequence = cache.admit(list(range(21, 29)))
    compute(cache, sequence)
    cache.release(sequence)
    assert run(cache, prompt) == reused


def test_one_command_offloads_blocks_and_fills_them_from_the_host():
    cache = make_cache(3, host_blocks=8)
    run(cache, range(1, 12))
    run(cache, range(21, 33))
    commands = []
    cache.subscribe(commands.append)
    assert run(cache, [*range(1, 11), 99]) == 10
    copies = [(e.kind, e.tier) for e in commands[0] if e.kind in ("Moved", "Copied")]
    assert {("Moved", Tier.HOST), ("Moved", Tier.DEVICE), ("Copied", Tier.HOST)} == set(copies)
    assert run(cache, range(21, 33)) == 11


@pytest.mark.parametrize(
    ("copies", "num_waves"),
    [
        ([(0, 1), (0, 2), (3, 4)], 1),
        ([(0, 1), (1, 2)], 2),
        ([(0, 1), (2, 0)], 2),
        ([(0, 1), (2, 1), (4, 5)], 2),
    ],
)
def test_copies_share_a_wave_unless_their_order_matters(copies, num_waves):
    waves = waves_of([event(Copied, 0, 0, source, target, 1) for source, target in copies], {})
    assert len(waves) == num_waves
    assert [pair for wave in waves for pair in zip(wave.sources, wave.targets)] == copies


def test_a_block_is_wiped_after_it_is_copied_out_and_before_it_is_copied_again():
    events = [event(Copied, 0, 0, 1, 2, 1), event(Allocated, 1, 0, block_list([1]))]
    events += [event(Allocated, 2, 0, block_list([3])), event(Copied, 3, 0, 3, 0, 1)]
    waves = waves_of(events, {1: block_list([1]), 2: block_list([3])})
    found = [(wave.sources.tolist(), wave.targets.tolist()) for wave in waves]
    assert found == [([1], [2]), ([], [1, 3]), ([3], [0])]


def test_consecutive_blocks_move_together_but_not_across_tiers():
    found = stretches(np.array([0, 1, 2, 3, 4, 9]), np.array([6, 7, 8, 9, 5, 6]), 8, None)
    assert found.tolist() == [[0, 6, 2], [2, 8, 2], [4, 5, 1], [9, 6, 1]]
    assert stretches(np.arange(3), np.arange(4, 7), 8, 2).tolist() == [[0, 4, 2], [2, 6, 1]]


def test_a_packet_arrives_as_it_was_sent():
    words, values = np.array([5, 1 << 33, 0]), np.array([-1, 7, 9], np.int32)
    found = upload(words, values, torch.device("cpu"))
    assert [part.tolist() for part in found] == [words.tolist(), values.tolist()]


@pytest.mark.parametrize(
    ("kv_layout", "shape", "place"),
    [
        ("NHD", (6, 2, 4, 2, 3), np.s_[2, 0, 1]),
        ("HND", (6, 2, 2, 4, 3), np.s_[2, 0, :, 1]),
        ("MLA", (6, 4, 3), np.s_[2, 1, None]),
    ],
)
def test_layer_views_share_one_allocation_in_the_kernels_layout(kv_layout, shape, place):
    heads = 1 if kv_layout == "MLA" else 2
    pool = make_pool(CONFIG, kv_layout=kv_layout, num_kv_heads=heads)
    views = [pool.layer(layer) for layer in range(3)]
    keys = torch.rand(1, heads, 3) + 1
    pool.write(1, [9], keys, None if kv_layout == "MLA" else torch.zeros_like(keys))
    assert views[1].shape == shape
    assert views[1][0].is_contiguous()
    assert torch.equal(views[1][place], keys[0])
    assert [int(view.count_nonzero()) for view in views] == [0, keys.numel(), 0]
    assert len({view.untyped_storage().data_ptr() for view in views}) == 1
    assert views[0].untyped_storage().nbytes() == pool.num_bytes


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_a_layer_major_pool_has_contiguous_layers_and_the_same_blocks(kv_layout):
    by_block, by_layer = (
        make_pool(CONFIG, kv_layout=kv_layout, layer_major=x) for x in (False, True)
    )
    contents = torch.rand(3, 3, 2, 4, 2, 3)
    for pool in (by_block, by_layer):
        pool.write_blocks([1, 2, 0], contents)
        assert torch.equal(pool.read_blocks([1, 2, 0]), contents)
    for layer in range(3):
        assert by_layer.layer(layer).is_contiguous()
        assert torch.equal(by_layer.layer(layer), by_block.layer(layer))


@pytest.mark.parametrize("as_slots", [list, np.array, torch.tensor])
def test_padding_reaches_no_block_that_is_ever_read(as_slots):
    pool = make_pool(CONFIG)
    pool.write(2, as_slots([-1, -1]), torch.ones(2, 2, 3), torch.ones(2, 2, 3))
    assert not pool.read_blocks(range(4)).any()
    assert not torch.stack(pool.gather(2, as_slots([-1, 3]), 8)).any()


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_is_scaled_and_saturates(dtype):
    pool = make_pool(CONFIG, dtype=dtype, scales=[(1, 1), (0.5, 64), (1, 1)])
    given = torch.tensor([1.5, -1e9, 3.0]).expand(1, 2, 3)
    pool.write(1, [0], given, given * 64)
    keys, values = pool.gather(1, [0], 1)
    largest = torch.finfo(dtype).max
    assert keys[0, 0].tolist() == [1.5, -largest / 2, 3.0]
    assert values[0, 0].tolist() == [96.0, -largest * 64, 192.0]
    assert pool.layer(1).dtype == dtype
    assert pool.layer(1)[0, 0, 0, 0, 0].item() == 3.0


def test_writes_neither_need_inference_mode_nor_join_a_graph():
    with torch.inference_mode():
        pool = make_pool(CONFIG)
    keys = torch.ones(1, 2, 3, requires_grad=True)
    pool.write(0, [0], keys, keys)
    assert not pool.gather(0, [0], 1)[0].requires_grad


def test_a_pool_serves_one_manager_at_a_time():
    pool = make_pool(CONFIG)
    for prompt in ([], [1, 2, 3], []):
        with KVCacheManager(CONFIG, pool) as cache:
            with pytest.raises(ConfigError, match="serves another manager"):
                KVCacheManager(CONFIG, pool)
            if prompt:
                cache.admit(prompt)
        assert not len(pool.blocks_in_use())
    with pytest.raises(ConfigError, match=r"has 4 blocks of 4 tokens.*for 5 blocks \(\+2 on"):
        KVCacheManager(CacheConfig(num_blocks=5, tokens_per_block=4, host_blocks=2), pool)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (event(Allocated, 2, 0, block_list([2])), "expected event 1 and got 2"),
        (event(Allocated, 1, 0, block_list([1])), "takes block 1 of group 0, which is in use"),
        (event(Allocated, 1, 0, block_list([2, 0])), "takes block 0 of group 0, which is in use"),
        (event(Evicted, 1, block_list([2])), "frees block 2 of group 0, which is blank"),
        (event(Evicted, 1, block_list([1, 3])), "frees block 3 of group 0, which is blank"),
    ],
)
def test_an_event_out_of_step_stops_the_pool(wrong, message):
    pool = make_pool(CONFIG)
    pool.apply([event(Allocated, 0, 0, block_list([0, 1]))])
    for attempt in (wrong, event(Allocated, 1, 0, block_list([2]))):
        with pytest.raises(OutOfStep, match=message):
            pool.apply([attempt])


def test_bad_reads_and_writes_are_refused_and_change_nothing():
    pool, good = make_pool(CONFIG), torch.ones(1, 2, 3)
    for message, call in [
        ("layer must be an integer from 0 to 2", lambda: pool.write(-1, [0], good, good)),
        ("from -1 to 15, but one is 16", lambda: pool.write(0, [16], good, good)),
        ("but one is -2", lambda: pool.write(0, torch.tensor([-2]), good, good)),
        ("integers, not float64", lambda: pool.write(0, [0.0], good, good)),
        (r"of shape \(1, 1\)", lambda: pool.write(0, [[0]], good, good)),
        (r"shape \(1, 2, 3\), not .*\(1, 3, 2\)", lambda: pool.write(0, [0], good, good.mT)),
        ("not torch.int64", lambda: pool.write(0, [0], good, good.long())),
        ("takes keys and values", lambda: pool.write(0, [0], good)),
        ("num_tokens must be an integer from 0 to 4", lambda: pool.gather(0, [0], 5)),
        ("but one is 7", lambda: pool.gather(0, [7], 1)),
        ("but one is 4", lambda: pool.read_blocks([4])),
        ("contents must be", lambda: pool.write_blocks([0], torch.ones(1, 3, 2, 4, 2, 3).half())),
        ("group must be", lambda: pool.blocks_in_use(1)),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call()
    assert not any(pool.layer(layer).any() for layer in range(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"head_dim": 0}, "head_dim must be an integer"),
        ({"num_layers": 2.0}, "num_layers must be an integer"),
        ({"kv_layout": "nhd"}, "NHD, HND or MLA"),
        ({"layer_major": "no"}, "layer_major must be True or False"),
        ({"kv_layout": "MLA"}, "one latent, not 2 heads"),
        ({"layer_groups": [0]}, "1 entries for 2 layers"),
        ({"layer_groups": [1, 1]}, "no layer in group 0"),
        ({"layer_groups": [0, 1]}, "config has 1 attention groups and the layers use 2"),
        ({"device": "abacus"}, "the device 'abacus' cannot be used"),
        ({"device": "cuda:99"}, "the device 'cuda:99' cannot be used"),
        ({"scales": [(1, 1)] * 2}, "scales are for fp8"),
        ({"dtype": FP8[0], "scales": [(1, 0)] * 2}, "2 pairs of positive numbers"),
        ({"head_dim": 1 << 30, "num_kv_heads": 1 << 30}, "bytes on cpu.*use fewer blocks"),
    ],
)
def test_a_bad_pool_is_refused(options, message):
    with pytest.raises(InvalidArgument, match=message):
        BlockPool(CONFIG, **{"num_layers": 2, "num_kv_heads": 2, "head_dim": 3, **options})


@pytest.mark.parametrize("num_bytes", [2304, 10_000, 1 << 20])
def test_a_pool_sized_in_bytes_is_the_largest_that_fits(num_bytes):
    shape = KVShape(num_layers=3, num_kv_heads=2, head_dim=8, dtype=torch.float16)
    config = CacheConfig(num_blocks=shape.blocks_in(num_bytes, 4), tokens_per_block=4)
    assert 0 <= num_bytes - BlockPool.from_shape(config, shape).num_bytes < 768
    with pytest.raises(ConfigError, match="the smallest pool takes 2,304"):
        shape.blocks_in(2303, 4)


def test_each_group_has_its_own_blocks_for_its_own_layers():
    groups = [AttentionGroup(host_blocks=5), AttentionGroup(window=4, num_blocks=2)]
    pool = make_pool(CacheConfig(num_blocks=8, tokens_per_block=4, groups=groups))
    layer_bytes = 2 * 4 * 2 * 3 * 4
    assert [len(pool.layer(layer)) for layer in range(3)] == [10, 4, 10]
    assert (pool.num_bytes, pool.num_host_bytes) == (24 * layer_bytes, 10 * layer_bytes)
