"""The plug-in's waiting queue and quotas, in vLLM's real scheduler."""

import pytest

from kvstate import ConfigError
from tests.vllm.scheduling import STOCK, make_config
from tests.vllm.test_scheduler_steps import both_schedulers, engine_of, hit_of, text


@both_schedulers
@pytest.mark.parametrize(("options", "hit"), [((), 96), (STOCK, 0)], ids=["kvstate", "stock"])
def test_a_request_at_the_back_of_the_queue_keeps_its_hit(is_async, options, hit):
    config = make_config(async_scheduling=is_async, max_num_seqs=1)
    engine = engine_of(config, options, num_blocks=24)
    hit_of(engine, text(96))
    for seed in range(1, 8):
        engine.add(f"ahead {seed}", text(150, seed))
    assert hit_of(engine, [*text(96), 5]) == hit


def test_requests_wait_in_the_cache_only_while_they_wait_in_vllm():
    engine = engine_of(num_blocks=9)
    cache, seen = engine.scheduler.kv_cache_manager.cache, set()
    for seed in range(2):
        engine.add(f"request {seed}", text(48, seed), max_tokens=40)
    assert cache.stats().waiting_requests == 2
    while engine.scheduler.has_unfinished_requests():
        engine.step()
        seen.add((cache.stats().waiting_requests, len(engine.scheduler.waiting)))
    assert seen == {(0, 0), (1, 1)}  # one was preempted


def test_a_floor_keeps_a_tenants_prompt_through_a_flood():
    engine = engine_of(options={"quotas": {"quiet": {"floor_tokens": 96}}}, num_blocks=24)
    for salt in ("quiet", "other"):
        hit_of(engine, text(96), cache_salt=salt)
    for seed in range(1, 8):
        hit_of(engine, text(150, seed))
    hits = [hit_of(engine, [*text(96), 5], cache_salt=salt) for salt in ("quiet", "other")]
    assert hits == [96, 0]


@both_schedulers
def test_a_limit_holds_back_only_its_own_tenant(is_async):
    quotas = [{"salt": "batch", "max_held_tokens": 100}]
    engine = engine_of(make_config(async_scheduling=is_async), {"quotas": quotas})
    engine.add("first", text(60), cache_salt="batch", max_tokens=4)
    engine.add("second", text(60, 1), cache_salt="batch", max_tokens=500)
    engine.add("too long", text(100, 2), cache_salt="batch")
    engine.add("stranger", text(200, 3), max_tokens=4)
    engine.step()
    assert [request.request_id for request in engine.scheduler.running] == ["first", "stranger"]
    engine.run()
    assert [len(engine.outputs[name]) for name in ("first", "second", "stranger")] == [4, 40, 4]
    assert list(engine.errors) == ["too long"]


def test_a_tenants_short_requests_do_not_overtake_one_that_waits_for_its_limit():
    engine = engine_of(options={"quotas": {"batch": {"max_held_tokens": 100}}})
    for name, length in (("first", 30), ("long", 90), ("short", 20)):
        engine.add(name, text(length, length), cache_salt="batch", max_tokens=4)
    engine.step()
    assert [request.request_id for request in engine.scheduler.running] == ["first"]
    engine.run()
    assert list(map(len, engine.outputs.values())) == [4, 4, 4]


def test_a_client_may_send_any_priority():
    engine = engine_of(make_config(policy="priority"))
    engine.add("request", text(30), priority=-(1 << 63), max_tokens=4)
    engine.run()
    assert len(engine.outputs["request"]) == 4


@pytest.mark.parametrize(
    ("quotas", "cause"),
    [
        ({"s3cret": {"floor_tokens": 10**6}}, "quota 0 cannot be set: .* does not fit"),
        ({"s3cret": {"floor": 1}}, "floor: Extra inputs"),
        ({"s3cret": 5}, "an object"),
        ([{"salt": "s3cret"}] * 2, "two quotas have the same salt"),
    ],
)
def test_a_bad_quota_stops_the_server_and_shows_no_salt(quotas, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        engine_of(options={"quotas": quotas})
    assert "s3cret" not in str(refusal.value)
