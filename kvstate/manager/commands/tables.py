"""The steps by which a table gains and loses blocks. Most commands are made of them."""

from kvstate.manager.commands.evict import make_room, make_room_for_all, move
from kvstate.manager.journal import Journal
from kvstate.model import Allocated, Copied, Promoted, Released, Reused
from kvstate.model.events import Reason
from kvstate.model.terms import Blocks, Tier, block_list
from kvstate.planning.hits import GroupHit
from kvstate.state.group import Group
from kvstate.state.sequence import Actor, SequenceState
from kvstate.state.tree import DEVICE, HOST


def reuse(
    journal: Journal,
    group: Group,
    sequence: SequenceState,
    stretches: list[tuple[int, Blocks, Tier]],
    reason: Reason,
) -> None:
    """Hold a hit's blocks where they are, before anything is evicted."""
    for start, blocks, tier in stretches:
        journal.emit(Reused, sequence, reason, group.index, tier, start, blocks)


def onboard(
    journal: Journal, group: Group, sequence: SequenceState, hit: GroupHit, end: int, reason: Reason
) -> None:
    """Bring the hit's held host blocks below index `end` to the device."""
    on_host = [
        range(start, min(end, start + len(blocks)))
        for start, blocks, tier in hit.stretches
        if tier is HOST
    ]
    make_room(journal, group.space, sum(map(len, on_host)), sequence)
    table = sequence.tables[group.index]  # making room may have relocated the hit
    for span in on_host:
        depth = span.start
        while depth < span.stop:
            run = group.tree.run_of(table.blocks[depth])
            part = table.blocks[depth : min(run.end, span.stop)]
            move(journal, group, run, depth, part, sequence, reason)
            depth += len(part)


def hold_hit(
    journal: Journal, sequence: SequenceState, hits: list[GroupHit], end: int, reason: Reason
) -> None:
    """Hold each group's part of a hit, and bring its blocks below index `end` to the device."""
    state = journal.state
    for group, hit in zip(state.groups, hits):
        reuse(journal, group, sequence, hit.stretches, reason)
    if state.arenas:
        tables = [table.blocks[hit.first :] for table, hit in zip(sequence.tables, hits)]
        on_host = [sum(len(b) for _, b, tier in hit.stretches if tier is HOST) for hit in hits]
        make_room_for_all(journal, on_host, sequence, None, () if reason == "pin" else tables)
    for group, hit in zip(state.groups, hits):
        onboard(journal, group, sequence, hit, end, reason)


def allocate(
    journal: Journal, group: Group, sequence: SequenceState, start: int, count: int, reason: Reason
) -> None:
    """Give the table blank blocks from index `start` on. The caller has made room."""
    if count:
        blocks = group.space.blanks[DEVICE].peek(count)
        journal.emit(Allocated, sequence, reason, group.index, DEVICE, start, blocks)


def copy_block(
    journal: Journal, group: Group, sequence: SequenceState, length: int, reason: Reason
) -> None:
    """Swap the block in which `length` tokens end for a copy. The caller has made room."""
    table, space = sequence.tables[group.index], group.space
    index, count = group.kind.tail(table.first, length)
    source = table.blocks[index]
    (target,) = space.blanks[DEVICE].peek(1)
    tier = space.tier_of(source)
    journal.emit(Copied, sequence, reason, group.index, tier, index, source, target, count)


def let_go(
    journal: Journal, group: Group, sequence: SequenceState, start: int, end: int, reason: Reason
) -> None:
    """Release blocks `[start, end)`, which begin or end the sequence's table."""
    if start >= end:
        return
    table = sequence.tables[group.index]
    blocks, freed = table.blocks[start:end], group.private_blocks(table, start, end)
    if group.listers:
        freed = block_list([block for block in freed if block not in group.listers])
    journal.emit(Released, sequence, reason, group.index, DEVICE, start, blocks, freed)
    if group.twins:
        promote_duplicates(journal, group, blocks, sequence, reason)


def promote_duplicates(
    journal: Journal, group: Group, cached: Blocks, cause: Actor, reason: Reason
) -> None:
    """Let duplicates replace those of these blocks that no table lists, so none is held in vain."""
    if heirs := group.successors(cached):
        blocks, twins = block_list(heirs.values()), block_list(heirs)
        journal.emit(Promoted, cause, reason, group.index, DEVICE, blocks, twins)
