import gc
import random

import numpy as np
import pytest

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
from kvstate.policies.adaptive import Adaptive, kinds
from kvstate.policies.adaptive.hazard import Hazards
from kvstate.policies.adaptive.history import Segment
from kvstate.policies.adaptive.shadow import ShadowLRU
from tests.benchmarks.hit_rates import compare, load
from tests.unit.policies.workloads import workload
from tests.unit.simulate.support import mooncake_trace


def make(policy="adaptive", **settings):
    settings = {"num_blocks": 64, "tokens_per_block": 4, "verify": False, **settings}
    return KVCacheManager(CacheConfig(policy=policy, **settings))


def serve(cache, prompt, reply=(), **options):
    sequence = cache.admit(prompt, **options)
    cache.commit(sequence)
    if len(reply):
        cache.extend(sequence, reply)
        cache.commit(sequence)
    cache.release(sequence)
    return sequence.num_reused_tokens


def retention(**fields):
    return Retention(ranges=[PriorityRange(**fields)])


def text(name, length):
    return list(range(1000 * name, 1000 * name + length))


def loop_hit_rate(cache, request):
    """Over twice as many documents as fit, in turn, where LRU hits nothing."""
    hits = [serve(cache, **request(n % 32)) > 0 for n in range(640)]
    return np.mean(hits[320:])


@pytest.mark.parametrize("groups", [[{}], [{}, {"shapes": [(4,)], "dtypes": "float32"}]])
def test_two_tiers_hit_like_one_pool_of_their_total_size(groups):
    def rate(policy, on_device, on_host):
        sized = [{"bytes_per_token": 4}, *groups[1:]]
        memory = {"memory_bytes": 16 * on_device, "host_bytes": 16 * on_host}
        cache = make(policy, num_blocks=None, groups=sized, **memory)

        def hits(prompt):
            sequence = cache.admit(prompt)
            for stop in (*sequence.checkpoints, None):
                cache.commit(sequence, stop)
            cache.release(sequence)
            return sequence.num_reused_tokens

        return np.mean([hits(text(n % 32, 17)) / 17 for n in range(640)][320:])

    assert rate("lru", 16, 64) < 0.01
    assert rate("adaptive", 16, 64) > 0.8 * rate("adaptive", 80, 0) > 0.15


def test_under_its_floor_a_tenant_learns_nothing_from_a_flood():
    shared, private, quiet = make(num_blocks=128), make(), ReuseScope(salt="quiet")
    for salt in (quiet.salt, None):
        shared.set_quota(salt, floor_tokens=256, lapse_after=None)
    draw, stack, hits = random.Random(0), [], np.zeros(2)
    for n in range(900):
        depth = int(draw.expovariate(1 / 12))
        stack.append(stack.pop(-1 - depth) if depth < len(stack) and n % 3 else text(n, 16))
        served = [serve(cache, [*stack[-1], 0], scope=quiet) for cache in (shared, private)]
        for job in range(3 * (n >= 300)):
            serve(shared, text(1000 + 3 * n + job, 17))
            hits += served
    assert hits[0] > 0.97 * hits[1]


@pytest.mark.parametrize("size", [1, 3, 16, 512])
def test_a_loop_is_partly_kept_at_any_block_size(size):
    def request(n):
        return {"prompt": text(10 * n, 4 * size)}

    assert loop_hit_rate(make("lru", tokens_per_block=size), request) == 0
    assert loop_hit_rate(make(tokens_per_block=size), request) > 0.35


@pytest.mark.parametrize(
    "apart",
    [
        lambda n: {"scope": ReuseScope(salt=str(n))},
        lambda n: {"media": [Media(0, 2, bytes([n]))]},
    ],
    ids=["scopes", "media"],
)
def test_equal_tokens_are_told_apart(apart):
    assert loop_hit_rate(make(), lambda n: {"prompt": text(0, 16), **apart(n)}) > 0.35


@pytest.mark.parametrize("groups", [[8], [None, 8]], ids=["window", "hybrid"])
def test_window_groups_keep_the_same_prefixes(groups):
    cache = make(groups=[AttentionGroup(window=window) for window in groups])
    assert loop_hit_rate(cache, lambda n: {"prompt": text(n, 16)}) > 0.3


def test_the_lowest_priority_goes_first_whatever_was_learned():
    cache = make()
    loop_hit_rate(cache, lambda n: {"prompt": text(n, 16)})
    serve(cache, text(100, 17), retention=retention(priority=90))
    serve(cache, text(101, 17), retention=retention(priority=10))
    serve(cache, text(102, 20))
    assert cache.match(text(101, 17)) == 0
    loop_hit_rate(cache, lambda n: {"prompt": text(n, 16)})
    assert cache.match(text(100, 17)) == 16


def test_replies_that_never_return_make_way_for_prompts():
    def hit_rate(policy):
        cache, rng = make(policy), random.Random(0)
        hits = [serve(cache, text(rng.randrange(10), 16), text(n, 16)) for n in range(10, 600)]
        return np.mean(hits[300:]) / 15

    assert hit_rate("lru") < 0.7
    assert hit_rate("adaptive") > 0.95


def test_only_the_worthless_end_of_a_run_is_taken():
    cache = make()
    for n in range(1, 200):
        serve(cache, text(0, 16) + text(n, 16))
    cache.clear()
    serve(cache, text(0, 16) + text(200, 16))  # one run, of the shared prefix and a tail
    serve(cache, text(201, 4 * 56))
    serve(cache, text(202, 4 * 8))
    assert cache.match(text(0, 17)) == 16


def test_until_it_has_learned_something_it_is_lru():
    caches, rng = [make("lru"), make()], random.Random(0)
    for _ in range(60):
        prompt = text(rng.randrange(3), 8) + text(rng.randrange(3, 12), rng.choice((8, 12, 20)))
        assert len({serve(cache, prompt) for cache in caches}) == 1
    assert caches[0].stats().evicted_blocks > 0


def test_the_history_is_bounded():
    def count_segments():
        gc.collect()
        return sum(type(item) is Segment for item in gc.get_objects())

    cache, before = make(num_blocks=8), count_segments()
    for n in range(1, 2000):
        serve(cache, text(0, 4 * (n % 5)) + text(n, 4))
    assert count_segments() - before <= 16 * 8 + 8


def random_session(seed, events):
    """Every call, on a tiny pool, under the reference model and the guard for outside policies."""
    rng = random.Random(seed)
    config = CacheConfig(
        num_blocks=24,
        tokens_per_block=rng.choice((1, 2, 3)),
        partial_reuse=rng.random() < 0.5,
        host_blocks=rng.choice((0, 10)),
        groups=[AttentionGroup(window=w) for w in rng.choice(([None], [4], [None, 5]))],
    )
    with KVCacheManager(config, policy=Adaptive, clock=lambda: len(events)) as cache:
        cache.subscribe(events.extend)
        running = []
        for _ in range(500):
            tokens = [rng.randrange(2) for _ in range(rng.randint(1, 12))]
            kept = rng.choice((None, None, retention(end=4, priority=60, duration=40)))
            scope = ReuseScope(salt=rng.choice((None, None, "s")))
            try:
                running.append(cache.admit(tokens, scope, retention=kept))
                cache.commit(running[-1], rng.choice((None, None, len(tokens) // 2)))
                if rng.random() < 0.2:
                    running.append(cache.fork(rng.choice(running)))
                cache.extend(grown := rng.choice(running), tokens[: rng.randrange(4)])
                cache.commit(grown)
            except OutOfBlocks:
                pass
            if rng.random() < 0.02:
                cache.release_subtree(tokens[:2])
            while len(running) > rng.randrange(3):
                cache.release(running.pop(rng.randrange(len(running))))
        assert cache.stats().evicted_blocks > 0


@pytest.mark.parametrize("seed", range(4))
def test_random_sessions_are_legal_and_repeatable(seed):
    random_session(seed, first := [])
    random_session(seed, second := [])
    assert first == second


def test_worth_is_the_hazard_where_reuse_is_memoryless():
    hazards, rng, due = Hazards(), random.Random(0), {}
    for _ in range(3000):
        hazards.tick()
        for start in due.pop(hazards.now, ()):
            hazards.end_wait(kinds.TAIL, start, 64, hit=True)
        hazards.begin_wait(kinds.TAIL, 64)
        due.setdefault(hazards.now + 1 + int(rng.expovariate(1 / 50)), []).append(hazards.now)
    for age in (2, 20, 60):
        assert hazards.worth(kinds.TAIL, hazards.now - age)[0] == pytest.approx(1 / 50, rel=0.3)


def test_the_shadow_hits_what_lru_hits():
    cache, shadow, rng, last_uses = make("lru", num_blocks=40), ShadowLRU(40), random.Random(0), {}
    for now in range(300):
        name = rng.randrange(20)
        expected = name in last_uses and shadow.take(last_uses[name], 4)
        assert (serve(cache, text(name, 16)) > 0) == expected
        shadow.put(now, 4)
        last_uses[name] = now


def test_it_falls_back_to_lru_when_what_it_learned_misleads(monkeypatch):
    def hit_rate(policy):
        cache, rng = make(policy), random.Random(0)
        hits = [serve(cache, text(n // 10 + rng.randrange(8), 16)) for n in range(1500)]
        return np.mean(hits) / 15

    monkeypatch.setattr(Hazards, "worth", lambda self, kind, last_use: (1 / last_use, self.now))
    assert hit_rate("adaptive") > hit_rate("lru") - 0.03
    monkeypatch.setattr("kvstate.policies.adaptive.shadow._STRICTNESS", 0)
    assert hit_rate("adaptive") < hit_rate("lru") - 0.3


@pytest.mark.parametrize(
    ("name", "pool_tokens", "least_gain"),
    [
        ("agents", 100_000, 3),
        ("rag", 400_000, 3),
        ("recency", 400_000, -0.5),
        ("reversal", 1_000_000, -1),  # -2.4 if a surprise does not shorten the memory
    ],
)
def test_gain_over_lru(name, pool_tokens, least_gain):
    (lru, adaptive), _ = compare(workload(name, seed=1, seconds=400), pool_tokens)
    assert adaptive - lru >= least_gain


@pytest.mark.parametrize(
    ("name", "pool_tokens", "least"),
    [("conversation", 10**6, 10.8), ("conversation", 3 * 10**6, 19), ("synthetic", 3 * 10**6, 34)],
)
def test_hit_rate_on_the_mooncake_traces(name, pool_tokens, least):
    mooncake_trace(name)
    (_, adaptive), _ = compare(load(name, None), pool_tokens)
    assert adaptive >= least
