import gc
import time
from typing import Annotated

import typer

from specs import command
from specs.coverage import EVENTS, Coverage
from specs.driver import Counterexample
from specs.explore.search import Search
from specs.explore.worlds import WORLDS


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Worlds; by default all.")] = None,
    long: Annotated[bool, typer.Option(help="Use each world's long bound.")] = False,
    depth: Annotated[int | None, typer.Option(min=1, help="Use this bound instead.")] = None,
) -> None:
    """Check every state that each world reaches within its bound on the number of commands."""
    known = {world.name: world for world in WORLDS}
    if unknown := set(names or ()) - set(known):
        raise typer.BadParameter(f"no world {min(unknown)!r}; there are {', '.join(known)}")
    gc.set_threshold(5000, 50, 100)  # each copy of the driver is garbage a moment later
    _row("world", "depth", "states", "transitions", "CPU s")
    states = transitions = 0
    coverage = Coverage()
    for world in map(known.__getitem__, names or known):
        started = time.process_time()
        try:
            search = Search(world, coverage)
            search.run(depth or world.depths[long], _progress if long else None)
        except Counterexample as found:
            print(f"\n# A shortest counterexample in {world.name}: {found.failure.name}")
            print(found.case)
            typer.echo(found.failure, err=True)
            raise typer.Exit(1) from None
        reach = f"all ({search.depth - 1})" if search.exhausted else str(search.depth)
        counts = f"{len(search.seen):,}", f"{search.num_transitions:,}"
        _row(world.name, reach, *counts, f"{time.process_time() - started:.0f}")
        states, transitions = states + len(search.seen), transitions + search.num_transitions
    _row("no violation", "", f"{states:,}", f"{transitions:,}", f"{time.process_time():.0f}")
    if not (names or depth) and (missing := EVENTS.intersection(coverage.missing())):
        print(f"but these events never occurred: {', '.join(sorted(missing))}")
        raise typer.Exit(1)


def _progress(search: Search) -> None:
    counts = f"{len(search.seen):,} states, {search.num_transitions:,} transitions"
    typer.echo(f"  {search.world.name}, depth {search.depth}: {counts}", err=True)


def _row(name: str, *cells: str) -> None:
    print(f"{name:<14}" + "".join(f"{cell:>13}" for cell in cells), flush=True)


command.run(main)
