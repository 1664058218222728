"""How much of one memory budget running sequences cannot use, after long churn.

    python -m tests.benchmarks.arena

One cache sees each prompt length in turn. Requests arrive until one is refused, some end, and the
others decode. All that is not held at a refusal counts as unusable.
"""

import random
from itertools import count
from statistics import median

import numpy as np

from kvstate import AttentionGroup, CacheConfig, KVCacheManager, OutOfBlocks

KIB, GIB = 1 << 10, 1 << 30
MODELS = {  # a budget, and KiB for a token in the full and the windowed layers, and the window
    "Gemma 3 27B": (48 * GIB, 80, 416, 1024),
    "gpt-oss-120b": (6 * GIB, 36, 36, 128),
}
LENGTHS = (1024, 8192, 65_536)
CHUNK, ROUNDS = 1024, 20


def fill(cache, running, length, seeds):
    """Returns the request that was refused, if it had begun."""
    while True:
        tokens, sequence = np.arange(length, dtype=np.int32) + next(seeds), None
        try:
            sequence = cache.admit(tokens, chunk_tokens=CHUNK)
            for done in range(CHUNK, length, CHUNK):
                cache.commit(sequence)
                cache.extend(sequence, tokens[done : done + CHUNK])
        except OutOfBlocks:
            return sequence
        cache.commit(sequence)
        running.append(sequence)


def unusable_shares(budget, full, windowed, window):
    groups = (
        AttentionGroup(bytes_per_token=full * KIB),
        AttentionGroup(window=window, bytes_per_token=windowed * KIB),
    )
    cache = KVCacheManager(CacheConfig(memory_bytes=budget, groups=groups, verify=False))
    sizes = [group.block_bytes for group in cache.layout.groups]
    rng, running, seeds = random.Random(0), [], count()
    for length in LENGTHS:
        shares = []
        for _ in range(ROUNDS):
            refused = fill(cache, running, length, seeds)
            held = sum((g.private + g.active) * n for g, n in zip(cache.stats().groups, sizes))
            shares.append(1 - held / budget)
            rng.shuffle(running)
            for sequence in filter(None, [refused, *running[: len(running) // 4]]):
                cache.release(sequence)
            del running[: len(running) // 4]
            for _ in range(4):  # in turns, which interleaves their blocks
                for sequence in running:
                    cache.extend(sequence, [0] * 16)
                cache.commit_all(running)
        yield f"{median(shares):.1%} ({max(shares):.1%})"


if __name__ == "__main__":
    print("| Model |", " | ".join(f"{length:,}" for length in LENGTHS), "|")
    for name, model in MODELS.items():
        print(f"| {name} |", " | ".join(unusable_shares(*model)), "|", flush=True)
