"""The search. Breadth first, so the first counterexample is a shortest one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from specs.coverage import Coverage
from specs.driver import Case, Check, CheckFailed, Counterexample, Driver, Step
from specs.driver.checks import check_standing
from specs.driver.labels import label_runs
from specs.driver.steps import named_failures
from specs.explore.copies import Copier
from specs.explore.key import state_key, tree_key
from specs.explore.worlds import World

STATES_PER_REPLAY = 1000
DRAIN = Step("drain", {})
Path: TypeAlias = "tuple[Path, Step] | None"


@dataclass
class Search:
    world: World
    coverage: Coverage = field(default_factory=Coverage)
    seen: set[bytes] = field(default_factory=set)
    num_transitions: int = 0
    depth: int = 0
    exhausted: bool = False  # no longer path leads to a new state
    _copier: Copier = field(default_factory=Copier)
    _trees: set[bytes] = field(default_factory=set)
    _path: Path = None  # of the transition in progress

    def run(
        self, max_depth: int | None, on_level: Callable[["Search"], None] | None = None
    ) -> "Search":
        """Raises `Counterexample`."""
        world = self.world
        start = Driver(world.config, interior=world.interior, light=True)
        self.seen.add(state_key(start))
        frontier: list[tuple[bytes, Path]] = [(self._copier.freeze(start), None)]
        while frontier and self.depth != max_depth:
            self.depth += 1
            level, frontier, known = frontier[::-1], [], len(self.seen)
            while level:
                frontier += self._expand(*level.pop(), keep=self.depth != max_depth)
            self.exhausted = len(self.seen) == known
            if on_level is not None:
                on_level(self)
        return self

    def _expand(self, frozen: bytes, before: Path, *, keep: bool) -> list[tuple[bytes, Path]]:
        driver = self._copier.thaw(frozen)
        runs = driver.runs = label_runs(driver.cache.snapshot())
        found: list[tuple[bytes, Path]] = []
        for index, step in enumerate(list(self.world.steps(driver))):
            driver = self._copier.thaw(frozen) if index else driver
            driver.runs, self._path = runs, (before, step)
            self.num_transitions += 1
            try:
                with named_failures():
                    key = self._visit(driver, step, found if keep else None)
                if key is not None and len(self.seen) % STATES_PER_REPLAY == 0:
                    self._replay(self._path, key)
            except CheckFailed as failure:
                raise Counterexample(self._case(self._path, failure), failure) from failure
        return found

    def _visit(
        self, driver: Driver, step: Step, found: list[tuple[bytes, Path]] | None
    ) -> bytes | None:
        """Take the step. If the state is new, check it, use it up and return its key."""
        driver.transition(step)
        key = state_key(driver)
        if key in self.seen:
            return None
        self.seen.add(key)
        self.coverage.note(driver, step)
        if (tree := tree_key(driver)) not in self._trees:  # lookups read nothing else
            self._trees.add(tree)
            driver.probes = self.world.probes
        driver.recent = []
        check_standing(driver)
        path = self._path
        if found is not None:
            found.append((self._copier.freeze(driver), path))
        self._path = (path, DRAIN)
        driver.act(DRAIN)
        self._path = path
        return key

    def _replay(self, path: Path, key: bytes) -> None:
        """Reach the state anew with the pool, the log and the feed, and with no copying."""
        driver = Driver(self.world.config, interior=self.world.interior)
        for step in self._case(path).steps:
            driver.step(step.command, **step.arguments)
        if state_key(driver) != key:
            raise RuntimeError(f"copies of the driver go their own way:\n{self._case(path)}")

    def _case(self, path: Path, failure: CheckFailed | None = None) -> Case:
        steps: list[Step] = []
        while path is not None:
            path, step = path
            steps.append(step)
        probes = self.world.probes if failure and failure.name is Check.HIT_EQUALS_MODEL else ()
        return Case(self.world.config, self.world.interior, tuple(steps[::-1]), tuple(probes))
