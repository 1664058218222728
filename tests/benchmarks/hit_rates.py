"""Prints the figures of docs/figures.md: `python -m tests.benchmarks.hit_rates`.

Names after the command choose workloads. The Mooncake traces are found through KVSTATE_TRACES.
"""

import argparse
import os
import time
from pathlib import Path

from kvstate import CacheConfig, KVCacheManager
from kvstate.files import Source
from kvstate.simulate.sizes import parse_sizes
from kvstate.simulate.trace import read_trace
from tests.unit.policies.workloads import KINDS, workload

TRACES = ("conversation", "synthetic")
REQUESTS_PER_TURN = 100  # the policies take turns, so that both meet the same load on the machine


def compare(requests, pool_tokens, *, tokens_per_block=512, partial_reuse=False):
    """For LRU and then adaptive: the hit rate in percent, and CPU microseconds per request."""
    settings = {"tokens_per_block": tokens_per_block, "partial_reuse": partial_reuse}
    num_blocks = pool_tokens // tokens_per_block
    caches = [
        KVCacheManager(CacheConfig(num_blocks=num_blocks, verify=False, policy=name, **settings))
        for name in ("lru", "adaptive")
    ]
    fitting = [r for r in requests if r.input_length <= num_blocks * tokens_per_block]
    seconds = [0.0, 0.0]
    for start in range(0, len(fitting), REQUESTS_PER_TURN):
        prompts = [request.prompt() for request in fitting[start : start + REQUESTS_PER_TURN]]
        for index, cache in enumerate(caches):
            began = time.thread_time()
            for prompt in prompts:
                sequence = cache.admit(prompt)
                cache.commit(sequence)
                cache.release(sequence)
            seconds[index] += time.thread_time() - began
    total = sum(request.input_length for request in requests)
    rates = [100 * cache.stats().reused_tokens / total for cache in caches]
    return rates, [1e6 * spent / len(fitting) for spent in seconds]


def load(name, seed):
    if name in KINDS:
        return workload(name, seed=seed)
    with Source(Path(os.environ["KVSTATE_TRACES"], f"{name}_trace.jsonl")) as source:
        return list(read_trace(source))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*(TRACES if "KVSTATE_TRACES" in os.environ else ()), *KINDS]
    parser.add_argument("names", nargs="*", default=everything)
    parser.add_argument("--pool-tokens", type=parse_sizes)
    parser.add_argument("--tokens-per-block", type=int, default=512)
    parser.add_argument("--partial-reuse", action="store_true")
    parser.add_argument("--seed", type=int, default=11)
    options = parser.parse_args()
    settings = {key: vars(options)[key] for key in ("tokens_per_block", "partial_reuse")}
    for name in options.names:
        requests = load(name, options.seed)
        usual = "70k,150k,400k,1M" if name in KINDS else "0.5M,1M,3M,10M,30M"
        for size in options.pool_tokens or parse_sizes(usual):
            (lru, adaptive), (lru_time, adaptive_time) = compare(requests, size, **settings)
            print(
                f"{name:12} {size:>10,}  LRU {lru:5.2f}%  adaptive {adaptive:5.2f}% "
                f"({adaptive - lru:+5.2f})  {lru_time:4.0f} and {adaptive_time:4.0f} us "
                f"({adaptive_time / lru_time:.2f} times)",
                flush=True,
            )


if __name__ == "__main__":
    main()
