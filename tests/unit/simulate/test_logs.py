import gzip
import json
import random

import pytest

from kvstate import (
    AttentionGroup,
    CacheConfig,
    KVCacheManager,
    LogConfig,
    RecurrentGroup,
    ReuseScope,
)
from kvstate.log import LogReader
from kvstate.simulate.logs import traffic
from kvstate.stores import PrefixStore
from tests.unit.gpu.support import make_pool
from tests.unit.simulate.support import line, simulate, write_trace
from tests.unit.simulate.traffic import EVERYTHING, run_engine
from tests.unit.stores.support import PATIENT, PROMPT, publish

USUAL = {"beams", "scopes", "media", "priorities", "pins", "chunks"}
WINDOWS = [AttentionGroup(bytes_per_token=4), AttentionGroup(window=8, bytes_per_token=16)]
STATES = [WINDOWS[0], RecurrentGroup(shapes=[(16,)], dtypes="float32")]
CACHES = {
    "plain": {"num_blocks": 110},
    "adaptive": {"num_blocks": 80, "policy": "adaptive", "partial_reuse": False},
    "host": {"num_blocks": 80, "host_blocks": 40},
    "window": {"num_blocks": 110, "groups": [WINDOWS[0], AttentionGroup(window=8, num_blocks=70)]},
    "vllm": {"num_blocks": 220, "groups": WINDOWS, "partial_reuse": False, "whole_media": True}
    | {"stable_tables": True, "shared_blocks": True, "reserved_blocks": 1},
    "eagle": {"num_blocks": 110, "kv_lookahead": 1},
    "resized": {"memory_bytes": 6400, "max_memory_bytes": 12800, "groups": WINDOWS},
    "recurrent": {"memory_bytes": 6400, "groups": STATES},
}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "run.kvlog"


def record(log, name, features, steps=110, **changes):
    config = CacheConfig(tokens_per_block=4, verify=False, **CACHES[name] | changes)
    return run_engine(config, log, features - {"beams" * (name == "eagle")}, seed=1, steps=steps)


@pytest.mark.parametrize(("name", "redact"), [("plain", True), ("adaptive", False)])
def test_a_log_s_own_settings_give_its_hits(run_cli, log, name, redact):
    stats = record(LogConfig(log, redact=redact), name, USUAL)
    result = simulate(run_cli, log)
    assert result["evicted_blocks"] > 50
    assert (result["requests"], result["reused_tokens"]) == (stats.requests, stats.reused_tokens)
    assert result["hit_rate"] == result["logged_hit_rate"] == stats.hit_rate < result["ceiling"]


@pytest.mark.parametrize("name", CACHES)
def test_every_feature_together_stays_within_half_a_point(run_cli, log, name):
    stats = record(log, name, EVERYTHING - {"drafts" * (name == "recurrent")})
    result = simulate(run_cli, log, "--no-verify")
    assert result["prompt_tokens"] == stats.prompt_tokens
    assert result["hit_rate"] == pytest.approx(stats.hit_rate, abs=0.005)


@pytest.mark.parametrize("name", ["recurrent", "resized"])
def test_a_hybrid_cache_is_given_the_boundaries_that_the_engine_named(run_cli, log, name):
    features = {"boundaries", "scopes"}
    stats = record(LogConfig(log, redact=True), name, features, policy="adaptive")
    assert simulate(run_cli, log, "--no-verify")["reused_tokens"] == stats.reused_tokens


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        (("--pool-tokens", "2x"), {"num_blocks": 220}),
        (("--host-tokens", 200), {"host_blocks": 50}),
        (("--policy", "adaptive"), {"policy": "adaptive"}),
        (("--no-partial-reuse",), {"partial_reuse": False}),
    ],
)
def test_a_what_if_is_what_the_engine_would_have_got(run_cli, log, tmp_path, flags, changes):
    features = {"beams", "scopes", "media", "priorities"}
    before = record(log, "plain", features)
    after = record(tmp_path / "other", "plain", features, **changes)
    assert (before.prompt_tokens, before.reused_tokens) != (0, after.reused_tokens)
    assert simulate(run_cli, log, "--no-verify", *flags)["reused_tokens"] == after.reused_tokens


@pytest.mark.parametrize(("name", "flag"), [("vllm", "--pool-tokens"), ("recurrent", "--memory")])
def test_a_pool_too_small_for_those_who_ran_says_so(run_cli, log, name, flag):
    record(log, name, EVERYTHING, steps=50)
    status, out, err = run_cli("simulate", log, flag, "0.15x,4x", "--tokens-per-block", 8, "--json")
    small, large = json.loads(out)["runs"]
    assert (status, small["tokens_per_block"]) == (0, 8)
    assert small["crowded_out"] > large["crowded_out"] == 0
    assert small["requests"] == large["requests"]
    assert small["hit_rate"] < large["hit_rate"]
    assert "full of running ones" in err


def test_quotas_are_followed_and_a_queue_can_be_added(run_cli, log):
    config = CacheConfig(num_blocks=8, tokens_per_block=4)
    with KVCacheManager(config, log=log) as cache:
        cache.set_quota("a", floor_tokens=12)
        for first in (1, 2, 3, 4, 2, 1):
            sequence = cache.admit([first] * 9, ReuseScope(salt="a" if first == 1 else "b"))
            cache.commit(sequence)
            cache.release(sequence)
    plain = simulate(run_cli, log)
    assert plain["hit_rate"] == plain["logged_hit_rate"] == 8 / 54
    assert simulate(run_cli, log, "--lookahead", 3)["reused_tokens"] == 16
    assert "quotas and resizes that a pool of 8" in run_cli("simulate", log, "--pool-tokens", 8)[2]


@pytest.mark.parametrize("host_blocks", [0, 4])
def test_requests_wait_as_they_did(run_cli, log, host_blocks):
    pick, queue = random.Random(0), []
    config = CacheConfig(num_blocks=12, host_blocks=host_blocks, tokens_per_block=4)
    with KVCacheManager(config, log=LogConfig(log, redact=True)) as cache:
        for _ in range(60):
            for _ in range(pick.randint(0, 2) or not queue):
                rank = pick.randint(-1, 1)
                queue.append((rank, cache.expect([pick.randrange(14)] * 9, rank=rank)))
            queue.sort(key=lambda pair: pair[0])
            cache.commit(sequence := cache.admit(queue.pop(0)[1]))
            cache.release(sequence)
        while queue:
            cache.release(cache.admit(queue.pop(0)[1]))
    own, unaware = simulate(run_cli, log), simulate(run_cli, log, "--lookahead", 0)
    assert own["hit_rate"] == own["logged_hit_rate"] > unaware["hit_rate"]


def test_a_store_s_loads_are_followed_with_a_warning(run_cli, log, tmp_path):
    publish(tmp_path, PROMPT)
    config = CacheConfig(num_blocks=8, tokens_per_block=4)
    with KVCacheManager(config, make_pool(config), log) as cache:
        PrefixStore(cache, tmp_path, model="m@1", deadline=PATIENT).prefetch(PROMPT).finish()
        cache.admit(PROMPT)
    _, out, err = run_cli("simulate", log, "--json")
    assert json.loads(out)["hit_rate"] == json.loads(out)["logged_hit_rate"] > 0
    assert "had a store" in err


def test_a_capped_log_begins_with_what_was_cached(run_cli, tmp_path):
    with KVCacheManager(CacheConfig(num_blocks=6), log=LogConfig(tmp_path, max_bytes=16384)) as c:
        for number in range(300):
            c.commit(sequence := c.admit([1] * 32 + [2 + number] * 16))
            c.release(sequence)
            c.flush()
    assert LogReader(tmp_path).first_event > 0
    status, out, err = run_cli("simulate", tmp_path, "--json")
    assert json.loads(out)["hit_rate"] == json.loads(out)["logged_hit_rate"] == 32 / 48
    assert (status, "the log lacks" in err) == (0, True)


def test_tokens_that_are_named_too_late_are_reported(run_cli, log, monkeypatch):
    record(log, "plain", {"late commits"}, steps=30)
    assert run_cli("simulate", log)[2] == ""
    monkeypatch.setattr(traffic, "_LAG_STEPS", 0)
    monkeypatch.setattr("kvstate.simulate.logs.sweep._BATCH", 1)
    assert "too late" in run_cli("simulate", log)[2]


def test_the_log_of_a_timed_run_plays_again(run_cli, log, tmp_path):
    lines = [line(40 + n, [n % 3, n % 7, n], 30 * n, 40) for n in range(8)]
    flags = ("--timed", "--tokens-per-id", 16, "--pool-tokens", 208, "--log", log)
    first = simulate(run_cli, write_trace(tmp_path / "trace", lines), *flags)
    again = simulate(run_cli, log)
    assert first["preemptions"] > 0
    assert (again["requests"], again["hit_rate"]) == (8, first["hit_rate"])
    assert run_cli("simulate", log)[1].splitlines()[-1].startswith("the log")


def test_what_a_log_cannot_do_is_refused(run_cli, log, tmp_path):
    KVCacheManager(CacheConfig(num_blocks=4), log=log).close()
    (tmp_path / "packed").write_bytes(gzip.compress(log.read_bytes()))
    for arguments, cause in [
        ((log,), "has no requests"),
        ((log, "--timed"), "--timed is for traces"),
        ((log, "--memory", "1GiB"), "--memory needs --model"),
        ((log, "--log", log), "would overwrite"),
        ((tmp_path / "packed",), "compressed or piped log"),
        (("--pool-tokens", "2x"), "multiplies the size in a log"),
    ]:
        status, _, err = run_cli("simulate", *arguments)
        assert (status, cause in err) == (2, True), err
