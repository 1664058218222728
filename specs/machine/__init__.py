"""The Hypothesis state machine. `python -m specs.machine` runs it for long, on fresh seeds."""

from specs.machine.overlap import CacheMachine
from specs.machine.running import CI_SEEDS, run_machine

__all__ = ["CI_SEEDS", "CacheMachine", "run_machine"]
