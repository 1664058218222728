"""Builders of captures, and a small engine that can have each of the known faults."""

import base64
import itertools
import json
import random

from msgspec import msgpack

from kvstate.audit import audit_capture


def created(*sizes):
    return {"type": "created", "num_blocks_per_cache_level": list(sizes)}


def stored(parent, *hashes, level=0):
    tokens = [{"type": "unique_token", "token_id": 1, "token_extra_id": 0}]
    blocks = [
        {"type": "stored_block", "block_hash": h, "tokens": tokens, "cache_level": level}
        for h in hashes
    ]
    return {"type": "stored", "parent_hash": parent, "blocks": blocks}


def removed(*hashes):
    return {"type": "removed", "block_hashes": list(hashes)}


def moved(block, old, new):
    change = {"type": "event_diff", "old_value": old, "new_value": new}
    return {"type": "updated", "block_hash": block, "cache_level": change, "priority": None}


def numbered(data, first=0, **envelope):
    return [{"event_id": n, "data": item, **envelope} for n, item in enumerate(data, first)]


def block_stored(parent, *hashes, size=4, **keys):
    fields = {"parent_block_hash": parent, "token_ids": [7] * size * len(hashes)}
    return {"type": "BlockStored", "block_hashes": hashes, **fields, "block_size": size, **keys}


def block_removed(*hashes, **keys):
    return {"type": "BlockRemoved", "block_hashes": hashes, **keys}


CLEARED = {"type": "AllBlocksCleared"}


def line(number, payload, topic="kv"):
    return {"topic": topic, "seq": number, "payload_b64": base64.b64encode(payload).decode()}


def batches(*contents, first=0, rank=0, topic="kv"):
    """One batch for each event, or list of events."""
    lists = [item if isinstance(item, list) else [item] for item in contents]
    return [line(n, msgpack.encode([1.0, e, rank]), topic) for n, e in enumerate(lists, first)]


def as_batches(data):
    """The same history in vLLM's protocol."""
    return batches(
        *(
            block_removed(*item["block_hashes"])
            if item["type"] == "removed"
            else block_stored(item["parent_hash"], *(b["block_hash"] for b in item["blocks"]))
            for item in data[1:]
        )
    )


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def audit(folder, records, **options):
    (folder / "capture").write_text(json_lines(records))
    return audit_capture(folder / "capture", **options)


def kinds(result):
    return [finding.kind for finding in result.findings]


def history(fault=None, *, seed=0, capacity=20, requests=150):
    """A tree cache's events, and the blocks that it holds at the end."""
    rng, names = random.Random(seed), itertools.count(1 << 63)
    parents, data = {}, [created(capacity, 0)]  # parents come before their children

    def leaves(spared):
        return [b for b in parents if b not in spared and b not in parents.values()]

    for _ in range(requests):
        path = [rng.choice([None, *parents])]
        while path[-1] is not None:
            path.append(parents[path[-1]])
        path, chain = path[-capacity // 2 :], list(itertools.islice(names, rng.randint(1, 3)))
        beside = [leaf for leaf in leaves(path) if parents[leaf] == path[0]]
        if beside and rng.random() < 0.7:
            del parents[beside[0]]
            data += [removed(beside[0])] * (fault != "silent leaf takeover")
        while len(parents) + len(chain) > capacity:
            victims = [b for b in parents if b not in path]
            subtree = [rng.choice(victims)]
            for block in subtree:
                subtree += [child for child, parent in parents.items() if parent == block]
            for block in subtree:
                del parents[block]
            told = subtree[:1] if fault == "silent descendants" else subtree[::-1]
            data.append(removed(*told))
        parents.update(zip(chain, [path[0], *chain]))
        data.append(stored(path[0], *chain))
    return data, set(parents)
