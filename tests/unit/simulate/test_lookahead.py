"""`--lookahead`, and the timed queue."""

import pytest

from tests.unit.simulate.support import line, simulate, write_trace


@pytest.mark.parametrize(
    ("options", "reused"),
    [
        ((), 0),
        (("--lookahead", "1"), 0),
        (("--lookahead", "3"), 1024),
        (("--timed", "--max-running", "1"), 1024),
        (("--timed", "--max-running", "1", "--lookahead", "0"), 0),
    ],
)
def test_an_announced_request_keeps_its_hit(run_cli, tmp_path, options, reused):
    others = [line(1024, [10 * index, 10 * index + 1]) for index in range(1, 5)]
    trace = write_trace(tmp_path / "trace", [line(1024, [1, 2]), *others, line(1100, [1, 2, 3])])
    result = simulate(run_cli, trace, "--pool-tokens", "3072", *options)
    assert (result["requests"], result["reused_tokens"]) == (6, reused)
