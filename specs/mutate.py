"""Mutation testing of the model and the manager's core. Needs `pip install mutmut==3.10.0`.

mutmut makes the mutants. Its own runner would put every call behind a trampoline and start pytest
for each mutant; here a forked process swaps one function in memory, and a few fuzz runs kill most
mutants within a fraction of a second. No file is changed.
"""

import ast
import os
import resource
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from random import Random
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NamedTuple

import pytest
import typer

from specs.fuzz import play
from specs.plants.planting import code_named

ROOT = Path(__file__).parents[1]
TARGETS = {
    "model": "blocks columns invariants lineup lookup reference state tree",
    "model.effects": "common memory removal sequences storing",
    "state": "arena group kinds ledger queue recurrent search space tree",
    "planning": "admission capacity checkpoints growth hits pins resizing room",
    "manager": "decoding progress",
    "manager.commands": (
        "admit branch chunks commit drop evict grow pin retain schedule skip states store tables"
    ),
}
# Rewording a message proves nothing, and a missing argument or a `None` merely crashes.
_SETTINGS = """[mutmut]
source_paths=.
disable_mutation_types=
    string
    argument
    assignment
"""
_TESTS = (
    *("tests/unit/model", "tests/stateful/test_forged_events.py", "tests/stateful/test_corners.py"),
    *("tests/stateful/test_decisions.py", "tests/scenarios", "tests/unit/manager"),
    "tests/unit/state",
)
_SLOWEST = "deep or collector or container or outlives or greedy or torch or many_children"
_ONLY_FOR = {  # slow tests, and the modules that are worth them
    "misfit or peak or reported_engine": ("capacity",),
    "each_victim": ("queue", "evict", "tree"),
}
_MOST_CPU_SECONDS = 40


class Mutant(NamedTuple):
    module: str
    line: int
    tree: Any  # libcst's, of the whole module
    mutation: Any

    def __str__(self) -> str:
        old, new = (
            " ".join(self.tree.code_for_node(node).split())[:100]
            for node in (self.mutation.original_node, self.mutation.mutated_node)
        )
        return f"{self.module}:{self.line}: {old}  ->  {new}"

    def plant(self) -> None:
        name = next(name for name, lines in _functions(self.tree.code) if self.line in lines)
        function = resolve_name(f"{self.module}:{name}")
        function = getattr(function, "__func__", function)
        source = self.tree.deep_replace(self.mutation.original_node, self.mutation.mutated_node)
        function.__code__ = code_named(source.code, function.__code__)


def _functions(source: str) -> Iterator[tuple[str, range]]:
    """Each function and method, with the lines of its body."""
    for top in ast.parse(source).body:
        owner, members = (
            (f"{top.name}.", top.body) if isinstance(top, ast.ClassDef) else ("", [top])
        )
        for node in members:
            if isinstance(node, ast.FunctionDef):
                yield owner + node.name, range(node.body[0].lineno, (node.end_lineno or 0) + 1)


def _mutants() -> Iterator[Mutant]:
    with TemporaryDirectory() as folder, chdir(folder):
        Path("setup.cfg").write_text(_SETTINGS)
        create_mutations = import_module("mutmut.mutation.file_mutation").create_mutations
        for package, names in TARGETS.items():
            for name in names.split():
                source = (ROOT / "kvstate" / package.replace(".", "/") / f"{name}.py").read_text()
                tree, mutations, *_ = create_mutations(name, source)
                bodies = {line for _, lines in _functions(source) for line in lines}
                for mutation in mutations:
                    if (line := mutation.source_span.start_line) in bodies:
                        yield Mutant(f"kvstate.{package}.{name}", line, tree, mutation)


def _all_pass(module: str) -> bool:
    """The cheapest first. The fuzzer gives the model only legal events, so it gets fewer runs."""

    def fuzz(seeds: range, *, light: bool = True) -> bool:
        return all(play(seed, light=light, hybrid=seed % 2 == 1).failure is None for seed in seeds)

    in_model = ".model." in module
    tests = [str(ROOT / path) for path in _TESTS[: 3 if in_model else None]]
    name = module.rpartition(".")[2]
    left_out = " or ".join([_SLOWEST, *(k for k, names in _ONLY_FOR.items() if name not in names)])
    return (
        fuzz(range(6 if in_model else 25))
        and fuzz(range(2), light=False)
        and pytest.main(["-xq", "-p", "no:cacheprovider", "-k", f"not ({left_out})", *tests]) == 0
    )


def _survives(mutant: Mutant) -> bool:
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        resource.setrlimit(resource.RLIMIT_CPU, (_MOST_CPU_SECONDS, _MOST_CPU_SECONDS))
        mutant.plant()
        status = not _all_pass(mutant.module)
    finally:
        os._exit(status)


def main(
    sample: Annotated[int | None, typer.Option(min=1, help="Try only so many.")] = None,
    only: Annotated[Path | None, typer.Option(help="Retry this output's survivors.")] = None,
) -> None:
    """Print each mutant that no test notices."""
    mutants = list(_mutants())
    Random(0).shuffle(mutants)
    wanted = None if only is None else only.read_text().splitlines()
    chosen = [mutant for mutant in mutants if wanted is None or str(mutant) in wanted][:sample]
    if not (_all_pass("kvstate.model.") and _all_pass("kvstate.manager.")):
        typer.echo("the tests fail without any mutant", err=True)
        raise typer.Exit(1)
    print(f"trying {len(chosen)} of {len(mutants)} mutants", flush=True)
    outcomes: Counter[bool] = Counter()
    for mutant in chosen:
        outcomes[survives := _survives(mutant)] += 1
        if survives:
            print(mutant, flush=True)
        if outcomes.total() % 25 == 0 or outcomes.total() == len(chosen):
            print(f"# {outcomes[False]} killed, {outcomes[True]} survived", flush=True)


if __name__ == "__main__":
    typer.run(main)
