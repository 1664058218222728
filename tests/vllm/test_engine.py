"""vLLM's real engine on kvstate, judged by a plain forward pass and by vLLM's own manager."""

import random
from functools import partial

import pytest
import vllm

from kvstate.log import verify_log
from tests.vllm.engine import STOCK, run_engines
from tests.vllm.models import WORDS
from tests.vllm.traffic import send_traffic

SYNC, ASYNC = {"async_scheduling": False}, {"async_scheduling": True}
PRIORITY = {"scheduling_policy": "priority", "long_prefill_token_threshold": 48}
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
GUESSES = {"method": "custom_class", "model": "tests.vllm.engine.GuessingDrafter"}
EAGLE = {"method": "eagle", "model": "eagle"}
SLOW = pytest.mark.slow

# So few that requests are preempted. Each of Gemma's three groups of layers needs its own.
NUM_BLOCKS = {"llama": 36, "gemma": 70, "gemma-vision": 70}
MODES = [
    pytest.param("llama", ASYNC, None, id="llama-async"),
    pytest.param("llama", SYNC, None, id="llama-sync", marks=SLOW),
    pytest.param("llama", SYNC | PRIORITY, None, id="llama-priority", marks=SLOW),
    pytest.param("llama", ASYNC | PRIORITY, None, id="llama-async-priority", marks=SLOW),
    pytest.param("llama", SYNC, GUESSES, id="llama-drafts", marks=SLOW),
    pytest.param("llama", SYNC, EAGLE, id="llama-eagle", marks=SLOW),
    pytest.param("llama", ASYNC, EAGLE, id="llama-async-eagle"),
    pytest.param("llama", ASYNC | LORA, None, id="llama-lora", marks=SLOW),
    pytest.param("gemma", ASYNC, None, id="gemma-async"),
    pytest.param("gemma", SYNC, None, id="gemma-sync", marks=SLOW),
    pytest.param("gemma", SYNC | PRIORITY, None, id="gemma-priority"),
    pytest.param("gemma", ASYNC | PRIORITY, None, id="gemma-async-priority", marks=SLOW),
    pytest.param("gemma", SYNC, GUESSES, id="gemma-drafts", marks=SLOW),
    pytest.param("gemma-vision", ASYNC, None, id="gemma-images", marks=SLOW),
]


def assert_log_is_sound(path):
    checked = verify_log(path)
    assert (checked.violation, checked.damage, checked.gaps) == (None, None, [])
    assert checked.closed
    assert checked.events


def words(count, seed):
    return random.Random(seed).choices(WORDS, k=count)


@pytest.mark.parametrize(("model", "options", "drafter"), MODES)
def test_random_traffic(models, tmp_path, monkeypatch, request, model, options, drafter):
    options = {**options, "num_gpu_blocks_override": NUM_BLOCKS[model]}
    if drafter:
        if not vllm.__version__.startswith("0.33."):
            pytest.skip("this release has no drafts on a CPU")
        monkeypatch.chdir(models)
        options["speculative_config"] = {**drafter, "num_speculative_tokens": 3}
    traffic = partial(send_traffic, seed=request.node.callspec.id)
    log = tmp_path / "run.kvlog"
    # A cached tail takes a whole block. Adapters share so few that in this pool tails gain nothing.
    kvstate = {"log": str(log), "partial_reuse": "enable_lora" not in options}

    ours, stock = run_engines(traffic, models / model, kvstate, STOCK, **options)

    assert ours.wrong == []
    both = ours.hits.keys() & stock.hits.keys()  # a request may finish before its abort
    assert sum(ours.hits[name] for name in both) >= sum(stock.hits[name] for name in both) > 0
    assert_log_is_sound(log)

    # The traffic did reach what it is meant to.
    assert any(hit % 16 for hit in ours.hits.values()) == kvstate["partial_reuse"]
    assert ours.metrics["vllm:num_preemptions"] > 1  # the forced reset causes one
    if drafter:
        accepted = ours.metrics["vllm:spec_decode_num_accepted_tokens"]
        assert 0 < accepted < ours.metrics["vllm:spec_decode_num_draft_tokens"]
    assert bool(ours.draft_errors) == (drafter is EAGLE)


def preempt_a_scheduled_chunk(engine):
    """The urgent prompt runs out of room in a step that already holds a chunk of the other."""
    for length in (144, 176):
        engine.add(f"patient {length}", words(352, -length - 1), 4, priority=5)
        engine.run(1)
        engine.add(f"urgent {length}", words(length, length), 4, priority=0)
        engine.run()


def test_a_chunk_that_is_preempted_before_it_runs_is_not_hit(models):
    options = SYNC | {
        "scheduling_policy": "priority",
        "long_prefill_token_threshold": 64,
        "max_num_batched_tokens": 128,
        "num_gpu_blocks_override": 30,
    }
    ours, stock = run_engines(preempt_a_scheduled_chunk, models / "llama", {}, STOCK, **options)

    assert (len(ours.errors), ours.wrong) == (4, [])
    assert stock.wrong  # vLLM's own manager resumes past blocks that nobody wrote


def store_forget_and_load(engine):
    prompts = [words(70, 1), words(100, 2), words(70, 1)[:48] + words(40, 3)]
    for name in ("store", "load"):
        assert engine.llm.reset_prefix_cache()
        for index, prompt in enumerate(prompts):
            engine.add(f"{name} {index}", prompt, 8)
            engine.run(index)
        engine.run()
    engine.add("reuse", prompts[1] + words(30, 4), 8)
    engine.run()


@pytest.mark.parametrize("mode", [ASYNC, pytest.param(SYNC, marks=SLOW)], ids=["async", "sync"])
def test_a_connector_stores_and_loads(models, tmp_path, mode):
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "storage")},
    }
    log = tmp_path / "run.kvlog"
    (result,) = run_engines(
        store_forget_and_load,
        models / "llama",
        {"log": str(log)},
        kv_transfer_config=connector,
        max_num_batched_tokens=384,  # this connector stores only a prompt's first chunk
        **mode,
    )

    assert result.wrong == []
    assert [result.hits[f"store {index}"] for index in range(3)] == [0, 0, 48]
    assert [result.hits[f"load {index}"] for index in range(3)] == [64, 96, 80]
    assert result.metrics["vllm:external_prefix_cache_hits"] >= 64 + 96 + (80 - 48)
    assert result.hits["reuse"] == 96  # loaded blocks are cached like any others
    assert_log_is_sound(log)


@SLOW
def test_long_traffic_with_the_adaptive_policy_and_no_checks(models, tmp_path):
    kvstate = {"policy": "adaptive", "verify": False, "log": str(tmp_path / "run.kvlog")}
    traffic = partial(send_traffic, seed=0, waves=10)
    (result,) = run_engines(traffic, models / "gemma", kvstate, num_gpu_blocks_override=70, **LORA)

    assert result.wrong == []
    assert sum(result.hits.values()) > 0
    assert_log_is_sound(kvstate["log"])
