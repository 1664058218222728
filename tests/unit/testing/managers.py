"""kvstate behind an adapter, and a small tree cache that can be given one fault at a time."""

from dataclasses import dataclass, field

from kvstate import CacheConfig, KVCacheManager, OutOfBlocks, ReuseScope, RouterFeed
from kvstate.testing import Adapter, Cleared, Removed, Stored


class KVState(Adapter):
    supports_salts = True
    partial_reuse = True

    def __init__(self, num_blocks, tokens_per_block):
        sizes = {"num_blocks": num_blocks, "tokens_per_block": tokens_per_block}
        self.cache = KVCacheManager(CacheConfig(**sizes, partial_reuse=self.partial_reuse))
        self.feed = RouterFeed(self.cache)

    def admit(self, tokens, salt):
        try:
            sequence = self.cache.admit(tokens, ReuseScope(salt=salt))
        except OutOfBlocks:
            return None
        return sequence, sequence.num_reused_tokens

    def commit(self, handle):
        self.cache.commit(handle)

    def release(self, handle):
        self.cache.release(handle)

    def match(self, tokens, salt):
        return self.cache.match(tokens, ReuseScope(salt=salt))

    def drain(self):
        return self.feed.drain()

    def block_ids(self, handle):
        return handle.block_ids

    def append(self, handle, token):
        try:
            self.cache.append([handle], [token])
        except OutOfBlocks:
            return False
        return True

    def clear(self):
        self.cache.clear()

    def num_available_blocks(self):
        return self.cache.num_available_blocks

    def close(self):
        self.cache.close()


@dataclass(eq=False)
class Job:
    tokens: list
    salt: str | None
    table: list = field(default_factory=list)


class Small(Adapter):
    """The required methods and events. A cached block's key, and its hash, is its prefix."""

    supports_salts = True
    fault = None
    victim = 0  # 0 evicts the oldest idle block with all below it, and -1 the newest
    keeps_duplicates = False

    def __init__(self, num_blocks, tokens_per_block):
        self.size, self.blocks = tokens_per_block, range(num_blocks)
        self.key_of, self.stale, self.jobs, self.events = {}, {}, [], []

    def keys(self, tokens, salt):
        salt = None if self.fault == "ignores salts" else salt
        return [(salt, *tokens[:end]) for end in range(self.size, len(tokens) + 1, self.size)]

    def hit(self, tokens, salt):
        block_of, blocks = self.stale | {key: block for block, key in self.key_of.items()}, []
        for key in self.keys(tokens[:-1], salt):
            if key not in block_of:
                break
            blocks.append(block_of[key])
        return blocks

    def held(self):
        return {block for job in self.jobs for block in job.table}

    def admit(self, tokens, salt):
        hit = self.hit(tokens, salt)[: 1 if self.fault == "admits less than it matches" else None]
        spared = self.held() | set(hit * (self.fault != "evicts its own hit"))
        needed = -(-len(tokens) // self.size) - len(hit)
        if needed > len(self.blocks) - len(spared):
            return None
        if self.fault == "silent takeover":
            self.take_over_leaf(tokens, salt, len(hit), spared)
        while len(blank := [b for b in self.blocks if b not in {*spared, *self.key_of}]) < needed:
            self.evict([block for block in self.key_of if block not in spared][self.victim])
        job = Job(tokens, salt, hit + blank[:needed])
        self.jobs.append(job)
        if self.fault == "stores before commit":
            self.commit(job)
        return job, len(hit) * self.size

    def take_over_leaf(self, tokens, salt, depth, spared):
        start = (salt, *tokens[: depth * self.size + 1])
        for block, key in list(self.key_of.items()):
            if (
                block not in spared
                and key[: len(start)] == start
                and self.subtree(block) == [block]
            ):
                del self.key_of[block]
                return

    def subtree(self, block):
        top = self.key_of[block]
        return [other for other, key in self.key_of.items() if key[: len(top)] == top]

    def evict(self, victim):
        for block in [victim] if self.keeps_duplicates else self.subtree(victim):
            key = self.key_of.pop(block)
            if self.fault == "hits evicted blocks":
                self.stale[key] = block
            if block == victim or self.fault != "silent descendants":
                self.events += [Removed([key])] * (1 + (self.fault == "removes twice"))

    def commit(self, job):
        keys = self.keys(job.tokens, job.salt)
        for index, (key, block) in enumerate(zip(keys, job.table)):
            if block in self.key_of or (key in self.key_of.values() and not self.keeps_duplicates):
                continue
            self.key_of[block] = key
            if not (index and self.fault == "silent stores"):
                parent = keys[index - 1] if index else None
                self.events.append(Stored([key], parent, key[-self.size :], key[0]))

    def release(self, job):
        is_aborted = len(job.tokens) >= self.size and job.table[0] not in self.key_of
        if self.fault == "crashes" and is_aborted:
            raise KeyError(job.table[0])
        if not (self.fault == "keeps aborted requests" and is_aborted):
            self.jobs.remove(job)

    def match(self, tokens, salt):
        return len(self.hit(tokens, salt)) * self.size

    def drain(self):
        events, self.events = self.events, []
        return events


class Full(Small):
    """With the optional methods that need no decoding."""

    def block_ids(self, job):
        return job.table[::-1] if self.fault == "reverses tables" else job.table

    def num_available_blocks(self):
        held = self.key_of.keys() & self.held() if self.fault == "miscounts" else self.held()
        return len(self.blocks) - len(held)

    def clear(self):
        self.events += [Cleared()] * (self.fault != "silent clear")
        if self.fault != "clears nothing":
            self.key_of.clear()


class NoEvents(Small):
    drain = Adapter.drain


def variant(base, **attributes):
    return type(base.__name__, (base,), attributes)
