"""Eviction and checkpoints in caches with recurrent states or sparse windows."""

import random
from contextlib import suppress

import numpy as np
import pytest

from kvstate import (
    AttentionGroup,
    CacheConfig,
    EvictionPolicy,
    KVCacheManager,
    Media,
    OutOfBlocks,
    RecurrentGroup,
    ReuseScope,
)
from kvstate.policies.adaptive import Adaptive
from tests.unit.policies.test_adaptive import retention, text

BLOCK = 16  # bytes of KV; a state or a window takes as much as four blocks
FULL = AttentionGroup(bytes_per_token=4)
WINDOW = AttentionGroup(window=9, bytes_per_token=8)
STATES = RecurrentGroup(shapes=[(16,)], dtypes="float32")
both_kinds = pytest.mark.parametrize(
    "groups", [(FULL, STATES), (FULL, WINDOW)], ids=["state", "window"]
)
both_policies = pytest.mark.parametrize("policy", ["lru", "adaptive"])


def make(num_blocks, groups=(FULL, STATES), policy="adaptive", **settings):
    settings = {
        "tokens_per_block": 4,
        "verify": False,
        "memory_bytes": num_blocks * BLOCK,
        **settings,
    }
    return KVCacheManager(CacheConfig(groups=groups, policy=policy, **settings))


def prefill(cache, prompt, *scope, **options):
    sequence = cache.admit(prompt, *scope, **options)
    for stop in (*sequence.checkpoints, len(prompt)):
        cache.commit(sequence, stop)
    return sequence


def serve(cache, prompt, reply=(), **options):
    sequence = prefill(cache, prompt, **options)
    if reply:
        cache.extend(sequence, reply)
        cache.commit(sequence)
    cache.release(sequence)
    return sequence


def late_hit_rate(cache, requests):
    """Of the second half of the (prompt, reply) pairs."""
    counts = [(serve(cache, p, reply).num_reused_tokens, len(p)) for p, reply in requests]
    reused, total = np.sum(counts[len(counts) // 2 :], axis=0)
    return reused / total


def chats(count, *, resends=True):
    """A dozen are open at a time, and each turn ends its chat one time in four."""
    rng = random.Random(0)
    open_chats = [text(0, 12)] * 12
    for n in range(1, count):
        index = rng.randrange(len(open_chats))
        prompt, reply = open_chats[index] + text(2 * n, rng.randint(5, 30)), text(2 * n + 1, 14)
        yield prompt, reply
        open_chats[index] = text(0, 12) if rng.random() < 0.25 else prompt + reply * resends


class OneGroupFirst(EvictionPolicy):
    """Takes one block at a time, of its group while it can."""

    def __init__(self, group):
        self.group, self.runs = group, {}

    def offer(self, run):
        self.runs[run] = None

    def withdraw(self, run):
        del self.runs[run]

    def victim(self):
        return min(self.runs, key=lambda run: (run.group != self.group, run.last_used))

    def portion(self, run):
        return 1


@both_kinds
@pytest.mark.parametrize("length", [40, 42])
@pytest.mark.parametrize("first", [0, 1], ids=["kv first", "others first"])
def test_what_an_eviction_makes_useless_goes_with_it(groups, length, first):
    config = CacheConfig(memory_bytes=48 * BLOCK, groups=groups, tokens_per_block=4)
    with KVCacheManager(config, policy=lambda *_: OneGroupFirst(first)) as cache:
        serve(cache, text(1, length))
        running = []
        with suppress(OutOfBlocks):
            while True:
                running.append(cache.admit(text(len(running) + 2, 3), store=False))
                ends = [0, 0]
                for run in cache.snapshot().runs:
                    ends[run.group] = max(ends[run.group], run.start + len(run.blocks))
                assert ends[0] == ends[1]
        assert cache.match(text(1, 50)) == 0


def test_kv_stays_for_a_state_in_the_middle_of_its_block():
    cache = make(40, policy="lru", verify=True)
    serve(cache, text(1, 22))
    serve(cache, text(1, 60))
    serve(cache, [*text(1, 22), 7])  # uses the state at 22, so those at 56 and 60 are older
    while cache.match(text(1, 61)) > 22:
        cache.admit([len(cache.snapshot().sequences)], store=False)
    assert cache.match(text(1, 61)) == 22


@pytest.mark.parametrize("groups", [(FULL, STATES), (FULL,)], ids=["hybrid", "plain"])
@pytest.mark.parametrize("first_size", [8, 4000])
def test_a_resized_cache_learns_as_one_that_began_at_that_size(groups, first_size):
    resized = make(first_size, groups, max_memory_bytes=4000 * BLOCK)
    resized.resize(200 * BLOCK)
    assert late_hit_rate(resized, chats(150)) == late_hit_rate(make(200, groups), chats(150))


def test_a_fork_is_remembered_after_its_kv_has_gone():
    def third_hit(policy):
        cache = make(200, policy=policy)
        serve(cache, text(0, 40) + text(1, 30))
        cache.clear()
        serve(cache, text(0, 40) + text(2, 30))
        return cache.match(text(0, 40) + text(3, 30))

    assert (third_hit("lru"), third_hit("adaptive")) == (0, 40)


@both_kinds
def test_spares_are_put_where_prompts_have_been_leaving_others(groups):
    def second_hits(policy):
        cache, hits = make(120, groups, policy), []
        for n in range(1, 30, 3):
            serve(cache, text(n, 80) + text(n + 1, 23))
            serve(cache, text(n + 100, 60))
            hits.append(serve(cache, text(n, 80) + text(n + 2, 23)).num_reused_tokens)
        return hits[-5:]

    assert max(second_hits("lru")) < 80
    assert second_hits("adaptive") == [80] * 5


def test_a_chat_that_only_grows_stops_its_prefill_once_a_turn():
    cache, prompt = make(400), []
    for n in range(8):
        prompt += text(2 * n, 21)
        assert len(serve(cache, prompt, text(2 * n + 1, 9)).checkpoints) == 1
        prompt += text(2 * n + 1, 9)


def test_boundaries_are_kept_and_checkpoints_are_aligned():
    cache = make(400, (FULL, STATES.model_copy(update={"alignment": 8})))
    assert serve(cache, text(0, 70), boundaries=[21, 44]).checkpoints == (16, 40, 64)
    assert serve(cache, text(0, 61) + text(1, 9), boundaries=[21, 44]).checkpoints == (56, 64)


@both_kinds
def test_of_prompts_that_return_alike_the_longer_are_worth_their_state(groups):
    cache, rng = make(110, groups, partial_reuse=False), random.Random(0)
    prompts = [text(n, 61) for n in range(4)] + [text(n, 5) for n in range(4, 20)]
    assert late_hit_rate(cache, [(rng.choice(prompts), ()) for _ in range(400)]) > 0.65


@pytest.mark.parametrize("resends", [True, False], ids=["replies resent", "replies dropped"])
@pytest.mark.parametrize(
    "settings",
    [
        {"groups": (FULL, STATES)},
        {"groups": (FULL, WINDOW)},
        {"groups": (FULL, STATES.model_copy(update={"num_blocks": 16})), "memory_bytes": None},
    ],
    ids=["state", "window", "own spaces"],
)
def test_chats_hit_more_than_under_lru(settings, resends):
    def hit_rate(policy):
        sizes = {"num_blocks": 600} if "memory_bytes" in settings else {"memory_bytes": 400 * BLOCK}
        config = CacheConfig(tokens_per_block=4, verify=False, policy=policy, **settings, **sizes)
        return late_hit_rate(KVCacheManager(config), chats(200, resends=resends))

    assert hit_rate("adaptive") > hit_rate("lru") + 0.01


@both_kinds
@both_policies
def test_the_lowest_priority_goes_first(groups, policy):
    cache = make(150, groups, policy)
    serve(cache, text(100, 41), retention=retention(priority=90))
    for n in range(100):
        serve(cache, text(n % 12, 41))
    assert cache.match(text(100, 41)) == 40


@pytest.mark.parametrize("seed", range(5))
def test_random_sessions_are_legal(seed):
    """Every call, in little memory, under the reference model."""
    rng, events = random.Random(seed), []
    states = STATES.model_copy(update={"alignment": rng.choice((1, 4))})
    groups = rng.choice(([FULL, states], [FULL, WINDOW], [WINDOW], [WINDOW, FULL, states]))
    in_bytes = {"memory_bytes": 60 * BLOCK, "host_bytes": rng.choice((0, 24 * BLOCK))}
    in_blocks = {"num_blocks": 20, "sparse_windows": True, "shared_blocks": states not in groups}
    config = CacheConfig(
        tokens_per_block=2,
        partial_reuse=rng.random() < 0.7,
        groups=groups,
        policy="adaptive",
        **rng.choice((in_bytes, in_bytes, in_blocks)),
    )
    policy = rng.choice((None, None, None, Adaptive))
    with KVCacheManager(config, policy=policy, clock=lambda: len(events)) as cache:
        cache.subscribe(events.extend)
        running = []
        for _ in range(100):
            tokens = [int(rng.random() < 0.2) for _ in range(rng.randint(1, 20))]
            options = {
                "retention": rng.choice((None, None, retention(end=4, priority=60, duration=40))),
                "boundaries": rng.choice(([], [rng.randint(1, len(tokens))])),
                "media": [Media(2, 5, b"x")] * (len(tokens) > 5 and rng.random() < 0.1),
            }
            with suppress(OutOfBlocks):
                scope = ReuseScope(salt=rng.choice((None, None, "s")))
                running.append(prefill(cache, tokens, scope, **options))
                if rng.random() < 0.2:
                    running.append(cache.fork(rng.choice(running)))
                cache.extend(grown := rng.choice(running), tokens[: rng.randrange(4)])
                cache.commit(grown)
            if rng.random() < 0.02:
                cache.release_subtree(tokens[:2])
            while len(running) > rng.randrange(3):
                cache.release(running.pop(rng.randrange(len(running))))
        assert cache.stats().evicted_blocks > 0
