"""What a run has exercised. A suite that never reaches some situation proves nothing about it."""

from collections import Counter
from typing import get_args

from kvstate.model import EVENT_TYPES, Copied, Created, Evicted, Moved, Stored, SubtreeReleased
from kvstate.model.events import Reason
from specs.driver import Driver, Step
from specs.driver.steps import COMMANDS

_BY_TIER = (Copied, Evicted, Moved, SubtreeReleased)
# The driver begins after `Created`; a cache that had not emitted it would fail `events-in-order`.
EVENTS = {kind.__name__ for kind in EVENT_TYPES if kind is not Created}
REQUIRED = {
    *EVENTS,
    *(f"reason {reason}" for reason in get_args(Reason) if reason != "start"),
    *(f"{kind.__name__} {tier}" for kind in _BY_TIER for tier in ("DEVICE", "HOST")),
    *(f"call {command}" for command in COMMANDS if command != "mistake"),
    "refused mistake",
    *(f"refused {command}" for command in ("admit", "append", "extend", "add_dummies", "pin")),
    *("Copied grow", "Copied partial", "LeafFreed commit", "LeafFreed partial"),
    *("SubtreeReleased pressure", "Stored over host copies", "Stored with media"),
}


class Coverage(Counter[str]):
    def note(self, driver: Driver, step: Step) -> None:
        self[f"{'refused' if driver.refused else 'call'} {step.command}"] += 1
        for event in driver.events:
            kind = event.kind
            self.update(
                (
                    kind,
                    f"{kind} {event.reason}",
                    f"reason {event.reason}",
                    f"{kind} {event.tier.name}",
                )
            )
            if isinstance(event, Stored):
                self["Stored over host copies"] += bool(event.replaced)
                self["Stored with media"] += bool(event.media)

    def missing(self) -> list[str]:
        return sorted(name for name in REQUIRED if not self[name])

    def num_events(self) -> int:
        return sum(self[kind] for kind in EVENTS)
