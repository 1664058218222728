"""The manager's speed and size: `make bench`. Figures are printed and kept in `extra_info`."""

import gc
import time
import tracemalloc
from functools import partial
from itertools import chain

import numpy as np
import pytest

from tests.benchmarks import workloads as w
from tests.benchmarks.engines.ours import Engine, ReshufflingEngine
from tests.benchmarks.timing import in_turns, microseconds, report

pytestmark = [pytest.mark.slow, pytest.mark.benchmark(timer=time.process_time)]
PASSES = 3
MILLION_BLOCKS = 1_000_000 * w.BLOCK
DEFAULTS = {"verify": True, "partial_reuse": True}


@pytest.fixture(autouse=True)
def settled_heap():
    w.settle()
    yield
    gc.unfreeze()


def best_pass(benchmark, workload, make_engine):
    units = chain.from_iterable(w.WORKLOADS[workload](make_engine()) for _ in range(PASSES))
    passes = microseconds(benchmark, units, PASSES * w.num_units(workload)).reshape(PASSES, -1)
    times = min(passes, key=np.mean)
    report(benchmark, mean_us=times.mean(), p99_us=np.percentile(times, 99))


@pytest.mark.parametrize("workload", w.WORKLOADS)
@pytest.mark.parametrize(
    "options",
    [{}, {"events": True}, {"lists": True}, DEFAULTS],
    ids=["unverified", "events", "lists", "defaults"],
)
def test_workload(benchmark, workload, options):
    best_pass(benchmark, workload, partial(Engine, w.POOL_TOKENS, **options))


def test_decoding_a_different_batch_at_each_step(benchmark):
    best_pass(benchmark, "decode", partial(ReshufflingEngine, w.POOL_TOKENS))


def test_partial_reuse_on(benchmark):
    engines = Engine(w.POOL_TOKENS), Engine(w.POOL_TOKENS, partial_reuse=True)
    in_turns(benchmark, *map(w.WORKLOADS["prefill"], engines), w.num_units("prefill"))


@pytest.mark.parametrize(
    "counted",
    [pytest.param("thread", marks=pytest.mark.benchmark(timer=time.thread_time)), "process"],
)
def test_log_on(benchmark, tmp_path, counted):
    """The writer's thread works between requests too, so here a unit is a whole run."""
    prompts = list(w.conversations())

    def run(engine):
        w.play(w.prefill(engine, prompts))
        if counted == "process":
            engine.cache.flush()

    def runs(logs):
        for log in logs:
            engine = Engine(w.POOL_TOKENS, log=log)
            with engine.cache:
                yield partial(run, engine)

    logs = [tmp_path / f"{turn}.kvlog" for turn in range(5)]
    in_turns(benchmark, runs([None] * len(logs)), runs(logs), len(logs), average=np.min)


def test_ten_times_the_pool(benchmark):
    engines = (w.fill(Engine(size), size) for size in (w.POOL_TOKENS, 10 * w.POOL_TOKENS))
    in_turns(benchmark, *map(w.WORKLOADS["prefill"], engines), w.num_units("prefill"))


def test_ten_times_the_prompt_per_token(benchmark):
    def requests(length):
        engine = w.fill(Engine(w.POOL_TOKENS), w.POOL_TOKENS)
        return w.prefill(engine, w.random_prompts(500, length, seed=7))

    in_turns(benchmark, requests(12_800), requests(128_000), 500, scale=10)


@pytest.mark.parametrize("partial_reuse", [False, True])
def test_a_hundred_thousand_children(benchmark, partial_reuse):
    """Both pools are full, so each request adds one child of the prefix and evicts one.

    The prefix ends inside a block, so that with partial reuse both sides copy a block each time.
    Otherwise only the larger would, where some child has the same first token by chance.
    """
    prompts = partial(w.under_one_prefix, prefix_length=4098, own_length=62)

    def among_children(count):
        engine = Engine(4096 + 64 * count, partial_reuse=partial_reuse)
        w.play(w.prefill(engine, prompts(count, seed=8)))
        return w.prefill(engine, prompts())

    in_turns(benchmark, among_children(100), among_children(100_000), w.NUM_REQUESTS)


@pytest.mark.parametrize("events", [False, True])
def test_memory_at_a_million_blocks(events):
    tracemalloc.start()
    engine = w.fill(Engine(MILLION_BLOCKS, events=events), MILLION_BLOCKS)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert engine.cache.num_cached_blocks > 999_000
    print(f"\nbytes for each cached block, {events=}: {size / engine.cache.num_cached_blocks:.0f}")


def test_constructor_at_a_million_blocks(benchmark):
    def build():
        engines.append(Engine(MILLION_BLOCKS, events=True))  # so that freeing it is not timed

    def discard():
        engines.clear()
        gc.collect()

    engines = []
    benchmark.pedantic(build, setup=discard, rounds=50)


@pytest.mark.parametrize(("num_blocks", "prompt_length"), [(1_000_000, 4096), (100_000, 256)])
def test_full_collection(benchmark, num_blocks, prompt_length):
    engine, count = Engine(num_blocks * w.BLOCK, events=True), num_blocks * w.BLOCK // prompt_length
    w.play(w.prefill(engine, w.random_prompts(count, prompt_length, seed=9)))
    benchmark.pedantic(gc.collect, rounds=50)
