"""A fuzzer for any prefix cache: write an `Adapter`, and get shrunk examples of its faults."""

from importlib.util import find_spec

if find_spec("hypothesis") is None:
    raise ModuleNotFoundError(
        "kvstate.testing needs Hypothesis: pip install 'kvstate[testing]'", name="hypothesis"
    )

from kvstate.testing.adapter import Adapter, Cleared, Removed, Stored
from kvstate.testing.faults import ManagerFault
from kvstate.testing.machine import check_manager
from kvstate.testing.trial import Coverage, Trial

__all__ = [
    "Adapter",
    "Cleared",
    "Coverage",
    "ManagerFault",
    "Removed",
    "Stored",
    "Trial",
    "check_manager",
]
