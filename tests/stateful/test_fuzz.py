"""The plain fuzzer, whose runs are ten times as long as the state machine's."""

import pytest

from specs.driver import Counterexample
from specs.fuzz import play


@pytest.mark.parametrize("seed", range(12))
def test_a_seeded_run_keeps_every_check(seed):
    case, failure = play(seed, light=seed % 4 != 0)
    assert failure is None, Counterexample(case, failure)
