"""One memory budget for all groups, and changing it."""

import random
from contextlib import suppress

import pytest

from kvstate import (
    AttentionGroup,
    Budget,
    CacheConfig,
    ConfigError,
    InvalidArgument,
    KVCacheManager,
    OutOfBlocks,
    PinBudgetExceeded,
    RecurrentGroup,
    RequestTooLarge,
    ResizeBlocked,
    WarmupPlan,
    replay,
)

KIB, GIB = 1 << 10, 1 << 30
# A chunk has 48 bytes: three blocks of the first group, or one of the second.
SMALL = (AttentionGroup(bytes_per_token=4), AttentionGroup(window=4, bytes_per_token=12))
GEMMA = (
    AttentionGroup(bytes_per_token=80 * KIB),
    AttentionGroup(window=1024, bytes_per_token=416 * KIB),
)
GPT_OSS = (
    AttentionGroup(bytes_per_token=36 * KIB),
    AttentionGroup(window=128, bytes_per_token=36 * KIB),
)


def small(num_chunks, log=None, **settings):
    config = CacheConfig(memory_bytes=48 * num_chunks, tokens_per_block=4, groups=SMALL, **settings)
    return KVCacheManager(config, log=log)


def prompt(seed, length):
    return range(seed * 100_000, seed * 100_000 + length)


def prefill(cache, tokens, chunk=4, **options):
    sequence = cache.admit(tokens, chunk_tokens=chunk, **options)
    try:
        cache.commit(sequence)
        while (done := sequence.num_tokens) < len(tokens):
            cache.extend(sequence, tokens[done : done + chunk])
            cache.commit(sequence)
    except OutOfBlocks:
        cache.release(sequence)
        raise
    return sequence


@pytest.mark.parametrize("groups", [GEMMA, GPT_OSS], ids=["gemma", "gpt-oss"])
def test_running_sequences_can_use_all_but_three_percent_as_traffic_shifts(groups):
    budget, seeds = (32 if groups is GEMMA else 6) * GIB, iter(range(10_000))
    config = CacheConfig(memory_bytes=budget, groups=groups, verify=False)
    cache, sizes = KVCacheManager(config), [group.block_bytes for group in config.layout.groups]
    for length in (1024, 65_536, 8192):
        running = []
        with suppress(OutOfBlocks):  # the last request stays as far as it came
            while True:
                tokens = prompt(next(seeds), length)
                running.append(sequence := cache.admit(tokens, chunk_tokens=1024))
                for done in range(1024, length, 1024):
                    cache.commit(sequence)
                    cache.extend(sequence, tokens[done : done + 1024])
                cache.commit(sequence)
        held = sum((g.private + g.active) * size for g, size in zip(cache.stats().groups, sizes))
        assert held > 0.97 * budget, length
        for sequence in running:
            cache.release(sequence)


def test_the_oldest_blocks_go_whatever_chunks_they_share():
    cache = small(12)
    for seed in range(6):  # six blocks of the first group fill two chunks
        cache.release(prefill(cache, prompt(seed, 4)))
    for seed in (0, 2, 4):
        cache.release(cache.admit(prompt(seed, 5), store=False))
    cache.admit(prompt(9, 20))
    assert [cache.match(prompt(seed, 5)) for seed in range(6)] == [4, 0, 4, 0, 4, 4]


def test_a_hit_that_is_spread_over_all_chunks_does_not_refuse_its_own_request():
    groups = (AttentionGroup(bytes_per_token=4), RecurrentGroup(shapes=[(16,)], dtypes="float32"))
    cache = KVCacheManager(CacheConfig(memory_bytes=64 * 8, tokens_per_block=4, groups=groups))
    sequences = [cache.admit(prompt(seed, 4)) for seed in range(4)]
    for step in range(1, 4):  # in turns, so that each sequence has a block in each chunk
        for seed, sequence in enumerate(sequences):
            cache.extend(sequence, prompt(seed, 4 * step + 4)[-4:])
    for sequence in sequences:
        cache.commit(sequence)
        cache.release(sequence)
    sequence = cache.admit(prompt(3, 17), reserve=Budget(beam_width=5))
    assert sequence.num_reused_tokens == 16
    assert cache.stats().relocated_blocks


def test_a_reservation_never_runs_out_while_others_fill_the_arena():
    cache, rng = small(20), random.Random(1)
    reserved = cache.admit(prompt(0, 6), reserve=Budget(max_new_tokens=60))
    cache.commit(reserved)
    others = []
    for step in range(1, 61):
        while cache.can_admit(tokens := prompt(100 * step + len(others), rng.randint(1, 9))):
            others.append(cache.admit(tokens))
        cache.append([reserved], [step])
        cache.commit(reserved)
        if others:
            cache.commit(ended := others.pop(rng.randrange(len(others))))
            cache.release(ended)
    assert reserved.num_tokens == 66


def test_capacity_answers_and_warm_up_are_exact():
    cache = small(9)
    prefill(cache, prompt(0, 9))
    longest = cache.available_tokens()
    assert (longest, cache.num_available_blocks) == (16, 8)
    assert cache.can_admit(prompt(1, longest))
    assert not cache.can_admit(prompt(1, longest + 1))
    with WarmupPlan(cache, [2], 100) as plan:
        assert [batch.lengths for batch in plan] == [(1, 12)]


def test_a_request_that_can_never_fit_is_told_the_budget_that_would_do():
    with pytest.raises(RequestTooLarge, match="memory_bytes=576 ") as refusal:
        small(4).admit(prompt(0, 36))
    assert small(refusal.value.needed_bytes // 48).can_admit(prompt(0, 36))
    assert not small(refusal.value.needed_bytes // 48 - 1).can_admit(prompt(0, 36))


def test_pins_are_budgeted_in_bytes():
    cache = small(6, pin_budget=0.25)
    cache.release(prefill(cache, prompt(0, 8)))
    with pytest.raises(PinBudgetExceeded, match="80 bytes, and the budget is 72"):
        cache.pin(prompt(0, 8))


def test_sparse_windows_outlast_the_blocks_that_no_hit_will_end_on():
    def hits(**settings):
        cache = small(16, **settings)
        for seed in range(3):
            cache.release(prefill(cache, prompt(seed, 24), boundaries=[8]))
        return [cache.match([*prompt(seed, length), 7]) for seed in (0, 1) for length in (8, 24)]

    assert hits() == [0, 24, 8, 24]
    assert sum(hits(sparse_windows=False)) < 56


def test_shrinking_keeps_running_sequences_and_the_newest_prefixes(tmp_path):
    cache = small(40, tmp_path / "run.kvlog", max_memory_bytes=48 * 64, host_bytes=48 * 2)
    for seed in range(8):
        cache.release(prefill(cache, prompt(seed, 12)))
    running = prefill(cache, prompt(20, 10))
    cache.resize(48 * 10 + 47)
    assert cache.memory_bytes == cache.stats().memory_bytes == 480
    assert running.block_table(0).max() < 30
    assert running.block_table(1).max() < 10
    assert cache.append([running], [5])[0, 0] == running.block_ids[-1] * 4 + 2
    assert (cache.match(prompt(0, 13)), cache.match(prompt(7, 13))) == (0, 12)
    cache.resize(48 * 64)
    assert cache.available_tokens() > 150
    cache.flush()
    assert replay(tmp_path / "run.kvlog").snapshot() == cache.snapshot()


@pytest.mark.parametrize("obstacle", ["hold", "uncommitted", "stable", "size"])
def test_a_blocked_resize_names_who_blocks_it_and_changes_nothing(obstacle):
    cache = small(40, stable_tables=obstacle == "stable")
    cache.release(prefill(cache, prompt(0, 60)))
    sequence = prefill(cache, prompt(1, 40 if obstacle == "size" else 4), request_id="culprit")
    if obstacle == "hold":
        cache.hold(sequence)
    elif obstacle == "uncommitted":
        cache.append([sequence], [1])
    before = cache.snapshot()
    with pytest.raises(ResizeBlocked, match="'culprit'") as refusal:
        cache.resize(48 * 4)
    assert cache.snapshot() == before
    cache.resize(refusal.value.needed)


def test_sizes_outside_the_stated_range_are_refused():
    with pytest.raises(InvalidArgument, match=r"from 96, .* to 480, which CacheConfig.max_memory"):
        small(10).resize(48 * 11)
    with pytest.raises(InvalidArgument, match="configured with memory_bytes"):
        KVCacheManager(CacheConfig(num_blocks=4)).resize(1000)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "either num_blocks or memory_bytes"),
        ({"num_blocks": 4, "memory_bytes": 4}, "either num_blocks or memory_bytes"),
        ({"memory_bytes": 383, "groups": SMALL}, "the smallest budget that can is 384 bytes"),
        ({"memory_bytes": 1000, "host_blocks": 2}, "host_blocks does not go with memory_bytes"),
        ({"num_blocks": 4, "host_bytes": 9}, "host_bytes does not go with num_blocks"),
        ({"memory_bytes": 1000, "max_memory_bytes": 999}, "below memory_bytes"),
        ({"memory_bytes": 1000}, "bytes_per_token"),
    ],
)
def test_bad_configs_name_the_cause(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        KVCacheManager(CacheConfig(**settings))
