"""Giving running sequences more blocks, and cutting them back."""

from kvstate.manager.commands import tables
from kvstate.manager.commands.evict import make_room, make_room_for_all
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress
from kvstate.model import Allocated, Reserved
from kvstate.planning.growth import GrowthPlan
from kvstate.state.kinds import blocks_for
from kvstate.state.tree import DEVICE


def grow(journal: Journal, plan: GrowthPlan) -> None:
    raise_claims(journal, plan)
    state = journal.state
    if state.arenas and any(plan.needed):
        cause = next(filter(None, (*plan.copiers, plan.new_blocks, plan.new_states)))[0][0]
        make_room_for_all(journal, plan.needed, cause, plan.promised)
    for group, copiers in zip(state.groups, plan.copiers):
        new_blocks, num_new = plan.new_blocks, plan.num_new
        if group is state.recurrent:
            new_blocks, num_new = plan.new_states, sum(count for _, count in plan.new_states)
        if not (copiers or new_blocks):
            continue
        make_room(journal, group.space, len(copiers) + num_new, (copiers or new_blocks)[0][0])
        for sequence, length in copiers:
            tables.copy_block(journal, group, sequence, length, "grow")
        index, peek, emit = group.index, group.space.blanks[DEVICE].peek, journal.emit
        for sequence, count in new_blocks:
            start = len(sequence.tables[index].blocks)
            emit(Allocated, sequence, "grow", index, DEVICE, start, peek(count))


def raise_claims(journal: Journal, plan: GrowthPlan) -> None:
    """A request that outgrows its budget claims what it takes."""
    for reservation, overruns in plan.overruns.items():
        terms, member = reservation.terms, next(iter(reservation.members.values()))
        claims = tuple(claim + overruns[group] for group, claim in enumerate(terms.claims))
        journal.emit(Reserved, member, "grow", 0, DEVICE, terms.firm, claims, terms.decode_claims)


def truncate(journal: Journal, progress: Progress, length: int, keep_blocks: bool) -> None:
    sequence, state = progress.sequence, journal.state
    for group in () if keep_blocks else state.attention:
        start, end = blocks_for(length, progress.size), len(sequence.tables[group.index].blocks)
        tables.let_go(journal, group, sequence, start, end, "truncate")
    if state.recurrent is not None:
        end = len(sequence.tables[-1].blocks)
        start = end - (progress.length - length)
        tables.let_go(journal, state.recurrent, sequence, start, end, "truncate")
    progress.cut_to(length)
