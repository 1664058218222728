"""The rules for tenants and the waiting queue, beside all the others."""

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from kvstate import ReuseScope
from specs.driver import Case
from specs.machine.base import DrivenMachine, has_room
from specs.machine.hybrid import HybridMachine, hybrid_setups
from specs.machine.rules import FEW, PREFIXES, Holders, added, sequences
from specs.machine.strategies import UNSCOPED, Arguments, pick, setups
from specs.sharing import MOST_WAITING

SALTS = pick("x", None, "y")
BLOCKS = pick(1, 2, 3)


def has_waiting(machine: DrivenMachine) -> bool:
    return bool(machine.driver.waiting)


class SharingMachine(HybridMachine):
    @initialize(setup=setups() | hybrid_setups(), ending=pick("close", "drain"))
    def start(self, setup: tuple[Case, list[str]], ending: str) -> None:
        super().start(setup, ending)

    @rule(salt=SALTS, floor=pick(0, 1, 2, 9), limit=pick(None, 1, 2), lapse=pick(None, 1, 0))
    def set_quota(self, salt: str | None, floor: int, limit: int | None, lapse: int | None) -> None:
        size = self.driver.layout.tokens_per_block
        quota = {"floor": floor * size, "limit": limit and limit * size, "lapse_after": lapse}
        self.do("set_quota", salt=salt, **quota)

    @precondition(has_room)
    @rule(floor=BLOCKS, more=FEW, lapse=pick(None, 1), length=BLOCKS)
    def outlast_a_flood(self, floor: int, more: int, lapse: int | None, length: int) -> None:
        """A tenant fills its floor, or more, and does so again once others have come by."""
        self.set_quota("x", floor, None, lapse)
        for token in (1, 2):
            tokens = [token] * (floor + more) * self.driver.layout.tokens_per_block
            self.serve({"tokens": tokens, "scope": ReuseScope(salt="x")})
            self._flood(length)

    @precondition(has_room)
    @rule(target=sequences, limit=BLOCKS, length=BLOCKS, more=BLOCKS)
    def press_a_limit(self, limit: int, length: int, more: int) -> Holders:
        before, size = self.driver.sequences[:], self.driver.layout.tokens_per_block
        self.set_quota("y", 0, limit, None)
        request = {"tokens": [1] * length * size, "scope": ReuseScope(salt="y")}
        self.serve(request)
        for sequence in self.arrive(request, "commit") + self.arrive(request):
            self.extend(sequence, more * size, 0)
        return added(self.driver.sequences, before)

    @precondition(lambda machine: len(machine.driver.waiting) < MOST_WAITING)
    @rule(request=PREFIXES, rank=pick(0, 0, -1), is_cached=pick(True, True, False), length=BLOCKS)
    def expect(self, request: Arguments, rank: int, is_cached: bool, length: int) -> None:
        """Its blocks are cached after the call, and then other requests come by."""
        self.do("expect", **request, rank=rank)
        if is_cached and has_room(self):
            self.serve(request | {"tokens": [*request["tokens"], 1]})
            self._flood(length)

    @precondition(has_waiting)
    @rule(index=FEW)
    def cancel(self, index: int) -> None:
        self.do("cancel", index=index % len(self.driver.waiting))

    @precondition(has_waiting)
    @precondition(has_room)
    @rule(target=sequences, index=FEW, by_handle=st.booleans())
    def admit_waiting(self, index: int, by_handle: bool) -> Holders:
        before, waiting = self.driver.sequences[:], self.driver.waiting
        tokens, scope, media = waiting[index % len(waiting)].prompt
        request = {"tokens": list(tokens), "scope": scope, "media": media, "looked_up": by_handle}
        self.arrive(request, "commit")
        return added(self.driver.sequences, before)

    def _flood(self, length: int) -> None:
        size = self.driver.layout.tokens_per_block
        for token in range(3, 4 + self.traffic.blocks_per_group // length):
            self.serve({"tokens": [token] * length * size, "scope": UNSCOPED})
