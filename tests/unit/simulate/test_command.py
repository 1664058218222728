import gzip
import json
import random
import subprocess
import sys

import pytest

from kvstate.simulate.request import Request, key_of
from tests.unit.simulate.support import line, mooncake_trace, simulate, write_trace

# Reuse by the token: 0, 1024, 1099 (all but one), 512. In blocks of 512: 0, 1024, 1024, 512.
LINES = [line(1100, [1, 2, 3]), line(1600, [1, 2, 4, 5]), line(1100, [1, 2, 3]), line(600, [1, 6])]
WHOLE_BLOCKS = ("--tokens-per-block", 512, "--no-partial-reuse")


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "trace.jsonl", LINES)


@pytest.mark.parametrize(("flags", "reused"), [((), 2635), (WHOLE_BLOCKS, 2560)])
def test_hit_rate_is_reused_over_prompt_tokens(run_cli, trace, flags, reused):
    result = simulate(run_cli, trace, "--pool-tokens", 8192, *flags)
    assert result["requests"] == 4
    assert result["hit_rate"] == result["ceiling"] == reused / 4400


def test_a_tail_without_an_id_is_shared_with_nobody(run_cli, tmp_path):
    trace = write_trace(tmp_path / "t", [line(700, [1]), line(700, [1]), line(9, []), line(9, [])])
    assert simulate(run_cli, trace)["reused_tokens"] == 512


def test_ids_may_be_huge_negative_or_text(run_cli, tmp_path):
    ids = [2**63, 2**63 + 1, 2**64 + 2**63, -(2**63), 0, 2**32, "a", "b", 2**63, "a"]
    trace = write_trace(tmp_path / "t", [line(512, [name]) for name in ids])
    assert simulate(run_cli, trace)["reused_tokens"] == 2 * 511


def test_different_ids_begin_with_different_tokens():
    keys = list(map(key_of, range(20_000)))
    firsts = Request(1, 0, keys, [1] * len(keys), 0).prompt()
    assert len(set(firsts.tolist())) >= len(keys) - 1
    assert firsts.min() >= 0


def test_ids_of_another_size(run_cli, tmp_path):
    trace = write_trace(tmp_path / "t", [line(40, [1, 2, 3]), line(40, [1, 2, 4])])
    status, _, err = run_cli("simulate", trace)
    assert status == 2
    assert "--tokens-per-id" in err
    assert simulate(run_cli, trace, "--tokens-per-id", 16)["reused_tokens"] == 32


@pytest.mark.parametrize("flags", [(), ("--no-partial-reuse",), ("--tokens-per-block", 7)])
def test_the_ceiling_is_what_a_large_enough_pool_gets(run_cli, tmp_path, flags):
    rng = random.Random(1)
    lengths = [rng.randint(1, 150) for _ in range(150)]
    lines = [line(n, [rng.randrange(2) for _ in range(-(-n // 32))]) for n in lengths]
    trace = write_trace(tmp_path / "t", lines)
    result = simulate(run_cli, trace, "--tokens-per-id", 32, "--pool-tokens", "200,30k", *flags)
    small, large = result["runs"]
    assert small["hit_rate"] < large["hit_rate"] <= result["ceiling"]
    # Taking over a partly matching leaf gives up its last tokens, however large the pool.
    slack = 0 if "--no-partial-reuse" in flags else 0.002
    assert large["hit_rate"] >= result["ceiling"] - slack
    assert large["evicted_blocks"] == 0


def test_a_prompt_larger_than_the_pool_is_a_counted_miss(run_cli, trace):
    status, out, err = run_cli("simulate", trace, "--pool-tokens", 1536, *WHOLE_BLOCKS, "--json")
    result = json.loads(out)
    assert (status, result["requests"], result["too_large"]) == (0, 4, 1)
    assert result["hit_rate"] == 1536 / 4400
    assert "too large" in err


def test_a_saved_trace_gives_the_same_result(run_cli, trace, tmp_path):
    saved = [{**entry, "model": "m", "timestamp": "noon"} for entry in LINES]
    text = json.dumps(saved, indent=1).replace("\n", "\r\n")
    (tmp_path / "saved").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    assert simulate(run_cli, tmp_path / "saved") == simulate(run_cli, trace)


def test_standard_input_is_read_without_loading_torch(trace):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kvstate", "simulate", "-", "--json"],
        input=trace.read_bytes(),
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout)["reused_tokens"] == 2635
    assert b" torch\n" not in done.stderr


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"input_length": 5}', "missing required field `hash_ids`"),
        ('{"input_length": -5, "hash_ids": []}', ">= 1 - at `input_length`"),
        ('{"input_length": 5.5, "hash_ids": [1]}', "got `float` - at `input_length`"),
        ('{"input_length": 5, "hash_ids": [[1]]}', "got `array` - at `hash_ids[0]`"),
        ('{"input_length": 99999999999999999, "hash_ids": [1]}', "but there are 1"),
        ('{"input_length": 5, "hash_i', "cut off"),
        ("oops", "expected a JSON object"),
    ],
)
def test_a_bad_line_is_named(run_cli, trace, bad, cause):
    trace.write_text(trace.read_text() + bad)
    status, out, err = run_cli("simulate", trace)
    assert (status, out) == (2, "")
    assert "trace.jsonl, line 5" in err
    assert cause in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--pool-tokens", "many"), "not a number of tokens"),
        (("--pool-tokens", "1.5"), "not a number of tokens"),
        (("--pool-tokens", 8), "is 0 blocks of 16 tokens"),
        (("--pool-tokens", "9e30"), "a pool has 1 to"),
        (("--policy", "fifo"), "no policy 'fifo'"),
        (("--pool-tokens", "1M,2M", "--log", "unused"), "one pool size and one policy"),
    ],
)
def test_bad_options_are_refused(run_cli, trace, flags, cause):
    status, _, err = run_cli("simulate", trace, *flags)
    assert status == 2
    assert cause in err


@pytest.mark.parametrize("size", ["1,024,000", "1_024_000", "1.024M", "1024k", "1.024e6"])
def test_sizes_as_people_write_them(run_cli, trace, size):
    assert simulate(run_cli, trace, "--pool-tokens", size)["pool_tokens"] == 1_024_000


def test_a_lack_of_memory_is_no_fault_of_the_cache(run_cli, trace, monkeypatch):
    monkeypatch.setattr(Request, "prompt", lambda request: bytes(1 << 62))
    assert run_cli("simulate", trace) == (2, "", "error: out of memory\n")


def test_no_file_is_lost_to_the_log(run_cli, trace, tmp_path):
    before = trace.read_bytes()
    (tmp_path / "link").symlink_to(trace)
    (tmp_path / "empty").write_text("[]")
    assert "overwrite the trace" in run_cli("simulate", trace, "--log", tmp_path / "link")[2]
    assert "has no requests" in run_cli("simulate", tmp_path / "empty", "--log", trace)[2]
    assert trace.read_bytes() == before


def test_the_log_verifies(run_cli, trace, tmp_path):
    simulate(run_cli, trace, "--pool-tokens", 1600, "--log", tmp_path / "log")
    status, out, _ = run_cli("verify", tmp_path / "log", "--json")
    assert status == 0
    assert json.loads(out)["events"] > 4 * 4


def test_the_log_s_clock_begins_with_the_first_request(run_cli, tmp_path):
    lines = [line(5, [1], timestamp=1.7e12 + 2000 * number) for number in range(2)]
    simulate(run_cli, write_trace(tmp_path / "t", lines), "--log", tmp_path / "log")
    periods = json.loads(run_cli("summary", tmp_path / "log", "--json")[1])["periods"]
    assert [period["time"] for period in periods] == [0, 2]


def test_the_chat_workload_reads_back_right_from_a_real_pool(run_cli):
    result = simulate(run_cli, "--no-verify")
    assert 0.3 < result["hit_rate"] < result["ceiling"]
    assert result["evicted_blocks"] > 0
    assert result["wrong_tokens"] == 0


def test_a_pool_that_skips_its_copies_is_caught(run_cli, monkeypatch):
    monkeypatch.setattr("kvstate.gpu.BlockPool.apply", lambda pool, events: None)
    status, out, _ = run_cli("simulate", "--no-verify", "--json")
    assert status == 1
    assert json.loads(out)["wrong_tokens"] > 0


def test_lru_matches_vllm_on_the_conversation_trace(run_cli):
    result = simulate(run_cli, mooncake_trace("conversation"), *WHOLE_BLOCKS, "--no-verify")
    assert result["requests"] == 12_031
    assert result["hit_rate"] == pytest.approx(0.1437, abs=0.001)
