"""Random steps for a cache with tenants and a queue, beside all the others."""

from collections.abc import Callable, Sequence
from typing import Any

from specs.driver import Case
from specs.hybrids import HybridWorkload
from specs.workload import SCOPES, Workload

MOST_WAITING = 4
SALTS = tuple(dict.fromkeys(scope.salt for scope in SCOPES))


class SharingWorkload(HybridWorkload):
    def draw(self) -> Case:
        return super().draw() if self.chance(2) else Workload.draw(self)

    def run(self, num_moves: int) -> None:
        self.features.add("scopes")
        extras = self.random.choice([_QUEUE, _TENANTS, _QUEUE + _TENANTS])
        self._extras: Sequence[Callable[[SharingWorkload], None]] = extras
        super().run(num_moves)

    def play(self, family: str) -> None:
        if self.chance(3):
            self.random.choice(self._extras)(self)
        super().play(family)

    def set_quota(self) -> None:
        random, size = self.random, self.driver.layout.tokens_per_block
        self.do(
            "set_quota",
            salt=random.choice(SALTS),
            floor=random.choice([0, 1, size, 2 * size, 3 * size, 5 * size]),
            limit=random.choice([None, None, None, size, 2 * size + 1, 4 * size]),
            lapse_after=random.choice([None, None, 0, 1, 2]),
        )

    def expect(self) -> None:
        if len(self.driver.waiting) < MOST_WAITING:
            self.do("expect", **self.prompt_arguments("tokens"), rank=self.random.randint(0, 1))
        else:
            self.random.choice([S.cancel, S.admit_waiting])(self)

    def cancel(self) -> None:
        if waiting := self.driver.waiting:
            self.do("cancel", index=self.random.randrange(len(waiting)))

    def admit_waiting(self) -> None:
        if self.driver.waiting:
            tokens, scope, media = self.random.choice(self.driver.waiting).prompt
            given: dict[str, Any] = {"max_reuse": None, "looked_up": True} if self.chance(2) else {}
            self.admit(tokens=list(tokens), scope=scope, media=media, **given)

    def flood(self) -> None:
        """A new prompt, so that blocks are evicted."""
        tokens = [3, *self.tokens(self.random.randint(1, 3) * self.driver.layout.tokens_per_block)]
        self.do("admit", tokens=tokens, scope=self.random.choice(SCOPES))
        for command in () if self.driver.refused else ("commit", "release"):
            self.do(command, sequence=len(self.driver.sequences) - 1)


S = SharingWorkload
_QUEUE = [S.expect, S.expect, S.expect, S.admit_waiting, S.flood, S.flood]
_TENANTS = [S.set_quota, S.set_quota, S.flood, S.flood, S.tick]
