"""Adding tokens to running sequences: new blocks at boundaries, and copy on write."""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter

from msgspec import Struct

from kvstate.errors import OutOfBlocks, RequestTooLarge
from kvstate.manager.capacity import blocks_for
from kvstate.manager.core import Core
from kvstate.manager.eviction import allocate, make_room
from kvstate.manager.reservations import Reservation, check_room
from kvstate.manager.sequence import Running
from kvstate.model import Copied
from kvstate.model.events import Reason
from kvstate.model.terms import TOKEN_BYTES
from kvstate.state.group import Group
from kvstate.state.tree import DEVICE


class Growth(Struct):
    """The blocks that some sequences need for more tokens. Outer lists are by group."""

    new_blocks: list[tuple[Running, int]]  # the same in every group
    num_new: int  # their sum
    copiers: list[list[Running]]
    overruns: list[tuple[Reservation, int, int]]  # with the group, and the blocks beyond its claim
    refusal: OutOfBlocks | None


def plan_growth(
    core: Core, members: Sequence[Running], lengths: list[int], num_tokens: int
) -> Growth:
    """What it takes to give `num_tokens` more to sequences of these lengths. Reads only."""
    size = core.block_size
    new_blocks, mid_block = [], []
    for member, length in zip(members, lengths) if num_tokens else ():
        free_slots = -length % size
        if free_slots:
            mid_block.append(member)
        if free_slots < num_tokens:
            new_blocks.append((member, (num_tokens - free_slots - 1) // size + 1))
    copiers = [_copiers(core, group, mid_block) if mid_block else [] for group in core.groups]
    return _checked(core, new_blocks, copiers)


def grow(core: Core, growth: Growth) -> None:
    for reservation, index, num_blocks in growth.overruns:
        reservation.claims[index] += num_blocks
    for group, copiers in zip(core.groups, growth.copiers):
        if copiers or growth.num_new:
            cause = copiers[0] if copiers else growth.new_blocks[0][0]
            make_room(core, group, len(copiers) + growth.num_new, cause)
        for running in copiers:
            copy_last_block(core, group, running, running.length % core.block_size, "grow")
        allocate(core, group, growth.new_blocks, "grow")


def never_fits(
    core: Core, members: Sequence[Running], num_tokens: int, index: int
) -> RequestTooLarge | None:
    """Would one request's beams, grown so, overflow this group even if it held nothing else?"""
    group, size = core.groups[index], core.block_size
    beams_of: dict[int, list[Running]] = {}
    for member in members:
        beams_of.setdefault(member.family, []).append(member)
    for beams in beams_of.values():
        num_own = sum(blocks_for(b.length + num_tokens, size) - b.length // size for b in beams)
        filled = [  # as they would be once all is committed
            b.holder.tables[index].blocks[
                group.layout.first_needed_block(b.length, size) : b.length // size
            ]
            for b in beams
        ]
        if num_own + sum(map(len, filled)) > group.layout.num_blocks:
            needed = num_own + len(set().union(*filled))
            if needed > group.layout.num_blocks:
                return RequestTooLarge(needed, group.layout.num_blocks, index)
    return None


def copy_last_block(
    core: Core, group: Group, running: Running, num_tokens: int, reason: Reason
) -> None:
    blocks, journal = running.holder.tables[group.index].blocks, core.journal
    (target,) = group.blanks[DEVICE].peek(1)
    stamp = journal.stamp(running, reason, group.index, group.layout.tier_of(blocks[-1]))
    journal.emit(Copied(*stamp, len(blocks) - 1, blocks[-1], target, num_tokens))


def _copiers(core: Core, group: Group, members: Sequence[Running]) -> list[Running]:
    """Those who may not write into their last block. The last of its holders keeps it."""
    size, index, extra_holders = core.block_size, group.index, group.extra_holders
    copiers = []
    left: dict[int, int] = {}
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
        if overwrites or others > left.get(block, 0):
            left[block] = left.get(block, 0) + 1
            copiers.append(member)
    return copiers


def _checked(
    core: Core, new_blocks: list[tuple[Running, int]], copiers: list[list[Running]]
) -> Growth:
    num_new = sum(map(itemgetter(1), new_blocks))
    overruns: list[tuple[Reservation, int, int]] = []
    refusal = None
    for group, copying in zip(core.groups, copiers):
        needed = num_new + len(copying)
        if needed > group.num_available:
            refusal = OutOfBlocks(needed, group.num_available, group.index)
        elif needed and core.reservations:
            unclaimed = _beyond_claims(group, new_blocks, copying, overruns)
            refusal = check_room(core, group, unclaimed) if unclaimed else None
        if refusal is not None:
            break
    return Growth(new_blocks, num_new, copiers, overruns, refusal)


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
