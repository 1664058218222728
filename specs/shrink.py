"""Making a failing run short."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from kvstate import AttentionGroup
from specs.driver import Case, CheckFailed, Step

_OPTIONAL = ("scope", "media", "chunk_tokens", "reserve", "retention", "store", "num_tokens")
_PLAIN = {"groups": (AttentionGroup(),), "host_blocks": 0, "policy": "lru"}


def shrink(case: Case, failure: CheckFailed) -> Case:
    """A case that fails in the same way, and that no single simplification keeps failing."""
    light = _same(case.run(light=True)[1], failure)
    passed_over = 0  # after a success, go on from there instead of failing at the same ones again
    while True:
        for index, candidate in islice(enumerate(_simpler(case)), passed_over, None):
            if candidate == case:
                continue
            count, outcome = candidate.run(light=light)
            if _same(outcome, failure):
                case, passed_over = replace(candidate, steps=candidate.steps[:count]), index
                break
        else:
            if not passed_over:
                return case
            passed_over = 0


def _same(outcome: CheckFailed | None, failure: CheckFailed) -> bool:
    if outcome is None:
        return False
    return (outcome.name, type(outcome.__cause__)) == (failure.name, type(failure.__cause__))


def _simpler(case: Case) -> Iterator[Case]:
    steps = case.steps
    for width in (128, 32, 16, 8, 4, 3, 2, 1):
        for start in range(0, len(steps) - width, width if width > 4 else 1):
            head, tail = steps[:start], steps[start + width :]
            yield replace(case, steps=head + tail)
            for gone in range(3) if width <= 2 else ():
                yield replace(case, steps=head + tuple(_without(step, gone) for step in tail))
    for index, (command, arguments) in enumerate(steps):
        for name in filter(arguments.__contains__, _OPTIONAL):
            plainer = Step(command, {key: arguments[key] for key in arguments if key != name})
            yield replace(case, steps=(*steps[:index], plainer, *steps[index + 1 :]))
    yield replace(case, interior=False)
    yield replace(case, bulk=False)
    for change in (*_PLAIN.items(), ("num_blocks", max(1, case.config.num_blocks - 1))):
        yield replace(case, config=case.config.model_copy(update=dict([change])))


def _without(step: Step, gone: int) -> Step:
    """The step, in a run that has lost the sequence with this index."""
    arguments = dict(step.arguments)
    if "sequence" in arguments:
        arguments["sequence"] -= arguments["sequence"] > gone
    if "batch" in arguments:
        arguments["batch"] = [index - (index > gone) for index in arguments["batch"]]
    return Step(step.command, arguments)
