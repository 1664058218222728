import secrets
import time
from typing import Annotated

import typer

from specs import command
from specs.coverage import Coverage
from specs.driver import Counterexample
from specs.machine import run_machine


def main(
    seeds: Annotated[int, typer.Option(min=1, help="Each gives about nine runs.")] = 100,
    rules: Annotated[int, typer.Option(min=1, help="The most in one run.")] = 60,
    first_seed: Annotated[int | None, typer.Option(help="By default a fresh one.")] = None,
) -> None:
    """Run the state machine, and print the first failure, shrunk, as a program."""
    coverage = Coverage()
    first_seed = secrets.randbits(32) if first_seed is None else first_seed
    for done, seed in enumerate(range(first_seed, first_seed + seeds), 1):
        try:
            run_machine(
                [seed],
                rules=rules,
                hybrid=seed % 2 == 1,
                stores=seed % 5 == 4,
                sharing=seed % 3 == 2,
                coverage=coverage,
            )
        except Counterexample as found:
            print(f"seed {seed} fails: {found}")
            raise typer.Exit(1) from None
        if done % 25 == 0 or done == seeds:
            progress = f"{coverage.num_steps:,} calls, {time.process_time():.0f} CPU s"
            print(f"seeds {first_seed} to {seed}: {progress}", flush=True)
    if missing := coverage.missing():
        print(f"no check failed, but these never occurred: {', '.join(missing)}")
        raise typer.Exit(1)
    print(f"no check failed in {coverage.num_events:,} events")


command.run(main)
