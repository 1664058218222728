import time
from typing import Annotated

import typer
from hypothesis.internal.conjecture import engine
from hypothesis.reporting import with_reporter

from specs import command
from specs.plants import PLANTS, Plant, first_catch, planted
from specs.plants.planting import SEEDS
from specs.shrink import shrink as fewer_steps


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Plants; by default all.")] = None,
    shrink: Annotated[int, typer.Option(min=0, help="The most seconds for each; 0 for none.")] = 30,
) -> None:
    """Run the state machine on each planted bug, and print what caught it and the calls."""
    known = {plant.name: plant for plant in PLANTS}
    if unknown := set(names or ()) - set(known):
        raise typer.BadParameter(f"no plant {min(unknown)!r}; there are {', '.join(known)}")
    engine.MAX_SHRINKING_SECONDS = shrink  # Hypothesis documents this, and has no setting for it
    caught = [_report(known[name], shrink > 0) for name in names or known]
    print(f"{sum(caught)} of {len(caught)} caught, in {time.process_time():.0f} CPU s")
    raise typer.Exit(not all(caught))


def _report(plant: Plant, shrink: bool) -> bool:
    start = time.process_time()
    for seed in SEEDS:
        if found := first_catch(plant, [seed]):
            break
    seconds = time.process_time() - start
    if found is not None and shrink:
        with with_reporter(lambda message: None):  # it complains of the time limit
            found = first_catch(plant, [seed], shrink=True)
    if found is None:
        print(f"{plant.name}: MISSED in {seconds:.1f} CPU s", flush=True)
        return False
    is_real = found.case.run(light=not plant.needs_observers)[1] is None
    verdict = f"caught by {found.failure.name}" if is_real else "FAILS WITHOUT THE PLANT TOO"
    print(f"{plant.name}: {verdict} on seed {seed}, after {seconds:.1f} CPU s", flush=True)
    if shrink:
        with planted(plant):
            case = fewer_steps(found.case, found.failure)
        before, after = len(found.case.steps), len(case.steps)
        print(f"    # {before} calls as Hypothesis left them, {after} after deleting steps")
        print(*(f"    {line}" for line in case.lines()), sep="\n", flush=True)
    return is_real


command.run(main)
