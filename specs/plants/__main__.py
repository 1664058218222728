from typing import Annotated

import typer

from specs.driver import Case
from specs.plants import PLANTS, Plant, first_catch, planted
from specs.shrink import shrink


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
    with planted(plant):
        short = shrink(case, failure)
    if not all(map(_passes_unplanted, (case, short))):
        print(f"| {plant.name} | {plant.about} | **it fails without the plant too** | | |\n{short}")
        return False
    cells = (plant.name, plant.about, f"`{failure.name}`", len(short.steps), f"{num_steps:,}")
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if with_script:
        print(f"\n{short}\n")
    return True


def _passes_unplanted(case: Case) -> bool:
    return case.run()[1] is None


typer.run(main)
