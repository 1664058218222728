"""Workloads for logs, and a way to take a log apart and forge another."""

import random
from contextlib import suppress
from itertools import count

from kvstate import (
    AttentionGroup,
    CacheConfig,
    KVCacheManager,
    Media,
    OutOfBlocks,
    PriorityRange,
    Retention,
    ReuseScope,
)
from kvstate.log.format.records import FIRST_LINE, HEAD_BYTES, pack_record, unpack_head

SALT, DIGEST, TOKENS = "secret-salt", b"secret-digest", (0x11223344, 0x55667711)
SCOPES = [ReuseScope(), ReuseScope(), ReuseScope(salt=SALT), ReuseScope("lora", SALT + "2")]
PLAIN = CacheConfig(num_blocks=64, tokens_per_block=4)
RICH = CacheConfig(
    num_blocks=12,
    host_blocks=6,
    tokens_per_block=2,
    groups=[AttentionGroup(), AttentionGroup(window=3)],
)


def serve(cache, tokens, **options):
    sequence = cache.admit(tokens, **options)
    cache.commit(sequence)
    cache.release(sequence)


def serve_many(cache, numbers):
    for number in numbers:
        serve(cache, [number % 3] * 8 + [number] * 9)


def churn(cache, seed, num_steps):
    """Random use of everything that makes an event."""
    rng, running = random.Random(seed), []
    for _ in range(num_steps):
        action = rng.choice(["admit", "commit", "release", "append"] * 4 + ["fork", "drop"])
        sequence = rng.choice(running) if running else None
        with suppress(OutOfBlocks):
            if action == "drop":
                cache.release_subtree(rng.choices(TOKENS, k=2))
            elif action == "admit" or sequence is None:
                running.append(_admit(cache, rng))
            elif action == "commit":
                cache.commit(sequence)
            elif action == "append":
                cache.append([sequence], rng.choices(TOKENS))
            elif action == "fork":
                running.append(cache.fork(sequence))
            else:
                cache.commit(sequence)
                cache.release(running.pop(running.index(sequence)))


def _admit(cache, rng):
    tokens = rng.choices(TOKENS, [4, 1], k=rng.randint(3, 9))
    media = [Media(2, 3, DIGEST + rng.choice([b"a", b"b"]))] if rng.random() < 0.15 else []
    ranges = [PriorityRange(start=0, end=4, priority=80, duration=30)]
    retention = Retention(ranges=ranges) if rng.random() < 0.2 else None
    return cache.admit(tokens, rng.choice(SCOPES), media=media, retention=retention)


def record(log, *, seed=0, num_steps=150, config=RICH):
    """Write a closed log. Returns the events after `Created`, and each command's snapshot."""
    events, snapshots, ticks = [], [], count()
    with KVCacheManager(config, log=log, clock=lambda: next(ticks) / 4) as cache:
        cache.subscribe(events.extend)
        cache.subscribe(lambda _: snapshots.append(cache.snapshot()))
        churn(cache, seed, num_steps)
    return events, snapshots


def split(data):
    """Each record's head and payload."""
    records, offset = [], len(FIRST_LINE)
    while offset < len(data):
        head = unpack_head(data[offset : offset + HEAD_BYTES], offset)
        records.append((head, data[offset + HEAD_BYTES : head.end]))
        offset = head.end
    return records


def join(records):
    """A log with these records, and checksums that are right."""
    return FIRST_LINE + b"".join(
        b"".join(pack_record(head.kind, [payload], head.next_event, head.num_events))
        for head, payload in records
    )
