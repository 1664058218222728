"""Shorthand for tests of the manager."""

from kvstate import CacheConfig, KVCacheManager, PriorityRange, Retention


def span(first, last):
    """The token ids from `first` to `last`, both included."""
    return list(range(first, last + 1))


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def make_cache(num_blocks=8, *, tokens_per_block=4, clock=None, pool=None, factory=None, **config):
    config = CacheConfig(num_blocks=num_blocks, tokens_per_block=tokens_per_block, **config)
    return KVCacheManager(config, pool, policy=factory, clock=clock or Clock())


def start(cache, tokens, *args, **options):
    """Admit and commit."""
    sequence = cache.admit(tokens, *args, **options)
    cache.commit(sequence)
    return sequence


def run(cache, tokens, *args, **options):
    """Admit, commit and release; returns the block table that the request ended with."""
    sequence = start(cache, tokens, *args, **options)
    blocks = sequence.block_ids
    cache.release(sequence)
    return blocks


def record(cache):
    """A list that receives the cache's later events."""
    events = []
    cache.subscribe(events.extend)
    return events


def kinds(events):
    return [event.kind for event in events]


def num_held(cache):
    return sum(group.private + group.active for group in cache.stats().groups)


def keep(priority, duration=None, **range_):
    return Retention(ranges=[PriorityRange(priority=priority, duration=duration, **range_)])
