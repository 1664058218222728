"""The prefixes behind block ids, where a log names only blocks: in drops and in checkpoints."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvstate.log import LogReader, Replay, replay
from kvstate.model import Event, Media, ReuseScope, Snapshot, SubtreeReleased, Tier
from kvstate.model.snapshot import RunView, SequenceView
from kvstate.model.terms import TOKEN_BYTES
from kvstate.simulate.player import widest_group
from kvstate.state.run import Run


class Prefix(NamedTuple):
    scope: ReuseScope
    tokens: bytes
    media: tuple[Media, ...]


class Drops:
    """Follows the log's tree from its first drop on, so that a log without one costs nothing."""

    def __init__(self, reader: LogReader) -> None:
        self._reader = reader
        self._replay: Replay | None = None

    def of(self, events: list[Event], *, is_drop: bool) -> list[Prefix]:
        """What this command dropped. A whole scope is a prefix without tokens."""
        if self._replay is None and is_drop:
            self._replay = replay(self._reader, events[0].number - 1)
        if self._replay is None:
            return []
        state, found = self._replay.state, dict[Prefix, None]()
        for event in events:
            if (
                is_drop
                and isinstance(event, SubtreeReleased)
                and event.group < len(state.attention)
            ):
                tree, dropped = state.groups[event.group].tree, set(event.blocks)
                for run in dict.fromkeys(map(tree.run_of, event.blocks)):
                    if run.parent is None or dropped.isdisjoint(run.parent.blocks[-1:]):
                        found[_through(run, dropped, state.size)] = None
            self._replay.apply(event)
        if not found:
            return []
        in_use = {sequence.scope for sequence in state.sequences.values() if sequence.storing}
        in_use.update(*(group.tree.roots for group in state.attention))
        whole = (p if p.scope in in_use else Prefix(p.scope, b"", ()) for p in found)
        return list(dict.fromkeys(whole))


def cached_prefixes(snapshot: Snapshot) -> Iterator[Prefix]:
    """The path to each leaf of the group that forgets least; those on the host come first."""
    parents, group = {run.parent for run in snapshot.runs}, widest_group(snapshot.layout)
    runs = [run for n, run in enumerate(snapshot.runs) if run.group == group and n not in parents]
    for run in sorted(runs, key=lambda run: run.tier is Tier.DEVICE):
        yield _path(snapshot, run, len(run.tokens))


def pinned_prefixes(snapshot: Snapshot) -> Iterator[tuple[SequenceView, Prefix]]:
    group, block_bytes = (
        widest_group(snapshot.layout),
        snapshot.layout.tokens_per_block * TOKEN_BYTES,
    )
    pins = [view for view in snapshot.sequences if view.kind == "pin"]
    runs = [run for run in snapshot.runs if run.group == group] if pins else []
    places = {block: (run, n) for run in runs for n, block in enumerate(run.blocks, 1)}
    for view in pins:
        run, num_blocks = places[view.tables[group][-1]]
        yield view, _path(snapshot, run, num_blocks * block_bytes)


def _path(snapshot: Snapshot, run: RunView, num_bytes: int) -> Prefix:
    path = [run]
    while path[-1].parent is not None:
        path.append(snapshot.runs[path[-1].parent])
    return _joined(path, num_bytes)


def _through(run: Run, dropped: set[int], size: int) -> Prefix:
    """The shortest prefix that names the first dropped block of the run, and no item in part."""
    path = [run]
    while path[-1].parent is not None:
        path.append(path[-1].parent)
    first = next(n for n, block in enumerate(run.blocks, 1) if block in dropped)
    scope, tokens, media = _joined(path, first * size * TOKEN_BYTES)
    whole = tuple(item for item in media if item.end * TOKEN_BYTES <= len(tokens))
    for item in media[len(whole) :][:1]:
        tokens = tokens[: item.start * TOKEN_BYTES]
    return Prefix(scope, tokens, whole)


def _joined(path: Sequence[Run] | Sequence[RunView], num_bytes: int) -> Prefix:
    """The runs are given from the last up, and only `num_bytes` of the last count."""
    tokens = b"".join([*(run.tokens for run in path[:0:-1]), path[0].tokens[:num_bytes]])
    return Prefix(path[0].scope, tokens, tuple(item for run in path[::-1] for item in run.media))
