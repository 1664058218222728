"""A plant is an edit to the source of a function, which takes its place for a while."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType
from typing import NamedTuple
from unittest.mock import patch

from specs.driver import Counterexample, steps
from specs.machine import run_machine

SEEDS = range(100)
_SECONDS_TO_HANG = 0.2


class StalePlant(Exception):
    """The code has changed, and the plant must follow it."""


class Edit(NamedTuple):
    function: str  # "module:name", below `kvstate`
    old: str  # occurs once in the function
    new: str


class Plant(NamedTuple):
    name: str
    about: str
    edits: tuple[Edit, ...]
    hangs: bool = False  # so there is no use in waiting long for a call
    hybrid: bool = False  # it is left to the machine for hybrid caches
    sharing: bool = False  # or to that for tenants and a queue

    @property
    def needs_observers(self) -> bool:
        """Whether it lies in the pool, the log or the feed, which a light driver leaves out."""
        core = ("arguments", "manager.", "planning.", "policies.", "state.")
        return not all(edit.function.startswith(core) for edit in self.edits)


def edited(name: str, about: str, function: str, old: str, new: str, *more: Edit) -> Plant:
    return Plant(name, about, (Edit(function, old, new), *more))


@contextmanager
def planted(plant: Plant) -> Iterator[None]:
    with ExitStack() as undo:
        if plant.hangs:
            undo.enter_context(patch.object(steps, "CPU_SECONDS_PER_STEP", _SECONDS_TO_HANG))
        for edit in plant.edits:
            try:
                function = resolve_name(f"kvstate.{edit.function}")
            except (ImportError, AttributeError) as error:
                raise StalePlant(f"{plant.name}: there is no {edit.function}") from error
            function = getattr(function, "__func__", function)  # of a class method
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = _edited(plant, edit, function.__code__)
        yield


def first_catch(
    plant: Plant, seeds: Iterable[int] = SEEDS, *, shrink: bool = False
) -> Counterexample | None:
    """The state machine's first failing run. It knows nothing of the plant."""
    with planted(plant):
        try:
            run_machine(
                seeds,
                light=not plant.needs_observers,
                hybrid=plant.hybrid,
                sharing=plant.sharing,
                shrink=shrink,
            )
        except Counterexample as found:
            return found
    return None


def _edited(plant: Plant, edit: Edit, code: CodeType) -> CodeType:
    before = inspect.getsource(code)
    if (count := before.count(edit.old)) != 1:
        raise StalePlant(f"{plant.name}: {edit.function} has {edit.old!r} {count} times, not once")
    module = Path(code.co_filename).read_text().replace(before, before.replace(edit.old, edit.new))
    return code_named(module, code)


def code_named(module: str, code: CodeType) -> CodeType:
    """What takes the place of `code` when its module has this source."""
    codes = [compile(module, code.co_filename, "exec")]
    for outer in codes:
        codes += [inner for inner in outer.co_consts if isinstance(inner, CodeType)]
    return next(found for found in codes if found.co_qualname == code.co_qualname)
