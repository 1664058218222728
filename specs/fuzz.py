"""Seeded random runs with every check after every step: `python -m specs.fuzz --steps N`."""

import time
from itertools import count
from random import Random
from typing import Annotated, NamedTuple

import typer

from specs.coverage import Coverage
from specs.driver import CheckFailed
from specs.memory import resident_megabytes
from specs.shrink import Case, shrink
from specs.workload import Workload, families

MOVES_PER_RUN = (40, 40, 80, 300)


class Outcome(NamedTuple):
    case: Case
    failure: CheckFailed | None


def play(seed: int, coverage: Coverage | None = None, *, light: bool = False) -> Outcome:
    """One run, from a new cache to its close."""
    random = Random(seed)
    workload, failure = Workload(random, light=light), None
    if coverage is not None:
        workload.on_step = coverage.note
    try:
        for family in families(random, random.choice(MOVES_PER_RUN)):
            workload.play(family)
        workload.do("close")
    except CheckFailed as error:
        failure = error
    driver = workload.driver
    return Outcome(Case(driver.config, driver.interior, tuple(workload.steps)), failure)


def main(
    steps: Annotated[int, typer.Option(min=1)] = 1_000_000,
    first_seed: int = 0,
    light: Annotated[bool, typer.Option(help="Leave out torch, the log and the feed.")] = False,
) -> None:
    coverage, done, tenths = Coverage(), 0, 0
    for seed in count(first_seed):
        case, failure = play(seed, coverage, light=light)
        if failure is not None:
            print(f"# seed {seed} fails {failure.name}\n{shrink(case, failure)}")
            raise typer.Exit(1) from failure
        done += len(case.steps)
        if done * 10 // steps > tenths:
            tenths = done * 10 // steps
            memory, seconds = resident_megabytes(), time.process_time()
            runs = seed - first_seed + 1
            print(
                f"{done:,} steps, {runs:,} runs, {memory:.1f} MB, {seconds:.0f} CPU s", flush=True
            )
        if done >= steps:
            break
    print(f"no divergence in {coverage.num_events():,} events")
    if missing := coverage.missing():
        print(f"but these never occurred: {', '.join(missing)}")
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
