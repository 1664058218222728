"""Evicting in the usual order, but passing over a tenant that is at or under its floor.

A run that is passed over goes on its tenant's shelf, which is a policy of its own. It comes back
when it lapses, and while the tenant is above its floor the shelf gives back a run for each victim.
"""

from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import product
from math import inf
from typing import Protocol

from msgspec import Struct

from kvstate.planning.line import WaitingLine
from kvstate.policies.layer import Layer
from kvstate.state.policy import EvictionPolicy
from kvstate.state.run import Run
from kvstate.state.sequence import Actor, SequenceState
from kvstate.state.tenants import Tenants


class Occasion(Protocol):
    """When room is being made, for whom, and who waits."""

    now: float
    asker: Actor | None
    line: WaitingLine | None


class Shelf(Struct):
    """Its policy is made when there is first a choice, which on most shelves is never."""

    tickets: dict[Run, int]
    policy: EvictionPolicy | None = None


class Floors(Layer):
    def __init__(
        self,
        inner: EvictionPolicy,
        runs: Iterable[Run],
        groups: list[int],
        tenants: Tenants,
        new_policy: Callable[[str | None], EvictionPolicy],
        occasion: Occasion,
    ) -> None:
        super().__init__(inner, runs)
        self._groups, self._tenants = groups, tenants
        self._new_policy, self._occasion = new_policy, occasion
        self._shelves: dict[tuple[str | None, int], Shelf] = {}  # by salt and group
        self._shelved: dict[int, Run] = {}  # by ticket
        self._deadlines: list[tuple[float, int]] = []  # a heap, with tickets that may be stale
        self._last_ticket = 0

    def victim(self) -> Run:
        now, tenants, inner = self._occasion.now, self._tenants, self.inner
        while self._deadlines and self._deadlines[0][0] <= now:
            if (lapsed := self._shelved.get(heappop(self._deadlines)[1])) is not None:
                self._give_back(lapsed)
        for group in self._groups:
            if tenants.risen[group]:
                self._give_back_spare(group)
        while self.passed_on:
            run = inner.victim()
            tenant = tenants.by_salt.get(run.scope.salt)
            if tenant is None or not tenant.floors[run.group]:
                self._portion = inner.portion(run)
                return run
            if is_ancestor := run not in self.passed_on:
                run = self._offered_below(run)
            lapse_after = tenant.quota.lapse_after
            deadline = inf if lapse_after is None else run.idle_since + lapse_after
            excess = tenant.cached[run.group] - tenant.floors[run.group]
            if excess > 0 or deadline <= now:
                portion = len(run.blocks) if is_ancestor else inner.portion(run)
                self._portion = portion if deadline <= now or portion < excess else excess
                return run
            self._shelve(run, deadline)
        return self._last_resort()

    def give_back_all(self, salt: str | None) -> None:
        for group in self._groups:
            for run in list(shelf.tickets) if (shelf := self._shelves.get((salt, group))) else ():
                self._give_back(run)

    def _shelve(self, run: Run, deadline: float) -> None:
        self.passed_on.remove(run)
        self.inner.withdraw(run)
        if (shelf := self._shelves.get(key := (run.scope.salt, run.group))) is None:
            shelf = self._shelves[key] = Shelf({})
        shelf.tickets[run] = self._last_ticket = ticket = self._last_ticket + 1
        self._shelved[ticket] = run
        if shelf.policy is not None:
            shelf.policy.offer(run)
        heappush(self._deadlines, (deadline, ticket))
        if len(self._deadlines) > 2 * len(self._shelved):
            self._deadlines = sorted(each for each in self._deadlines if each[1] in self._shelved)

    def _give_back_spare(self, group: int) -> None:
        risen = self._tenants.risen[group]
        for tenant in list(risen):
            shelf = self._shelves.get((tenant.quota.salt, group))
            if shelf is None or tenant.cached[group] <= tenant.floors[group]:
                del risen[tenant]
            elif len(shelf.tickets) == 1:
                del risen[tenant]
                self._give_back(*shelf.tickets)
            else:
                self._give_back(self._policy_of(shelf).victim())

    def _last_resort(self) -> Run:
        """The tenant that needs the room pays first, and then the one nearest to lapsing."""
        asker = self._occasion.asker
        salts = [asker.scope.salt] if isinstance(asker, SequenceState) else []
        if not (keys := [key for key in product(salts, self._groups) if key in self._shelves]):
            while (run := self._shelved.get(self._deadlines[0][1])) is None:
                heappop(self._deadlines)
            keys = [(run.scope.salt, run.group)]
        policies = [self._policy_of(self._shelves[key]) for key in keys]
        victim, policy = min([(each.victim(), each) for each in policies], key=_last_use)
        self._portion = policy.portion(victim)
        return victim

    def _policy_of(self, shelf: Shelf) -> EvictionPolicy:
        if shelf.policy is None:
            shelf.policy = self._new_policy(next(iter(shelf.tickets)).scope.salt)
            for run in shelf.tickets:
                shelf.policy.offer(run)
        return shelf.policy

    def _withheld(self) -> list[Run]:
        return list(self._shelved.values())

    def _forget(self, run: Run) -> None:
        shelf = self._shelves[key := (run.scope.salt, run.group)]
        del self._shelved[shelf.tickets.pop(run)]
        if shelf.policy is not None:
            shelf.policy.withdraw(run)
        if not shelf.tickets:
            del self._shelves[key]


def _last_use(pair: tuple[Run, EvictionPolicy]) -> int:
    return pair[0].last_used
