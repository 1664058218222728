"""The CPU time that cache management takes in vLLM's async scheduler: `make vllm-bench`.

A run makes the requests (which is where vLLM hashes), schedules them and takes in made-up outputs.
The floor is the same run with stock's answers played back and no hashing. A manager's cost is its
time above the floor. The managers take turns, and each figure is the median of the rounds.
"""

import gc
import random
import statistics
import time
from collections import deque

from vllm.envs import enable_envs_cache

from tests.vllm.scheduling import STOCK, make_config, make_output, make_request, make_scheduler

ROUNDS = 7
MANAGERS = {"stock": STOCK, "default": {}, "verify=False": {"verify": False}}
_RECORDED = ("get_computed_blocks", "allocate_slots", "get_blocks", "estimate_cached_tokens")


def long_prompts(scheduler, rng):
    """Microseconds for a prompt of 12,000 tokens, of which the first half is one of ten."""
    heads = [_text(rng, 6000) for _ in range(10)]
    prompts = [rng.choice(heads) + _text(rng, 6000) for _ in range(100)]
    adding, steps = _serve(scheduler, prompts, max_tokens=1)
    return 1e6 * (adding + sum(seconds for seconds, _ in steps)) / len(prompts)


def decodes(scheduler, rng):
    """Microseconds for the mean step in which 256 requests each decode a token."""
    prompts = [_text(rng, rng.randrange(450, 550)) for _ in range(256)]
    _, steps = _serve(scheduler, prompts, max_tokens=96)
    return 1e6 * statistics.fmean(seconds for seconds, is_full in steps if is_full)


def _text(rng, length):
    return rng.choices(range(1000, 50_000), k=length)


def _serve(scheduler, prompts, max_tokens):
    clock, flying, steps = time.process_time, deque(), []
    gc.collect()
    gc.freeze()  # as the engine does once it has started
    began = clock()
    for number, prompt in enumerate(prompts):
        scheduler.add_request(make_request(scheduler, str(number), prompt, max_tokens=max_tokens))
    adding = clock() - began
    while scheduler.has_unfinished_requests() or flying:
        began = clock()
        plan = scheduler.schedule()
        seconds = clock() - began
        names, requests = plan.num_scheduled_tokens, scheduler.requests
        sampled = {name: [] if requests[name].is_prefill_chunk else [7] for name in names}
        if names:
            flying.append((plan, make_output(sampled)))
        began = clock()
        if len(flying) > bool(names):
            scheduler.update_from_output(*flying.popleft())
        is_full = plan.total_num_scheduled_tokens == len(names) == len(prompts)
        steps.append((seconds + clock() - began, is_full))
    gc.unfreeze()
    return adding, steps


def _scheduler(options, *, caching=True):
    limits = {"max_model_len": 32_768, "max_num_seqs": 256, "max_num_batched_tokens": 8192}
    config = make_config(async_scheduling=True, caching=caching, **limits)
    config.lora_config = None
    return make_scheduler(config, options, num_blocks=20_000)


class _Ids:
    """A recorded answer, which gives its ids with no work for each block."""

    def __init__(self, blocks):
        self._ids = blocks.get_block_ids()[0]

    def get_block_ids(self, allow_none=False):
        return None if allow_none and not self._ids else (list(self._ids),)


def _record(work):
    scheduler, tape = _scheduler(STOCK), {name: [] for name in _RECORDED}

    def recording(name, call):
        def recorded(*args, **kwargs):
            answer = call(*args, **kwargs)
            tape[name].append(_Ids(answer) if hasattr(answer, "get_block_ids") else answer)
            return answer

        return recorded

    manager = scheduler.kv_cache_manager
    manager.estimate_cached_tokens = lambda _: 0  # it would call get_blocks
    for name in _RECORDED:
        setattr(manager, name, recording(name, getattr(manager, name)))
    work(scheduler, random.Random(0))
    return tape


def _playing(answers):
    return lambda *_, **__: next(answers)


def _floor(tape):
    scheduler = _scheduler(STOCK, caching=False)
    manager = scheduler.kv_cache_manager
    for name, answers in tape.items():
        setattr(manager, name, _playing(iter(answers)))
    manager.cache_blocks = manager.free = lambda *_: None
    return scheduler


def main():
    enable_envs_cache()
    for title, work in (
        ("A 12,000-token prompt", long_prompts),
        ("A step of 256 decodes", decodes),
    ):
        tape, floors, costs = _record(work), [], {name: [] for name in MANAGERS}
        for _ in range(ROUNDS):
            floors.append(work(_floor(tape), random.Random(0)))
            for name, options in MANAGERS.items():
                costs[name].append(work(_scheduler(options), random.Random(0)))
        floor = statistics.median(floors)
        stock = statistics.median(costs["stock"]) - floor
        print(f"{title}: the floor is {floor:,.0f} us ({min(floors):,.0f} to {max(floors):,.0f})")
        for name, times in costs.items():
            cost = statistics.median(times) - floor
            spread = f"{min(times) - floor:,.0f} to {max(times) - floor:,.0f}"
            print(f"  {name:13}{cost:7,.0f} us above it ({spread}); stock's is {stock / cost:.1f}x")


if __name__ == "__main__":
    main()
