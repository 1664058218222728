from typing import Annotated
from unittest.mock import patch

import typer

from specs.driver import Case, CheckFailed
from specs.fuzz import play
from specs.plants import PLANTS, Plant, first_catch, planted
from specs.plants.planting import MOST_SEEDS
from specs.shrink import shrink

_SECONDS_TO_HANG = 0.2
_MORE_SEEDS = 150
_SHORT_ENOUGH = 25


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Plants; by default all.")] = None,
    scripts: Annotated[bool, typer.Option(help="Print each shrunk failure as well.")] = False,
) -> None:
    """Fuzz each planted bug until a check catches it, and print the table."""
    known = {plant.name: plant for plant in PLANTS}
    if unknown := set(names or ()) - set(known):
        raise typer.BadParameter(f"no plant {min(unknown)!r}; there are {', '.join(known)}")
    print("| Plant | The bug | Caught by | Steps, shrunk | Steps fuzzed |")
    print("| --- | --- | --- | ---: | ---: |")
    caught = [_report(known[name], scripts) for name in names or known]
    raise typer.Exit(not all(caught))


def _report(plant: Plant, with_script: bool) -> bool:
    catch = first_catch(plant)
    if catch is None:
        print(f"| {plant.name} | {plant.about} | **nothing** | | |")
        return False
    num_steps, (case, failure) = catch
    assert failure is not None
    with planted(plant), patch("specs.driver.steps.CPU_SECONDS_PER_STEP", _SECONDS_TO_HANG):
        short = shrink(_short_start(plant, case, failure), failure)
    if short.run(light=not plant.needs_observers)[1] is not None:
        print(f"| {plant.name} | {plant.about} | **it fails without the plant too** | | |\n{short}")
        return False
    cells = (plant.name, plant.about, f"`{failure.name}`", len(short.steps), f"{num_steps:,}")
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if with_script:
        print(f"\n{short}\n")
    return True


def _short_start(plant: Plant, case: Case, failure: CheckFailed) -> Case:
    """Shrinking a long run costs more than looking for a short one."""
    for seed in range(MOST_SEEDS, MOST_SEEDS + _MORE_SEEDS):
        if len(case.steps) <= _SHORT_ENOUGH:
            break
        other, outcome = play(seed, light=not plant.needs_observers)
        if outcome is not None and outcome.name == failure.name:
            case = min(case, other, key=lambda run: len(run.steps))
    return case


typer.run(main)
