"""The manager under test, and everything that is compared with it."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from kvstate import (
    CacheConfig,
    KVCacheManager,
    LogConfig,
    Lookup,
    ReuseScope,
    SequenceHandle,
    Snapshot,
)
from kvstate.model import Event, ModelState, Tier, fold
from kvstate.model.state import SequenceModel
from kvstate.policies.lru import LeastRecentlyUsed
from kvstate.state.run import Run
from specs.driver.labels import LabelledRun
from specs.driver.orphans import losing_no_hit
from specs.driver.priorities import Priorities
from specs.driver.shadow import Prompt, Shadow
from specs.driver.stores import ListStore, Store
from specs.driver.wanted import Waiter, spared_by


class Observer(Protocol):
    def follow(self, events: Sequence[Event], snapshot: Snapshot) -> None:
        """Take one step's events, and compare the outcome with the manager's snapshot."""

    def restart(self, snapshot: Snapshot) -> None:
        """Start over from the present state, as one who joins late does."""


class Clock:
    def __init__(self) -> None:
        self.now = 0.0

    def __call__(self) -> float:
        return self.now


class Inbox(list[Event]):
    def __call__(self, events: Sequence[Event]) -> None:
        self.extend(events)


@dataclass
class Outside:
    """A store between two steps; see outside.py."""

    objects: dict[str, bytes] = field(default_factory=dict)
    # By key, what each object that should be found ends with: its scope, group and last label.
    sound: dict[str, tuple[ReuseScope, int, int]] = field(default_factory=dict)
    damaged: set[str] = field(default_factory=set)
    known: OrderedDict[bytes, bool] = field(default_factory=OrderedDict)  # by the `PrefixStore`


class ParentOfOldest(LeastRecentlyUsed):
    """An outside policy that names an interior run whenever it may."""

    def victim(self) -> Run:
        run = super().victim()
        parent = run.parent
        if parent is not None and parent.tier is Tier.DEVICE and not parent.holders:
            return parent
        return run


class Rig:
    def __init__(
        self,
        config: CacheConfig,
        *,
        interior: bool = False,
        light: bool = False,
        log: Path | LogConfig | None = None,
    ) -> None:
        """`interior` evicts by `ParentOfOldest`. `light` leaves out torch and the observers."""
        self.config = config
        self.interior = interior
        self.layout = config.layout
        self.has_windows = any(group.window for group in self.layout.groups)
        self.has_states = self.layout.recurrent is not None
        self.attention = range(len(self.layout.groups) - self.has_states)  # the other groups
        self.clock = Clock()
        self.list_store = ListStore(self.layout)
        self.stores: list[Store] = [self.list_store]
        self.priorities = Priorities(self.layout)
        self.observers: list[Observer] = []
        pool = None
        if not light:
            from specs.driver.torch_store import TorchStore

            self.stores.append(store := TorchStore(config))
            pool = store.pool
        policy = (lambda group, size: ParentOfOldest()) if interior else None
        self.cache = KVCacheManager(config, pool, log, policy=policy, clock=self.clock)
        self.inbox = Inbox()
        self.cache.subscribe(self.inbox)
        self.runs: list[LabelledRun] = []  # as of the last step
        self.model = ModelState.empty(self.layout)
        self.model.last_event = 0
        if not light:
            from specs.driver.observers import all_observers

            self.observers = all_observers(self)
        self.outside = Outside()
        self.sequences: list[Shadow] = []
        self.holds: list[Shadow] = []
        self.pins: list[Shadow] = []
        self.recent: list[Prompt] = []  # looked up after every step
        self.probes: list[Prompt] = []  # if there are any, looked up instead
        self.lookups: dict[tuple[Prompt, int | None], Lookup] = {}  # with `max_reuse`
        self.anchored: list[int] = []  # the chunks that could not change hands, after the last step
        self.waiting: list[Waiter] = []
        self.floors: dict[str | None, int] = {}  # in tokens, for each salt that has had a quota
        self.limits: dict[str | None, int] = {}  # in blocks
        self.held_by_salt: dict[str | None, list[int]] = {}  # after the last step
        self.forget_step()

    def forget_step(self) -> None:
        self.judged_by_limit: list[str | None] = []  # whose limit, not the pool, must be short
        self.spared: set[tuple[int, int]] = set()  # see `spared_by`
        self.events: list[Event] = []
        self.ended: list[Shadow] = []
        self.refused = False
        self.headroom = [0] * len(self.layout.groups)  # that an admission asked for
        self.saving: Shadow | None = None  # whose state the step should cache
        self.priorities.lost_passed_blocks.clear()
        self.appended: tuple[list[Shadow], NDArray[np.int64]] | None = None  # who, and their slots
        self.is_dropped: Callable[[ReuseScope, Sequence[int]], bool] | None = None

    @property
    def shadows(self) -> list[Shadow]:
        return self.sequences + self.holds + self.pins

    def handles(self, indices: Sequence[int]) -> list[SequenceHandle]:
        return [cast(SequenceHandle, self.sequences[index].handle) for index in indices]

    def handle(self, index: int) -> SequenceHandle:
        return self.handles([index])[0]

    def tables(self, shadow: Shadow) -> list[list[int]]:
        return [table.tolist() for table in self.model.sequences[shadow.handle.id].tables]

    def sequences_of(self, salt: str | None) -> list[SequenceModel]:
        """Those that count as this tenant's."""
        exempt = {shadow.handle.id for shadow in self.shadows if shadow.is_warm_up}
        everyone = self.model.sequences.items()
        return [s for number, s in everyone if s.scope.salt == salt and number not in exempt]

    def keeps_all(self, group: int) -> bool:
        return group in self.attention and self.layout.groups[group].window is None

    def is_storing(self, shadow: Shadow) -> bool:
        return shadow.may_store and self.model.sequences[shadow.handle.id].storing

    def is_duplicate(self, group: int, block: int) -> bool:
        return block in self.model.groups[group].twin_of

    def writers_of(self, group: int, index: int, block: int) -> list[Shadow]:
        """Those that have scheduled all of this block, and not committed it."""
        size = self.layout.tokens_per_block
        return [
            shadow
            for shadow in self.sequences
            if shadow.num_committed < (index + 1) * size <= shadow.num_scheduled
            and self.tables(shadow)[group][index] == block
        ]

    def has_due_deadlines(self) -> bool:
        pins = any(pin.deadline is not None and pin.deadline <= self.clock.now for pin in self.pins)
        return pins or bool(self.priorities.due(self.model, self.clock.now))

    def catch_up(self) -> None:
        """Give the events that have arrived to the model, the list store and the oracle."""
        arrived = self.inbox[:]
        self.inbox.clear()
        for event in arrived:
            if self.waiting and not any(self.floors.values()):
                self.spared |= spared_by(self.model, event, self.waiting)
            with nullcontext() if self.interior else losing_no_hit(self.model, event):
                fold(self.model, event)
            self.list_store.apply(event)
            self.priorities.apply(event, self.model, self.clock.now, bool(self.waiting))
        self.events += arrived
