"""Making a failing example small.

Hypothesis shrinks the choices behind an example, and leaves long runs of idle steps in one that
fails only at its end. Shrinking the steps themselves has no such blind spot, and is much quicker.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import product
from typing import TypeVar

from kvstate.testing.faults import ManagerFault
from kvstate.testing.script import Script, Step
from kvstate.testing.trial import Trial

T = TypeVar("T")


def smallest(case: T, simpler: Callable[[T], Iterable[T]], retry: Callable[[T], T | None]) -> T:
    """A case that no single simplification keeps failing.

    `retry` gives the part of a candidate that ran, or None if it did not fail in the same way.
    """
    while True:
        for candidate in simpler(case):
            if (failing := retry(candidate)) is not None:
                case = failing
                break
        else:
            return case


def shorter(steps: Sequence[T]) -> Iterator[list[T]]:
    """The steps without one stretch, the longest stretches first."""
    span = len(steps) // 2
    while span:
        for start in range(0, len(steps), span):
            yield [*steps[:start], *steps[start + span :]]
        span //= 2


def shrink(
    script: Script, fault: ManagerFault, pool_sizes: Sequence[int], block_sizes: Sequence[int]
) -> ManagerFault:
    """A like failure, on the smallest script."""

    def retry(candidate: Script) -> Script | None:
        nonlocal fault
        taken, found = _run(candidate)
        if found is None or not _are_alike(found, fault):
            return None
        fault = found
        return taken

    script = smallest(script, lambda case: _simpler(case, pool_sizes, block_sizes), retry)
    return _run(_renamed(script))[1] or fault


def _are_alike(one: ManagerFault, other: ManagerFault) -> bool:
    """A missing removal shows as either a leak or drift, whichever check comes to it first."""
    return one.check == other.check or {one.check, other.check} == {"leak", "drift"}


def _run(script: Script) -> tuple[Script, ManagerFault | None]:
    """Returns the steps that were taken: not those that an earlier change made impossible."""
    sizes = {"num_blocks": script.num_blocks, "tokens_per_block": script.tokens_per_block}
    with closing(Trial(script.adapter, **sizes)) as trial:
        try:
            for method, arguments in script.steps:
                if method in ("commit", "append", "release") and arguments[0] not in trial.running:
                    continue
                if method != "clear" or not trial.running:
                    getattr(trial, method)(*arguments)
        except ManagerFault as fault:
            return trial._script, fault
    return script, None


def _simpler(script: Script, pools: Sequence[int], sizes: Sequence[int]) -> Iterator[Script]:
    """Boldest first. Each is smaller in some respect and larger in none, so shrinking ends."""
    steps = script.steps
    for end in range(len(steps) - 1):  # it evicts everything, so it can stand for many steps
        yield script._replace(steps=[*steps[:end], Step("finish")])
    yield from (script._replace(steps=fewer) for fewer in shorter(steps))
    for num_blocks, size in product(pools, sizes):
        if size < script.tokens_per_block and num_blocks == script.num_blocks:
            scaled = [_rescaled(step, script.tokens_per_block, size) for step in steps]
            yield Script(script.adapter, num_blocks, size, scaled)
        if num_blocks < script.num_blocks and size == script.tokens_per_block:
            clipped = [_clipped(step, num_blocks * size) for step in steps]
            yield Script(script.adapter, num_blocks, size, clipped)
    admissions = [index for index, step in enumerate(steps) if step.method == "admit"]
    for chosen in [admissions, *([index] for index in admissions)]:
        for variants in zip(*(_simpler_admissions(steps[i], script) for i in chosen)):
            changes = dict(zip(chosen, variants))
            changed = [changes.get(index, step) for index, step in enumerate(steps)]
            if changed != steps:
                yield script._replace(steps=changed)


def _renamed(script: Script) -> Script:
    names: dict[str, str] = {}
    steps = []
    for method, arguments in script.steps:
        name = [names.setdefault(old, f"r{len(names) + 1}") for old in arguments[:1]]
        steps.append(Step(method, (*name, *arguments[1:])))
    return script._replace(steps=steps)


def _clipped(step: Step, length: int) -> Step:
    if step.method != "admit":
        return step
    name, tokens, salt = step.arguments
    return Step("admit", (name, tokens[:length], salt))


def _rescaled(step: Step, old_size: int, new_size: int) -> Step:
    if step.method != "admit":
        return step
    name, tokens, salt = step.arguments
    kept = [token for index, token in enumerate(tokens) if index % old_size < new_size]
    return Step("admit", (name, kept, salt))


def _simpler_admissions(step: Step, script: Script) -> Iterator[Step]:
    """In a fixed order, so that prompts which share a prefix can be changed alike."""
    name, tokens, salt = step.arguments
    size = script.tokens_per_block
    yield Step("admit", (name, tokens, None))
    for simpler in tokens[size:], tokens[:-size], tokens[1:], tokens[:-1], [0] * len(tokens):
        yield Step("admit", (name, simpler or tokens, salt))
