"""The plain fuzzer, whose runs are ten times as long as the state machine's."""

import pytest

from specs.driver import Counterexample
from specs.fuzz import play
from specs.plants import PLANTS, planted
from specs.shrink import shrink


@pytest.mark.parametrize("seed", range(12))
def test_a_seeded_run_keeps_every_check(seed):
    case, failure = play(seed, light=seed % 4 != 0)
    assert failure is None, Counterexample(case, failure)


def test_a_failing_run_is_shrunk_to_a_few_steps():
    (plant,) = (plant for plant in PLANTS if plant.name == "skipped-copy-on-write")
    with planted(plant):
        case, failure = next(run for seed in range(20) if (run := play(seed, light=True)).failure)
        short = shrink(case, failure)
        assert short.run(light=True)[1].name == failure.name
    assert len(short.steps) <= 6
