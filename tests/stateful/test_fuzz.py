"""Plain seeded runs. They are longer and less biased to small choices than Hypothesis's."""

from specs.coverage import Coverage
from specs.fuzz import play
from specs.shrink import shrink


def test_seeded_runs_keep_every_check_and_reach_every_situation():
    coverage = Coverage()
    for seed in range(60):
        case, failure = play(seed, coverage)
        assert failure is None, f"{failure}\n{shrink(case, failure)}"
    assert coverage.missing() == []


def test_an_idle_suite_is_told_what_it_missed():
    assert {"Evicted", "Moved HOST", "reason window", "call fork"} <= set(Coverage().missing())
