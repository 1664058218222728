"""Prints the figures of docs/figures.md: `python -m tests.benchmarks.tenants [flood] [cost]`.

The Mooncake traces are found through KVSTATE_TRACES.
"""

import argparse
import time

import numpy as np

from kvstate import CacheConfig, KVCacheManager, ReuseScope
from tests.benchmarks.hit_rates import REQUESTS_PER_TURN, load
from tests.helpers import Clock

POOL_TOKENS, NUM_TENANTS = 10_000 * 1024, 1000
QUIET, BATCH = ReuseScope(salt="quiet"), ReuseScope(salt="batch")


def new_cache(pool_tokens, clock, size=512, **settings):
    config = CacheConfig(
        num_blocks=pool_tokens // size, tokens_per_block=size, partial_reuse=False, **settings
    )
    return KVCacheManager(config, clock=clock)


def serve(cache, prompt, scope):
    sequence = cache.admit(prompt, scope)
    cache.commit(sequence)
    cache.release(sequence)
    return sequence.num_reused_tokens


def flood(requests, policy):
    """In the middle third, three new prompts of a batch job follow each of the quiet tenant's."""
    clock, half, third = Clock(), POOL_TOKENS // 2, len(requests) // 3 + 1
    sizes = {"no quotas": POOL_TOKENS, "floors": POOL_TOKENS, "private pool": half}
    caches = {name: new_cache(n, clock, policy=policy, verify=False) for name, n in sizes.items()}
    for scope in (QUIET, BATCH):
        caches["floors"].set_quota(scope.salt, floor_tokens=half, lapse_after=300)
    hits, totals = {name: np.zeros(3) for name in caches}, np.zeros(3)
    for index, request in enumerate(requests):
        clock.now, prompt, phase = request.arrival, request.prompt(), index // third
        totals[phase] += len(prompt)
        for name, cache in caches.items():
            hits[name][phase] += serve(cache, prompt, QUIET)
        for job in range(3 * (phase == 1)):
            prompt[0] = 3 * index + job
            serve(caches["no quotas"], prompt, BATCH)
            serve(caches["floors"], prompt, BATCH)
    for name, counts in hits.items():
        rates = ", ".join(f"{rate:.2f}" for rate in 100 * counts / totals)
        print(f"{policy}, {name}: {rates} before, during and after the flood", flush=True)


def cost(requests, share, **settings):
    """Each conversation has one of the tenants, whose floors add up to `share` of the pool."""
    clock, seconds = Clock(), [0.0, 0.0]
    caches = [new_cache(POOL_TOKENS, clock, size=16, **settings) for _ in seconds]
    scopes = [ReuseScope(salt=f"tenant {number}") for number in range(NUM_TENANTS)]
    for scope in scopes:
        floor = int(share * POOL_TOKENS / NUM_TENANTS)
        caches[1].set_quota(scope.salt, floor_tokens=floor, max_held_tokens=POOL_TOKENS // 10)
    for turn, start in enumerate(range(0, len(requests), REQUESTS_PER_TURN)):
        batch = requests[start : start + REQUESTS_PER_TURN]
        work = [(r.arrival, r.prompt(), scopes[r.keys[:2][-1] % NUM_TENANTS]) for r in batch]
        for index in (turn % 2, 1 - turn % 2):
            began = time.thread_time()
            for clock.now, prompt, scope in work:
                serve(caches[index], prompt, scope)
            seconds[index] += time.thread_time() - began
    plain, told = (1e6 * spent / len(requests) for spent in seconds)
    print(
        f"floors of {share:.0%}, {settings}: {plain:.0f} us without quotas and {told:.0f} with "
        f"({told / plain - 1:+.0%})",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=["flood", "cost"])
    parser.add_argument("--requests", type=int, help="play only the first so many")
    options = parser.parse_args()
    requests = load("conversation", seed=11)[: options.requests]
    for policy in ("lru", "adaptive") * ("flood" in options.measures):
        flood(requests, policy)
    for share in (0.5, 1.0) * ("cost" in options.measures):
        for verify in (True, False):
            cost(requests, share, verify=verify)


if __name__ == "__main__":
    main()
