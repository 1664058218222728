"""Workloads for logs, and a way to take a log apart and forge another."""

from kvstate import AttentionGroup, CacheConfig
from kvstate.log.format.records import FIRST_LINE, HEAD_BYTES, pack_record, unpack_head
from specs.workload import FEATURES, Workload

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


def record(log, *, seed=0, num_steps=100, config=RICH):
    """Write a closed log. Returns the events after `Created`, and each command's snapshot."""
    events, snapshots, workload = [], [], Workload(seed, config, light=True, log=log)
    workload.features = set(FEATURES)
    with workload.driver.cache as cache:
        cache.subscribe(events.extend)
        cache.subscribe(lambda _: snapshots.append(cache.snapshot()))
        workload.run(num_steps)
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
