"""The manager's speed and size: `make bench`. Figures are printed and kept in `extra_info`.

Where two set-ups are compared they take turns request by request, so that noise hits both alike.
"""

import gc
import time
import tracemalloc

import numpy as np
import pytest

from tests.benchmarks import workloads as w
from tests.benchmarks.engines.ours import CommittingEngine, Engine, ReshufflingEngine

pytestmark = [pytest.mark.slow, pytest.mark.benchmark(timer=time.process_time)]
MILLION_BLOCKS = 1_000_000 * w.BLOCK
DEFAULTS = {"verify": True, "partial_reuse": True}


@pytest.fixture
def measure(benchmark, request):
    """Run a function that returns named figures, and report them."""

    def run(function):
        w.settle()
        figures = benchmark.pedantic(function)
        gc.unfreeze()
        benchmark.extra_info.update(figures)
        print(f"\n{request.node.name}:", *(f"{k}={v:.2f}" for k, v in figures.items()))

    return run


def best_round(timed):
    times = min((timed() for _ in range(3)), key=np.mean)
    return {"mean_us": times.mean(), "p99_us": np.percentile(times, 99)}


def in_turns(base, base_prompts, other, other_prompts):
    times = [(w.serve(base, a), w.serve(other, b)) for a, b in zip(base_prompts, other_prompts)]
    base_us, other_us = np.mean(times, axis=0)
    return {"base_us": base_us, "other_us": other_us, "ratio": other_us / base_us}


@pytest.mark.parametrize("workload", w.WORKLOADS)
@pytest.mark.parametrize(
    "options",
    [{}, {"events": True}, {"lists": True}, DEFAULTS],
    ids=["unverified", "events", "lists", "defaults"],
)
def test_workload(measure, workload, options):
    measure(lambda: best_round(lambda: w.WORKLOADS[workload](Engine(w.POOL_TOKENS, **options))))


@pytest.mark.parametrize("kind", [CommittingEngine, ReshufflingEngine])
def test_harder_decoding(measure, kind):
    measure(lambda: best_round(lambda: w.decode(kind(w.POOL_TOKENS))))


def test_partial_reuse_on(measure):
    base, other = Engine(w.POOL_TOKENS), Engine(w.POOL_TOKENS, partial_reuse=True)
    measure(lambda: in_turns(base, w.conversations(), other, w.conversations()))


def test_log_on(measure, tmp_path):
    """The writer's thread works between requests too, so this one times whole runs."""
    prompts = list(w.conversations())

    def cost(log):
        engine = Engine(w.POOL_TOKENS, log=log)
        thread, process = time.thread_time(), time.process_time()
        w.prefill(engine, prompts)
        thread = time.thread_time() - thread
        engine.cache.flush()
        process = time.process_time() - process
        engine.cache.close()
        return thread, process

    def compare():
        rounds = [(cost(None), cost(tmp_path / f"{turn}.kvlog")) for turn in range(5)]
        without, with_log = np.min(rounds, axis=0)
        return dict(zip(["serving_thread_ratio", "process_ratio"], with_log / without))

    measure(compare)


def test_ten_times_the_pool(measure):
    base, other = (w.fill(Engine(size), size) for size in (w.POOL_TOKENS, 10 * w.POOL_TOKENS))
    measure(lambda: in_turns(base, w.conversations(), other, w.conversations()))


def test_ten_times_the_prompt(measure):
    base, other = (w.fill(Engine(w.POOL_TOKENS), w.POOL_TOKENS) for _ in range(2))

    def per_token():
        short, long = (w.random_prompts(500, length, seed=7) for length in (12_800, 128_000))
        return {"ratio_per_token": in_turns(base, short, other, long)["ratio"] / 10}

    measure(per_token)


@pytest.mark.parametrize("partial_reuse", [False, True])
def test_a_hundred_thousand_children(measure, partial_reuse):
    """Both pools are full, so each request adds one child of the prefix and evicts one.

    The prefix ends inside a block, so that with partial reuse both sides copy a block each time.
    Otherwise only the larger would, where some child has the same first token by chance.
    """

    def prompts(count=w.NUM_REQUESTS, seed=3):
        return w.under_one_prefix(count, prefix_length=4098, own_length=62, seed=seed)

    def with_children(count):
        engine = Engine(4096 + 64 * count, partial_reuse=partial_reuse)
        w.prefill(engine, prompts(count, seed=8))
        return engine

    base, other = with_children(100), with_children(100_000)
    measure(lambda: in_turns(base, prompts(), other, prompts()))


@pytest.mark.parametrize("events", [False, True])
def test_memory_at_a_million_blocks(measure, events):
    def bytes_per_block():
        tracemalloc.start()
        engine = w.fill(Engine(MILLION_BLOCKS, events=events), MILLION_BLOCKS)
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return {"bytes_per_cached_block": size / engine.cache.num_cached_blocks}

    measure(bytes_per_block)


@pytest.mark.parametrize(("num_blocks", "prompt_length"), [(1_000_000, 4096), (100_000, 256)])
def test_constructor_and_collector(measure, num_blocks, prompt_length):
    def pauses():
        start = time.process_time()
        engine = Engine(num_blocks * w.BLOCK, events=True)
        constructor = time.process_time() - start
        count = num_blocks * w.BLOCK // prompt_length
        w.prefill(engine, w.random_prompts(count, prompt_length, seed=9))
        start = time.process_time()
        gc.collect()
        collection = time.process_time() - start
        return {"constructor_ms": constructor * 1e3, "full_collection_ms": collection * 1e3}

    measure(pauses)
