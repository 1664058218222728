"""The tree at an event, and the difference between two."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from kvstate.inspection.excerpts import NUM_AFTER, NUM_BEFORE, Excerpt, Quoter
from kvstate.model import Media, ReuseScope, RunView, Snapshot, Tier, unpack_tokens
from kvstate.model.terms import TOKEN_BYTES, Blocks
from kvstate.state import LiveState
from kvstate.state.run import Run
from kvstate.state.search import common_tokens, walk

_PREVIEW_BYTES = 8 * TOKEN_BYTES


class TreeRun(Struct, frozen=True):
    """Tokens `[start, end)` of every prompt that passes through. Without blocks it has no tier."""

    group: int
    scope: ReuseScope
    parent: int | None  # an earlier index in `Tree.runs`
    start: int
    end: int
    first_tokens: tuple[int, ...]
    media: tuple[Media, ...]
    blocks: Blocks
    tier: Tier | None
    priority: int
    holders: tuple[str, ...]  # the requests and pins that hold any of the blocks
    written: bool = True  # False while the step that writes them is only scheduled
    text: Excerpt | None = None  # where it parts from the nearest sibling, given a tokenizer


class Tree(Struct, frozen=True):
    """The tree just after an event."""

    event: int
    runs: tuple[TreeRun, ...]  # depth first
    recurrent_group: int | None = None  # the index of the group whose blocks are states


class Change(Struct, frozen=True):
    """Tokens `[start, end)` of a prefix, in the blocks that had them last."""

    group: int
    scope: ReuseScope
    start: int
    end: int
    first_tokens: tuple[int, ...]
    blocks: Blocks
    tier: Tier


class Difference(Struct, frozen=True):
    """What changed between two events. A prefix that was evicted and stored again is no change."""

    before: int
    after: int
    added: tuple[Change, ...]
    removed: tuple[Change, ...]
    moved: tuple[Change, ...]  # to the other tier
    began: tuple[str, ...]  # the names of the holders that began, one for each sequence
    ended: tuple[str, ...]


def tree_of(state: LiveState, quoter: Quoter | None) -> Tree:
    snapshot, size = state.snapshot(), state.layout.tokens_per_block
    holders, shift = _holders_by_run(state, snapshot), state.layout.kv_lookahead
    texts = _excerpts(snapshot, quoter) if quoter else [None] * len(holders)
    runs = (
        TreeRun(
            group=run.group,
            scope=run.scope,
            parent=run.parent,
            start=run.start * size,
            end=run.start * size + len(run.tokens) // TOKEN_BYTES,
            first_tokens=_preview(lead + run.tokens[:_PREVIEW_BYTES], 0, len(run.tokens)),
            media=run.media[bool(shift and not run.start) :],
            blocks=run.blocks,
            tier=run.tier,
            priority=run.priority,
            holders=tuple(names),
            written=run.written,
            text=text,
        )
        for run, names, lead, text in zip(snapshot.runs, holders, _leads(snapshot), texts)
    )
    return Tree(snapshot.last_event, tuple(runs), state.layout.recurrent)


def difference(before: LiveState, after: LiveState) -> Difference:
    old, new = list(_unmatched(before, after)), list(_unmatched(after, before))

    def only_in(state: LiveState, other: LiveState) -> tuple[str, ...]:
        numbers = sorted(state.sequences.keys() - other.sequences.keys())
        return tuple(state.sequences[number].request or str(number) for number in numbers)

    return Difference(
        before.last_event,
        after.last_event,
        added=tuple(change for change, has_moved in new if not has_moved),
        removed=tuple(change for change, has_moved in old if not has_moved),
        moved=tuple(change for change, has_moved in new if has_moved),
        began=only_in(after, before),
        ended=only_in(before, after),
    )


def _leads(snapshot: Snapshot) -> list[bytes]:
    """Under `kv_lookahead`, the tokens with which each run begins before its keys do."""
    size, runs = snapshot.layout.kv_lookahead * TOKEN_BYTES, snapshot.runs
    if not size:
        return [b""] * len(runs)
    leads: list[bytes] = []
    for run in runs:
        if run.parent is None:
            leads.append(run.media[0].digest[:size])
        else:
            leads.append((leads[run.parent] + runs[run.parent].tokens[-size:])[-size:])
    return leads


def _excerpts(snapshot: Snapshot, quoter: Quoter) -> list[Excerpt | None]:
    """A run begins with a block, so siblings may part some way into it."""
    runs, size = snapshot.runs, (snapshot.layout.tokens_per_block + NUM_AFTER) * TOKEN_BYTES
    families: dict[object, list[int]] = defaultdict(list)
    befores: list[bytes] = []
    kept = NUM_BEFORE * TOKEN_BYTES
    for index, (run, lead) in enumerate(zip(runs, _leads(snapshot))):
        families[run.group, run.scope, run.parent].append(index)
        above = run.parent
        befores.append(
            lead if above is None else befores[above][-kept:] + runs[above].tokens[-kept:]
        )
    excerpts: list[Excerpt | None] = [None] * len(runs)
    for family in families.values():
        heads = [runs[index].tokens[:size] for index in family]  # a snapshot sorts them
        for place, (index, own) in enumerate(zip(family, heads)):
            neighbours = heads[max(0, place - 1) : place] + heads[place + 1 : place + 2]
            count, other = max(((common_tokens(own, n), n) for n in neighbours), default=(0, b""))
            cut = count * TOKEN_BYTES
            excerpts[index] = quoter.excerpt(befores[index] + own[:cut], own[cut:], other[cut:])
    return excerpts


def _preview(tokens: bytes, start: int, end: int) -> tuple[int, ...]:
    return tuple(unpack_tokens(tokens[start : min(end, start + _PREVIEW_BYTES)]))


def _holders_by_run(state: LiveState, snapshot: Snapshot) -> list[dict[str, None]]:
    """The live state's runs are pieces of the snapshot's, and a holder holds a piece whole."""
    holders: list[dict[str, None]] = [{} for _ in snapshot.runs]
    whole_of: dict[Run, int] = {}
    for index, view in enumerate(snapshot.runs):
        done = 0
        while done < len(view.blocks):
            piece = state.groups[view.group].tree.run_of(view.blocks[done])
            whole_of[piece] = index
            done += len(piece.blocks)
    for view_of_holder in snapshot.sequences:
        for group in state.groups:
            table = group.tables[view_of_holder.id]
            run = group.last_run(table)
            while run is not None and run.end > table.first:
                holders[whole_of[run]][view_of_holder.request or str(view_of_holder.id)] = None
                run = run.parent
    return holders


def _unmatched(state: LiveState, other: LiveState) -> Iterator[tuple[Change, bool]]:
    """What `state` has cached that `other` lacks, or (with True) has in the other tier."""
    size = state.layout.tokens_per_block
    block_bytes = size * TOKEN_BYTES
    prefix = b""
    media: dict[int, tuple[Media, ...]] = {}
    snapshot = state.snapshot()
    # Depth first, so the prefix so far has the run's parent.
    for view, lead in zip(snapshot.runs, _leads(snapshot)):
        prefix = prefix[: view.start * block_bytes] + view.tokens
        media = {depth: items for depth, items in media.items() if depth < view.start}
        if view.media:
            media[view.start] = view.media
        if view.tier is None:
            continue
        root = other.groups[view.group].tree.roots.get(view.scope)
        for start, end, tier in _tiers_along(root, prefix, media, view, block_bytes):
            if tier is not view.tier:
                offset = (start - view.start) * block_bytes
                length = min(len(prefix), end * block_bytes) - start * block_bytes
                change = Change(
                    group=view.group,
                    scope=view.scope,
                    start=start * size,
                    end=start * size + length // TOKEN_BYTES,
                    first_tokens=_preview(lead + view.tokens, offset, offset + length),
                    blocks=view.blocks[start - view.start : end - view.start],
                    tier=view.tier,
                )
                yield change, tier is not None


def _tiers_along(
    root: Run | None,
    prefix: bytes,
    media: dict[int, tuple[Media, ...]],
    view: RunView,
    block_bytes: int,
) -> list[tuple[int, int, Tier | None]]:
    """Where another tree has the positions of a run, which ends the prefix."""
    whole, end = len(prefix) // block_bytes, view.start + len(view.blocks)
    if root is None:
        return [(view.start, end, None)]
    path, depth = walk(root, prefix, whole, media, block_bytes)
    ends = [(min(run.end, depth), run.tier) for run in path]
    if depth == whole < end:
        tail, last = prefix[whole * block_bytes :], path[-1] if path else root
        twin = last if whole < last.end else last.children.get(tail)
        if twin and twin.tokens[(whole - twin.start) * block_bytes :] == tail:
            ends.append((end, twin.tier))
    stretches: list[tuple[int, int, Tier | None]] = []
    start = view.start
    for stop, tier in [*ends, (end, None)]:
        if stop > start:
            first = stretches.pop()[0] if stretches and stretches[-1][2] is tier else start
            stretches.append((first, stop, tier))
            start = stop
    return stretches
