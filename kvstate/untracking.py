"""Keeping what grows with a cache out of the garbage collector's passes, which would stall a step.

CPython tracks an array only because it refers to its own type, so an untracked one hides no circle.
It is freed as ever, when its last reference goes. None of the collector's settings changes.
"""

import ctypes
from array import array
from collections.abc import Callable, Iterable
from typing import Final

from msgspec.structs import astuple

from kvstate.model.events import Event
from kvstate.model.terms import Blocks

MOST_TRACKED: Final = 2048  # runs or queued commands; a pass over so many is short

# Part of the stable ABI. It does nothing to an array that is untracked already.
untrack: Callable[[Blocks], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)


def untracked(events: Iterable[Event]) -> tuple[Event, ...]:
    """The events, for a long wait. The collector stops tracking such a tuple at its first pass."""
    kept = tuple(events)
    for event in kept:
        for field in astuple(event):
            if type(field) is array:
                untrack(field)
    return kept
