"""A label stands for a token's KV: a number derived from its scope, media and whole prefix.

With `kv_lookahead=k` (the `shift` here) the prefix goes on for k more tokens, so the last k tokens
have no label yet. Events then carry keys, which this module turns into prompts and back.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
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


def labels_of(
    scope: ReuseScope, tokens: Iterable[int], media: Sequence[Media], shift: int
) -> list[int]:
    return labels_after(root_label(scope), 0, tokens, media)[shift:]


def keyed(
    tokens: Sequence[int], media: Sequence[Media], shift: int
) -> tuple[bytes, Sequence[Media]]:
    """The prompt as the model knows it: packed keys, and their media."""
    if not (shift and tokens):
        return array("i", tokens).tobytes(), media
    items = [Media(0, 1, array("i", tokens[:shift]).tobytes())]
    for item in media:
        mark = b"" if item.start > shift else bytes([item.start])
        items.append(Media(max(0, item.start - shift), item.end, item.digest + mark))
    return array("i", [*tokens, *[0] * shift][shift:]).tobytes(), items


def unkeyed(run: RunView, shift: int) -> tuple[list[int], Sequence[Media]]:
    """The tokens and media that the run adds to a prompt. At the root there are `shift` more."""
    tokens, items = unpack_tokens(run.tokens), run.media
    if not shift:
        return tokens, items
    if not run.start:
        tokens, items = unpack_tokens(items[0].digest) + tokens, items[1:]
    return tokens, [
        Media(m.start + shift, m.end, m.digest)
        if m.start
        else Media(m.digest[-1], m.end, m.digest[:-1])
        for m in items
    ]


class LabelledRun(NamedTuple):
    run: RunView
    path: list[int]  # from the first token of the prompt to the last of the run
    own: list[int]


def label_runs(snapshot: Snapshot) -> list[LabelledRun]:
    labelled: list[LabelledRun] = []
    shift = snapshot.layout.kv_lookahead
    for run in snapshot.runs:
        if run.parent is None:
            above, own = [], labels_of(run.scope, *unkeyed(run, shift), shift)
        else:
            above = labelled[run.parent].path
            own = labels_after(above[-1], len(above) + shift, *unkeyed(run, shift))
        labelled.append(LabelledRun(run, above + own, own))
    return labelled


def cached_labels(runs: Iterable[LabelledRun]) -> set[tuple[int, int]]:
    """The group and label of every token that has a block."""
    return {(run.group, label) for run, _, own in runs if run.blocks for label in own}


def unwritten_along(
    runs: Iterable[LabelledRun], labels: Sequence[int], size: int
) -> Iterator[tuple[int, int, int]]:
    """The group, index and id of each unwritten cached block that these labels lead through."""
    for run, path, _ in runs:
        for index, block in () if run.written else enumerate(run.blocks, run.start):
            last = (index + 1) * size - 1
            if last < len(labels) and labels[last] == path[last]:
                yield run.group, index, block
