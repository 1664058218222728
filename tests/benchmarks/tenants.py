"""Prints the figures of docs/figures.md: `python -m tests.benchmarks.tenants [MEASURE...]`.

The Mooncake traces are found through KVSTATE_TRACES.
"""

import argparse
import time
from functools import partial
from itertools import pairwise
from random import Random

import numpy as np

from kvstate import CacheConfig, KVCacheManager, ReuseScope
from tests.benchmarks.hit_rates import load
from tests.helpers import Clock

POOL_TOKENS, NUM_TENANTS = 10_000 * 1024, 1000
QUIET, BATCH = ReuseScope(salt="quiet"), ReuseScope(salt="batch")
SCOPES = [ReuseScope(salt=f"tenant {number}") for number in range(NUM_TENANTS)]
SHARES, TURN = (0, 0.5, 1), 25  # of the pool that floors cover; requests in a turn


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
    floored = {"no quotas": (), "a floor for it": (QUIET,), "floors for both": (QUIET, BATCH)}
    shared = {name: new_cache(POOL_TOKENS, clock, policy=policy, verify=False) for name in floored}
    caches = shared | {"private pool": new_cache(half, clock, policy=policy, verify=False)}
    for name, scopes in floored.items():
        for scope in scopes:
            shared[name].set_quota(scope.salt, floor_tokens=half, lapse_after=300)
    hits, totals = {name: np.zeros(3) for name in caches}, np.zeros(3)
    for index, request in enumerate(requests):
        clock.now, prompt, phase = request.arrival, request.prompt(), index // third
        totals[phase] += len(prompt)
        for name, cache in caches.items():
            hits[name][phase] += serve(cache, prompt, QUIET)
        for job in range(3 * (phase == 1)):
            prompt[0] = 3 * index + job
            for cache in shared.values():
                serve(cache, prompt, BATCH)
    for name, counts in hits.items():
        rates = ", ".join(f"{rate:.2f}" for rate in 100 * counts / totals)
        print(f"{policy}, {name}: {rates} before, during and after the flood", flush=True)


def caches_by_share(clock, verify):
    """Without quotas, and with limits and floors that add up to a share of the pool."""
    caches = [new_cache(POOL_TOKENS, clock, size=16, verify=verify) for _ in (None, *SHARES)]
    for cache, share in zip(caches[1:], SHARES):
        for scope in SCOPES:
            floor = int(share * POOL_TOKENS / NUM_TENANTS)
            cache.set_quota(scope.salt, floor_tokens=floor, max_held_tokens=POOL_TOKENS // 10)
    return caches


def compare(name, players, turns, count):
    """The players take each turn in another order, so that all meet the same load."""
    seconds, random = [0.0] * len(players), Random(0)
    for turn in turns:
        for index in random.sample(range(len(players)), len(players)):
            began = time.thread_time()
            players[index](turn)
            seconds[index] += time.thread_time() - began
    more = (f"{each / seconds[0] - 1:+.1%} at {at:.0%}" for each, at in zip(seconds[1:], SHARES))
    plain = 1e6 * seconds[0] / count
    print(f"{name}: {plain:.0f} us without quotas; with floors, {', '.join(more)}", flush=True)


def cost(requests, verify):
    """Each conversation belongs to one of the tenants."""

    def play(cache, turn):
        for clock.now, prompt, scope in turn:
            serve(cache, prompt, scope)

    clock = Clock()
    turns = (
        [(r.arrival, r.prompt(), SCOPES[r.keys[:2][-1] % NUM_TENANTS]) for r in requests[at:end]]
        for at, end in pairwise(range(0, len(requests) + TURN, TURN))
    )
    players = [partial(play, cache) for cache in caches_by_share(clock, verify)]
    compare(f"a request, verify={verify}", players, turns, len(requests))


def decode(verify, num_steps=1000):
    """256 sequences, each of a tenant of its own."""

    def play(cache, batch, turn):
        for _ in turn:
            cache.append(batch, [1] * len(batch))
            cache.commit_all(batch)

    players = []
    for cache in caches_by_share(Clock(), verify):
        batch = [cache.admit(range(1000 + index), SCOPES[index]) for index in range(256)]
        cache.commit_all(batch)
        players.append(partial(play, cache, batch))
    compare(f"a decode step, verify={verify}", players, [range(10)] * (num_steps // 10), num_steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=["flood", "cost", "decode"])
    parser.add_argument("--requests", type=int, help="play only the first so many")
    options = parser.parse_args()
    requests = load("conversation", seed=11)[: options.requests]
    for policy in ("lru", "adaptive") * ("flood" in options.measures):
        flood(requests, policy)
    for verify in (True, False):
        if "cost" in options.measures:
            cost(requests, verify)
        if "decode" in options.measures:
            decode(verify)


if __name__ == "__main__":
    main()
