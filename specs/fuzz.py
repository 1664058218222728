"""Seeded random runs with every check after every step: `python -m specs.fuzz --steps N`."""

import time
from itertools import count
from typing import Annotated, NamedTuple

import typer

from specs import command
from specs.coverage import Coverage
from specs.driver import Case, CheckFailed
from specs.hybrids import HybridWorkload
from specs.memory import is_flat, resident_megabytes
from specs.sharing import SharingWorkload
from specs.shrink import shrink
from specs.stores import StoreWorkload
from specs.workload import Workload

MOVES_PER_RUN = (40, 40, 80, 300)


class Outcome(NamedTuple):
    case: Case
    failure: CheckFailed | None


def play(
    seed: int,
    coverage: Coverage | None = None,
    *,
    light: bool = False,
    hybrid: bool = False,
    sharing: bool = False,
    stores: bool = False,
) -> Outcome:
    """One run, from a new cache to its close."""
    kind = SharingWorkload if sharing else HybridWorkload if hybrid else Workload
    kind = StoreWorkload if stores else kind
    workload, failure = kind(seed, light=light, overlapped=seed % 3 != 0), None
    if coverage is not None:
        workload.on_step = coverage.note
    try:
        workload.run(workload.random.choice(MOVES_PER_RUN))
        workload.do("close")
    except CheckFailed as error:
        failure = error
    return Outcome(workload.case(), failure)


def main(
    steps: Annotated[int, typer.Option(min=1)] = 1_000_000,
    first_seed: int = 0,
    full_every: Annotated[
        int, typer.Option(min=1, help="One run in so many has torch, the log and the feed.")
    ] = 10,
) -> None:
    coverage, done, memory = Coverage(), 0, list[float]()
    for seed in count(first_seed):
        features = {"hybrid": seed % 7 < 3, "sharing": seed % 11 < 3, "stores": seed % 13 == 0}
        case, failure = play(seed, coverage, light=seed % full_every != 0, **features)
        if failure is not None:
            print(f"# seed {seed} fails {failure.name}; shrinking", flush=True)
            print(shrink(case, failure))
            raise typer.Exit(1) from failure
        done += len(case.steps)
        if done * 10 // steps > len(memory):
            memory.append(resident_megabytes())
            progress = f"{done:,} steps, {seed - first_seed + 1:,} runs, {memory[-1]:.1f} MB"
            print(f"{progress}, {time.process_time():.0f} CPU s", flush=True)
        if done >= steps:
            break
    print(f"no divergence in {coverage.num_events:,} events")
    if not is_flat(memory):
        print("but memory grows")
        raise typer.Exit(1)
    if missing := coverage.missing():
        print(f"but these never occurred: {', '.join(missing)}")
        raise typer.Exit(1)


if __name__ == "__main__":
    command.run(main)
