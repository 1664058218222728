"""What the plug-in hits, and must not hit, in vLLM's real scheduler with a stand-in worker."""

import random

import pytest
import torch
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from tests.vllm.scheduling import IS_0_33, STOCK, layers, make_config, make_scheduler
from tests.vllm.standin import Engine, Offer, WrongKV, connect

both_schedulers = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def text(length, seed=0):
    return random.Random(seed).choices(range(10, 1000), k=length)


def engine_of(config=None, options=(), *, windows=(None,), size=16, num_blocks=64, eagle=False):
    scheduler = make_scheduler(
        config or make_config(),
        STOCK if options is STOCK else dict(options),
        num_blocks=num_blocks,
        block_size=size,
        groups=[layers(size, window) for window in windows],
    )
    return Engine(scheduler, windows, eagle=eagle)


def hit_of(engine, tokens, **options):
    name = f"request {len(engine.requests)}"
    engine.add(name, tokens, **options)
    engine.run()
    return engine.hits[name]


def preempt_a_scheduled_chunk(options):
    """The long request is given a chunk, and loses its blocks later in the same step."""
    config = make_config(
        policy="priority",
        max_model_len=384,
        max_num_batched_tokens=128,
        long_prefill_token_threshold=64,
    )
    engine = engine_of(config, options, num_blocks=30)
    for length in (144, 176):
        engine.add(f"low {length}", text(352, length), max_tokens=4, priority=5)
        engine.step()
        engine.add(f"high {length}", text(length, -length - 1), max_tokens=4, priority=0)
        engine.run()
    return engine


def test_a_chunk_that_is_preempted_before_it_runs_is_never_hit():
    engine = preempt_a_scheduled_chunk({})
    assert engine.seen["resumed"] > 0
    assert [len(answer) for answer in engine.outputs.values()] == [4] * 4


def test_the_stand_in_catches_vllms_own_manager_hitting_that_chunk():
    with pytest.raises(WrongKV, match="of 'low"):
        preempt_a_scheduled_chunk(STOCK)


@both_schedulers
def test_requests_in_one_step_compute_their_shared_prefix_once(is_async):
    config = make_config(async_scheduling=is_async, max_num_batched_tokens=4096)
    engine = engine_of(config, num_blocks=200)
    for number in range(8):
        engine.add(str(number), text(2000) + text(8, number + 1), max_tokens=2)
    plan = engine.scheduler.schedule()
    assert plan.total_num_scheduled_tokens == 2064
    assert engine.scheduler.get_kv_cache_usage() == pytest.approx(133 / 199)


@both_schedulers
@pytest.mark.parametrize("windows", [(None,), (None, 20)])
@pytest.mark.parametrize("drafter", [None, "ngram"])
def test_a_second_turn_reuses_the_prompt_and_the_answer_to_the_token(is_async, windows, drafter):
    engine = engine_of(make_config(async_scheduling=is_async, drafter=drafter), windows=windows)
    engine.add("first", text(37), max_tokens=30)
    engine.run()
    turn = text(37) + engine.outputs["first"] + text(5, 1)
    # Whether the last token has been computed depends on the drafts.
    assert hit_of(engine, turn) in ((66, 67) if drafter and is_async else (66,))
    stats = [step.prefix_cache_stats for step in engine.stats]
    assert sum(step.queries for step in stats) == 37 + 72
    assert sum(step.hits for step in stats) == engine.hits["request 1"]


@pytest.mark.parametrize(
    ("drafter", "options", "hit"),
    [(None, {}, 40), ("eagle", {}, 39), (None, {"partial_reuse": False}, 32)],
)
def test_where_a_hit_ends(drafter, options, hit):
    engine = engine_of(make_config(drafter=drafter), options, eagle=drafter == "eagle")
    hit_of(engine, text(50))
    assert hit_of(engine, text(40) + text(10, 1)) == hit


def test_a_drafters_row_before_an_image_depends_on_the_image():
    engine = engine_of(make_config(drafter="eagle"), size=4, eagle=True)
    hit_of(engine, text(30), images=[(8, 20, "cat")])
    assert hit_of(engine, text(30), images=[(8, 20, "dog")]) <= 7


def test_a_hit_does_not_end_inside_an_image_that_attends_to_itself():
    config = make_config()
    config.model_config.is_mm_prefix_lm = True
    engine = engine_of(config, size=4)
    hit_of(engine, text(30), images=[(8, 20, "cat")])
    assert hit_of(engine, text(20), images=[(8, 20, "cat")]) == 8
    assert hit_of(engine, text(21), images=[(8, 20, "cat")]) == 20


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"cache_salt": "a"}, {"cache_salt": "b"}),
        ({"cache_salt": "a" * 2000}, {"cache_salt": "a" * 2001}),
        ({"cache_salt": "é" * 1024}, {}),
        ({"lora_request": LoRARequest("a", 1, "/a")}, {"lora_request": LoRARequest("b", 2, "/a")}),
        ({"lora_request": LoRARequest("a", 1, "/a")}, {"lora_request": LoRARequest("a", 1, "/b")}),
        ({"images": [(0, 9, "ab")]}, {"images": [(0, 9, "AB")]}),
        ({"images": [(0, 9, "")]}, {"images": [(0, 9, "x" * 5000)]}),
        ({"images": [(0, 9, "a"), (4, 12, "b")]}, {"images": [(0, 9, "a"), (4, 12, "c")]}),
    ],
)
def test_equal_tokens_are_shared_only_if_all_else_is_equal(first, second):
    engine = engine_of()
    hits = [hit_of(engine, text(40), **fields) for fields in (first, second, first, second)]
    assert hits == [0, 0, 39, 39]


def test_prompt_embeddings_are_shared_by_the_block():
    engine = engine_of()
    first = torch.rand(40, 4, dtype=torch.bfloat16)
    second = torch.cat([first[:20], first[20:] + 1])
    hits = [hit_of(engine, [0] * 40, prompt_embeds=rows) for rows in (first, second, first)]
    assert hits == [0, 16, 32]
    assert hit_of(engine, [0] * 40) == 0


def test_prompt_logprobs_compute_the_whole_prompt_and_cache_it():
    engine = engine_of()
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=1)
    hits = [hit_of(engine, text(40), sampling=sampling) for sampling in (scoring, None, scoring)]
    assert hits == [0, 39, 0]


def test_nothing_is_cached_if_prefix_caching_is_off():
    engine = engine_of(make_config(caching=False))
    assert [hit_of(engine, text(40)) for _ in range(2)] == [0, 0]
    assert engine.scheduler.kv_cache_manager.cache.num_cached_blocks == 0


def test_a_window_lets_a_prompt_run_that_is_longer_than_the_pool():
    engine = engine_of(make_config(max_num_batched_tokens=32), windows=(32,), num_blocks=6)
    engine.add("long", text(500), max_tokens=50)
    engine.run()
    assert len(engine.outputs["long"]) == 50
    assert engine.requests["long"].num_preemptions == 0


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_windows_are_kept_only_where_chats_resume_so_more_chats_fit(policy):
    def hits(options):
        """Six chats take 240 blocks with every window block, and under 150 with the last ones."""
        config = make_config(max_num_batched_tokens=64)
        engine = engine_of(config, options, windows=(None, 32), num_blocks=180)
        turns = [text(320, chat) + text(20 * turn) for turn in range(2) for chat in range(6)]
        return [hit_of(engine, tokens) for tokens in turns][6:]

    assert hits({"policy": policy}) == [320] * 6
    assert sum(hits(STOCK)) < 320 * 3


def test_a_load_may_be_longer_than_the_pool_of_a_window():
    config = connect(make_config(max_num_batched_tokens=32))
    engine = engine_of(config, windows=(32,), num_blocks=8)
    hit_of(engine, text(20))
    engine.scheduler.connector.offers["request 1"] = Offer(320)
    assert hit_of(engine, text(700)) == 320


def test_a_watermark_keeps_blocks_from_new_requests():
    running = {}
    for watermark in (0.0, 0.25):
        engine = engine_of(make_config(watermark=watermark), num_blocks=17)
        for number in range(4):
            engine.add(str(number), text(60, number), max_tokens=2)
        running[watermark] = len(engine.scheduler.schedule().num_scheduled_tokens)
    assert running == {0.0: 4, 0.25: 3}


def test_a_reset_is_refused_while_requests_run_unless_it_may_preempt_them():
    engine = engine_of()
    engine.add("first", text(40), max_tokens=5)
    engine.step()
    assert not engine.scheduler.reset_prefix_cache()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.run()
    assert engine.seen["resumed"] == 0
    assert any(step.prefix_cache_stats.reset for step in engine.stats)


def test_no_copy_overwrites_the_source_of_another_in_its_step():
    """A source of the lowest priority is the first to be evicted."""
    engine = engine_of(size=4, num_blocks=5)
    for seed, priority in enumerate((0, 50, 50)):
        sampling = SamplingParams(max_tokens=1, extra_args={"kvstate_priority": priority})
        hit_of(engine, text(4, seed), sampling=sampling)
    for seed in (0, 1):
        engine.add(str(seed), [*text(2, seed), 1])
    engine.run()
    assert (engine.hits["0"], engine.hits["1"], engine.seen["copied"]) == (2, 2, 2)
    assert engine.scheduler.kv_cache_manager.cache.stats().requests == 5  # though one came twice


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("on_failure", "hit"), [("recompute", 64), ("fail", 0)])
def test_a_failed_load_is_not_cached(is_async, on_failure, hit):
    engine = engine_of(connect(make_config(), on_failure=on_failure))
    engine.scheduler.connector.offers["loaded"] = Offer(64, is_async, fails_at=20)
    engine.add("loaded", text(70))
    engine.add("beside it", text(20))
    engine.run()
    assert engine.hits["beside it"] == 0
    failed = engine.requests["loaded"].status == RequestStatus.FINISHED_ERROR
    assert failed == (on_failure == "fail")
    assert hit_of(engine, text(70)) == max(hit, 16)


@both_schedulers
@pytest.mark.parametrize("loads_async", [False, True])
@pytest.mark.parametrize("window", [None, 20])
def test_a_request_recovers_from_a_failed_load(is_async, loads_async, window):
    answers = []
    for offer in (Offer(0), Offer(96, loads_async, fails_at=70)):
        engine = engine_of(connect(make_config(async_scheduling=is_async)), windows=(window,))
        engine.scheduler.connector.offers["one"] = offer
        engine.add("one", text(100), max_tokens=8)
        engine.run()
        answers.append(engine.outputs["one"])
    assert engine.seen["failed"] == 1
    assert answers[0] == answers[1]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("windows", [(None,), (None, 20)])
def test_a_load_continues_a_hit_and_is_then_cached(is_async, windows):
    engine = engine_of(connect(make_config()), windows=windows)
    hit_of(engine, text(20))
    engine.scheduler.connector.offers["request 1"] = Offer(96, is_async, sends=True)
    assert [hit_of(engine, text(100)) for _ in range(2)] == [96, 96]
    assert (engine.seen["loaded"], engine.seen["sent"]) == (1, 1)


@pytest.mark.skipif(IS_0_33, reason="vLLM 0.35 added it")
def test_cache_aware_ordering_sees_what_is_cached():
    engine = engine_of()
    hit_of(engine, text(40))
    engine.add("cold", text(40, 1))
    engine.add("refused", [-1])
    engine.add("warm", text(40))
    engine.scheduler.cache_aware_window, engine.scheduler.cache_aware_threshold = 4, 0.0
    assert list(engine.scheduler.schedule().num_scheduled_tokens) == ["warm", "cold"]
