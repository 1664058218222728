"""A real manager, the reference model and a fake engine in lock-step, checked after every step.

The state machine, the fuzzer, the explorer and the planted bugs all go through `Driver.step`.
"""

from specs.driver.case import Case, Counterexample
from specs.driver.failures import Check, CheckFailed
from specs.driver.steps import Driver, Step

__all__ = ["Case", "Check", "CheckFailed", "Counterexample", "Driver", "Step"]
