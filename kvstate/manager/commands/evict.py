"""Turning idle blocks into blank ones, by way of the host tier where there is one."""

from collections.abc import Iterable

from kvstate.manager.commands.retain import expire_if_due, expire_priorities
from kvstate.manager.journal import Journal
from kvstate.model import Evicted, Moved, SubtreeReleased
from kvstate.model.events import Reason
from kvstate.model.terms import Blocks, block_list
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.search import subtree
from kvstate.state.sequence import Actor
from kvstate.state.space import BlockSpace
from kvstate.state.tree import DEVICE, HOST


def make_room(journal: Journal, space: BlockSpace, num_blocks: int, cause: Actor) -> None:
    """Evict until `num_blocks` are blank. The caller has checked that so many are available."""
    blanks, policy = space.blanks[DEVICE], space.policies[DEVICE]
    while (shortfall := num_blocks - blanks.count) > 0:
        if journal.state.has_deadlines:
            expire_priorities(journal, 1)  # so that expiry keeps ahead of eviction
        run = policy.victim()
        if run.duration is not None and expire_if_due(journal, run):
            continue
        count, group = min(shortfall, policy.portion(run)), journal.state.groups[run.group]
        if run.device_children and not group.kind.evicts_interior:
            release_subtrees(journal, group, [run], run.start, cause, "pressure")
        elif space.has_host:
            _vacate(journal, group, run, count, cause)
        else:
            _evict(journal, run, count, cause)


def set_aside(journal: Journal, group: Group, block: int, depth: int, cause: Actor) -> Blocks:
    """Move an idle block to the host, after all below it, if there is room. Returns where it is."""
    tree, host, blocks = group.tree, group.space.blanks[HOST], block_list([block])
    if not group.space.has_host:
        return blocks
    below = [] if group.kind.evicts_interior else subtree([tree.run_of(block)])
    stretches = [run.blocks[max(0, depth + 1 - run.start) :] for run in below if run.tier is DEVICE]
    for stretch in filter(None, reversed(stretches)):
        _vacate(journal, group, tree.run_of(stretch[-1]), len(stretch), cause)
    if _goes_to_host(journal, group, tree.run_of(block)):
        _make_host_room(journal, group, tree.run_of(block), 1, cause)
        if target := host.peek(min(1, host.count)):
            move(journal, group, tree.run_of(block), depth, blocks, cause, "pressure")
            return target
    return blocks


def release_subtrees(
    journal: Journal,
    group: Group,
    tops: Iterable[Run],
    depth: int,
    cause: Actor | None,
    reason: Reason,
) -> int:
    """Drop these runs from `depth` on, and all below them. Returns how many blocks that was."""
    blocks, freed = (block_list(), block_list()), (block_list(), block_list())
    for run in subtree(tops):
        if run.tier is not None:
            dropped = run.blocks[max(0, depth - run.start) :]
            blocks[run.tier].extend(dropped)
            if not run.holders:
                freed[run.tier].extend(dropped)
    for tier in (HOST, DEVICE):  # host blocks lie below device blocks
        if blocks[tier]:
            journal.emit(
                SubtreeReleased, cause, reason, group.index, tier, blocks[tier], freed[tier]
            )
    return len(blocks[DEVICE]) + len(blocks[HOST])


def move(
    journal: Journal,
    group: Group,
    run: Run,
    start: int,
    blocks: Blocks,
    cause: Actor,
    reason: Reason,
) -> None:
    """Move `blocks`, which are the run's from depth `start` on, to blank ones of the other tier."""
    tier, size = HOST if run.tier is DEVICE else DEVICE, group.tree.block_bytes
    offset = (start - run.start) * size
    tokens = bytes(memoryview(run.tokens)[offset : offset + len(blocks) * size])
    targets, media = group.space.blanks[tier].peek(len(blocks)), () if offset else run.media
    journal.emit(
        Moved, cause, reason, group.index, tier, start, blocks, targets, run.scope, tokens, media
    )


def _evict(journal: Journal, run: Run, count: int, cause: Actor) -> None:
    assert run.tier is not None
    journal.emit(Evicted, cause, "pressure", run.group, run.tier, run.blocks[-count:])


def _has_dependants(group: Group, run: Run) -> bool:
    return bool(run.children) and not group.kind.evicts_interior


def _goes_to_host(journal: Journal, group: Group, run: Run) -> bool:
    return run.priority >= journal.config.offload_min_priority or _has_dependants(group, run)


def _make_host_room(journal: Journal, group: Group, run: Run, count: int, cause: Actor) -> None:
    """Evict from the host for `count` blocks of the run, as far as its priority allows."""
    space, host = group.space, group.space.blanks[HOST]
    while host.count < count and any(tree.num_idle[HOST] for tree in space.trees):
        victim = space.policies[HOST].victim()
        if victim.priority > run.priority and not _has_dependants(group, run):
            break
        _evict(journal, victim, min(count - host.count, len(victim.blocks)), cause)


def _vacate(journal: Journal, group: Group, run: Run, count: int, cause: Actor) -> None:
    """Move the run's last `count` blocks to the host; drop from the end what finds no room."""
    if not _goes_to_host(journal, group, run):
        _evict(journal, run, count, cause)
        return
    _make_host_room(journal, group, run, count, cause)
    start, kept = run.end - count, run.blocks[-count:][: group.space.blanks[HOST].count]
    if len(kept) < count:
        _evict(journal, run, count - len(kept), cause)
    if kept:
        move(journal, group, group.tree.run_of(kept[0]), start, kept, cause, "pressure")
