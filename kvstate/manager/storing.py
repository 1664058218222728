"""Committing: written blocks enter the tree, and windows move on.

A partly filled block is stored by a commit within the prompt and at release. While a sequence
decodes, its blocks are stored as they fill, so a step that fills none emits nothing.
"""

from kvstate.errors import InvalidArgument
from kvstate.manager.capacity import blocks_for
from kvstate.manager.core import Core
from kvstate.manager.retention import NO_STEPS, Step, lifted, spans
from kvstate.manager.sequence import Running
from kvstate.model import (
    Deduplicated,
    Detached,
    Evicted,
    LeafFreed,
    Released,
    Reprioritized,
    Stored,
)
from kvstate.model.events import Reason
from kvstate.model.terms import DEFAULT_PRIORITY, TOKEN_BYTES, Blocks, block_list
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.search import best_partial, stop_at_media, walk
from kvstate.state.tree import DEVICE

_NONE_REPLACED = block_list()


def commit(core: Core, running: Running, num_tokens: int) -> None:
    size, before = core.block_size, running.num_committed
    if num_tokens <= before:
        return
    running.num_committed = num_tokens
    in_prompt, whole = before < running.prompt_length, num_tokens - num_tokens % size
    if in_prompt and core.config.partial_reuse:
        store(core, running, num_tokens, "commit")
    elif whole > before:
        store(core, running, whole, "commit")
    for group in core.windowed:
        first = running.holder.tables[group.index].first
        needed = group.layout.first_needed_block(num_tokens, size)
        let_go(core, group, running, first, needed, "window")
    if in_prompt and running.reservation is not None:
        running.reservation.note_commit()


def commit_within_windows(core: Core, running: Running, num_tokens: int) -> None:
    """Commit KV that was copied in without the blocks behind its windows.

    Those blocks are stored to make the path, and evicted in the same command, so none is ever hit.
    """
    size, journal, tables = core.block_size, core.journal, running.holder.tables
    start = running.num_committed // size
    behind = [
        (
            group,
            tables[group.index].blocks[start : group.layout.first_needed_block(num_tokens, size)],
        )
        for group in core.windowed
    ]
    if any(group.sharers(tables[group.index], start, own) for group, own in behind):
        raise InvalidArgument("a fork, hold or pin shares the unwritten blocks; end it first")
    store(core, running, num_tokens - num_tokens % size, "commit")
    unwritten = []
    for group, own in behind:
        table = tables[group.index]  # a block that met a cached twin is no longer listed
        cached = zip(own, table.blocks[start : table.num_stored])
        unwritten.append((group, block_list([block for block, kept in cached if block == kept])))
    commit(core, running, num_tokens)
    for group, blocks in unwritten:
        if blocks:
            journal.emit(Evicted(*journal.stamp(running, "window", group.index), blocks))


def store(core: Core, running: Running, num_tokens: int, reason: Reason) -> None:
    """See to it that the tree has the sequence's first `num_tokens`, once."""
    for group in core.groups:
        if running.holder.storing:
            _store_in(core, group, running, num_tokens, reason)


def let_go(
    core: Core, group: Group, running: Running, start: int, end: int, reason: Reason
) -> None:
    """Release blocks `[start, end)`, which begin or end the sequence's table."""
    if start < end:
        table, journal = running.holder.tables[group.index], core.journal
        freed = table.blocks[start if start > table.num_stored else table.num_stored : end]
        if group.extra_holders:
            freed = block_list([block for block in freed if block not in group.extra_holders])
        stamp = journal.stamp(running, reason, group.index)
        journal.emit(Released(*stamp, start, table.blocks[start:end], freed))


def renew_retention(core: Core, group: Group, running: Running, start: int, cached: Blocks) -> None:
    """On reuse, a priority that is asked for replaces the old one; the duration always does."""
    if running.retention is NO_STEPS and not core.has_deadlines:
        return
    journal = core.journal
    for low, high, asked, duration in spans(_steps(group, running), start, start + len(cached)):
        while low < high:
            run = group.tree.run_of(cached[low - start])
            stop, priority = min(run.end, high), run.priority if asked is None else asked
            if (priority, duration) != (run.priority, run.duration):
                stamp = journal.stamp(running, "request", group.index, run.tier or DEVICE)
                blocks = cached[low - start : stop - start]
                journal.emit(Reprioritized(*stamp, blocks, priority, duration))
            low = stop


def _steps(group: Group, running: Running) -> tuple[Step, ...]:
    window = group.layout.window
    if window is None or running.retention is NO_STEPS:
        return running.retention
    return lifted(running.retention, blocks_for(window - 1, running.tokens_per_block) - 1)


def _store_in(core: Core, group: Group, running: Running, num_tokens: int, reason: Reason) -> None:
    size, journal = core.block_size, core.journal
    table = running.holder.tables[group.index]
    above = group.last_run(table)
    cached = 0 if above is None else above.start * size + len(above.tokens) // TOKEN_BYTES
    if num_tokens <= cached:
        return
    if cached % size:  # its own partly filled block has grown, so it is stored anew
        assert above is not None
        if _keeps_leaf(core, group, running, above, num_tokens, reason):
            return
        leaf = table.blocks[table.num_stored - 1 : table.num_stored]
        journal.emit(LeafFreed(*journal.stamp(running, reason, group.index), leaf))
        above = group.last_run(table)
    start, whole = table.num_stored, num_tokens // size
    tokens = running.packed(start * size, num_tokens)
    tail = tokens[(whole - start) * core.block_bytes :]
    end = whole + bool(tail and whole not in running.media_starts)
    depth = start
    above = above or group.tree.roots.get(running.holder.scope)
    if above is not None and above.children:
        path, depth = walk(above, tokens, whole, running.media_starts, core.block_bytes)
        for run in path:
            if not _store_known(core, group, running, run, run.start, min(run.end, depth), reason):
                return
        if depth == whole < end:
            end -= _is_covered(core, group, running, group.last_run(table) or above, whole, tail)
    if depth < end:
        if depth == running.num_reused // size and running.num_reused % size:
            _evict_superseded(core, group, running, depth, reason)
        fresh = tokens[(depth - start) * core.block_bytes : (end - start) * core.block_bytes]
        _emit_stored(core, group, running, depth, end, fresh, _NONE_REPLACED, None, reason)


def _evict_superseded(
    core: Core, group: Group, running: Running, depth: int, reason: Reason
) -> None:
    """The partly filled block that the hit was copied from adds nothing once the copy is stored."""
    above = group.last_run(running.holder.tables[group.index])
    above = above or group.tree.roots.get(running.holder.scope)
    source = above and above.children.get(
        running.packed(depth * core.block_size, running.num_reused)
    )
    ((_, _, asked, _),) = spans(_steps(group, running), depth, depth + 1)
    priority = DEFAULT_PRIORITY if asked is None else asked
    if source and source.tier is not None and not source.holders and source.priority <= priority:
        stamp = core.journal.stamp(running, reason, group.index, source.tier)
        core.journal.emit(Evicted(*stamp, source.blocks[:]))


def _keeps_leaf(
    core: Core, group: Group, running: Running, leaf: Run, num_tokens: int, reason: Reason
) -> bool:
    """Whether a grown block stays cached as it was, since it could not be put back.

    That is so when a sibling has its new tokens and cannot take its place in the tables.
    """
    start, parent, size = leaf.start, leaf.parent, core.block_size
    if parent is None or len(leaf.blocks) > 1:  # no siblings
        return False
    tokens, whole = running.packed(start * size, num_tokens), num_tokens // size
    if whole == start:
        return _is_covered(core, group, running, parent, start, tokens)
    path, depth = walk(parent, tokens, whole, running.media_starts, core.block_bytes)
    if not path or path[0].tier is not DEVICE:
        return False
    own = running.holder.tables[group.index].blocks[start : min(path[0].end, depth)]
    return _detach_for_transfer(core, group, running, start, own, reason)


def _is_shared_with(
    kind: str, core: Core, group: Group, running: Running, start: int, own: Blocks
) -> bool:
    sharers = group.sharers(running.holder.tables[group.index], start, own)
    return any(core.state.holders[sequence].kind == kind for sequence, _, _ in sharers)


def _detach_for_transfer(
    core: Core, group: Group, running: Running, start: int, own: Blocks, reason: Reason
) -> bool:
    """Stop storing if a transfer is using these duplicates, so that they cannot be swapped."""
    in_use = _is_shared_with("hold", core, group, running, start, own)
    if in_use:
        core.journal.emit(Detached(*core.journal.stamp(running, reason, group.index)))
    return in_use


def _is_covered(
    core: Core, group: Group, running: Running, above: Run, depth: int, tail: bytes
) -> bool:
    """Whether a cached block begins with the tail. If it is the tail's equal, that is reuse."""
    count, run = best_partial(above, depth, tail, core.block_bytes)
    if count * TOKEN_BYTES < len(tail):
        return False
    if len(run.tokens) == (depth - run.start) * core.block_bytes + len(tail):
        renew_retention(core, group, running, depth, run.blocks[-1:])
    return True


def _store_known(
    core: Core, group: Group, running: Running, run: Run, start: int, end: int, reason: Reason
) -> bool:
    """Commit blocks whose positions exist. Returns whether the sequence can go on storing."""
    journal, table = core.journal, running.holder.tables[group.index]
    tokens = running.packed(start * core.block_size, end * core.block_size)
    own, cached = table.blocks[start:end], run.blocks[: end - start]
    if run.tier is not DEVICE:
        _emit_stored(core, group, running, start, end, tokens, cached, run, reason)
        return True
    if group.is_shared(own) and _detach_for_transfer(core, group, running, start, own, reason):
        return False
    stamp = journal.stamp(running, reason, group.index)
    media = running.media_starts.get(start, ())
    journal.emit(Deduplicated(*stamp, start, own, cached, tokens, media))
    renew_retention(core, group, running, start, cached)
    return True


def _emit_stored(
    core: Core,
    group: Group,
    running: Running,
    start: int,
    end: int,
    tokens: bytes,
    replaced: Blocks,
    existing: Run | None,
    reason: Reason,
) -> None:
    """Store blocks `[start, end)`, in one event for each stretch of one retention and media."""
    journal, size, media = core.journal, core.block_bytes, running.media_starts
    blocks = running.holder.tables[group.index].blocks
    inherited = DEFAULT_PRIORITY if existing is None else existing.priority
    media_depths = list(media)
    for low, stop, asked, duration in spans(_steps(group, running), start, end):
        while low < stop:
            high = stop_at_media(media_depths, low, stop) if media else stop
            journal.emit(
                Stored(
                    *journal.stamp(running, reason, group.index),
                    low,
                    blocks[low:high],
                    blocks[low - 1] if low else None,
                    running.holder.scope,
                    tokens[(low - start) * size : (high - start) * size],
                    media.get(low, ()),
                    inherited if asked is None else asked,
                    duration,
                    replaced[low - start : high - start],
                )
            )
            low = high
