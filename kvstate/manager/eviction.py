"""Turning idle blocks into blank ones, by way of the host tier where there is one."""

from collections.abc import Iterable

from kvstate.manager.core import Core
from kvstate.manager.sequence import Running
from kvstate.model import Allocated, Evicted, Moved, SubtreeReleased
from kvstate.model.events import Reason
from kvstate.model.terms import Blocks, block_list
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.search import subtree
from kvstate.state.tree import DEVICE, HOST


def make_room(core: Core, group: Group, num_blocks: int, cause: Running) -> None:
    """Evict until `num_blocks` are blank. The caller has checked that so many are available."""
    blanks, tree = group.blanks[DEVICE], group.tree
    policy = tree.policies[DEVICE]
    while (shortfall := num_blocks - blanks.count) > 0:
        run = policy.victim()
        count = min(shortfall, policy.portion(run))
        if run.device_children and not tree.windowed:
            release_subtrees(core, group, [run], run.start, cause, "pressure")
        else:
            _vacate(core, group, run, count, cause)


def set_aside(core: Core, group: Group, block: int, depth: int, cause: Running) -> Blocks:
    """Move an idle block to the host, after all below it, if there is room. Returns where it is."""
    tree, host = group.tree, group.blanks[HOST]
    if not group.layout.host_blocks:
        return block_list([block])
    below = subtree([tree.run_of(block)]) if not tree.windowed else []
    stretches = [run.blocks[max(0, depth + 1 - run.start) :] for run in below if run.tier is DEVICE]
    for blocks in filter(None, reversed(stretches)):
        _vacate(core, group, tree.run_of(blocks[-1]), len(blocks), cause)
    if _goes_to_host(core, group, tree.run_of(block)):
        _make_host_room(core, group, tree.run_of(block), 1, cause)
        if target := host.peek(min(1, host.count)):
            core.counters.offloaded_blocks += 1
            move(core, group, tree.run_of(block), depth, block_list([block]), cause, "pressure")
            return target
    return block_list([block])


def allocate(core: Core, group: Group, wanted: list[tuple[Running, int]], reason: Reason) -> None:
    """Add so many blank blocks to the end of each sequence's table. The caller has made room."""
    index, blanks, state = group.index, group.blanks[DEVICE], core.state
    emit, now = core.journal.emit, core.journal.now
    for running, num_blocks in wanted:
        if num_blocks:  # a decode step has hundreds of these, so they are stamped by hand
            number, name = state.last_event + 1, running.holder.request
            start, blocks = len(running.holder.tables[index].blocks), blanks.peek(num_blocks)
            emit(Allocated(number, now, name, running.id, reason, index, DEVICE, start, blocks))


def release_subtrees(
    core: Core,
    group: Group,
    tops: Iterable[Run],
    depth: int,
    cause: Running | None,
    reason: Reason,
) -> int:
    """Drop these runs from `depth` on, and all below them. Returns how many blocks that was."""
    journal = core.journal
    blocks, freed = (block_list(), block_list()), (block_list(), block_list())
    for run in subtree(tops):
        if run.tier is not None:
            dropped = run.blocks[max(0, depth - run.start) :]
            blocks[run.tier].extend(dropped)
            if not run.holders:
                freed[run.tier].extend(dropped)
            if reason in ("pressure", "partial"):
                core.counters.count_eviction(len(dropped), journal.now - run.idle_since)
    for tier in (HOST, DEVICE):  # host blocks lie below device blocks
        if blocks[tier]:
            stamp = journal.stamp(cause, reason, group.index, tier)
            journal.emit(SubtreeReleased(*stamp, blocks[tier], freed[tier]))
    return len(blocks[DEVICE]) + len(blocks[HOST])


def move(
    core: Core, group: Group, run: Run, start: int, blocks: Blocks, cause: Running, reason: Reason
) -> None:
    """Move `blocks`, which are the run's from depth `start` on, to blank ones of the other tier."""
    tier, journal = HOST if run.tier is DEVICE else DEVICE, core.journal
    offset = (start - run.start) * core.block_bytes
    tokens = bytes(memoryview(run.tokens)[offset : offset + len(blocks) * core.block_bytes])
    targets, media = group.blanks[tier].peek(len(blocks)), () if offset else run.media
    stamp = journal.stamp(cause, reason, group.index, tier)
    journal.emit(Moved(*stamp, start, blocks, targets, run.scope, tokens, media))


def _evict(core: Core, group: Group, run: Run, count: int, cause: Running) -> None:
    assert run.tier is not None
    journal = core.journal
    core.counters.count_eviction(count, journal.now - run.idle_since)
    stamp = journal.stamp(cause, "pressure", group.index, run.tier)
    journal.emit(Evicted(*stamp, run.blocks[-count:]))


def _goes_to_host(core: Core, group: Group, run: Run) -> bool:
    has_dependants = bool(run.children) and not group.tree.windowed
    is_worth_it = run.priority >= core.config.offload_min_priority
    return bool(group.layout.host_blocks) and (has_dependants or is_worth_it)


def _make_host_room(core: Core, group: Group, run: Run, count: int, cause: Running) -> None:
    """Evict from the host for `count` blocks of the run, as far as its priority allows."""
    host, tree = group.blanks[HOST], group.tree
    while host.count < count and tree.num_idle[HOST]:
        victim = tree.policies[HOST].victim()
        if victim.priority > run.priority and (tree.windowed or not run.children):
            break
        _evict(core, group, victim, min(count - host.count, len(victim.blocks)), cause)


def _vacate(core: Core, group: Group, run: Run, count: int, cause: Running) -> None:
    """Move the run's last `count` blocks to the host; drop from the end what finds no room."""
    if not _goes_to_host(core, group, run):
        _evict(core, group, run, count, cause)
        return
    _make_host_room(core, group, run, count, cause)
    start, kept = run.end - count, run.blocks[-count:][: group.blanks[HOST].count]
    if len(kept) < count:
        _evict(core, group, run, count - len(kept), cause)
    if kept:
        core.counters.offloaded_blocks += len(kept)
        move(core, group, group.tree.run_of(kept[0]), start, kept, cause, "pressure")
