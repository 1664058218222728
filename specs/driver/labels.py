"""A label stands for a token's KV: a number derived from its scope, media and whole prefix."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple
from zlib import crc32

from kvstate.model import Media, ReuseScope, RunView, Snapshot, unpack_tokens

LABEL_BITS = 48
_MASK = (1 << LABEL_BITS) - 1


@cache
def root_label(scope: ReuseScope) -> int:
    return crc32(repr((scope.lora, scope.salt)).encode())


def labels_after(
    label: int, start: int, tokens: Iterable[int], media: Sequence[Media]
) -> list[int]:
    """The labels of `tokens`, which follow `label` from position `start` on."""
    marks = {item.start: (item.end, crc32(item.digest)) for item in media}
    return [  # the hash of integers is the same in every process
        label := hash((label, token, marks.get(position, ()))) & _MASK
        for position, token in enumerate(tokens, start)
    ]


def labels_of(scope: ReuseScope, tokens: Iterable[int], media: Sequence[Media]) -> list[int]:
    return labels_after(root_label(scope), 0, tokens, media)


class LabelledRun(NamedTuple):
    run: RunView
    path: list[int]  # from the first token of the prompt to the last of the run
    own: list[int]


def label_runs(snapshot: Snapshot) -> list[LabelledRun]:
    labelled: list[LabelledRun] = []
    for run in snapshot.runs:
        above = [] if run.parent is None else labelled[run.parent].path
        before = above[-1] if above else root_label(run.scope)
        own = labels_after(before, len(above), unpack_tokens(run.tokens), run.media)
        labelled.append(LabelledRun(run, above + own, own))
    return labelled


def cached_labels(runs: Iterable[LabelledRun]) -> set[tuple[int, int]]:
    """The group and label of every token that has a block."""
    return {(run.group, label) for run, _, own in runs if run.blocks for label in own}
