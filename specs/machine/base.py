"""What the rules stand on: the driver, the record of its steps, and their preconditions."""

from dataclasses import replace
from typing import Any

from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
)

from specs.coverage import Coverage
from specs.driver import Case, CheckFailed, Counterexample, Step, room
from specs.driver.blocks import ids, num_available
from specs.driver.shadow import Shadow
from specs.machine.strategies import (
    UNSCOPED,
    Arguments,
    Traffic,
    pick,
    setups,
)

MOST_SEQUENCES = 6


class DrivenMachine(RuleBasedStateMachine):
    def __init__(self, *, light: bool = False, coverage: Coverage | None = None) -> None:
        super().__init__()
        self._light, self._coverage = light, coverage
        self._steps: list[Step] = []
        self._can_close = False

    @initialize(setup=setups(), ending=pick("close", "drain"))
    def start(self, setup: tuple[Case, list[str]], ending: str) -> None:
        (self._setup, options), self._ending = setup, ending
        self.driver = self._setup.start(light=self._light)
        self.traffic = Traffic(self._setup.config, options)
        self.looked_up: list[Arguments] = []

    def teardown(self) -> None:
        if self._can_close:
            self.do(self._ending)

    def do(self, command: str, **arguments: Any) -> bool:
        """Take a step of the driver. Returns whether the call was accepted."""
        self._steps.append(step := Step(command, arguments))
        self._can_close = False
        try:
            self.driver.step(command, **arguments)
        except CheckFailed as failure:
            case = replace(self._setup, steps=tuple(self._steps))
            raise Counterexample(case, failure) from failure
        self._can_close = True
        if self._coverage is not None:
            self._coverage.note(self.driver, step)
        return not self.driver.refused

    def on(self, sequence: Shadow, command: str, **arguments: Any) -> bool:
        """A bundle may still have a sequence that a retraction ended. Its steps are left out."""
        running = self.driver.sequences
        return sequence in running and self.do(
            command, sequence=running.index(sequence), **arguments
        )

    def together(self, first: Shadow, company: str, command: str, **arguments: Any) -> bool:
        batch = self.batch(first, company)
        return bool(batch) and self.do(command, batch=batch, **arguments)

    def batch(self, first: Shadow, company: str) -> list[int]:
        everyone = self.driver.sequences
        others = [s for s in everyone if company == "all" or s.family == first.family]
        members = [first] if company == "alone" else others
        return [everyone.index(member) for member in members if member in everyone]

    def arrive(self, request: Arguments, *then: str) -> list[Shadow]:
        """Admit a request, and unless it is refused, take these steps with it."""
        scope, media = request.get("scope", UNSCOPED), request.get("media", ())
        self.traffic.remember(request["tokens"], scope, media)
        admitted = self.driver.sequences[-1:] if self.do("admit", **request) else []
        for command in then if admitted else ():
            self.on(admitted[0], command)
        return admitted


def has_room(machine: DrivenMachine) -> bool:
    return len(machine.driver.sequences) < MOST_SEQUENCES


def has_blocks(machine: DrivenMachine) -> bool:
    """A full pool is left to `admit`, so that a run is not spent on refusals."""
    layout, model = machine.driver.layout, machine.driver.model
    if layout.arena is not None:
        return has_room(machine) and room.most_blocks(machine.driver, 1) >= 1
    held = max(
        (len(ids(layout, space[0])) - num_available(model, space[0])) // len(space)
        for space in layout.spaces
    )
    return has_room(machine) and held + 2 <= machine.traffic.blocks_per_group


def has_cached(machine: DrivenMachine) -> bool:
    return bool(machine.driver.runs)


def has_sequences(machine: DrivenMachine) -> bool:
    return bool(machine.driver.sequences)


def has_few_holds(machine: DrivenMachine) -> bool:
    return len(machine.driver.holds) < 2


def has_scopes(machine: DrivenMachine) -> bool:
    return "scope" in machine.traffic.options


def has_windows(machine: DrivenMachine) -> bool:
    return machine.driver.has_windows


def overlaps(machine: DrivenMachine) -> bool:
    return "overlap" in machine.traffic.options


def has_deadlines(machine: DrivenMachine) -> bool:
    timed = any(run.duration is not None for run, _, _ in machine.driver.runs)
    return timed or any(pin.deadline is not None for pin in machine.driver.pins)


def is_in_use(machine: DrivenMachine) -> bool:
    """Keeps a run from being spent on calls that have nothing to act on."""
    return bool(machine.driver.events) and bool(machine.driver.runs or machine.driver.sequences)
