"""Storing: a sequence's path goes on through the tree, over its own blocks or equal cached ones.

Where a position has a block already, the sequence's own is a duplicate. It is swapped for the
cached one, or with stable tables it is kept and the path goes on over its twin. A path that cannot
go on yet simply stays short, and a later commit tries again.
"""

from enum import Enum, auto

from kvstate.manager.commands.retain import renew_retention
from kvstate.manager.commands.tables import promote_duplicates
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress
from kvstate.model import Advanced, Bridged, Deduplicated, Detached, Evicted, LeafFreed, Stored
from kvstate.model.events import Reason
from kvstate.model.terms import DEFAULT_PRIORITY, TOKEN_BYTES, block_list
from kvstate.planning.retention import spans
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.search import best_partial, stop_at_media, walk
from kvstate.state.tree import DEVICE

_NO_BLOCKS = block_list()


class Obstacle(Enum):
    """Why a path cannot go on over a cached twin."""

    UNWRITTEN = auto()  # the twin or the sequence's own block is only scheduled
    IN_TRANSFER = auto()  # a transfer is using the duplicate, so it cannot be swapped


def store(
    journal: Journal, group: Group, progress: Progress, num_tokens: int, reason: Reason
) -> None:
    """See to it that the group's tree has the sequence's first `num_tokens`, once."""
    sequence, size = progress.sequence, group.size
    table = sequence.tables[group.index]
    above = group.last_run(table)
    if above is None:
        cached = table.first * size
    else:
        cached = above.start * size + len(above.tokens) // TOKEN_BYTES
    if num_tokens <= cached or not sequence.storing:
        return
    if above is not None and cached % size:
        if not _free_grown_leaf(journal, group, progress, above, num_tokens, reason):
            return
        above = group.last_run(table)
    if above is None:
        if table.first and not _bridge(journal, group, progress, num_tokens, reason):
            return
        above = table.bridge or group.tree.roots.get(sequence.scope)
    start, whole = table.num_stored, num_tokens // size
    if whole in progress.media_starts:  # a block with media is cached whole or not at all
        num_tokens = whole * size
    end = -(-num_tokens // size)
    if above is not None and above.children:
        media = progress.media_starts
        if start in media or progress.keys(start * size, start * size + size) in above.children:
            keys = progress.keys(start * size, num_tokens)
            path, start = walk(above, keys, whole, media, group.tree.block_bytes)
            for run in path:
                if not _pass_over(journal, group, progress, run, min(run.end, start), reason):
                    return
            above = group.last_run(table) or above
        if start == whole < end and (cover := _cover(group, progress, above, num_tokens)):
            _renew_if_equal(journal, group, progress, cover, num_tokens)
            return
        if progress.num_reused % size and start < end and reason != "schedule" and not table.bridge:
            evict_superseded(journal, group, progress, above, start, reason)
    if start < end:
        _emit_stored(journal, group, progress, start, num_tokens, None, reason)


def store_filled_block(journal: Journal, group: Group, progress: Progress, index: int) -> None:
    """As `store` up to the end of this block. A decode step has hundreds, mostly quite plain."""
    sequence, size, tree = progress.sequence, group.size, group.tree
    table = sequence.tables[group.index]
    if table.first < index == table.num_stored and sequence.storing and not group.twins:
        parent = table.blocks[index - 1]
        above = tree.runs[tree.run_id_of[parent]]
        is_full = not len(above.tokens) % tree.block_bytes
        if is_full and not (above.children or sequence.retention or progress.media_starts):
            journal.emit(
                Stored, sequence, "commit", group.index, DEVICE, index,
                table.blocks[index : index + 1], parent, sequence.scope,
                progress.keys(index * size, index * size + size), (), DEFAULT_PRIORITY, None,
                _NO_BLOCKS, True,
            )  # fmt: skip
            return
    store(journal, group, progress, (index + 1) * size, "commit")


def evict_superseded(
    journal: Journal, group: Group, progress: Progress, above: Run, depth: int, reason: Reason
) -> None:
    """The partly filled block that the hit was copied from adds nothing once the copy is cached."""
    start, sequence = depth * group.size, progress.sequence
    if not start < progress.num_reused < start + group.size:
        return
    source = above.children.get(progress.keys(start, progress.num_reused))
    ((_, _, asked, _),) = spans(group.kind, sequence.retention, depth, depth + 1)
    priority = DEFAULT_PRIORITY if asked is None else asked
    if source and source.tier is not None and not source.holders and source.priority <= priority:
        journal.emit(Evicted, sequence, reason, group.index, source.tier, source.blocks[:])


def _free_grown_leaf(
    journal: Journal, group: Group, progress: Progress, leaf: Run, num_tokens: int, reason: Reason
) -> bool:
    """Take its partly filled block out, to store it anew, unless it could not be put back."""
    parent, sequence = leaf.parent, progress.sequence
    if parent is not None and len(leaf.blocks) == 1:  # it may have siblings
        if num_tokens // group.size > leaf.start:
            keys = progress.keys(leaf.start * group.size, num_tokens)
            whole, block_bytes = num_tokens // group.size, group.tree.block_bytes
            path, depth = walk(parent, keys, whole, progress.media_starts, block_bytes)
            if path and _stops_at(journal, group, progress, path[0], leaf.start, depth, reason):
                return False
        elif cover := _cover(group, progress, parent, num_tokens):
            _renew_if_equal(journal, group, progress, cover, num_tokens)
            return False
    journal.emit(LeafFreed, sequence, reason, group.index, DEVICE, leaf.blocks[-1:])
    return True


def _bridge(
    journal: Journal, group: Group, progress: Progress, num_tokens: int, reason: Reason
) -> bool:
    """Take the path from the root to the table's first block, if it can go on from there."""
    sequence, size = progress.sequence, group.size
    table, whole = sequence.tables[group.index], num_tokens // size
    sharers = group.sharers(sequence.id, table.first, table.blocks[table.first :])
    if whole <= table.first or any(group.tables[s].first < table.first for s in sharers):
        return False
    if root := group.tree.roots.get(sequence.scope):
        keys, block_bytes = progress.keys(0, whole * size), group.tree.block_bytes
        path, depth = walk(root, keys, whole, progress.media_starts, block_bytes)
        if not all(run.written for run in path):
            return False
        twin = next((run for run in path if table.first < min(run.end, depth)), None)
        if twin and _stops_at(journal, group, progress, twin, table.first, depth, reason):
            return False
    keys = progress.keys(0, table.first * size)
    media = tuple(item for item in progress.prompt.key_media if item.start < table.first * size)
    journal.emit(Bridged, sequence, reason, group.index, DEVICE, sequence.scope, keys, media)
    return True


def _obstacle(
    journal: Journal, group: Group, progress: Progress, twin: Run, span: range, reason: Reason
) -> Obstacle | None:
    if reason == "schedule" or not twin.written:
        return Obstacle.UNWRITTEN
    if twin.tier is not DEVICE or journal.config.stable_tables:
        return None
    sequence, sequences = progress.sequence, journal.state.sequences
    table = sequence.tables[group.index]
    own = table.blocks[span.start : span.stop]
    holders = list(group.sharers(sequence.id, span.start, own))
    if span.start < table.num_stored:  # its own partly filled block, which is not private yet
        holders += [
            n for n, other in group.tables.items() if own[0] in other.blocks[span.start :][:1]
        ]
    in_transfer = any(n is not None and sequences[n].kind == "hold" for n in holders)
    return Obstacle.IN_TRANSFER if in_transfer else None


def _stops_at(
    journal: Journal,
    group: Group,
    progress: Progress,
    twin: Run,
    start: int,
    end: int,
    reason: Reason,
) -> bool:
    """Stop the path if it cannot go on over this twin: for good if a transfer is in the way."""
    obstacle = _obstacle(journal, group, progress, twin, range(start, min(twin.end, end)), reason)
    if obstacle is Obstacle.IN_TRANSFER:
        journal.emit(Detached, progress.sequence, reason, group.index, DEVICE)
    return obstacle is not None


def _cover(group: Group, progress: Progress, above: Run, num_tokens: int) -> Run | None:
    """The run with a block that begins with the sequence's last, partly filled, block."""
    depth = num_tokens // group.size
    tail = progress.keys(depth * group.size, num_tokens)
    count, run = best_partial(above, depth, tail, group.tree.block_bytes)
    return run if count * TOKEN_BYTES == len(tail) else None


def _renew_if_equal(
    journal: Journal, group: Group, progress: Progress, cover: Run, num_tokens: int
) -> None:
    if group.end_in_tokens(cover) == num_tokens:
        renew_retention(journal, group, progress.sequence, cover.end - 1, cover.blocks[-1:])


def _pass_over(
    journal: Journal, group: Group, progress: Progress, run: Run, end: int, reason: Reason
) -> bool:
    """Take the path over positions that exist, up to `end`. Returns whether it can go on."""
    sequence, start = progress.sequence, run.start
    if _stops_at(journal, group, progress, run, start, end, reason):
        return False
    if run.tier is not DEVICE:
        _emit_stored(journal, group, progress, start, end * group.size, run, reason)
        return True
    table, cached = sequence.tables[group.index], run.blocks[: end - start]
    kind = Advanced if journal.config.stable_tables else Deduplicated
    own, media = table.blocks[start:end], progress.media_starts.get(start, ())
    keys = progress.keys(start * group.size, end * group.size)
    journal.emit(kind, sequence, reason, group.index, DEVICE, start, own, cached, keys, media)
    renew_retention(journal, group, sequence, start, cached)
    if group.twins:
        promote_duplicates(journal, group, cached, sequence, reason)
    return True


def _emit_stored(
    journal: Journal,
    group: Group,
    progress: Progress,
    start: int,
    num_tokens: int,
    existing: Run | None,
    reason: Reason,
) -> None:
    """Store from block `start` on, in one event for each stretch of one retention and media."""
    sequence, size, media = progress.sequence, group.size, progress.media_starts
    table, end = sequence.tables[group.index], -(-num_tokens // size)
    inherited = DEFAULT_PRIORITY if existing is None else existing.priority
    replaced = _NO_BLOCKS if existing is None else existing.blocks[: end - start]
    low, stop, asked, duration = start, end, None, None
    while low < end:
        if sequence.retention:
            _, stop, asked, duration = spans(group.kind, sequence.retention, low, end)[0]
        high = stop_at_media(list(media), low, stop) if media else stop
        parent = table.blocks[low - 1] if low > table.first else None
        journal.emit(
            Stored, sequence, reason, group.index, DEVICE, low, table.blocks[low:high],
            group.twins.get(parent, parent) if parent is not None and group.twins else parent,
            sequence.scope,
            progress.keys(low * size, high * size if high < end else num_tokens),
            media.get(low, ()) if media else (),
            inherited if asked is None else asked,
            duration,
            replaced[low - start : high - start],
            reason != "schedule",
        )  # fmt: skip
        low = high
