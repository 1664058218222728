"""A real model through the adapter, against plain transformers. It downloads SmolLM2.

Each figure is the median of ratios of CPU time, between runs that follow each other.

pytest tests/benchmarks/test_model.py -m slow --benchmark-enable -s
"""

import time
from itertools import count
from statistics import median

import pytest
import torch
from transformers import AutoModelForCausalLM, LogitsProcessorList

from kvstate import CacheConfig
from kvstate.adapters.transformers import PagedModel
from kvstate.cli.commands.demo import DEFAULT_MODEL
from tests.unit.adapters.models import plain_output, random_tokens

pytestmark = pytest.mark.slow
ROUNDS = 5
SEEDS = count()
GREEDY = {"do_sample": False, "eos_token_id": None}


@pytest.fixture(scope="module")
def paged():
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    with PagedModel(model, CacheConfig(num_blocks=512)) as paged:
        yield paged


def fresh_tokens(length):
    return random_tokens(length, next(SEEDS), vocabulary=40_000)


def token_times(paged, prompts, num_tokens, *, plain):
    """The CPU seconds from the call until each new token's logits."""
    times = []

    def note(_, scores):
        times.append(time.process_time() - start)
        return scores

    options = {"max_new_tokens": num_tokens, "logits_processor": LogitsProcessorList([note])}
    start = time.process_time()
    if plain:
        plain_output(paged.model, prompts, **GREEDY, **options)
    else:
        paged.generate(prompts, **GREEDY, **options)
    return times


def compare(benchmark, measure):
    """`measure(plain)` gives seconds. The two sides take turns at going first."""
    pairs = []

    def one_round():
        order = (True, False) if len(pairs) % 2 else (False, True)
        pairs.append({plain: measure(plain) for plain in order})

    benchmark.pedantic(one_round, rounds=ROUNDS)
    ratios = sorted(pair[False] / pair[True] for pair in pairs)
    figures = {
        "plain_ms": 1e3 * median(pair[True] for pair in pairs),
        "kvstate_ms": 1e3 * median(pair[False] for pair in pairs),
        "time_ratio": median(ratios),
        "lowest": ratios[0],
        "highest": ratios[-1],
    }
    benchmark.extra_info.update(figures)
    print(f"\n{benchmark.name}:", ", ".join(f"{name} {x:.2f}" for name, x in figures.items()))


@pytest.mark.parametrize("cached_percent", [90, 0])
@pytest.mark.parametrize("length", [250, 1000])
def test_first_token(benchmark, paged, length, cached_percent):
    known = fresh_tokens(length * cached_percent // 100)
    if known:
        paged.generate([known], max_new_tokens=1)

    def measure(plain):
        prompt = known + fresh_tokens(length - len(known))
        assert paged.cache.match(prompt) == len(known)
        return token_times(paged, [prompt], 1, plain=plain)[0]

    compare(benchmark, measure)


@pytest.mark.parametrize(("batch_size", "length"), [(1, 100), (1, 1000), (8, 100)])
def test_decode_step(benchmark, paged, batch_size, length):
    prompts = [fresh_tokens(length) for _ in range(batch_size)]

    def measure(plain):
        times = token_times(paged, prompts, 17, plain=plain)
        return (times[-1] - times[0]) / 16

    compare(benchmark, measure)
