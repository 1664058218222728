"""A strict reader of the feed that shares no code with it, and a seeded workload."""

import random
from array import array
from contextlib import suppress

from msgspec import msgpack

from kvstate import AttentionGroup, Media, OutOfBlocks, ReuseScope
from tests.helpers import make_cache

SCOPES = [ReuseScope()] * 3 + [ReuseScope(salt="x"), ReuseScope(lora="x"), ReuseScope("a", "b")]


def events_of(batch):
    return [] if batch is None else msgpack.decode(batch)[1]


class StrictRouter:
    """Fails on any breach of the publisher's rules. Window groups may have orphans."""

    def __init__(self):
        self.live = {}  # (group, medium, hash) -> parent's hash
        self.content = {}  # hash -> (parent's hash, adapter, salt, tokens, media keys)
        self.num_clears = 0

    def read(self, batch):
        if batch is None:
            return
        _, events, _ = msgpack.decode(batch)
        assert events
        for event in events:
            assert ("group_idx" in event) == ("kv_cache_spec_kind" in event)
            getattr(self, event["type"])(event)

    def AllBlocksCleared(self, _event):
        self.live.clear()
        self.num_clears += 1

    def BlockStored(self, event):
        group, size, parent = (
            event.get("group_idx", 0),
            event["block_size"],
            event["parent_block_hash"],
        )
        hashes, salt = event["block_hashes"], event.get("cache_salt")
        assert hashes
        assert event["lora_id"] is None
        assert len(event["token_ids"]) == size * len(hashes)
        assert parent is None or _is_window(event) or self._has(group, parent)
        extra_keys = event.get("extra_keys", [None] * len(hashes))
        if parent is None and salt is not None:
            assert extra_keys[0].pop() == salt
        for index, (value, keys) in enumerate(zip(hashes, extra_keys, strict=True)):
            assert 1 << 32 <= value < 1 << 64
            tokens = tuple(event["token_ids"][index * size : (index + 1) * size])
            content = (parent, event["lora_name"], salt, tokens, tuple(map(tuple, keys or ())))
            assert self.content.setdefault(value, content) == content
            assert (group, event["medium"], value) not in self.live
            self.live[group, event["medium"], value] = parent
            parent = value

    def BlockRemoved(self, event):
        group = event.get("group_idx", 0)
        assert event["block_hashes"]
        for value in event["block_hashes"]:
            del self.live[group, event["medium"], value]
            if not _is_window(event) and not self._has(group, value):
                assert all(key[0] != group or up != value for key, up in self.live.items())

    def blocks(self):
        return sorted(((g, m, *self.content[h][1:]) for g, m, h in self.live), key=repr)

    def _has(self, group, value):
        return any((group, medium, value) in self.live for medium in ("GPU", "CPU"))


def _is_window(event):
    return event.get("kv_cache_spec_kind") == "sliding_window"


def full_blocks(cache):
    """What `StrictRouter.blocks` should be, from the cache's snapshot."""
    size, blocks, media_by_run = cache.config.tokens_per_block, [], []
    for view in cache.snapshot().runs:
        media = (() if view.parent is None else media_by_run[view.parent]) + view.media
        media_by_run.append(media)
        tokens = array("i", view.tokens)
        for index in range(len(tokens) // size if view.blocks else 0):
            first = (view.start + index) * size
            keys = tuple((m.digest.hex(), m.start - first) for m in media if m.end > first)
            own = tuple(tokens[index * size : (index + 1) * size])
            medium = ("GPU", "CPU")[view.tier]
            blocks.append((view.group, medium, view.scope.lora, view.scope.salt, own, keys))
    return sorted(blocks, key=repr)


def random_cache(rng):
    full, window = AttentionGroup(), AttentionGroup(window=rng.randint(2, 7))
    return make_cache(
        rng.randint(4, 24),
        tokens_per_block=rng.randint(1, 4),
        partial_reuse=rng.random() < 0.7,
        groups=rng.choice([[full], [full], [full, window], [window], [full, full]]),
        host_blocks=rng.choice([0, 2, 16]),
    )


def random_steps(cache, seed, count, *, with_media=True):
    """Give the cache `count` random commands, yielding the latest prompt and scope after each."""
    rng, running, prompt, scope = random.Random(seed), [], [0], SCOPES[0]
    for _ in range(count):
        choice = rng.random()
        with suppress(OutOfBlocks):
            if choice < 0.3 or not running:
                scope = rng.choice(SCOPES)
                prompt = [rng.choice([0, 0, 0, 1]) for _ in range(rng.randint(1, 20))]
                media = []
                if with_media and rng.random() < 0.2:
                    start = rng.randrange(len(prompt))
                    media = [Media(start, rng.randint(start + 1, len(prompt)), b"image")]
                running.append(cache.admit(prompt, scope, media=media))
            elif choice < 0.4:
                sequence = rng.choice(running)
                cache.commit(sequence, rng.randint(0, sequence.num_tokens))
            elif choice < 0.55:
                cache.append(running, [rng.randint(0, 1) for _ in running])
                cache.commit_all(running)
            elif choice < 0.58:
                running.append(cache.fork(rng.choice(running)))
            elif choice < 0.6:
                cache.release_subtree(prompt[: rng.randint(0, 5)], scope=scope)
            else:
                sequence = running.pop(rng.randrange(len(running)))
                cache.commit(sequence)
                cache.release(sequence)
        yield prompt, scope
