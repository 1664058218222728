"""Forking sequences and ending them."""

from collections.abc import Sequence
from operator import add

from kvstate.arguments import UNSCOPED
from kvstate.manager.commands import tables
from kvstate.manager.commands.evict import make_room, make_room_for_all, secure_promises
from kvstate.manager.commands.schedule import withdraw
from kvstate.manager.commands.states import save_state
from kvstate.manager.commands.store import store
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress, Roster
from kvstate.model import Admitted, Finished, Forked
from kvstate.model.events import Reason
from kvstate.model.terms import TOKEN_BYTES
from kvstate.planning.capacity import (
    Budget,
    batch_blocks,
    blocks_per_beam,
    num_states,
    prefill_blocks,
)
from kvstate.planning.prompt import Prompt
from kvstate.planning.room import blocks_by_space, promised_blocks
from kvstate.state.kinds import blocks_for
from kvstate.state.sequence import Actor
from kvstate.state.tree import DEVICE


def fork(journal: Journal, roster: Roster, parent: Progress, kind: Reason) -> Progress:
    """With stable tables a beam copies the partly filled block now, and the caller has planned."""
    state, number, length = journal.state, roster.new_id(), parent.length
    journal.emit(
        Forked, Actor(number, parent.sequence.request), kind, 0, DEVICE, parent.sequence.id
    )
    child = state.sequences[number]
    for group in state.groups:  # spare blocks stay with the parent
        table = child.tables[group.index]
        kept = table.first + 1 if group is state.recurrent else blocks_for(length, state.size)
        tables.let_go(journal, group, child, kept, len(table.blocks), kind)
        if kind == "fork" and journal.config.stable_tables and length % state.size:
            make_room(journal, group.space, 1, child)
            tables.copy_block(journal, group, child, length, kind)
    if kind == "hold":
        secure_promises(journal, child)
    return roster.fork(parent, child)


def release(journal: Journal, roster: Roster, progress: Progress) -> None:
    """End a request's sequence, leaving all that it committed in the cache."""
    sequence = progress.sequence
    _keep_committed(journal, progress, "release")
    # A token that is not committed may have been computed all the same, and changed the state.
    if journal.state.recurrent is not None and progress.num_committed == progress.length:
        save_state(journal, journal.state.recurrent, progress, "release")
    for group in journal.state.attention:
        observer = group.space.observer
        if observer is not None and (last := group.last_run(sequence.tables[group.index])):
            committed = progress.keys(0, progress.num_committed)
            observer.releasing(sequence.scope, committed, progress.prompt.key_media, last)
    finish(journal, roster, progress, "release")


def retract(journal: Journal, roster: Roster, leader: Progress, ended: list[Progress]) -> None:
    """The leader's scheduled tokens will not be written, so its followers are `ended`."""
    for progress in (leader, *ended):
        withdraw(journal, progress)
    for progress in ended:
        finish(journal, roster, progress, "retract")
    _keep_committed(journal, leader, "retract")


def finish(journal: Journal, roster: Roster, progress: Progress, reason: Reason) -> None:
    """End a sequence of any kind, storing nothing more. Nobody may be following it."""
    sequence = progress.sequence
    if progress.num_scheduled:
        withdraw(journal, progress)
    for group in journal.state.groups:
        table = sequence.tables[group.index]
        tables.let_go(journal, group, sequence, table.first, len(table.blocks), reason)
    journal.emit(Finished, sequence, reason, 0, DEVICE)
    roster.end(progress)


def finish_all(journal: Journal, roster: Roster) -> None:
    for progress in list(roster.by_id.values()):
        if progress.num_scheduled:
            withdraw(journal, progress, "close")
    for progress in list(roster.by_id.values()):
        finish(journal, roster, progress, "close")


def add_dummies(
    journal: Journal, roster: Roster, lengths: Sequence[int], budget: Budget
) -> list[Progress]:
    """One sequence for each beam of each length."""
    state, size = journal.state, journal.state.size
    dummies: list[Progress] = []
    for length in lengths:
        number, zeros = roster.new_id(), bytes((length + budget.lookahead) * TOKEN_BYTES)
        journal.emit(
            Admitted, Actor(number, str(number)), "dummy", 0, DEVICE, UNSCOPED, b"", (), 0, False
        )
        prompt = Prompt(UNSCOPED, zeros, (), zeros, (), length + budget.lookahead)
        first = roster.begin(state.sequences[number], prompt, prompt.length, 0)
        first.prompt_length, shared = length, length // size
        if state.arenas and not dummies:
            totals = batch_blocks(lengths, budget, size), len(lengths) * num_states(budget)
            needed = blocks_by_space(state, *totals)
            promised = list(map(add, promised_blocks(state), needed))
            make_room_for_all(journal, needed, first.sequence, promised)
        for group in state.attention:
            taken = prefill_blocks(length, budget, size)
            make_room(journal, group.space, taken, first.sequence)
            tables.allocate(journal, group, first.sequence, 0, shared, "dummy")
        beams = [
            first,
            *(fork(journal, roster, first, "dummy") for _ in range(1, budget.beam_width)),
        ]
        for group in state.groups:
            start, per_beam = shared, blocks_per_beam(length, budget.lookahead, size)
            if group is state.recurrent:
                start, per_beam = 0, num_states(budget) // len(beams)
            make_room(journal, group.space, per_beam * len(beams), first.sequence)
            for beam in beams:
                tables.allocate(journal, group, beam.sequence, start, per_beam, "dummy")
        dummies += beams
    return dummies


def _keep_committed(journal: Journal, progress: Progress, reason: Reason) -> None:
    if progress.num_scheduled:
        withdraw(journal, progress)
    count = progress.num_committed
    whole, extra = divmod(count, progress.size)
    if not journal.state.layout.partial_reuse:
        count, extra = count - extra, 0
    for group in journal.state.attention:
        if extra or group.num_full(progress.sequence.tables[group.index]) < whole:
            store(journal, group, progress, count, reason)
