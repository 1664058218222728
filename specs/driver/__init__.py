"""A real manager, the reference model and a fake engine in lock-step, checked after every step.

The stateful suite, the fuzzer, the explorer and the planted bugs all go through `Driver.step`.
"""

from specs.driver.failures import Check, CheckFailed
from specs.driver.steps import Driver, Step, script

__all__ = ["Check", "CheckFailed", "Driver", "Step", "script"]
