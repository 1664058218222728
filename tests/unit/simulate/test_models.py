import json

import pytest

from kvstate.log import LogReader
from tests.unit.simulate.support import line, simulate, write_trace

SMALL = {
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}  # a layer's KV is 32 bytes for a token
CONFIGS = {
    "plain": {"model_type": "llama"},
    "window": {"model_type": "gemma3_text", "sliding_window": 32, "sliding_window_pattern": 4},
    "recurrent": {
        "model_type": "qwen3_next",
        "full_attention_interval": 4,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
}
# The second turn leaves the first within its last id, so it can resume only at the boundary.
TURNS = [line(1100, [1, 2, 3], 0, 70), line(1700, [1, 2, 4, 5], 9000, 70)]
MODES = pytest.mark.parametrize("mode", [(), ("--timed",)])


@pytest.fixture
def flags(tmp_path):
    def of(kind, memory, lines=TURNS):
        (tmp_path / "config.json").write_text(json.dumps(SMALL | CONFIGS[kind]))
        return write_trace(tmp_path / "trace", lines), "--model", tmp_path, "--memory", memory

    return of


@MODES
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_next_turn_resumes_at_the_last_whole_id(run_cli, flags, kind, mode):
    result = simulate(run_cli, *flags(kind, "1MiB"), "--policy", "lru,adaptive", *mode)
    assert [run["reused_tokens"] for run in result["runs"]] == [1024, 1024]
    assert result["runs"][0]["memory_bytes"] == 1 << 20


def test_the_budget_is_divided_by_the_model_s_bytes(run_cli, flags):
    assert simulate(run_cli, *flags("plain", "1MiB"))["pool_tokens"] == 8192
    assert simulate(run_cli, *flags("plain", "1MiB"), "--kv-dtype", "fp8")["pool_tokens"] == 16384


@MODES
def test_windows_take_a_prompt_in_chunks(run_cli, flags, mode):
    # All of the second prompt would take 218 kB, and in chunks of 64 it takes about 66 kB.
    result = simulate(run_cli, *flags("window", "100kB"), "--batch-tokens", 64, *mode)
    assert (result["too_large"], result["reused_tokens"]) == (0, 1024)
    assert simulate(run_cli, *flags("window", "100kB"), *mode)["too_large"] == 2


def test_windows_move_on_while_a_request_decodes(run_cli, flags):
    result = simulate(run_cli, *flags("window", "50kB", [line(9, [1], 0, 1000)]), "--timed")
    assert (result["too_large"], result["preemptions"]) == (0, 0)


@MODES
@pytest.mark.parametrize(("kind", "memory"), [("window", "56KiB"), ("recurrent", "67KiB")])
def test_a_request_whose_groups_fit_only_singly_is_a_miss(run_cli, flags, kind, memory, mode):
    arguments = (*flags(kind, memory), "--batch-tokens", 64, *mode)
    status, out, err = run_cli("simulate", *arguments, "--json")
    assert (status, json.loads(out)["too_large"], json.loads(out)["hit_rate"]) == (0, 1, 0)
    assert f"too large for a pool of {memory}" in err


@pytest.mark.parametrize("kind", ["window", "recurrent"])
def test_an_overloaded_engine_serves_everybody(run_cli, flags, kind, tmp_path):
    lines = [line(600, [n % 3, n], 0, 200) for n in range(8)]
    more = ("--timed", "--batch-tokens", 64, "--host-bytes", "200kB", "--log", tmp_path / "log")
    result = simulate(run_cli, *flags(kind, "70kB", lines), *more)
    assert result["preemptions"] > result["too_large"] == 0
    assert 0 < result["tokens_from_host"] <= 800 * (8 + result["preemptions"])
    assert LogReader(tmp_path / "log").closed


@MODES
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_store_serves_every_kind_of_group(run_cli, flags, kind, mode):
    others = [line(1700, [n] * 4, 1000 * n) for n in range(2, 8)]
    arguments = (*flags(kind, "240kB", [TURNS[0], *others, TURNS[1]]), *mode)
    assert simulate(run_cli, *arguments)["reused_tokens"] == 0
    result = simulate(run_cli, *arguments, "--store-bytes", "4MiB")
    assert result["reused_tokens"] == result["tokens_from_store"] == 1024


def test_the_table_is_in_bytes(run_cli, flags):
    out = run_cli("simulate", *flags("plain", "0.5 MiB,1GB"))[1]
    assert [row.split()[0] for row in out.splitlines()[1:4]] == ["memory", "512KiB", "953.7MiB"]


@pytest.mark.parametrize(
    ("memory", "more", "cause"),
    [
        ("72", (), "the smallest budget that can is"),
        ("72G", (), "write it as 72GiB"),
        ("1MiB", ("--pool-tokens", "1M"), "sized in bytes"),
        ("1MiB", ("--kv-dtype", "fp7"), "one of fp8"),
        ("1MiB", ("--batch-tokens", 0), "batch"),
        ("1MiB", ("--model", "/no/such/folder"), "cannot read the config of '/no/such/folder'"),
    ],
)
def test_bad_options_are_refused(run_cli, flags, memory, more, cause):
    status, out, err = run_cli("simulate", *flags("recurrent", memory), *more)
    assert (status, out) == (2, "")
    assert cause in err


def test_memory_needs_a_model(run_cli):
    assert "--memory needs --model" in run_cli("simulate", "--memory", "1GiB")[2]


def test_a_planner_is_told_where_more_memory_stops_paying(run_cli, flags, tmp_path):
    lines = [line(1024, [n % 4, 9]) for n in range(12)]  # four prompts of 128 KiB, in a circle
    arguments = flags("plain", "128KiB..1.5MiB", lines)
    result = simulate(run_cli, *arguments)
    assert [run["memory_bytes"] >> 10 for run in result["runs"]] == [128, 256, 512, 1024, 1536]
    assert result["enough"] == {"lru": 512 << 10}
    out = run_cli("simulate", *arguments, "--plot", tmp_path / "plot.svg")[1]
    assert "lru: more memory stops paying at 512KiB" in out
    assert "enough for lru (512KiB)" in (tmp_path / "plot.svg").read_text()
    assert "still pays at 256KiB" in run_cli("simulate", *flags("plain", "256KiB", lines))[1]
