"""Adding tokens to running sequences: new blocks at boundaries, and copy on write."""

from array import array
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstate.errors import OutOfBlocks
from kvstate.manager.capacity import blocks_for
from kvstate.manager.core import Core
from kvstate.manager.eviction import allocate, make_room
from kvstate.manager.reservations import Reservation, check_room
from kvstate.manager.sequence import Running, SequenceHandle
from kvstate.model import Copied
from kvstate.model.events import Reason
from kvstate.model.terms import TOKEN_BYTES
from kvstate.state.group import Group
from kvstate.state.tree import DEVICE


class Growth(NamedTuple):
    """The blocks that some sequences need for more tokens. Outer lists are by group."""

    new_blocks: list[tuple[Running, int]]  # the same in every group
    copiers: list[list[Running]]
    overruns: list[tuple[Reservation, int, int]]  # with the group, and the blocks beyond its claim
    refusal: OutOfBlocks | None


class DecodeBatch:
    """The last batch that `append` saw, ready for its next step without a loop in Python.

    After one step each member owns its last block, until a command that could change that.
    """

    __slots__ = ("buffers", "handles", "longest", "members", "next_slots")

    def __init__(self, handles: list[SequenceHandle], members: list[Running]) -> None:
        self.handles = handles
        self.members = members
        self.buffers = [member.tail for member in members]
        self.longest = max([member.length for member in members], default=0)
        self.next_slots: NDArray[np.int64] | None = None  # by group; None before the first step


def plan_growth(core: Core, members: Sequence[Running], num_tokens: int) -> Growth:
    """What it takes to give each sequence `num_tokens` more. Reads only."""
    size = core.block_size
    new_blocks = [
        (member, blocks_for(num_tokens - free_slots, size))
        for member in members
        if (free_slots := -member.length % size) < num_tokens
    ]
    copiers = [_copiers(core, group, members) if num_tokens else [] for group in core.groups]
    return _checked(core, new_blocks, copiers)


def grow(core: Core, growth: Growth) -> None:
    for reservation, index, num_blocks in growth.overruns:
        reservation.claims[index] += num_blocks
    num_new = sum(count for _, count in growth.new_blocks)
    for group, copiers in zip(core.groups, growth.copiers, strict=True):
        if copiers or num_new:
            cause = copiers[0] if copiers else growth.new_blocks[0][0]
            make_room(core, group, len(copiers) + num_new, cause)
        for running in copiers:
            copy_last_block(core, group, running, running.length % core.block_size, "grow")
        for running, count in growth.new_blocks:
            allocate(core, group, running, count, "grow")


def copy_last_block(
    core: Core, group: Group, running: Running, num_tokens: int, reason: Reason
) -> None:
    blocks, journal = running.holder.tables[group.index].blocks, core.journal
    (target,) = group.blanks[DEVICE].peek(1)
    stamp = journal.stamp(running, reason, group.index, group.layout.tier_of(blocks[-1]))
    journal.emit(Copied(*stamp, len(blocks) - 1, blocks[-1], target, num_tokens))


def plan_step(core: Core, batch: DecodeBatch) -> tuple[Growth | None, list[int]]:
    """The next step's growth, if any, and for a known batch the rows that open a block."""
    if batch.next_slots is None:
        return plan_growth(core, batch.members, 1), []
    rows = (batch.next_slots[0] % core.block_size == 0).nonzero()[0].tolist()
    if not rows:
        return None, rows
    members = batch.members
    return _checked(core, [(members[row], 1) for row in rows], [[] for _ in core.groups]), rows


def take_step(core: Core, batch: DecodeBatch, rows: list[int], packed: bytes) -> NDArray[np.int64]:
    """Record one token for each member, whose blocks are in place, and return their slots."""
    size, slots = core.block_size, batch.next_slots
    if slots is None:
        offsets = np.array([member.length for member in batch.members], np.int64) % size
        slots = _last_blocks(core, batch.members) * size + offsets
    elif rows:
        slots[:, rows] = _last_blocks(core, [batch.members[row] for row in rows]) * size
    deque(map(array.append, batch.buffers, array("i", packed)), maxlen=0)
    batch.longest += 1
    batch.next_slots = slots + 1
    return slots


def _last_blocks(core: Core, members: list[Running]) -> NDArray[np.int64]:
    indices = range(len(core.groups))
    return np.array([[m.holder.tables[i].blocks[-1] for m in members] for i in indices], np.int64)


def _copiers(core: Core, group: Group, members: Sequence[Running]) -> list[Running]:
    """Those who may not write into their last block. The last of its holders keeps it."""
    size, index, extra_holders = core.block_size, group.index, group.extra_holders
    copiers = []
    left: Counter[int] = Counter()
    for member in members:
        table = member.holder.tables[index]
        block = table.blocks[-1]
        if table.num_stored == len(table.blocks):
            run = group.tree.run_of(block)
            others = run.holders - 1
            overwrites = run.start * size + len(run.tokens) // TOKEN_BYTES > member.length
        elif block in extra_holders:
            others, overwrites = extra_holders[block], False
        else:
            continue
        if member.length % size and (overwrites or others > left[block]):
            left[block] += 1
            copiers.append(member)
    return copiers


def _checked(
    core: Core, new_blocks: list[tuple[Running, int]], copiers: list[list[Running]]
) -> Growth:
    num_new = sum(count for _, count in new_blocks)
    overruns: list[tuple[Reservation, int, int]] = []
    refusal = None
    for group, copying in zip(core.groups, copiers, strict=True):
        needed = num_new + len(copying)
        if needed > group.num_available:
            refusal = OutOfBlocks(needed, group.num_available, group.index)
        elif needed and core.reservations:
            unclaimed = _beyond_claims(group, new_blocks, copying, overruns)
            refusal = check_room(core, group, unclaimed) if unclaimed else None
        if refusal is not None:
            break
    return Growth(new_blocks, copiers, overruns, refusal)


def _beyond_claims(
    group: Group,
    new_blocks: list[tuple[Running, int]],
    copiers: list[Running],
    overruns: list[tuple[Reservation, int, int]],
) -> int:
    """How many of the blocks no reservation covers. Adds to `overruns` those that outgrow one."""
    wanted: Counter[Reservation | None] = Counter()
    for running, count in new_blocks:
        wanted[running.reservation] += count
    for running in copiers:
        wanted[running.reservation] += 1
    unclaimed = wanted.pop(None, 0)
    for reservation, count in wanted.items():
        assert reservation is not None
        count -= _num_given_up(group, reservation, copiers)
        if shortfall := reservation.shortfall(group.index, count):
            overruns.append((reservation, group.index, shortfall))
            unclaimed += shortfall
    return unclaimed


def _num_given_up(group: Group, reservation: Reservation, copiers: list[Running]) -> int:
    """Blocks that the request leaves altogether by copying them, as when a transfer holds one."""
    leaving = [member for member in copiers if member.reservation is reservation]
    sources = {member.holder.tables[group.index].blocks[-1] for member in leaving}
    for member in reservation.members if sources else ():
        if member not in leaving:
            table = member.holder.tables[group.index]
            sources.difference_update(table.blocks[reservation.num_firm[group.index] :])
    return len(sources)
