"""Giving running sequences more blocks, and cutting them back."""

from kvstate.manager.commands import tables
from kvstate.manager.commands.evict import make_room
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress
from kvstate.model import Allocated, Reserved
from kvstate.planning.growth import GrowthPlan
from kvstate.state.kinds import blocks_for
from kvstate.state.tree import DEVICE


def grow(journal: Journal, plan: GrowthPlan) -> None:
    raise_claims(journal, plan)
    for group, copiers in zip(journal.state.groups, plan.copiers):
        if not (copiers or plan.new_blocks):
            continue
        cause = (copiers or plan.new_blocks)[0][0]
        make_room(journal, group.space, len(copiers) + plan.num_new, cause)
        for sequence, length in copiers:
            tables.copy_block(journal, group, sequence, length, "grow")
        index, peek, emit = group.index, group.space.blanks[DEVICE].peek, journal.emit
        for sequence, count in plan.new_blocks:
            start = len(sequence.tables[index].blocks)
            emit(Allocated, sequence, "grow", index, DEVICE, start, peek(count))


def raise_claims(journal: Journal, plan: GrowthPlan) -> None:
    """A request that outgrows its budget claims what it takes."""
    for reservation, overruns in plan.overruns.items():
        terms, member = reservation.terms, next(iter(reservation.members.values()))
        claims = tuple(claim + overruns[group] for group, claim in enumerate(terms.claims))
        journal.emit(Reserved, member, "grow", 0, DEVICE, terms.firm, claims, terms.decode_claims)


def truncate(journal: Journal, progress: Progress, length: int, keep_blocks: bool) -> None:
    if not keep_blocks:
        sequence, start = progress.sequence, blocks_for(length, progress.size)
        for group in journal.state.groups:
            end = len(sequence.tables[group.index].blocks)
            tables.let_go(journal, group, sequence, start, end, "truncate")
    progress.cut_to(length)
