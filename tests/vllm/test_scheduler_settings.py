"""The plug-in's options, refusals, log, router events and what a request may ask for."""

import subprocess
import sys

import pytest
import vllm
from vllm import SamplingParams
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored
from vllm.lora.request import LoRARequest

from kvstate import ConfigError, ReuseScope
from kvstate.inspection import Inspector
from kvstate.log import LogReader, verify_log
from kvstate.model import Stored
from kvstate.router import Mirror
from tests.vllm.scheduling import layers, make_config, make_scheduler, recurrent_layers
from tests.vllm.standin import Connector, Engine, connect

PROMPT = list(range(100, 140))


def serve(scheduler, name="one", tokens=PROMPT, **options):
    engine = Engine(scheduler)
    engine.add(name, tokens, **options)
    engine.run()
    return engine


def test_naming_the_scheduler_does_not_import_vllm():
    code = "import sys, kvstate.adapters.vllm; sys.exit('vllm' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"polcy": "lru"}, "no option 'polcy'; it has policy, verify"),
        ({"policy": "mru"}, "'lru' or 'adaptive'"),
        ({"verify": "perhaps"}, "verify"),
        ({"log": ""}, "a path is needed"),
        ({"log": 3}, "log"),
        ({"log": {"path": "run.kvlog", "size": 1}}, "size"),
        ({"log": "."}, "is a folder"),
        ({"router": {"port": 1}}, "port"),
        ("adaptive", "must be an object"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        make_scheduler(make_config(), options)


class PoolConnector(Connector):
    def bind_gpu_block_pool(self, gpu_block_pool):
        self.pool = gpu_block_pool


class TellingConnector(Connector):
    def take_events(self):
        return []


def setting(part, name, value=True):
    config = make_config()
    setattr(getattr(config, part), name, value)
    return config


def among_others(connector):
    config = make_config()
    inner = [
        {"kv_connector": kind.__name__, "kv_connector_module_path": kind.__module__}
        | {"kv_role": "kv_both"}
        for kind in (Connector, connector)
    ]
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"connectors": inner},
    )
    return config


def with_events(config, endpoint="inproc://events", **more):
    config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint, **more)
    return config


REFUSED = {
    "recurrent": lambda: (make_config(caching=False), {}, [recurrent_layers(16)]),
    "without a KV cache": lambda: (make_config(caching=False), {}, []),
    "different block sizes": lambda: (make_config(caching=False), {}, [layers(16), layers(8, 32)]),
    "encoder-decoder": lambda: (setting("model_config", "is_encoder_decoder"), {}, None),
    "context parallelism": lambda: (
        setting("parallel_config", "decode_context_parallel_size", 2),
        {},
        None,
    ),
    "failed step": lambda: (setting("parallel_config", "enable_fault_tolerance"), {}, None),
    "lifetimes": lambda: (setting("observability_config", "kv_cache_metrics"), {}, None),
    "PoolConnector, which": lambda: (connect(make_config(), connector=PoolConnector), {}, None),
    "reaches into": lambda: (among_others(PoolConnector), {}, None),
    "KV events together": lambda: (with_events(among_others(TellingConnector)), {}, None),
    "partial_reuse": lambda: (connect(make_config()), {"partial_reuse": True}, None),
}


@pytest.mark.parametrize("feature", REFUSED)
def test_what_is_not_supported_is_refused_in_one_sentence(feature, tmp_path):
    config, options, groups = REFUSED[feature]()
    sentence = rf"^kvstate does not support [^.]*{feature}[^.]*drop --scheduler-cls[^.]*$"
    with pytest.raises(ConfigError, match=sentence):
        make_scheduler(config, options | {"log": str(tmp_path / "run.kvlog")}, groups=groups)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("release", ["0.34.0", "0.3.3", "0.350.1", "dev"])
def test_another_release_is_refused(monkeypatch, release):
    monkeypatch.setattr(vllm, "__version__", release)
    with pytest.raises(ConfigError, match=f"vLLM {release}: install vLLM 0.33 or 0.35"):
        make_scheduler(make_config(), {})


def test_prompts_are_hashed_only_for_a_connector():
    assert not serve(make_scheduler(make_config(), {})).requests["one"].block_hashes
    assert serve(make_scheduler(connect(make_config()), {})).requests["one"].block_hashes


@pytest.mark.parametrize("cap", [{}, {"max_bytes": 1 << 20}], ids=["file", "folder"])
def test_each_rank_and_each_run_has_a_log_of_its_own(tmp_path, cap):
    expected = ["run.kvlog", "run.dp1.kvlog", "run.2.kvlog", "run.dp1.2.kvlog", "run.3.kvlog"]
    for name, rank in zip(expected, [0, 1, 0, 1, 0]):
        config = setting("parallel_config", "data_parallel_index", rank)
        scheduler = make_scheduler(config, {"log": {"path": str(tmp_path / "run.kvlog"), **cap}})
        serve(scheduler, name)
        scheduler.shutdown()
    assert {path.name for path in tmp_path.iterdir()} == set(expected)
    for name in expected:
        assert verify_log(tmp_path / name).ok
        log = LogReader(tmp_path / name)
        assert log.closed
        assert {event.request for event in log.events()} == {None, name}


def test_the_log_calls_a_request_what_the_api_did(tmp_path):
    names = {
        "chatcmpl-9f3a-0c1d2e3f": "chatcmpl-9f3a",
        "cmpl-77b0-0-0c1d2e3f": "cmpl-77b0",
        "cmpl-77b0-1-0c1d2e3f": "cmpl-77b0-1",
        "0_chatcmpl-4e-0c1d2e3f": "chatcmpl-4e",
        "1_chatcmpl-4e-0c1d2e3f": "1_chatcmpl-4e",
        "0_cmpl-5d-0-0c1d2e3f": "cmpl-5d",
        "resp_ab_0-0c1d2e3f": "resp_ab",
        "12-0c1d2e3f": "12",
        "mine": "mine",
    }
    scheduler = make_scheduler(make_config(), {"log": str(tmp_path / "run.kvlog")})
    engine = Engine(scheduler)
    for length, inner in enumerate([*names, "x" * 2000], 1):
        engine.add(inner, PROMPT[:length])
    engine.run()
    scheduler.shutdown()
    with Inspector(tmp_path / "run.kvlog") as log:
        lengths = [log.why(name).num_tokens for name in names.values()]
    assert lengths == list(range(1, len(names) + 1))


@pytest.mark.parametrize(
    ("extra_args", "stored"),
    [
        ({"other": 1}, {(35, None)}),
        ({"kvstate_priority": 80}, {(80, None)}),
        ({"kvstate_priority": 80, "kvstate_duration": 60}, {(80, 60)}),
        ({"kvstate_retention": {"ranges": [{"end": 16, "priority": 9}]}}, {(9, None), (35, None)}),
        ({"kvstate_retention": '{"decode_priority": 0}'}, {(35, None), (0, None)}),
    ],
)
def test_retention_travels_in_extra_args(extra_args, stored):
    scheduler, events = make_scheduler(make_config(), {}), []
    scheduler.kv_cache_manager.cache.subscribe(events.extend)
    serve(scheduler, sampling=SamplingParams(max_tokens=30, extra_args=extra_args))
    assert {(e.priority, e.duration) for e in events if isinstance(e, Stored)} == stored


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("tokens", "extra_args", "message"),
    [
        (PROMPT, {"kvstate_priority": 101}, "less than or equal to 100"),
        (PROMPT, {"kvstate_priority": [1]}, "priority"),
        (PROMPT, {"kvstate_priority": 1, "kvstate_duration": float("nan")}, "duration"),
        (PROMPT, {"kvstate_duration": 1}, "give either"),
        (PROMPT, {"kvstate": {"priority": 1}}, "give either"),
        (PROMPT, {"kvstate_retention": "{"}, "cannot be read"),
        (PROMPT, {"kvstate_retention": "[" * 100_000}, "cannot be read"),
        (PROMPT, {"kvstate_retention": {1: 2}}, "cannot be read"),
        (PROMPT, {"kvstate_retention": {"ranges": [{"self": 1}]}}, "kvstate"),
        (PROMPT, {"kvstate_retention": 5}, "must be an object"),
        ([1, -1], None, "token 1 is negative"),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_a_bad_request_fails_alone(is_async, tokens, extra_args, message):
    engine = Engine(make_scheduler(make_config(async_scheduling=is_async), {}))
    engine.add("bad", tokens, sampling=SamplingParams(max_tokens=1, extra_args=extra_args))
    engine.add("good", PROMPT)
    engine.run()
    assert engine.errors["bad"].code == "validation_error"
    assert message in engine.errors["bad"].message
    assert (len(engine.outputs["bad"]), len(engine.outputs["good"])) == (0, 1)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_router_that_joins_late_is_told_what_is_cached(tmp_path, rank):
    config = setting("parallel_config", "data_parallel_index", rank)
    router = {"sequence_file": str(tmp_path / "numbers")}
    scheduler = make_scheduler(with_events(config, "tcp://*:0"), {"router": router})
    serve(scheduler, lora_request=LoRARequest("sql", 1, "/sql"))
    endpoint = scheduler.get_kv_event_publisher_config().endpoint
    assert endpoint.startswith("tcp://127.0.0.1:")  # VLLM_HOST_IP
    with Mirror() as mirror:
        mirror.add("worker", endpoint)
        for _ in range(300):
            mirror.poll(timeout=0.1)
            if mirror.num_blocks("worker"):
                break
        assert mirror.overlap(PROMPT, ReuseScope(lora="sql"))["worker"].num_tokens == 32
    scheduler.shutdown()
    assert (tmp_path / ("numbers.dp1" if rank else "numbers")).exists()


def test_vllms_own_publisher_carries_the_events_within_a_process():
    scheduler, batches = make_scheduler(with_events(make_config()), {}), []
    scheduler.kv_event_publisher.publish = batches.append
    serve(scheduler)
    scheduler.shutdown()
    cleared, stored = [event for batch in batches for event in batch.events]
    assert (type(cleared), type(stored)) == (AllBlocksCleared, BlockStored)
    assert stored.token_ids == PROMPT[:32]
