"""Deadlines of pins and priorities. They take effect before any call that depends on them."""

from math import inf

from kvstate.manager.branching import finish
from kvstate.manager.core import Core
from kvstate.manager.sequence import running_of
from kvstate.model import Reprioritized
from kvstate.model.terms import DEFAULT_PRIORITY


def expire(core: Core) -> None:
    journal = core.journal
    with journal:
        if core.next_pin_deadline <= journal.now:
            _expire_pins(core)
        for group in core.groups:
            deadlines = group.tree.deadlines
            while deadlines and (first := deadlines.first())[0] <= journal.now:
                run = first[1]
                assert run.tier is not None
                stamp = journal.stamp(None, "expire", group.index, run.tier)
                journal.emit(Reprioritized(*stamp, run.blocks[:], DEFAULT_PRIORITY, None))


def _expire_pins(core: Core) -> None:
    core.next_pin_deadline = inf
    for pin in list(core.pins.values()):
        deadline = inf if pin.expires_at is None else pin.expires_at
        if deadline <= core.journal.now:
            finish(core, running_of(pin), "expire")
        else:
            core.next_pin_deadline = min(core.next_pin_deadline, deadline)
