"""Prints the figures of docs/figures.md: `python -m tests.benchmarks.waiting [hits] [cost]`.

The Mooncake traces are found through KVSTATE_TRACES.
"""

import argparse
import time
from collections import deque

from kvstate import CacheConfig, KVCacheManager
from kvstate.simulate.sizes import parse_sizes
from tests.benchmarks.hit_rates import REQUESTS_PER_TURN, load


class Engine:
    """Serves each prompt once `lookahead` later ones have arrived."""

    def __init__(self, pool_tokens, lookahead, *, announces=True, size=512, **settings):
        config = CacheConfig(
            num_blocks=pool_tokens // size, tokens_per_block=size, partial_reuse=False, **settings
        )
        self.cache, self.lookahead, self.announces = KVCacheManager(config), lookahead, announces
        self.queue, self.seconds = deque(), 0.0

    def arrive(self, prompts, *, drain=False):
        cache, queue, began = self.cache, self.queue, time.thread_time()
        for prompt in prompts:
            queue.append(cache.expect(prompt) if self.announces else prompt)
            if len(queue) > self.lookahead:
                self._serve()
        while drain and queue:
            self._serve()
        self.seconds += time.thread_time() - began

    def _serve(self):
        sequence = self.cache.admit(self.queue.popleft())
        self.cache.commit(sequence)
        self.cache.release(sequence)


def play(requests, engines, pool_tokens):
    """The engines take turns, so that all meet the same load on the machine."""
    fitting = [r for r in requests if r.input_length <= pool_tokens - 512]
    for turn, start in enumerate(range(0, len(fitting), REQUESTS_PER_TURN)):
        prompts = [request.prompt() for request in fitting[start : start + REQUESTS_PER_TURN]]
        for engine in engines[:: 1 if turn % 2 else -1]:
            engine.arrive(prompts, drain=start + REQUESTS_PER_TURN >= len(fitting))
    return len(fitting)


def hits(requests, pool_tokens):
    total, rows = sum(request.input_length for request in requests), []
    for policy in ("lru", "adaptive"):
        engines = [Engine(pool_tokens, n, policy=policy, verify=False) for n in (0, 32, 128)]
        play(requests, engines, pool_tokens)
        rates = (100 * engine.cache.stats().reused_tokens / total for engine in engines)
        rows.append(f"{policy} " + ", ".join(f"{rate:.2f}" for rate in rates))
    return "with 0, 32 and 128 waiting: " + "; ".join(rows)


def cost(requests, pool_tokens):
    rows = []
    for policy, verify, size in (
        ("lru", True, 16),
        ("lru", False, 16),
        ("adaptive", False, 16),
        ("lru", False, 512),
    ):
        settings = {"policy": policy, "verify": verify, "size": size}
        engines = [Engine(pool_tokens, 1000, announces=on, **settings) for on in (False, True)]
        count = play(requests, engines, pool_tokens)
        plain, told = (1e6 * engine.seconds / count for engine in engines)
        rows.append(f"\n  {settings}: {plain:.0f} and {told:.0f} us ({told / plain - 1:+.0%})")
    return "without and with 1,000 announced:" + "".join(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=["hits", "cost"])
    parser.add_argument("--workload", action="append")
    parser.add_argument("--pool-tokens", type=parse_sizes, default="1M,3M")
    parser.add_argument("--requests", type=int, help="play only the first so many")
    options = parser.parse_args()
    for name in options.workload or ["conversation"]:
        requests = load(name, seed=11)[: options.requests]
        for size in options.pool_tokens:
            for measure in options.measures:
                result = {"hits": hits, "cost": cost}[measure](requests, size)
                print(f"{name} in {size:,} tokens, {result}", flush=True)


if __name__ == "__main__":
    main()
