"""Forking sequences, cutting them back and ending them."""

from collections.abc import Sequence

from kvstate.manager.arguments import UNSCOPED
from kvstate.manager.capacity import (
    Budget,
    batch_blocks,
    blocks_for,
    blocks_per_beam,
    prefill_blocks,
)
from kvstate.manager.core import Core
from kvstate.manager.eviction import allocate, make_room
from kvstate.manager.reservations import room
from kvstate.manager.sequence import Running
from kvstate.manager.storing import let_go, store
from kvstate.model import Finished, Forked, Tier
from kvstate.model.events import Reason
from kvstate.model.terms import TOKEN_BYTES


def fork(core: Core, parent: Running, kind: Reason) -> Running:
    journal, number = core.journal, core.new_sequence_id()
    stamp = (core.state.last_event + 1, journal.now, parent.holder.request, number, kind)
    journal.emit(Forked(*stamp, 0, Tier.DEVICE, parent.id))
    child = core.running[number] = parent.twin(number, core.state.holders[number])
    if parent.reservation is not None and kind == "fork":
        parent.reservation.join(child)
    core.next_slots.look_again(parent)
    return child


def truncate(core: Core, running: Running, length: int) -> None:
    num_blocks = blocks_for(length, core.block_size)
    for group in core.groups:
        end = len(running.holder.tables[group.index].blocks)
        let_go(core, group, running, num_blocks, end, "truncate")
    running.cut_to(length)
    core.next_slots.look_again(running)


def release(core: Core, running: Running) -> None:
    """End a request's sequence, leaving all that it committed in the cache."""
    if core.config.partial_reuse and running.num_committed % core.block_size:
        store(core, running, running.num_committed, "release")
    for group, policy in core.learners:
        if last := group.last_run(running.holder.tables[group.index]):
            committed = running.packed(0, running.num_committed)
            policy.releasing(running.holder.scope, committed, running.media, last)
    finish(core, running, "release")


def finish(core: Core, running: Running, reason: Reason) -> None:
    """End a holder of any kind, storing nothing more."""
    holder, journal = running.holder, core.journal
    for group in core.groups:
        table = holder.tables[group.index]
        let_go(core, group, running, table.first, len(table.blocks), reason)
    journal.emit(Finished(*journal.stamp(running, reason)))
    running.finished = True
    del core.running[running.id]
    if holder.kind == "pin":
        del core.pins[holder.request or ""]
    if (reservation := running.reservation) is not None:
        reservation.members.remove(running)
        if not reservation.members:
            del core.reservations[reservation]
    if running.row is not None:
        core.next_slots.forget(running.row)


def add_dummies(core: Core, lengths: Sequence[int], budget: Budget) -> list[Running] | None:
    """One sequence for each beam of each length, or None if they do not all fit."""
    size = core.block_size
    needed = batch_blocks(lengths, budget, size)
    too_long = max(lengths, default=0) + budget.lookahead > core.config.max_tokens
    if too_long or any(needed > room(core, group) for group in core.groups):
        return None
    dummies = []
    for length in lengths:
        first = core.begin("dummy", None, UNSCOPED, b"", (), 0, False)
        first.head = bytes((length + budget.lookahead) * TOKEN_BYTES)
        first.prompt_length = length
        for group in core.groups:
            make_room(core, group, prefill_blocks(length, budget, size), first)
            allocate(core, group, [(first, length // size)], "dummy")
        beams = [first, *(fork(core, first, "dummy") for _ in range(budget.beam_width - 1))]
        per_beam = blocks_per_beam(length, budget.lookahead, size)
        for group in core.groups:
            allocate(core, group, [(beam, per_beam) for beam in beams], "dummy")
        dummies += beams
    return dummies
