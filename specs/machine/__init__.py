"""The Hypothesis state machine. `python -m specs.machine` runs it for long, on fresh seeds."""

from specs.machine.hybrid import HybridMachine
from specs.machine.overlap import CacheMachine
from specs.machine.running import CI_SEEDS, HYBRID_SEEDS, SHARING_SEEDS, STORE_SEEDS, run_machine
from specs.machine.sharing import SharingMachine

__all__ = [
    "CI_SEEDS",
    "HYBRID_SEEDS",
    "SHARING_SEEDS",
    "STORE_SEEDS",
    "CacheMachine",
    "HybridMachine",
    "SharingMachine",
    "run_machine",
]
