"""Deadlines of pins and priorities. They take effect before any call that depends on them."""

from kvstate.manager.branching import finish
from kvstate.manager.core import Core
from kvstate.manager.sequence import running_of
from kvstate.model import Reprioritized
from kvstate.model.terms import DEFAULT_PRIORITY


def expire(core: Core) -> None:
    journal = core.journal
    with journal:
        now = journal.now
        for pin in [
            p for p in core.pins.values() if p.expires_at is not None and p.expires_at <= now
        ]:
            finish(core, running_of(pin), "expire")
        for group in core.groups:
            deadlines = group.tree.deadlines
            while deadlines and (first := deadlines.first())[0] <= now:
                run = first[1]
                assert run.tier is not None
                stamp = journal.stamp(None, "expire", group.index, run.tier)
                journal.emit(Reprioritized(*stamp, run.blocks[:], DEFAULT_PRIORITY, None))
