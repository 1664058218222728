"""What a run has exercised. A suite that never reaches some situation proves nothing about it."""

from typing import get_args

from kvstate.model import (
    EVENT_TYPES,
    Copied,
    Created,
    Evicted,
    Moved,
    Stored,
    SubtreeReleased,
    Tier,
)
from kvstate.model.events import Reason
from specs.driver import Driver, Step
from specs.driver.steps import COMMANDS, STORE_COMMANDS

_BY_TIER = (Copied, Evicted, Moved, SubtreeReleased)
# The driver begins after `Created`; a cache that had not emitted it would fail `events-in-order`.
EVENTS = {kind.__name__ for kind in EVENT_TYPES if kind is not Created}
REQUIRED = {
    *EVENTS,
    *(f"reason {reason}" for reason in get_args(Reason) if reason != "start"),
    *(f"{kind.__name__} {tier}" for kind in _BY_TIER for tier in ("DEVICE", "HOST")),
    *(f"call {command}" for command in (*COMMANDS, *STORE_COMMANDS) if command != "mistake"),
    "refused mistake",
    *("Forgotten load", "Forgotten clear"),
    *(f"refused {command}" for command in ("admit", "append", "extend", "add_dummies", "pin")),
    *("Copied grow", "Copied partial", "LeafFreed commit", "LeafFreed partial"),
    *("SubtreeReleased pressure", "Stored over host copies", "Stored with media"),
    *("Evicted commit", "Copied fork", "Stored schedule", "SubtreeReleased retract"),
    *("Finished retract", "refused grow", "refused release", "refused resize"),
    *("Relocated pressure", "Relocated resize", "Granted HOST", "Surrendered pressure"),
    *("Checkpointed checkpoint", "Checkpointed release", "Released checkpoint"),
    *(f"state {what}" for what in ("Copied partial", "Copied grow", "Moved pressure")),
    *(f"state Released {reason}" for reason in ("commit", "truncate")),
}


class Coverage:
    def __init__(self) -> None:
        self._calls: set[tuple[bool, str]] = set()
        self._events: set[tuple[type, str, Tier]] = set()
        self._rare: set[str] = set()
        self.num_steps = self.num_events = 0

    def note(self, driver: Driver, step: Step) -> None:
        self._calls.add((driver.refused, step.command))
        self.num_steps += 1
        self.num_events += len(driver.events)
        for event in driver.events:
            self._events.add((type(event), event.reason, event.tier))
            if event.group == driver.layout.recurrent:
                self._rare.add(f"state {event.kind} {event.reason}")
            if isinstance(event, Stored) and event.replaced:
                self._rare.add("Stored over host copies")
            if isinstance(event, Stored) and event.media:
                self._rare.add("Stored with media")

    def missing(self) -> list[str]:
        seen = {f"{'refused' if refused else 'call'} {name}" for refused, name in self._calls}
        for kind, reason, tier in self._events:
            name = kind.__name__
            seen |= {name, f"{name} {reason}", f"{name} {tier.name}", f"reason {reason}"}
        return sorted(REQUIRED - seen - self._rare)
