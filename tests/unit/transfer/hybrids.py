"""Caches with recurrent states or one budget, and an engine that checks what it resumes from."""

import torch

from kvstate import AttentionGroup, CacheConfig, KVCacheManager, RecurrentGroup
from tests.unit.gpu.support import assert_reads_back, compute, make_pool, true_kv

STATES = RecurrentGroup(shapes=[(2, 3), (3,)], dtypes=["float32", "bfloat16"])
KINDS = {
    "states": {"num_blocks": 24, "groups": [AttentionGroup(), STATES]},
    "states and a window in an arena": {
        "memory_bytes": 32_000,
        "groups": [AttentionGroup(), AttentionGroup(window=6), STATES],
    },
}
WINDOW_IN_AN_ARENA = {
    "memory_bytes": 32_000,
    "groups": [AttentionGroup(), AttentionGroup(window=6)],
}


def make_hybrid(settings, **changes):
    config = CacheConfig(**{"tokens_per_block": 4, **settings, **changes})
    return KVCacheManager(config, make_pool(config))


def true_state(pool, sequence, count):
    whole = true_kv(pool, sequence, count)[0, 0, -1] if count else torch.zeros(2, 3)
    return [whole, whole[1].bfloat16()]


def check(cache, sequence):
    assert_reads_back(cache, sequence)
    if cache.layout.recurrent is not None:
        expected = true_state(cache.pool, sequence, sequence.num_committed_tokens)
        for part, values in enumerate(expected):
            assert torch.equal(cache.pool.state(part)[sequence.state], values)


def advance(cache, sequence):
    """Compute and commit all its tokens, with a stop at each checkpoint."""
    for stop in (*sequence.checkpoints, sequence.num_tokens):
        if sequence.num_committed_tokens < stop:
            check(cache, sequence)
            compute(cache, sequence, stop)
            if cache.layout.recurrent is not None:
                for part, values in enumerate(true_state(cache.pool, sequence, stop)):
                    cache.pool.state(part)[sequence.state] = values
            cache.commit(sequence, stop)


def run(cache, tokens, scope=None, **options):
    sequence = cache.admit(list(tokens), scope, **options)
    advance(cache, sequence)
    cache.release(sequence)
    return sequence.num_reused_tokens
