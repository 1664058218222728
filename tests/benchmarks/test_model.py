"""A real model through the adapter, against plain transformers. It downloads SmolLM2.

The two take turns, and each figure is the median ratio of CPU time between neighbouring runs.

pytest tests/benchmarks/test_model.py -m slow --benchmark-enable -s
"""

from itertools import count
from statistics import median, quantiles
from time import process_time

import pytest
import torch
from transformers import AutoModelForCausalLM, LogitsProcessorList

from kvstate import CacheConfig
from kvstate.adapters.transformers import PagedModel
from tests.unit.adapters.models import plain_output, random_tokens

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 5
STEPS = 40
SEEDS = count()
GREEDY = {"do_sample": False, "eos_token_id": None}


@pytest.fixture(scope="module")
def paged():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with PagedModel(model, CacheConfig(num_blocks=512)) as paged:
        yield paged


def fresh_tokens(length):
    return random_tokens(length, next(SEEDS), vocabulary=40_000)


def report(benchmark, plain, ours):
    ratios = [mine / theirs for mine, theirs in zip(ours, plain, strict=True)]
    low, middle, high = quantiles(ratios, method="inclusive")
    figures = {"plain_ms": 1e3 * median(plain), "kvstate_ms": 1e3 * median(ours)}
    figures |= {"time_ratio": middle, "lower_quartile": low, "upper_quartile": high}
    benchmark.extra_info.update(figures)
    print(f"\n{benchmark.name}:", ", ".join(f"{name} {x:.2f}" for name, x in figures.items()))


@pytest.mark.parametrize("cached_percent", [90, 0])
@pytest.mark.parametrize("length", [250, 1000])
def test_first_token(benchmark, paged, length, cached_percent):
    known, plain, ours = fresh_tokens(length * cached_percent // 100), [], []
    if known:
        paged.generate([known], max_new_tokens=1)

    def run():
        for _ in range(PROMPTS):
            prompt = known + fresh_tokens(length - len(known))
            start = process_time()
            plain_output(paged.model, [prompt], max_new_tokens=1, **GREEDY)
            switch = process_time()
            (completion,) = paged.generate([prompt], max_new_tokens=1, **GREEDY)
            plain.append(switch - start)
            ours.append(process_time() - switch)
            assert completion.num_reused_tokens == len(known)

    benchmark.pedantic(run)
    report(benchmark, plain, ours)


@pytest.mark.parametrize(("batch_size", "length"), [(1, 100), (1, 1000), (8, 100)])
@torch.no_grad()
def test_decode_step(benchmark, paged, batch_size, length):
    """Plain transformers is charged for its forward pass alone, and the adapter for all it does."""
    prompts = [fresh_tokens(length) for _ in range(batch_size)]
    past = paged.model(torch.tensor(prompts)[:, :-1], logits_to_keep=1).cache
    starts, ends = [], []

    def plain_step(rows, scores):
        starts.append(process_time())
        paged.model(rows[:, -1:], cache=past)
        ends.append(process_time())
        return scores

    between = LogitsProcessorList([plain_step])
    options = {"max_new_tokens": STEPS + 1, "logits_processor": between, **GREEDY}
    benchmark.pedantic(paged.generate, (prompts,), options)
    plain = [ends[step] - starts[step] for step in range(STEPS)]
    report(benchmark, plain, [starts[step + 1] - ends[step] for step in range(STEPS)])
