"""Random traffic for a small cache with every kind of group."""

import random
from contextlib import suppress

from kvstate import AttentionGroup, CacheConfig, Media, OutOfBlocks, RecurrentGroup, ReuseScope

STATES = RecurrentGroup(shapes=[(2, 3), (5,), (180,)], dtypes=["float32", "bfloat16", "float32"])
GROUPS = (AttentionGroup(bytes_per_token=96), AttentionGroup(window=6, bytes_per_token=48), STATES)
FIXED = CacheConfig(num_blocks=16, host_blocks=8, tokens_per_block=4, groups=GROUPS)
ARENA = CacheConfig(
    memory_bytes=18_000,
    max_memory_bytes=24_000,
    host_bytes=12_000,
    tokens_per_block=4,
    groups=GROUPS,
)
NEW_KINDS = {"Granted", "Surrendered", "Relocated", "Resized", "Checkpointed"}


def requests(rng):
    """Prompts of a few families, as arguments for `admit` and `match`."""
    stems = [random.Random(seed).choices(range(5), k=18) for seed in range(3)]
    while True:
        family = rng.randrange(3)
        tokens = stems[family][: rng.randint(8, 18)] + rng.choices(range(2), k=rng.randint(1, 3))
        yield {
            "tokens": tokens,
            "scope": ReuseScope(salt="secret-salt" if family == 1 else None),
            "media": [Media(2, 7, b"picture")] if family == 2 else [],
        }


def traffic(cache, seed, num_steps, compute=lambda sequences, **step: None):
    """Yields the running sequences at each step. `compute` gets `slots`, or `update`'s bounds."""
    rng, running = random.Random(seed), []
    prompts = requests(rng)

    def admit():
        running.append(sequence := cache.admit(**next(prompts)))
        for stop in sorted({*sequence.checkpoints, sequence.num_tokens}):
            compute([sequence], ends=[stop])
            cache.commit(sequence, stop)

    def decode():
        for _ in range(rng.randint(1, 3)):
            compute(running, slots=cache.append(running, rng.choices(range(2), k=len(running))))
            cache.commit_all(running)

    def speculate():
        sequence, count = rng.choice(running), rng.randint(1, 3)
        cache.extend(sequence, rng.choices(range(2), k=count), draft=True)
        compute([sequence], ends=[second := sequence.num_tokens - count + 1])
        if count > 1:  # from a draft's state
            compute([sequence], starts=[second])
        cache.truncate(sequence, sequence.num_tokens - rng.randint(0, count))
        cache.commit(sequence)

    def fork():
        running.append(cache.fork(rng.choice(running)))

    def release():
        cache.release(running.pop(rng.randrange(len(running))))

    def resize():
        if most := cache.config.max_memory_bytes:
            cache.resize(most * rng.randint(5, 10) // 10)

    for _ in range(num_steps):
        action = rng.choice([admit, admit, decode, speculate, fork, release, release, resize])
        if len(running) > 2 or any(sequence.num_tokens > 30 for sequence in running):
            action = release
        with suppress(OutOfBlocks):
            (action if running else admit)()
        yield running
    for sequence in running:
        cache.release(sequence)
