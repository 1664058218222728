"""`set_quota`: floors that lapse, and limits."""

import pickle

import pytest

from kvstate import (
    AttentionGroup,
    Budget,
    CacheConfig,
    InvalidArgument,
    InvariantViolation,
    KVCacheManager,
    LogConfig,
    OutOfBlocks,
    QuotaExceeded,
    ReuseScope,
    replay,
)
from kvstate.model import Evicted, ModelState, Quota, QuotaSet, Tier, fold
from tests.helpers import Clock, keep, make_cache, record, run, span, start
from tests.unit.manager.test_queue import POLICIES, STATE, A, B, C, flood, prefill

SALT = "s3cret"
QUIET, OTHER = ReuseScope(salt=SALT), ReuseScope(salt="other")


def kept(cache, *prompts, scope=QUIET):
    return [cache.match(prompt, scope) for prompt in prompts]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_flood_takes_a_tenant_down_to_its_floor_and_no_further(policy, is_set_first):
    cache = make_cache(10, **policy)
    if is_set_first:
        cache.set_quota(SALT, floor_tokens=12)
    for prompt in (A, B, C):
        run(cache, prompt[:8], QUIET)
    cache.set_quota(SALT, floor_tokens=12)
    flood(cache)
    assert kept(cache, A, B, C) == [0, 4, 8]
    run(cache, A[:8], QUIET)
    flood(cache)
    assert kept(cache, A, B, C) == [8, 0, 4]
    cache.close()


def test_a_floor_covers_all_of_a_salts_adapters_and_requests_without_a_salt_can_have_one():
    cache, tuned = make_cache(10), ReuseScope("adapter", SALT)
    cache.set_quota(SALT, floor_tokens=12)
    cache.set_quota(None, floor_tokens=8)
    for scope in (QUIET, tuned, None):
        run(cache, A[:8], scope)
    for index in range(9):
        run(cache, [index] * 8, OTHER)
    assert [cache.match(A, scope) for scope in (QUIET, tuned, None)] == [4, 8, 8]


def test_a_block_lapses_once_it_has_been_idle_too_long():
    cache = make_cache(clock=(clock := Clock()))
    cache.set_quota(SALT, floor_tokens=16, lapse_after=10)
    run(cache, A[:8], QUIET)
    clock.now = 5
    run(cache, B[:8], QUIET)
    for clock.now, left in ((9.9, [8, 8]), (10, [0, 8]), (15, [0, 0])):
        flood(cache)
        assert kept(cache, A, B) == left


@pytest.mark.parametrize(("quota", "left"), [({}, 0), ({"floor_tokens": 4}, 4)])
def test_a_new_quota_takes_the_place_of_the_old(quota, left):
    cache = make_cache()
    cache.set_quota(SALT, floor_tokens=8, max_held_tokens=8, lapse_after=None)
    run(cache, A[:8], QUIET)
    flood(cache)
    cache.set_quota(SALT, **quota)
    flood(cache)
    assert (kept(cache, A), cache.can_admit(A, QUIET)) == ([left], True)
    assert len(cache.stats().tenants) == len(cache.snapshot().quotas) == len(quota)


def test_a_floor_counts_for_more_than_a_priority_or_a_place_in_the_queue():
    cache = make_cache(6)
    cache.set_quota(SALT, floor_tokens=8)
    run(cache, A[:8], QUIET, retention=keep(0))
    run(cache, B[:8], retention=keep(100))
    run(cache, C[:8])
    waiting = cache.expect(C)
    start(cache, span(1, 16))
    assert (kept(cache, A), cache.match(B), waiting.num_tokens) == ([8], 0, 0)


def test_a_floor_refuses_nothing_and_the_tenant_that_asks_pays_first():
    cache = make_cache()
    for scope in (QUIET, OTHER):
        cache.set_quota(scope.salt, floor_tokens=16)
        run(cache, A[:8], scope)
        run(cache, B[:8], scope)
    waiting = cache.expect(A, OTHER)
    start(cache, C[:8], OTHER)
    assert kept(cache, A, B) + kept(cache, A, B, scope=OTHER) == [8, 8, 8, 0]
    assert cache.available_tokens() == 24
    start(cache, span(1, 24))
    assert (kept(cache, A, B), waiting.num_tokens) == ([0, 0], 0)


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
@pytest.mark.parametrize("size", [{"memory_bytes": 64 * 48}, {"num_blocks": 16}])
def test_a_floor_keeps_the_windows_and_states_that_its_hits_need(policy, size):
    groups = [AttentionGroup(bytes_per_token=16), AttentionGroup(bytes_per_token=16, window=5)]
    config = CacheConfig(tokens_per_block=4, groups=[*groups, STATE], policy=policy, **size)
    cache = KVCacheManager(config)
    cache.set_quota(SALT, floor_tokens=24)
    prefill(cache, span(1, 21), scope=QUIET)
    for index in range(1, 60):
        prefill(cache, span(100 * index, 100 * index + 10))
    assert kept(cache, span(1, 22)) == [21]


def test_a_floor_keeps_blocks_on_the_device():
    cache = make_cache(host_blocks=4)
    cache.set_quota(SALT, floor_tokens=4)
    run(cache, A[:8], QUIET)
    flood(cache, 4)
    found = cache.lookup(A, QUIET)
    assert (found.num_tokens, found.num_host_tokens) == (8, 4)


@pytest.mark.parametrize(("scope", "left"), [(QUIET, 0), (None, 8)])
def test_floors_that_fill_the_device_let_only_their_own_tenants_bring_blocks_back(scope, left):
    cache = make_cache(8, host_blocks=16)
    run(cache, A[:8], scope)
    for each in (QUIET, OTHER):
        cache.set_quota(each.salt, floor_tokens=16)
        run(cache, span(1, 16), each)
    waiting = cache.expect(A, scope)
    assert (waiting.num_tokens, waiting.num_host_tokens) == (8, left)
    assert cache.lookup(span(1, 17), OTHER).num_host_tokens == 0


@pytest.mark.parametrize(
    ("config", "room"),
    [
        ({"num_blocks": 9, "reserved_blocks": 1}, 32),
        ({"num_blocks": 8, "shared_blocks": True, "groups": [{}, {}, {"window": 4}]}, 16),
        ({"memory_bytes": 64 * 8, "groups": [{"bytes_per_token": 16}, STATE]}, 32),
    ],
)
def test_floors_that_do_not_fit_are_refused(config, room):
    cache = KVCacheManager(CacheConfig(tokens_per_block=4, **config))
    cache.set_quota("other", floor_tokens=5)
    cache.set_quota(SALT, floor_tokens=room - 5)
    before = cache.snapshot()
    with pytest.raises(InvalidArgument, match=f"holds {room}, .* leave {room - 5};") as refusal:
        cache.set_quota(SALT, floor_tokens=room - 4)
    assert (cache.snapshot(), SALT in str(refusal.value)) == (before, False)


def test_an_arena_may_shrink_below_its_floors():
    groups = [AttentionGroup(bytes_per_token=16)]
    cache = KVCacheManager(CacheConfig(memory_bytes=64 * 8, tokens_per_block=4, groups=groups))
    cache.set_quota(SALT, floor_tokens=32)
    run(cache, span(1, 24), QUIET)
    run(cache, A[:8])
    cache.resize(64 * 4)
    assert (kept(cache, span(1, 24)), cache.match(A)) == ([16], 0)
    cache.set_quota(SALT, floor_tokens=24)


def test_a_limit_refuses_only_its_own_tenant_and_changes_nothing():
    cache = make_cache(16)
    cache.set_quota(SALT, max_held_tokens=16, label="quiet")
    run(cache, C, QUIET)
    first, second = start(cache, A[:8], QUIET), start(cache, [*A[:8], *B[:8]], QUIET)
    stranger, before = start(cache, B[:8]), cache.snapshot()
    assert (cache.can_admit([1], QUIET), cache.can_append([stranger, first])) == (False, False)
    for call in (
        lambda: cache.admit([1], QUIET),
        lambda: cache.append([stranger, first], [1, 1]),
        lambda: cache.extend(second, [1]),
        lambda: cache.pin(C[:4], QUIET),
    ):
        with pytest.raises(QuotaExceeded, match=r"'quiet' needs .* 4 .* the 16 that") as error:
            call()
    assert (cache.snapshot(), stranger.num_tokens, error.value.salt) == (before, 8, SALT)
    assert not isinstance(error.value, OutOfBlocks)
    assert SALT not in repr(error.value) + str(pickle.loads(pickle.dumps(error.value)))
    cache.append([stranger], [1])
    cache.release(second)
    cache.append([first], [1])
    assert (cache.stats().tenants[SALT].refusals, cache.stats().refusals) == (4, 0)


def test_a_prompt_over_the_limit_is_refused_before_its_first_chunk():
    cache = make_cache()
    cache.set_quota(SALT, max_held_tokens=8)
    with pytest.raises(QuotaExceeded, match="shorten the request"):
        cache.admit(A, QUIET, chunk_tokens=4)


def test_a_reservation_counts_in_full_at_once_and_is_kept_even_if_the_limit_falls():
    cache = make_cache(16)
    cache.set_quota(SALT, max_held_tokens=16)
    sequence = start(cache, A[:4], QUIET, reserve=Budget(8))
    assert (cache.can_admit(B[:4], QUIET), cache.can_admit(B[:5], QUIET)) == (True, False)
    cache.set_quota(SALT, max_held_tokens=0)
    cache.extend(sequence, span(1, 8))
    assert not cache.can_append([sequence])


def test_stats_report_each_tenant_and_print_no_salt():
    cache = make_cache()
    cache.set_quota(SALT, floor_tokens=4, label="quiet")
    run(cache, A, QUIET)
    flood(cache)
    start(cache, [*A[:4], 1], QUIET)
    told = cache.stats().tenants[SALT]
    assert (told.label, told.requests, told.hit_rate) == ("quiet", 2, 4 / 14)
    assert (told.cached_tokens, told.held_tokens, told.evicted_blocks) == (8, 8, 2)
    assert SALT not in repr(cache.stats())


@pytest.mark.parametrize("redact", [False, True])
def test_a_replay_knows_the_quotas_and_a_redacted_log_no_salt(tmp_path, redact):
    config = CacheConfig(num_blocks=8, tokens_per_block=4)
    log = LogConfig(path=tmp_path / "run.kvlog", redact=redact)
    with KVCacheManager(config, log=log) as cache:
        cache.set_quota(SALT, 8, 12, label="quiet")
        run(cache, A, QUIET)
        flood(cache)
        last = cache.snapshot().last_event
    then = replay(log.path, until=last)
    (quota,) = then.snapshot().quotas
    assert (quota.salt == SALT, quota.floor_tokens, quota.label) == (not redact, 8, "quiet")
    scope = ReuseScope(salt=quota.salt)
    assert [then.can_admit([1] * length, scope) for length in (12, 13)] == [True, False]


def test_the_model_checks_each_eviction_against_the_floors():
    cache = make_cache()
    cache.set_quota(SALT, floor_tokens=4, lapse_after=10)
    model, events = ModelState.restore(cache.snapshot()), record(cache)
    own, others = run(cache, A[:8], QUIET), run(cache, B[:4])
    for event in events:
        fold(model, event)

    def is_legal(*steps, time=0.0):
        state = model.copy()
        try:
            for blocks in steps:
                number = state.last_event + 1
                fold(state, Evicted(number, time, None, None, "pressure", 0, Tier.DEVICE, blocks))
        except InvariantViolation as violation:
            return violation.rule != "floors-hold"
        return True

    assert (is_legal(own[1:]), is_legal(own), is_legal(own[1:], own[:1])) == (True, False, False)
    assert (is_legal(own, time=9.9), is_legal(own, time=10)) == (False, True)
    assert is_legal(others, own[1:], own[:1])
    too_high = QuotaSet(
        model.last_event + 1, 0, None, None, "quota", 0, Tier.DEVICE, Quota("b", 29)
    )
    with pytest.raises(InvariantViolation, match="do not fit"):
        fold(model, too_high)


@pytest.mark.parametrize("change", ["release", "rise", "lower floor"])
def test_the_model_looks_anew_for_what_could_go_instead(change):
    """It spares itself a pass over the pool while the last one found nothing."""
    cache = make_cache(9)
    cache.set_quota(SALT, floor_tokens=12, lapse_after=None)
    cache.set_quota("other", floor_tokens=4, lapse_after=None)
    own, _ = run(cache, span(1, 12), QUIET), run(cache, B[:4], OTHER)
    running, pending = start(cache, C[:4]), cache.admit(A[:4], OTHER)
    start(cache, span(50, 65))
    if change == "release":
        cache.release(running)
    elif change == "rise":
        cache.commit(pending)
    else:
        cache.set_quota("other")
    assert cache.match(span(1, 13), QUIET) == 8
    model = cache._journal.model
    with pytest.raises(InvariantViolation, match="a floor covers it"):
        fold(model, Evicted(model.last_event + 1, 0, None, None, "pressure", 0, 0, own[1:2]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"salt": ""}, "salt must be a string of 1 to 1024 characters, not 0"),
        ({"salt": QUIET}, "salt must be a string .*, not ReuseScope"),
        ({"salt": SALT.encode()}, "salt must be a string .*, not bytes"),
        ({"salt": SALT * 200}, "salt must be a string .*, not 1,200"),
        ({"salt": SALT + "\ud800"}, "salt is not valid Unicode: see character 6"),
        ({"floor_tokens": -1}, "floor_tokens must be an integer"),
        ({"max_held_tokens": 1.5}, "max_held_tokens must be an integer"),
        ({"lapse_after": float("nan")}, "lapse_after must be seconds"),
        ({"label": "taken"}, "another tenant has the label 'taken'"),
    ],
)
def test_mistakes_are_refused(arguments, cause):
    cache = make_cache()
    cache.set_quota("other", label="taken")
    with pytest.raises(InvalidArgument, match=cause) as refusal:
        cache.set_quota(**{"salt": SALT, **arguments})
    assert SALT not in str(refusal.value)


@pytest.mark.parametrize("is_set_first", [True, False])
@pytest.mark.parametrize("branch", ["fork", "hold"])
def test_what_descends_from_a_dummy_belongs_to_no_tenant(branch, is_set_first):
    cache = make_cache(10)
    if is_set_first:
        cache.set_quota(None, max_held_tokens=4)
    (dummy,) = cache.add_dummy_sequences([8])
    child = getattr(cache, branch)(dummy)
    cache.set_quota(None, max_held_tokens=4)
    cache.release(dummy)
    if branch == "fork":
        cache.extend(child, span(0, 8))
    assert cache.stats().tenants[None].held_tokens == 0
    (cache.release if branch == "fork" else cache.release_hold)(child)
    assert cache.can_admit(span(1, 4))
    assert not cache.can_admit(span(1, 5))
    assert cache.stats().tenants[None].held_tokens == 0
