"""Waiting requests: their handles, and bringing back what they want while they wait."""

from collections.abc import Callable
from operator import add, sub

import numpy as np
from msgspec.structs import replace

from kvstate.manager.commands import pin
from kvstate.manager.commands.branch import finish
from kvstate.manager.journal import AttachedStore, Fetch, Journal
from kvstate.manager.progress import Roster
from kvstate.planning.hits import Hit, Lookup, find_hit, group_hit
from kvstate.planning.line import WaitingLine
from kvstate.planning.pins import check_hold
from kvstate.planning.prompt import Prompt
from kvstate.planning.room import check_room
from kvstate.planning.waiting import Hint
from kvstate.policies.stack import stack_layers
from kvstate.state.kinds import blocks_for
from kvstate.state.tree import DEVICE, HOST

_NOT_LOOKED_UP = -2, Hit(0, [])


class Expectation(Lookup):
    """A waiting request, as `expect` returns it. `admit` takes it in place of tokens.

    The hint ends when the request is admitted, on `cancel`, or when this handle is dropped.
    """

    __slots__ = ("__weakref__", "_hint", "_room")

    def __init__(self, room: "WaitingRoom", prompt: Prompt, rank: int) -> None:
        self._state, self._prompt, self._found = room._journal.state, prompt, _NOT_LOOKED_UP
        self._room, self._hint = room, room.line.add(self, prompt, rank)

    @property
    def is_waiting(self) -> bool:
        """Whether the hint still stands."""
        return self._hint in self._room.line.hints and self._hint not in self._room.line.cancelled

    @property
    def is_ready(self) -> bool:
        """Whether `admit` would go ahead without waiting for a store."""
        return all(fetch.poll() for fetch in self._room.fetches.get(self._hint, {}).values())

    def cancel(self) -> None:
        """The request will not come. This is safe at any time, and from any thread."""
        if self._hint in self._room.line.hints:
            self._room.line.cancelled.append(self._hint)

    def __repr__(self) -> str:
        return f"<Expectation of {self._prompt.length} tokens>"


class WaitingRoom:
    """Requests are *near* while the device has room for all their prompts, in the order announced.

    So what is brought back for one displaces nothing that an earlier one wants, and nothing
    under another tenant's floor.
    """

    def __init__(
        self, journal: Journal, roster: Roster, stores: Callable[[], tuple[AttachedStore, ...]]
    ) -> None:
        state = journal.state
        self._journal, self._roster = journal, roster
        self._stores, self._is_fetching = stores, False
        self.fetches: dict[Hint, dict[AttachedStore, Fetch]] = {}  # empty until they have begun
        self._has_host = any(space.has_host for space in state.spaces)
        self.far: dict[Hint, None] = {}
        self._near: dict[Hint, list[int]] = {}  # with its blocks by space
        self._near_blocks = [0] * len(state.spaces)
        self.line = journal.line = WaitingLine(state, self._ended)
        stack_layers(state, journal)

    def expect(self, prompt: Prompt, rank: int) -> Expectation:
        handle = Expectation(self, prompt, rank)
        if prompt.reusable and (self._has_host or self._stores()):
            self.far[handle._hint] = None
            self.bring_back()
        return handle

    def admitted(self, hint: Hint | None) -> None:
        self.line.admitted(hint)
        if self.far:
            self.bring_back(may_move=True)

    def bring_back(self, *, may_move: bool = False) -> None:
        state = self._journal.state
        if not may_move and self._could_move_tables():
            return
        self.line.tidy()
        while self.far:
            hint = next(iter(self.far))
            needed = self._blocks_of(hint.prompt)
            total = list(map(add, self._near_blocks, needed))
            if check_room(state, list(map(add, total, self._protected_from(hint.prompt)))):
                return
            del self.far[hint]
            self._near[hint], self._near_blocks = needed, total
            if self._has_host:
                self._onboard(hint.prompt)
            if self._stores():
                self.fetches[hint] = {}

    def fetch(self, *, may_move: bool = False) -> None:
        """Begin the reads of near requests, and cache those that have ended. It gives commands."""
        if self._is_fetching:
            return
        for hint in [hint for hint, fetches in self.fetches.items() if not fetches]:
            prompt = hint.prompt
            tokens = np.frombuffer(prompt.tokens, np.int32)
            self.fetches[hint] = {
                store: store.prefetch(tokens, prompt.scope, media=prompt.media)
                for store in self._stores()
            }
        while self.fetches and (may_move or not self._could_move_tables()):
            hint, fetches = next(iter(self.fetches.items()))
            if not all(fetch.poll() for fetch in fetches.values()):
                break
            self.finish_fetches(hint)

    def hint_of(self, request: Prompt | Lookup, prompt: Prompt) -> Hint | None:
        return request._hint if isinstance(request, Expectation) else self.line.hint_for(prompt)

    def finish_fetches(self, hint: Hint) -> None:
        """This waits for reads that are still running, up to their store's deadline."""
        fetches, self._is_fetching = self.fetches.pop(hint), True
        try:
            for store, fetch in fetches.items():
                if store in self._stores():
                    fetch.finish()
        finally:
            self._is_fetching = False

    def close(self) -> None:
        self.line.cancelled += self.line.hints
        self.line.tidy()
        self._stores = tuple  # or a handle that outlives the cache would keep it

    def _could_move_tables(self) -> bool:
        """An engine expects that of `admit`, but not of `expect` or `release`."""
        state = self._journal.state
        return bool(state.sequences and state.layout.arena and state.layout.arena.moves_running)

    def _blocks_of(self, prompt: Prompt) -> list[int]:
        state = self._journal.state
        end = blocks_for(prompt.length, state.size)
        return [
            sum(end - group.kind.first_needed(prompt.length) for group in groups)
            for groups in state.spaces.values()
        ]

    def _protected_from(self, prompt: Prompt) -> list[int]:
        """By space, the most idle blocks that other tenants' floors may cover."""
        state = self._journal.state
        if (tenants := state.tenants) is None:
            return [0] * len(state.spaces)
        own = tenants.by_salt.get(prompt.scope.salt)
        floors = list(map(sub, tenants.floors, own.floors)) if own else tenants.floors
        return [
            sum(min(floors[group.index], group.tree.num_idle[DEVICE]) for group in groups)
            for groups in state.spaces.values()
        ]

    def _onboard(self, prompt: Prompt) -> None:
        """Blocks come back only for a holder, so the hit is pinned for a moment."""
        journal, state = self._journal, self._journal.state
        hit = find_hit(state, prompt, prompt.reusable, written_only=True)
        tiers = (tier for group in state.groups for *_, tier in group_hit(group, hit).stretches)
        if HOST in tiers and check_hold(state, hit) is None:
            usable = replace(prompt, num_keys=prompt.reusable)
            holder = pin.place(journal, self._roster, usable, hit, "expected", None)
            finish(journal, self._roster, holder, "release")

    def _ended(self, hint: Hint) -> None:
        self.far.pop(hint, None)
        for fetch in self.fetches.pop(hint).values() if hint in self.fetches else ():
            fetch.cancel()
        if (needed := self._near.pop(hint, None)) is not None:
            self._near_blocks = list(map(sub, self._near_blocks, needed))
