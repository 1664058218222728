"""Running the machine as many short searches, one for each seed.

From its tenth run on, a search spends most runs on near copies of earlier ones. Fresh runs find
faults in a cache sooner, so a search stops before that.
"""

from collections.abc import Iterable
from unittest.mock import patch

import hypothesis
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants
from hypothesis.stateful import run_state_machine_as_test

from specs.coverage import Coverage
from specs.machine.hybrid import HybridMachine
from specs.machine.overlap import CacheMachine
from specs.machine.sharing import SharingMachine
from specs.machine.stores import StoreMachine

RUNS_PER_SEED = 9
CI_SEEDS = range(20)
HYBRID_SEEDS = range(3)
STORE_SEEDS = range(2)
SHARING_SEEDS = range(2)
CI_RULES = 30


def run_machine(
    seeds: Iterable[int] = CI_SEEDS,
    *,
    rules: int = CI_RULES,
    light: bool = False,
    hybrid: bool = False,
    stores: bool = False,
    sharing: bool = False,
    shrink: bool = True,
    coverage: Coverage | None = None,
) -> None:
    """Raises `Counterexample`. A seed gives the same runs, with the light driver or the full."""

    def machine() -> CacheMachine:
        kind = StoreMachine if stores else HybridMachine if hybrid else CacheMachine
        return (SharingMachine if sharing else kind)(light=light, coverage=coverage)

    chosen = settings(
        max_examples=RUNS_PER_SEED,
        stateful_step_count=rules,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        deadline=None,
        database=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    # Hypothesis also draws literals from whichever of our modules are loaded, and has no setting
    # against it. A seed would then give other runs in another process.
    with patch.multiple(providers, _get_local_constants=Constants, CONSTANTS_CACHE={}):
        for seed in seeds:
            seeded = hypothesis.seed(seed)(machine)
            run_state_machine_as_test(seeded, settings=chosen)  # type: ignore[arg-type]
