"""`vllm serve` on kvstate, as its clients, routers and operators see it."""

import random
import re
import shlex
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import msgspec
import pytest
import torch
import zmq
from prometheus_client.parser import text_string_to_metric_families

from kvstate import ReuseScope
from kvstate.log import verify_log
from kvstate.router import Mirror
from tests.vllm.engine import SMALL, TOLERANCE
from tests.vllm.models import WORDS, plain_logprobs
from tests.vllm.server import Server, ServerFailed, cached_tokens

NUM_BLOCKS = 32
rng = random.Random(0)


@pytest.fixture(scope="module")
def serve(models):
    """Makes servers whose files, sockets included, are in `folder`."""

    def serve(folder, model="llama", **flags):
        events = {
            "enable_kv_cache_events": True,
            "endpoint": f"ipc://{folder}/events",
            "replay_endpoint": f"ipc://{folder}/replay",
        }
        flags = {**SMALL, "kv_events_config": events, "num_gpu_blocks_override": NUM_BLOCKS} | flags
        return Server(
            models / model, folder / "output", {"log": str(folder / "run.kvlog")}, **flags
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # saves importing vLLM again
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
        patch.setenv("XDG_STATE_HOME", str(models / "state"))
        yield serve


def short_folder():
    with tempfile.TemporaryDirectory() as name:  # pytest's are too long for a socket's path
        yield Path(name)


folder = pytest.fixture(short_folder)
shared_folder = pytest.fixture(short_folder, scope="class")


def words(count):
    return rng.choices(WORDS, k=count)


def complete(server, prompt, headers=None, **body):
    """Returns the reply, once its log-probabilities have been found right."""
    body |= {"max_tokens": 4, "temperature": 0, "logprobs": 0, "return_token_ids": True}
    reply = server.post("/v1/completions", headers, prompt=prompt, **body)
    answer = reply["choices"][0]
    plain = plain_logprobs(Path(reply["model"]), prompt + answer["token_ids"])[-4:]
    assert (torch.tensor(answer["logprobs"]["token_logprobs"]) - plain).abs().max() <= TOLERANCE
    return reply


def counter(server, name):
    families = text_string_to_metric_families(server.get("/metrics"))
    (value,) = (each.value for family in families for each in family.samples if each.name == name)
    return value


def eventually(read, expected):
    deadline = time.monotonic() + 60
    while (value := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert value == expected


def await_overlap(mirror, prompt, expected, scope=None):
    def read():
        mirror.poll(0.05)
        return {name: tuple(each) for name, each in mirror.overlap(prompt, scope).items()}

    eventually(read, {name: (num_tokens, True) for name, num_tokens in expected.items()})


def await_entry(run_cli, log, reply):
    """On SIGTERM vLLM kills its engine at once, and so the events that are not yet written."""
    eventually(lambda: run_cli("why", log, reply["id"])[0], 0)


def assert_whole(log):
    checked = verify_log(log)
    assert (checked.violation, checked.damage, checked.torn_tail) == (None, None, None)
    assert checked.gaps == []


def flags_of_the_guide():
    page = (Path(__file__).parents[2] / "docs/guides/vllm.md").read_text()
    command = re.search(r"^vllm serve MODEL (.*?)^```", page.replace("\\\n", ""), re.M | re.S)
    parts = shlex.split(command[1])
    return {flag[2:].replace("-", "_"): value for flag, value in zip(parts[::2], parts[1::2])}


class TestOneServer:
    @pytest.fixture(scope="class")
    def server(self, serve, shared_folder):
        with chdir(shared_folder), serve(shared_folder, **flags_of_the_guide()) as server:
            yield server

    def test_usage_and_counters_count_to_the_token(self, server):
        names = ["vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"]
        queries, hits = (counter(server, name) for name in names)
        shared = words(41)

        assert cached_tokens(complete(server, [*shared, WORDS[0]])) == 0
        assert cached_tokens(complete(server, [*shared, WORDS[1]])) == 41
        assert cached_tokens(complete(server, [*shared, WORDS[1]], cache_salt="other")) == 0
        eventually(lambda: [counter(server, name) for name in names], [queries + 126, hits + 41])
        eventually(lambda: counter(server, "vllm:kv_cache_usage_perc"), 0)

    def test_routers_follow_it_however_late_they_join(self, server, shared_folder):
        endpoint, prompt = f"ipc://{shared_folder}/events", words(70)
        with Mirror() as early, Mirror() as late:
            early.add("worker", endpoint, replay_endpoint=f"ipc://{shared_folder}/replay")
            await_overlap(early, prompt, {"worker": 0})
            complete(server, prompt, cache_salt="tenant")
            await_overlap(early, prompt, {"worker": 64}, ReuseScope(salt="tenant"))

            late.add("worker", endpoint)  # with no replay, only a resync can tell it
            await_overlap(late, prompt, {"worker": 64}, ReuseScope(salt="tenant"))

            for _ in range(3):
                complete(server, words(NUM_BLOCKS * 8))
            for mirror in (early, late):
                await_overlap(mirror, prompt, {"worker": 0}, ReuseScope(salt="tenant"))

    def test_a_priority_keeps_a_prompt_through_a_flood(self, server):
        kept, ordinary = words(50), words(50)
        complete(server, kept, vllm_xargs={"kvstate_priority": 90})
        complete(server, ordinary)
        for _ in range(3):
            complete(server, words(NUM_BLOCKS * 8))

        assert cached_tokens(complete(server, kept)) == 49
        assert cached_tokens(complete(server, ordinary)) < 3  # a first word may match by chance

    def test_a_bad_priority_fails_only_its_request(self, server):
        with pytest.raises(OSError, match="400") as refusal:
            complete(server, words(20), vllm_xargs={"kvstate_priority": "high"})
        assert "priority" in refusal.value.read().decode()
        complete(server, words(20))

    def test_after_sigterm_the_log_explains_each_reply(self, server, shared_folder, run_cli):
        """Last, since it stops the server."""
        question = [{"role": "user", "content": " ".join(f"w{word}" for word in words(30))}]
        replies = [
            server.post("/v1/chat/completions", messages=question, max_tokens=3) for _ in range(2)
        ]
        replies.append(complete(server, words(20)))
        await_entry(run_cli, shared_folder / "run.kvlog", replies[-1])
        server.stop()

        assert_whole(shared_folder / "run.kvlog")
        assert cached_tokens(replies[1]) == 29
        for reply in replies:
            status, out, _ = run_cli("why", shared_folder / "run.kvlog", reply["id"], "--json")
            assert status == 0
            assert msgspec.json.decode(out)["num_reused_tokens"] == cached_tokens(reply)


@pytest.mark.slow
def test_a_restart_leaves_the_last_log_alone_and_resyncs_routers(serve, folder, run_cli):
    prompt = words(40)
    with Mirror() as mirror:
        mirror.add("worker", f"ipc://{folder}/events")
        with serve(folder, shutdown_timeout=50) as server:
            complete(server, prompt)
            await_overlap(mirror, prompt, {"worker": 32})
        assert verify_log(folder / "run.kvlog").closed  # since the engine was given time
        before = (folder / "run.kvlog").read_bytes()

        with serve(folder) as server:
            await_overlap(mirror, prompt, {"worker": 0})
            await_entry(run_cli, folder / "run.2.kvlog", complete(server, prompt))

    assert (folder / "run.kvlog").read_bytes() == before


@pytest.mark.slow
def test_tensor_parallel_ranks_share_one_cache(serve, folder):
    prompt = words(41)
    with serve(folder, "gemma", tensor_parallel_size=2, num_gpu_blocks_override=70) as server:
        complete(server, [*prompt, WORDS[0]])
        assert cached_tokens(complete(server, [*prompt, WORDS[1]])) == 41  # each rank copies

    assert [log.name for log in folder.glob("*.kvlog")] == ["run.kvlog"]
    assert_whole(folder / "run.kvlog")


@pytest.mark.slow
def test_data_parallel_ranks_have_their_own_logs_and_events(serve, folder, run_cli):
    prompts, logs = [words(40), words(40)], [folder / "run.kvlog", folder / "run.dp1.kvlog"]
    with (
        serve(folder, data_parallel_size=2, api_server_count=1) as server,
        Mirror() as mirror,
        zmq.Context() as context,
        context.socket(zmq.SUB) as listener,
    ):
        replies = [
            complete(server, prompt, {"X-data-parallel-rank": str(rank)})
            for rank, prompt in enumerate(prompts)
        ]
        for log, reply in zip(logs, replies):
            await_entry(run_cli, log, reply)
        mirror.add("0", f"ipc://{folder}/events")
        mirror.add("1", f"ipc://{folder}/events_dp1")
        await_overlap(mirror, prompts[0], {"0": 32, "1": 0})
        await_overlap(mirror, prompts[1], {"0": 0, "1": 32})

        listener.subscribe(b"")
        listener.connect(f"ipc://{folder}/events_dp1")
        assert listener.poll(60_000)
        *_, rank = msgspec.msgpack.decode(listener.recv_multipart()[-1])
        assert rank == 1

    for log, other in zip(logs, reversed(replies)):
        assert_whole(log)
        assert run_cli("why", log, other["id"])[0] != 0


@pytest.mark.slow
def test_an_unsupported_feature_stops_the_start(serve, folder):
    sentence = "kvstate does not support .*: drop --kv-cache-metrics"
    with pytest.raises(ServerFailed, match=sentence), serve(folder, kv_cache_metrics=True):
        pass
    assert not (folder / "run.kvlog").exists()
