"""Turning idle blocks into blank ones, by way of the host tier where there is one."""

from collections.abc import Iterable, Sequence
from math import inf
from operator import gt

from kvstate.manager.commands.chunks import Fixed, rearrange
from kvstate.manager.commands.orphans import Loss, orphans
from kvstate.manager.commands.retain import expire_if_due, expire_priorities
from kvstate.manager.journal import Journal
from kvstate.model import Evicted, Moved, Resized, SubtreeReleased
from kvstate.model.events import Reason
from kvstate.model.terms import Blocks, block_list
from kvstate.planning.room import is_held_back, promised_blocks
from kvstate.state import LiveState
from kvstate.state.arena import Anchors, Arena
from kvstate.state.group import Group
from kvstate.state.policy import EvictionPolicy
from kvstate.state.run import Run
from kvstate.state.search import prefix_of, subtree
from kvstate.state.sequence import Actor
from kvstate.state.space import BlockSpace
from kvstate.state.tree import DEVICE, HOST


def make_room(journal: Journal, space: BlockSpace, num_blocks: int, cause: Actor) -> None:
    """Evict until `num_blocks` are blank. The caller has checked that so many are available.

    In an arena, `make_room_for_all` has seen to that already.
    """
    blanks, policy = space.blanks[DEVICE], space.policies[DEVICE]
    while (shortfall := num_blocks - blanks.count) > 0:
        _take_from(journal, policy, _victim(journal, policy, cause), shortfall, cause)


def make_room_for_all(
    journal: Journal,
    needed: Sequence[int],
    cause: Actor,
    promised: Sequence[int] | None = None,
    movable: Sequence[Blocks] = (),
) -> None:
    """As `make_room` for each space. In an arena it must come before a command's first allocation.

    `promised` is the plan's, and `movable` has by group the held blocks that no engine has seen.
    """
    state = journal.state
    if state.anchors is None:
        for space, count in zip(state.spaces, needed):
            make_room(journal, space, count, cause)
        return
    arena, least = state.arenas[DEVICE], promised or promised_blocks(state)
    if any(map(gt, arena.chunks_for(map(max, _wanted(state, needed), least)), arena.num_owned)):
        fixed = Fixed(state.anchors, movable, cause if movable else None)
        required = _evict_until_fit(journal, needed, least, fixed, arena.num_chunks, cause)
        rearrange(journal, arena, required, cause, "pressure", fixed)


def secure_promises(journal: Journal, cause: Actor) -> None:
    """After blocks have turned firm, their group must own the chunks for those and its claims."""
    if journal.state.arenas and journal.state.ledger.reservations:
        make_room_for_all(journal, [0] * len(journal.state.spaces), cause)


def resize(journal: Journal, num_chunks: int, anchors: Anchors) -> None:
    """Evict what does not fit, and move the rest out of the chunks that go."""
    state, fixed = journal.state, Fixed(anchors)
    if num_chunks < (arena := state.arenas[DEVICE]).num_chunks:
        nothing, least = [0] * len(state.groups), promised_blocks(state)
        required = _evict_until_fit(journal, nothing, least, fixed, num_chunks, None)
        rearrange(journal, arena, required, None, "resize", fixed, num_chunks)
    if num_chunks != arena.num_chunks:
        journal.emit(Resized, None, "resize", 0, DEVICE, num_chunks)
        first = state.layout.arena
        assert first is not None
        factor = (num_chunks + first.host_chunks) / (first.num_chunks + first.host_chunks)
        for policy in state.policies:
            policy.resized(factor)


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
    cause: Actor | None,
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


def _victim(journal: Journal, policy: EvictionPolicy, cause: Actor | None) -> Run:
    journal.asker = cause
    while True:
        if journal.state.has_deadlines:
            expire_priorities(journal, 1)  # so that expiry keeps ahead of eviction
        run = policy.victim()
        if run.duration is None or not expire_if_due(journal, run):
            return run


def _take_from(
    journal: Journal, policy: EvictionPolicy, run: Run, most: int, cause: Actor | None
) -> None:
    count, group = min(most, policy.portion(run)), journal.state.groups[run.group]
    if run.device_children and not group.kind.evicts_interior:
        losses = _losses(journal.state, run)
        release_subtrees(journal, group, [run], run.start, cause, "pressure")
    elif group.space.has_host:
        losses = _vacate(journal, group, run, count, cause)
    else:
        losses = _evict(journal, run, count, cause)
    for loss in losses:
        for other, top, depth in orphans(journal.state, loss):
            if (tenants := journal.state.tenants) is None or tenants.can_spare(top):
                release_subtrees(journal, other, [top], depth, cause, "pressure")


def _losses(state: LiveState, run: Run) -> list[Loss]:
    """What may leave orphans, if the run's end goes.

    Groups with spaces of their own are left alone: a command holds its hit one space at a time.
    """
    if not state.has_checkpoints or len(state.rivals) > 1:
        return []
    if run.children and state.groups[run.group].kind.evicts_interior:
        return []
    return [Loss(run.scope, run.priority, *prefix_of(run))]


def _wanted(state: LiveState, needed: Sequence[int]) -> list[int]:
    return [group.num_in_use[DEVICE] + count for group, count in zip(state.groups, needed)]


def _evict_until_fit(
    journal: Journal,
    needed: Sequence[int],
    least: Sequence[int],
    fixed: Fixed,
    num_chunks: int,
    cause: Actor | None,
) -> list[int]:
    """Take the policy's victims, of whatever group, until all fit. Returns each group's chunks."""
    state = journal.state
    arena, policy = state.arenas[DEVICE], state.groups[0].space.policies[DEVICE]
    while True:
        wanted = _wanted(state, needed)
        required = arena.chunks_for(at_least := list(map(max, wanted, least)), fixed.counts)
        if (excess := sum(required) - num_chunks) <= 0:
            return required
        if fixed.anchors is state.anchors and is_held_back(state, at_least, fixed.counts):
            fixed.narrow(state)  # or the layout would choose the next victim
            continue
        run = _victim(journal, policy, cause)
        most = _blocks_to_free(arena, run.group, wanted[run.group], excess)
        _take_from(journal, policy, run, most, cause)


def _blocks_to_free(arena: Arena, group: int, num_blocks: int, num_chunks: int) -> int:
    """How many of a group's `num_blocks` must go for it to fill `num_chunks` fewer."""
    per_chunk = arena.per_chunk[group]
    return (num_blocks - 1) % per_chunk + 1 + (num_chunks - 1) * per_chunk


def _evict(journal: Journal, run: Run, count: int, cause: Actor | None) -> list[Loss]:
    assert run.tier is not None
    losses = _losses(journal.state, run)
    journal.emit(Evicted, cause, "pressure", run.group, run.tier, run.blocks[-count:])
    return losses


def _has_dependants(group: Group, run: Run) -> bool:
    return bool(run.children) and not group.kind.evicts_interior


def _goes_to_host(journal: Journal, group: Group, run: Run) -> bool:
    is_wanted = run.priority >= journal.config.offload_min_priority and not run.passed
    if not is_wanted and journal.line is not None:
        is_wanted = journal.line.turn_of(run) < inf
    return is_wanted or _has_dependants(group, run)


def _outranks(journal: Journal, run: Run, other: Run) -> bool:
    """By who is wanted sooner, and then by priority."""
    if (line := journal.line) is not None and (turn := line.turn_of(run)) != line.turn_of(other):
        return turn < line.turn_of(other)
    return run.priority > other.priority


def _make_host_room(
    journal: Journal, group: Group, run: Run, count: int, cause: Actor | None
) -> list[Loss]:
    """Evict from the host for `count` blocks of the run, as far as its priority allows."""
    state, space, losses = journal.state, group.space, []
    rivals = [each.tree for each in state.groups] if state.arenas else space.trees
    while (shortfall := count - _host_room(state, group)) > 0:
        if not any(tree.num_idle[HOST] for tree in rivals):
            break
        victim = space.policies[HOST].victim()
        if _outranks(journal, victim, run) and not _has_dependants(group, run):
            break
        if state.arenas and victim.group != group.index:
            num_chunks = -(-shortfall // state.arenas[HOST].per_chunk[group.index])
            in_use = state.groups[victim.group].num_in_use[HOST]
            shortfall = _blocks_to_free(state.arenas[HOST], victim.group, in_use, num_chunks)
        count_taken = min(shortfall, space.policies[HOST].portion(victim))
        losses += _evict(journal, victim, count_taken, cause)
    if state.arenas and space.blanks[HOST].count < (count := min(count, _host_room(state, group))):
        wanted = [each.num_in_use[HOST] + count * (each is group) for each in state.groups]
        arena = state.arenas[HOST]
        rearrange(journal, arena, arena.chunks_for(wanted), cause, "pressure")
    return losses


def _host_room(state: LiveState, group: Group) -> int:
    """The host blocks that the group can have without an eviction."""
    if not state.arenas:
        return group.space.blanks[HOST].count
    arena = state.arenas[HOST]
    chunks = arena.chunks_for(each.num_in_use[HOST] for each in state.groups)
    own = arena.num_chunks - sum(chunks) + chunks[group.index]
    return own * arena.per_chunk[group.index] - group.num_in_use[HOST]


def _vacate(
    journal: Journal, group: Group, run: Run, count: int, cause: Actor | None
) -> list[Loss]:
    """Move the run's last `count` blocks to the host; drop from the end what finds no room."""
    if not _goes_to_host(journal, group, run):
        return _evict(journal, run, count, cause)
    losses = _make_host_room(journal, group, run, count, cause)
    start, kept = run.end - count, run.blocks[-count:][: group.space.blanks[HOST].count]
    if len(kept) < count:
        losses += _evict(journal, run, count - len(kept), cause)
    if kept:
        move(journal, group, group.tree.run_of(kept[0]), start, kept, cause, "pressure")
    return losses
