"""Planning what running sequences need for more tokens: new blocks, and copies of shared ones."""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter

from msgspec import Struct

from kvstate.errors import OutOfBlocks, RequestTooLarge
from kvstate.planning.room import check_room
from kvstate.state import LiveState
from kvstate.state.group import Group
from kvstate.state.kinds import blocks_for
from kvstate.state.ledger import Reservation
from kvstate.state.sequence import SequenceState

Writer = tuple[SequenceState, int]  # with its length


class GrowthPlan(Struct):
    new_blocks: list[tuple[SequenceState, int]]  # the same in every group
    num_new: int  # their sum
    copiers: list[list[Writer]]  # by group
    overruns: dict[Reservation, Counter[int]]  # by group, the blocks beyond its claim
    refusal: OutOfBlocks | None = None


def plan_growth(
    state: LiveState, writers: Sequence[Writer], num_tokens: int, copy_on_write: bool
) -> GrowthPlan:
    """What it takes to give each of the writers `num_tokens` more."""
    size = state.size
    new_blocks, mid_block = [], []
    for writer in writers if num_tokens else ():
        sequence, length = writer
        if length % size and copy_on_write:
            mid_block.append(writer)
        count = (length + num_tokens - 1) // size + 1 - len(sequence.tables[0].blocks)
        if count > 0:
            new_blocks.append((sequence, count))
    copiers = [_copiers(group, mid_block) if mid_block else [] for group in state.groups]
    return _plan_blocks(state, new_blocks, copiers)


def plan_forks(state: LiveState, forked: list[Writer], pruned: list[Writer]) -> GrowthPlan:
    """With stable tables, each fork copies its partly filled block. Pruned beams give theirs up."""
    size = state.size
    changes = [(parent, 1) for parent, length in forked if length % size]
    for beam, length in pruned if changes else ():
        index = length // size
        if length % size and all(
            g.is_sole_holder(beam.tables[g.index], index) for g in state.groups
        ):
            changes.append((beam, -1))
    return _plan_blocks(state, changes, [[] for _ in state.groups])


def owns_from(state: LiveState, sequence: SequenceState, length: int) -> bool:
    """Whether the sequence could write its tokens after `length` anew, in the same blocks."""
    for group in state.groups:
        table = sequence.tables[group.index]
        last = group.last_run(table)
        if last is not None and group.end_in_tokens(last) > length:
            return False
        index = length // group.size
        if group.is_shared(table.blocks[index:]):
            return False
        if last is not None and last.end > index and last.holders > 1:
            for other in state.sequences.values():  # a pin has no tokens past the cached ones
                listed = other.tables[group.index].blocks[index : index + 1]
                if other is not sequence and other.kind != "pin" and last.blocks[-1] in listed:
                    return False
    return True


def _plan_blocks(
    state: LiveState, new_blocks: list[tuple[SequenceState, int]], copiers: list[list[Writer]]
) -> GrowthPlan:
    """Whether the sequences can have these blocks. A negative count is of blocks given up first."""
    plan = GrowthPlan(new_blocks, sum(map(itemgetter(1), new_blocks)), copiers, {})
    for space, groups in state.spaces.items():
        needed = 0
        for index in space.groups:
            needed += plan.num_new + len(copiers[index])
        if needed > space.num_available:
            plan.refusal = OutOfBlocks(needed, space.num_available, space.groups[0])
        elif state.ledger.reservations and (new_blocks or needed):
            unclaimed = sum(_beyond_claims(state, group, plan) for group in groups)
            plan.refusal = check_room(state, space, unclaimed) if unclaimed > 0 else None
        if plan.refusal is not None:
            break
    return plan


def never_fits(
    state: LiveState, writers: Sequence[Writer], num_tokens: int, refusal: OutOfBlocks
) -> RequestTooLarge | None:
    """Would one request's beams, grown so, overflow the space even if it held nothing else?"""
    space, size = state.groups[refusal.group].space, state.size
    shift = state.layout.kv_lookahead
    families: dict[int, list[Writer]] = {}
    for writer in writers:
        families.setdefault(writer[0].family, []).append(writer)
    for beams in families.values():
        num_own = sum(blocks_for(n + num_tokens, size) - n // size for _, n in beams)
        filled = [  # as they would be once all is committed
            beam.tables[group.index].blocks[group.kind.first_needed(max(0, n - shift)) : n // size]
            for group in state.spaces[space]
            for beam, n in beams
        ]
        needed = num_own * len(space.groups)
        if needed + sum(map(len, filled)) > space.capacity:
            needed += len(set().union(*filled))
            if needed > space.capacity:
                return RequestTooLarge(needed, space.capacity, refusal.group)
    return None


def _copiers(group: Group, writers: Sequence[Writer]) -> list[Writer]:
    """Those who may not write into their partly filled block. The last of its holders keeps it."""
    size, index = group.size, group.index
    copiers = []
    left: dict[int, int] = {}
    for writer in writers:
        table, length = writer[0].tables[index], writer[1]
        block = table.blocks[length // size]
        if table.num_stored > length // size:
            run = group.tree.run_of(block)
            others, overwrites = run.holders - 1, group.end_in_tokens(run) > length
        elif block in group.listers:
            others, overwrites = len(group.listers[block]) - 1, False
        else:
            continue
        if overwrites or others > left.get(block, 0):
            left[block] = left.get(block, 0) + 1
            copiers.append(writer)
    return copiers


def _beyond_claims(state: LiveState, group: Group, plan: GrowthPlan) -> int:
    """How many of the group's blocks no reservation covers. Notes those that outgrow one."""
    copiers = plan.copiers[group.index]
    wanted: Counter[int | None] = Counter()
    for sequence, count in plan.new_blocks:
        wanted[sequence.reservation] += count
    for sequence, _ in copiers:
        wanted[sequence.reservation] += 1
    unclaimed = wanted.pop(None, 0)
    for key, count in wanted.items():
        assert key is not None
        reservation = state.ledger.reservations[key]
        count += reservation.num_claimed_blocks_held(group.index)
        count -= _num_given_up(group, reservation, copiers) + reservation.terms.claims[group.index]
        if count > 0:
            plan.overruns.setdefault(reservation, Counter())[group.index] = count
            unclaimed += count
    return unclaimed


def _num_given_up(group: Group, reservation: Reservation, copiers: list[Writer]) -> int:
    """Blocks that the request leaves altogether by copying them, as when a transfer holds one."""
    leaving = {s: length for s, length in copiers if s.id in reservation.members}
    sources = {s.tables[group.index].blocks[n // group.size] for s, n in leaving.items()}
    for member in reservation.members.values() if sources else ():
        if member not in leaving:
            blocks = member.tables[group.index].blocks
            sources.difference_update(blocks[reservation.terms.firm[group.index] :])
    return len(sources)
