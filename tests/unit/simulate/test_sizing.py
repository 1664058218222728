import re
from xml.etree import ElementTree

import pytest

from tests.unit.simulate.support import line, simulate, write_trace

# A step takes 10 ms, and 1 ms more for each token that it prefills.
TIMED = ("--timed", "--step-ms", 10, "--prefill-rate", 1000, "--tokens-per-id", 16)


@pytest.fixture
def play(run_cli, tmp_path):
    def run(lines, *flags):
        return simulate(run_cli, write_trace(tmp_path / "trace", lines), *TIMED, *flags)

    return run


@pytest.fixture
def loop(tmp_path):
    """Four prompts of 1,024 tokens, three times over."""
    lines = [line(1024, [n % 4, 9], timestamp=1000 * n) for n in range(12)]
    return write_trace(tmp_path / "$loop_{$.jsonl", lines)


def test_a_sweep_equals_its_runs_alone(run_cli, loop):
    result = simulate(run_cli, loop, "--pool-tokens", "8k,3500", "--policy", "lru,adaptive")
    assert [(run["pool_tokens"], run["policy"]) for run in result["runs"]] == [
        (size, policy) for size in (3488, 8000) for policy in ("lru", "adaptive")
    ]
    assert result["requests"] == 12
    assert "hit_rate" not in result
    for run in result["runs"]:
        flags = ("--pool-tokens", run["pool_tokens"], "--policy", run["policy"])
        assert simulate(run_cli, loop, *flags)["runs"] == [run]


def test_the_table_and_the_plot_show_the_ceiling(run_cli, loop, tmp_path):
    flags = ("--pool-tokens", "1024", "--pool-tokens", "1M", "--plot", tmp_path / "plot.svg")
    status, out, _ = run_cli("simulate", loop, *flags)
    assert status == 0
    assert [row.split() for row in out.splitlines()[2:]] == [
        ["1.02k", "lru", "0.00%", "0%"],
        ["1M", "lru", "66.60%", "100%"],
        ["unlimited", "66.60%"],
    ]
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    assert "unlimited pool (66.6%)" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--plot", "plot.txt"), "must end in .png"),
        (("--plot", "no/such/folder.png"), "a folder that exists"),
        (("--plot", "same.png", "--log", "same.png"), "the same file"),
        (("--load", 2), "--load has no effect without --timed"),
        (("--timed", "--step-ms", "nan"), "step_ms"),
        (("--timed", "--max-running", 0), "max_running"),
        (("--host-tokens", "1M,2M"), "one size"),
        (("--store-bytes", "1TiB"), "--store-bytes needs --model"),
        (("--timed", "--store-rate", 5), "a store needs a size"),
    ],
)
def test_bad_options_are_refused_before_the_run(run_cli, loop, flags, cause):
    status, out, err = run_cli("simulate", loop, *flags)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize("mode", [(), ("--timed",)])
def test_a_host_tier_keeps_what_the_pool_cannot(run_cli, loop, mode):
    flags = ("--pool-tokens", 1024, "--no-partial-reuse", *mode)
    assert simulate(run_cli, loop, *flags)["hit_rate"] == 0
    result = simulate(run_cli, loop, *flags, "--host-tokens", "8k")
    assert result["reused_tokens"] == result["tokens_from_host"] == 8 * 1008


@pytest.mark.parametrize("mode", [(), ("--timed",)])
@pytest.mark.parametrize(("size", "each"), [("8k", 1008), (3584, 512), (3072, 0)])
def test_a_store_keeps_heads_longest(run_cli, loop, mode, size, each):
    result = simulate(run_cli, loop, "--pool-tokens", 1024, "--store-tokens", size, *mode)
    assert result["reused_tokens"] == result["tokens_from_store"] == 8 * each


@pytest.mark.parametrize(("deadline", "loaded"), [(2, 128), (1, 96), (0, 0)])
def test_reads_share_the_store_s_rate_up_to_their_deadline(play, deadline, loaded):
    first = [line(65, [n] * 5, timestamp=1000 * n) for n in range(3)]
    again = [line(65, [n] * 5, timestamp=9000) for n in range(2)]
    store = ("--store-tokens", "1k", "--store-rate", 100, "--store-deadline", deadline)
    result = play(first + again, "--pool-tokens", 80, *store)
    assert result["tokens_from_store"] == loaded
    assert 0 < result["duration"] - 9 - loaded / 100 < 0.16


def test_the_times_of_one_request(play):
    result = play([line(32, [1, 2], timestamp=5e9, output_length=5)], "--batch-tokens", 20)
    assert result["first_token_p50"] == pytest.approx(0.030 + 0.022)
    assert result["duration"] == pytest.approx(0.052 + 4 * 0.010)


def test_fetching_from_the_host_takes_time(play):
    lines = [line(17, [n % 2, 9], timestamp=1000 * n) for n in range(3)]
    result = play(lines, "--pool-tokens", 32, "--host-tokens", 64, "--host-rate", 100)
    assert result["duration"] == pytest.approx(2 + 0.010 + 0.001 + 0.160)


def test_requests_share_steps_unless_limited(play):
    lines = [line(16, [n], output_length=11) for n in range(3)]
    together, apart = play(lines), play(lines, "--max-running", 1)
    assert (together["peak_running"], apart["peak_running"]) == (3, 1)
    assert together["duration"] == pytest.approx(0.048 + 11 * 0.010)
    assert apart["duration"] == pytest.approx(0.048 + 33 * 0.010)


def test_load_shortens_the_gaps(play):
    lines = [line(16, [n], timestamp=8000 * n, output_length=0) for n in range(2)]
    assert play(lines, "--load", 4)["duration"] == pytest.approx(2.026)


def test_a_preempted_request_is_recomputed_and_scores_no_hit(play, run_cli, tmp_path):
    # Both fill two of the four blocks. The older then takes all, so the newer loses its 32 tokens.
    lines = [line(16, [n], output_length=49) for n in range(2)]
    result = play(lines, "--pool-tokens", 64, "--log", tmp_path / "log")
    assert (result["preemptions"], result["recomputed_tokens"]) == (1, 32)
    assert result["reused_tokens"] == 0
    assert result["duration"] == pytest.approx((49 + 32) * 0.010 + (32 + 33) * 0.001)
    assert run_cli("verify", tmp_path / "log")[0] == 0


def test_an_output_that_can_never_fit_is_counted(play):
    result = play([line(16, [1], output_length=10**15), line(16, [2])], "--pool-tokens", 64)
    assert (result["requests"], result["too_large"], result["peak_running"]) == (2, 1, 1)


def test_a_pool_that_serves_nobody_has_no_time_to_first_token(play):
    assert play([line(32, [1, 2])], "--pool-tokens", 16)["first_token_p50"] is None


def test_the_defaults_that_the_help_shows_can_be_typed(run_cli, loop):
    defaults = re.findall(r"\(([0-9][0-9,.]*)\)", run_cli("simulate", "--help")[1])
    flags = ("--step-ms", "--prefill-rate", "--host-rate", "--batch-tokens", "--max-running")
    flags += ("--load", "--store-rate", "--store-deadline")
    typed = [word for pair in zip(flags, defaults, strict=True) for word in pair]
    usual = (loop, "--timed", "--store-tokens", "1M")
    assert simulate(run_cli, *usual, *typed) == simulate(run_cli, *usual)


def test_times_are_needed_and_disorder_is_reported(run_cli, tmp_path):
    trace = write_trace(tmp_path / "t", [line(5, [1], timestamp=9), line(5, [1], timestamp=3)])
    status, _, err = run_cli("simulate", trace, "--timed")
    assert status == 0
    assert "sort the trace" in err
    write_trace(trace, [{"input_length": 5, "output_length": 1, "hash_ids": [1]}])
    status, _, err = run_cli("simulate", trace, "--timed")
    assert status == 2
    assert "line 1: Object missing required field `timestamp`" in err


def test_an_overloaded_engine_keeps_a_real_pool_right(run_cli):
    flags = ("--pool-tokens", "6k", "--host-tokens", "12k", "--policy", "adaptive", "--no-verify")
    result = simulate(run_cli, "--timed", "--load", 3, *flags, "--store-tokens", "1M")
    assert result["tokens_from_store"] > 0
    assert result["preemptions"] > 0
    assert result["tokens_from_host"] > 0
    assert result["wrong_tokens"] == 0
