"""A seeded engine whose requests overlap, and which uses the features that it is given."""

import random
from contextlib import suppress
from types import SimpleNamespace

from kvstate import (
    InvalidArgument,
    KVCacheManager,
    Media,
    OutOfBlocks,
    PinBudgetExceeded,
    PriorityRange,
    Retention,
    ReuseScope,
)

SCOPES = [ReuseScope(), ReuseScope(), ReuseScope(salt="a"), ReuseScope("lora", "b")]
EVERYTHING = {"beams", "scopes", "media", "priorities", "pins", "drops", "chunks", "drafts"}
EVERYTHING |= {"holds", "schedule", "unstored", "late commits", "boundaries", "loads", "quotas"}


def run_engine(config, log, features=EVERYTHING, seed=0, steps=250):
    """Returns the cache's stats."""
    engine = Engine(config, log, features, seed)
    with engine.cache as cache:
        for dummy in cache.add_dummy_sequences([9], beam_width=2) or ():
            cache.release(dummy)
        if "quotas" in features:
            cache.set_quota("a", floor_tokens=120, lapse_after=20)
        for _ in range(steps):
            engine.step()
        return cache.stats()


class Engine:
    def __init__(self, config, log, features, seed):
        self.now, self.rng, self.features = 0.0, random.Random(seed), features
        self.cache = KVCacheManager(config, log=log, clock=lambda: self.now)
        self.running, self.holds, self.history = [], [], []

    def uses(self, feature, chance):
        return feature in self.features and self.rng.random() < chance

    def words(self, least, most):
        return [self.rng.randrange(1, 1000) for _ in range(self.rng.randint(least, most))]

    def step(self):
        self.now += 0.25
        for _ in range(self.rng.randrange(3) if len(self.running) < 4 else 0):
            with suppress(OutOfBlocks):
                self.admit()
        for request in self.running[:]:
            try:
                self.advance(request)
            except OutOfBlocks:
                self.finish(request)
        if self.holds and self.rng.random() < 0.3:
            self.cache.release_hold(self.holds.pop())
        if self.history:
            with suppress(OutOfBlocks, PinBudgetExceeded, InvalidArgument):
                self.maintain(*self.rng.choice(self.history[-10:]))

    def admit(self):
        rng, options = self.rng, {}
        if self.history and rng.random() < 0.75:
            tokens, scope, media = rng.choice(self.history[-30:])
            tokens = tokens[: rng.choice([99, 99, rng.randint(12, 40)])] + self.words(0, 6)
        else:
            tokens = [7] * 8 + self.words(4, 12)
            scope = rng.choice(SCOPES) if "scopes" in self.features else None
            media = [Media(5, 10, rng.choice([b"cat", b"dog"]))] * self.uses("media", 0.3)
        if self.uses("priorities", 0.3):
            ranges = [PriorityRange(0, 10, 80, rng.choice([None, 5])), PriorityRange(14, None, 9)]
            options["retention"] = Retention(ranges=ranges, decode_priority=rng.choice([None, 50]))
        if self.uses("boundaries", 0.5):
            options["boundaries"] = [len(tokens) - 5]
        if self.uses("loads", 0.05):
            options |= {"loaded_tokens": len(tokens) - 2, "counted": False}
        elif self.uses("chunks", 0.5):
            options["chunk_tokens"] = 7
        store = not self.uses("unstored", 0.1)
        sequence = self.cache.admit(tokens, scope, media=media, store=store, **options)
        if "loaded_tokens" in options:
            self.cache.commit(sequence)
        elif self.uses("schedule", 0.3):
            self.cache.schedule(sequence)
        width = 3 if self.uses("beams", 0.25) else 1
        request = SimpleNamespace(beams=[sequence], prompt=tokens, width=width)
        request.left, request.commits = rng.randint(0, 14), not self.uses("late commits", 0.3)
        self.running.append(request)

    def advance(self, request):
        cache, first, shift = self.cache, request.beams[0], self.cache.config.kv_lookahead
        if first.num_committed_tokens + shift < len(request.prompt):
            if first.num_committed_tokens + shift >= first.num_tokens:
                cache.skip_ahead(first)
                cache.extend(first, request.prompt[first.num_tokens :][:7])
            for stop in first.checkpoints:
                if stop <= first.num_tokens - shift:
                    cache.commit(first, stop)
            cache.commit(first)
            return
        if not request.left:
            self.finish(request)
            return
        request.left -= 1
        if request.width > 1:
            parents = self.rng.choices(range(len(request.beams)), k=request.width)
            request.beams = cache.reorder(request.beams, parents)
        if request.width == 1 and self.uses("drafts", 0.3):
            cache.commit(first)
            cache.extend(first, self.words(5, 5), draft=True)
            cache.truncate(first, first.num_tokens - self.rng.randrange(5))
            cache.commit(first)
        cache.append(request.beams, self.words(request.width, request.width))
        if request.commits or cache.layout.recurrent or cache.config.stable_tables:
            cache.commit_all(request.beams)
            if self.uses("holds", 0.02):
                self.holds.append(cache.hold(request.beams[0]))

    def finish(self, request):
        self.running.remove(request)
        for beam in request.beams:
            self.history.append((beam.tokens[:70], beam.scope, beam.media))
            if not request.left:
                self.cache.commit(beam)
            self.cache.release(beam)

    def maintain(self, tokens, scope, media):
        if self.uses("pins", 0.05):
            self.cache.pin(tokens, scope, media=media, duration=self.rng.choice([None, 4]))
        if self.cache.pins and self.uses("pins", 0.04):
            self.cache.unpin(self.cache.pins[0])
        if self.uses("drops", 0.02):
            self.cache.release_subtree(tokens[:12], scope, media=media)
        if self.uses("drops", 0.01):
            self.cache.release_scopes(salt="a")
        if self.uses("drops", 0.003):
            self.cache.clear()
        if self.cache.config.max_memory_bytes and self.rng.random() < 0.05:
            self.cache.resize(self.cache.config.max_memory_bytes // self.rng.randint(1, 3))
