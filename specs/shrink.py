"""How the plain fuzzer's failing runs may be simplified. The search is the test kit's."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

from kvstate import AttentionGroup, CacheConfig, ConfigError
from kvstate.testing.shrinking import shorter, smallest
from specs.driver import Case, CheckFailed, Step

_OPTIONAL = (
    *("scope", "media", "chunk_tokens", "reserve", "retention", "store", "num_tokens", "late"),
    *("max_reuse", "unnamed_tokens", "loaded_tokens", "headroom", "looked_up", "keep_blocks"),
    *("exact_chunk", "boundaries", "draft"),
)
_PLAIN = {
    "sparse_windows": None,
    "policy": "lru",
    **dict.fromkeys(("host_blocks", "host_bytes", "reserved_blocks", "kv_lookahead"), 0),
    **dict.fromkeys(("stable_tables", "shared_blocks", "whole_media"), False),
}


def shrink(case: Case, failure: CheckFailed) -> Case:
    light = _same(case.run(light=True)[1], failure)

    def retry(candidate: Case) -> Case | None:
        count, outcome = candidate.run(light=light)
        return (
            replace(candidate, steps=candidate.steps[:count]) if _same(outcome, failure) else None
        )

    return smallest(case, lambda case: (c for c in _simpler(case) if c != case), retry)


def _same(outcome: CheckFailed | None, failure: CheckFailed) -> bool:
    if outcome is None:
        return False
    return (outcome.name, type(outcome.__cause__)) == (failure.name, type(failure.__cause__))


def _simpler(case: Case) -> Iterator[Case]:
    steps = case.steps
    yield from (replace(case, steps=tuple(kept)) for kept in shorter(steps))
    for start, width, gone in product(range(len(steps) - 1), (1, 2), range(3)):
        tail = [_without(step, gone) for step in steps[start + width :]]
        yield replace(case, steps=(*steps[:start], *tail))
    for index, (command, arguments) in enumerate(steps):
        for name in filter(arguments.__contains__, _OPTIONAL):
            plainer = Step(command, {key: arguments[key] for key in arguments if key != name})
            yield replace(case, steps=(*steps[:index], plainer, *steps[index + 1 :]))
    yield replace(case, interior=False)
    yield replace(case, bulk=False)
    changes = {**_PLAIN, "groups": case.config.groups[:1]}
    if case.config.num_blocks is not None:
        changes["groups"] = (AttentionGroup(),)
        changes["num_blocks"] = max(case.config.reserved_blocks + 1, case.config.num_blocks - 1)
    for change in changes.items():
        with suppress(ConfigError):
            yield replace(case, config=CacheConfig(**dict(case.config) | dict([change])))


def _without(step: Step, gone: int) -> Step:
    """The step, in a run that has lost the sequence with this index."""
    arguments = dict(step.arguments)
    if "sequence" in arguments:
        arguments["sequence"] -= arguments["sequence"] > gone
    if "batch" in arguments:
        arguments["batch"] = [index - (index > gone) for index in arguments["batch"]]
    return Step(step.command, arguments)
