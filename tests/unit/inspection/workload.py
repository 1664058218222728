"""Seeded random workloads, on pools and alphabets so small that everything happens often."""

import random
from contextlib import suppress

from kvstate import (
    AttentionGroup,
    CacheConfig,
    KVCacheManager,
    Media,
    OutOfBlocks,
    PinBudgetExceeded,
    ReuseScope,
)
from kvstate.errors import InvalidArgument

SCOPES = [*[ReuseScope()] * 4, ReuseScope(salt="s"), ReuseScope(lora="a")]
STEPS = [
    *["serve"] * 8,
    *["admit", "commit", "release", "decode"] * 3,
    *["fork", "drop", "pin", "unpin", "hold", "unhold"],
]


class Workload:
    """Keeps every event and, after each command, the live snapshot."""

    def __init__(self, seed, log, **settings):
        self.random = pick = random.Random(seed)
        window = AttentionGroup(window=pick.randint(2, 7))
        shapes = [[AttentionGroup()], [AttentionGroup()], [window, AttentionGroup()], [window]]
        settings = {
            "num_blocks": pick.randint(6, 24),
            "tokens_per_block": pick.randint(1, 4),
            "partial_reuse": pick.random() < 0.6,
            "groups": pick.choice(shapes),
            "host_blocks": pick.choice([0, 0, 3, 10]),
            "verify": False,
            **settings,
        }
        self.now = 0.0
        self.cache = KVCacheManager(CacheConfig(**settings), log=log, clock=lambda: self.now)
        self.events, self.snapshots = [], {}
        self.cache.subscribe(self._note)
        self.sequences, self.holds, self.texts = [], [], [([0], [])]

    def play(self, num_steps, steps=STEPS):
        for _ in range(num_steps):
            self.now += self.random.choice([0, 1, 2.5])
            with suppress(OutOfBlocks, PinBudgetExceeded):
                getattr(self, self.random.choice(steps))()
        return self

    def prompt(self):
        """Mostly a variation of an earlier one."""
        pick = self.random
        tokens, media = pick.choice(self.texts)
        tokens = tokens[: pick.choice([len(tokens), pick.randint(0, len(tokens))])][:12]
        tokens = tokens + [pick.choice([0, 0, 1, 2]) for _ in range(pick.randint(not tokens, 5))]
        media = [item for item in media if item.end <= len(tokens) and pick.random() < 0.9]
        start = pick.randrange(len(tokens))
        if pick.random() < 0.15 and all(item.end <= start for item in media):
            media.append(Media(start, min(len(tokens), start + 2), pick.choice([b"p", b"q"])))
        return tokens, pick.choice(SCOPES), media

    def admit(self):
        tokens, scope, media = self.prompt()
        name, store = f"r{len(self.events)}", self.random.random() < 0.9
        self.sequences.append(
            self.cache.admit(tokens, scope, media=media, store=store, request_id=name)
        )
        self.texts.append((tokens, media))

    def serve(self):
        self.admit()
        self.cache.commit(self.sequences[-1])
        self.cache.release(self.sequences.pop())

    def commit(self):
        for sequence in self._one():
            part = self.random.randint(0, sequence.num_tokens)
            self.cache.commit(sequence, self.random.choice([None, part]))

    def release(self):
        for sequence in self._one():
            self.cache.release(sequence)
            self.sequences.remove(sequence)

    def decode(self):
        for sequence in self._one():
            for _ in range(self.random.randint(1, 4)):
                self.cache.append([sequence], [self.random.randint(0, 1)])
                self.cache.commit(sequence)
            self.texts.append((list(sequence.tokens), list(sequence.media)))

    def fork(self):
        self.sequences += map(self.cache.fork, self._one())

    def drop(self):
        tokens, scope, media = self.prompt()
        self.cache.release_subtree(tokens, scope, media=media)
        if self.random.random() < 0.2:
            self.cache.release_subtree(tokens[:1], scope)

    def pin(self):
        tokens, scope, media = self.prompt()
        with suppress(InvalidArgument):  # none of it is cached
            self.cache.pin(tokens, scope, media=media)

    def unpin(self):
        for pin in self.cache.pins:
            self.cache.unpin(pin)

    def hold(self):
        self.holds += map(self.cache.hold, self._one())

    def unhold(self):
        while self.holds:
            self.cache.release_hold(self.holds.pop())

    def _one(self):
        return self.random.sample(self.sequences, min(1, len(self.sequences)))

    def _note(self, events):
        self.events += events
        self.snapshots[events[-1].number] = self.cache.snapshot()
