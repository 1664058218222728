"""Random steps for a cache with a store, beside all the others."""

from dataclasses import replace

from specs.driver import Case
from specs.hybrids import HybridWorkload
from specs.workload import Workload


class StoreWorkload(HybridWorkload):
    def draw(self) -> Case:
        case = super().draw() if self.chance(2) else Workload.draw(self)
        config = case.config.model_copy(update={"kv_lookahead": 0})  # which no store takes
        return replace(case, config=config)

    def play(self, family: str) -> None:
        if self.chance(3):
            command = self.random.choice(["save", "prefetch"])
            self.do(command, **self.prompt_arguments("tokens"))
        if self.chance(20):
            how = self.random.choice(["flip", "lose"])
            self.do("spoil", which=self.random.randrange(10), how=how)
        super().play(family)
