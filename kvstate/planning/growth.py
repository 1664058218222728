"""Planning what running sequences need for more tokens: new blocks, and copies of shared ones."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import add, itemgetter

from msgspec import Struct

from kvstate.errors import QuotaExceeded, Refusal, RequestTooLarge
from kvstate.planning.quotas import check_limit
from kvstate.planning.room import (
    blocks_by_space,
    check_available,
    check_room,
    check_size,
    promised_blocks,
    tighter,
)
from kvstate.state import LiveState
from kvstate.state.group import Group
from kvstate.state.kinds import blocks_for
from kvstate.state.ledger import Reservation
from kvstate.state.sequence import SequenceState
from kvstate.state.tenants import Tenant, Tenants

Writer = tuple[SequenceState, int]  # with its length


class GrowthPlan(Struct):
    new_blocks: list[tuple[SequenceState, int]]  # the same in every attention group
    num_new: int  # their sum
    copiers: list[list[Writer]]  # by group
    overruns: dict[Reservation, Counter[int]]  # by group, the blocks beyond its claim
    new_states: list[tuple[SequenceState, int]]  # for drafts, in a recurrent group
    needed: list[int]  # by space
    promised: list[int] | None = None  # beside reservations: the firm and claimed blocks afterwards
    refusal: Refusal | None = None


def plan_growth(
    state: LiveState,
    writers: Sequence[Writer],
    num_tokens: int,
    copy_on_write: bool,
    draft: bool = False,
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
    copiers = [_copiers(group, mid_block) if mid_block else [] for group in state.attention]
    new_states = []
    if state.recurrent is not None:
        copiers.append(_copiers(state.recurrent, writers if num_tokens else ()))
        new_states = [(sequence, num_tokens) for sequence, _ in writers if draft and num_tokens]
    return _plan_blocks(state, new_blocks, copiers, new_states)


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
    return _plan_blocks(state, changes, [[] for _ in state.groups], [])


def owns_from(state: LiveState, sequence: SequenceState, length: int) -> bool:
    """Whether the sequence could write its tokens after `length` anew, in the same blocks."""
    for group in state.attention:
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
    state: LiveState,
    new_blocks: list[tuple[SequenceState, int]],
    copiers: list[list[Writer]],
    new_states: list[tuple[SequenceState, int]],
) -> GrowthPlan:
    """Whether the sequences can have these blocks. A negative count is of blocks given up first."""
    plan = GrowthPlan(new_blocks, sum(map(itemgetter(1), new_blocks)), copiers, {}, new_states, [])
    for space in state.spaces:
        needed, each = 0, sum(map(itemgetter(1), new_states)) if space.has_states else plan.num_new
        for index in space.groups:
            needed += each + len(copiers[index])
        plan.needed.append(needed)
    plan.refusal = check_available(state, plan.needed)
    if state.ledger.reservations and (new_blocks or any(plan.needed)):
        unclaimed = [
            max(0, sum(_beyond_claims(state, group, plan) for group in groups))
            for groups in state.spaces.values()
        ]
        plan.promised = list(map(add, promised_blocks(state), unclaimed))
        if any(unclaimed):
            plan.refusal = tighter(plan.refusal, check_room(state, unclaimed))
    if state.tenants is not None and any(plan.needed):
        plan.refusal = _check_limits(state, state.tenants, plan) or plan.refusal
    return plan


def _check_limits(state: LiveState, tenants: Tenants, plan: GrowthPlan) -> QuotaExceeded | None:
    """Blocks that a reservation covers were counted when it was made."""
    tenant_of, num_groups = tenants.by_sequence, len(state.attention)
    if not (state.ledger.reservations or any(plan.copiers)):
        most = max(plan.num_new, len(plan.new_blocks))
        for sequence, _ in plan.new_blocks:
            if (tenant := tenant_of.get(sequence.id)) and max(tenant.held) + most > tenant.limit:
                break
        else:
            return None  # as in most steps, each could have the new blocks of all
    needed: dict[Tenant, list[int]] = defaultdict(lambda: [0] * num_groups)
    for index in range(num_groups):
        for sequence, count in (*plan.new_blocks, *((s, 1) for s, _ in plan.copiers[index])):
            if sequence.reservation is None and (tenant := tenant_of.get(sequence.id)):
                needed[tenant][index] += count
        for reservation, overruns in plan.overruns.items():
            if tenant := tenant_of.get(next(iter(reservation.members))):
                needed[tenant][index] += overruns[index]
    return next(filter(None, (check_limit(state, *each) for each in needed.items())), None)


def never_fits(
    state: LiveState, writers: Sequence[Writer], num_tokens: int, draft: bool
) -> RequestTooLarge | None:
    """Would one request's beams, grown so, overflow the cache even if it held nothing else?"""
    size, shift = state.size, state.layout.kv_lookahead
    families: dict[int, list[Writer]] = {}
    for writer in writers:
        families.setdefault(writer[0].family, []).append(writer)
    for beams in families.values():
        num_own = sum(blocks_for(n + num_tokens, size) - n // size for _, n in beams)
        own = blocks_by_space(state, num_own, len(beams) * (1 + num_tokens * draft))
        filled = [  # as they would be once all is committed
            [
                beam.tables[g.index].blocks[g.kind.first_needed(max(0, n - shift)) : n // size]
                for g in groups
                for beam, n in beams
                if not space.has_states
            ]
            for space, groups in state.spaces.items()
        ]
        if check_size(state, [n + sum(map(len, lists)) for n, lists in zip(own, filled)]):
            distinct = [n + len(set().union(*lists)) for n, lists in zip(own, filled)]
            if refusal := check_size(state, distinct):
                return refusal
    return None


def _copiers(group: Group, writers: Sequence[Writer]) -> list[Writer]:
    """Those who may not write into their partly filled block or state. Its last holder keeps it."""
    index, tail = group.index, group.kind.tail
    copiers = []
    left: dict[int, int] = {}
    for writer in writers:
        table, length = writer[0].tables[index], writer[1]
        place = tail(table.first, length)[0]
        block = table.blocks[place]
        if table.num_stored > place:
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
    for sequence, count in plan.new_states if group.space.has_states else plan.new_blocks:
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
    tables = [(sequence.tables[group.index], length) for sequence, length in leaving.items()]
    sources = {table.blocks[group.kind.tail(table.first, n)[0]] for table, n in tables}
    for member in reservation.members.values() if sources else ():
        if member not in leaving:
            blocks = member.tables[group.index].blocks
            sources.difference_update(blocks[reservation.terms.firm[group.index] :])
    return len(sources)
