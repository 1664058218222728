"""A run of the driver, as data and as a program."""

from dataclasses import dataclass, replace
from typing import Any

from kvstate import AttentionGroup, CacheConfig
from specs.driver.failures import CheckFailed
from specs.driver.shadow import Prompt
from specs.driver.steps import Driver, Step


@dataclass(frozen=True)
class Case:
    config: CacheConfig
    interior: bool = False
    steps: tuple[Step, ...] = ()
    probes: tuple[Prompt, ...] = ()
    bulk: bool = False

    def with_settings(self, **settings: Any) -> "Case":
        """The pool grows, so that shared and reserved ids leave each group about as many."""
        fields = {**dict(self.config), **settings}
        if fields["shared_blocks"]:
            fields["groups"] = [AttentionGroup(window=group.window) for group in fields["groups"]]
            fields["num_blocks"] *= len(fields["groups"])
        fields["num_blocks"] += fields["reserved_blocks"]
        return replace(self, config=CacheConfig(**fields))

    def start(self, **options: Any) -> Driver:
        driver = Driver(self.config, interior=self.interior, bulk=self.bulk, **options)
        driver.probes = list(self.probes)
        return driver

    def run(self, *, light: bool = False) -> tuple[int, CheckFailed | None]:
        """How many steps ran, and how the last one failed. Stops at a step with no holder."""
        driver = self.start(light=light)
        for count, step in enumerate(self.steps, 1):
            if not driver.has_holders_for(step):
                return count - 1, None
            try:
                driver.step(step.command, **step.arguments)
            except CheckFailed as failure:
                return count, failure
        return len(self.steps), None

    def lines(self) -> list[str]:
        settings = self.config.model_dump(exclude_defaults=True)
        fields = ", ".join(f"{name}={getattr(self.config, name)!r}" for name in settings)
        options = "".join(f", {name}=True" for name in ("interior", "bulk") if getattr(self, name))
        return [
            f"driver = Driver(CacheConfig({fields}){options})",
            *([f"driver.probes = {list(self.probes)}"] if self.probes else []),
            *map(str, self.steps),
        ]

    def __str__(self) -> str:
        """A program that repeats the steps, to run from the root of the checkout."""
        imports = ["from kvstate import *", "from specs.driver import Driver", ""]
        return "\n".join(imports + self.lines())


class Counterexample(Exception):
    def __init__(self, case: Case, failure: CheckFailed) -> None:
        super().__init__(case, failure)
        self.case = case
        self.failure = failure

    def __str__(self) -> str:
        return f"{self.failure}\n\n{self.case}"
