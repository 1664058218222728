"""The room that is left in a space of blocks, beside the reservations.

A reserved request keeps its whole prompt blocks in a full-attention group to the end; those are
*firm*, as is every block that an unreserved holder has, and they count once however many share
them. All else that it holds or will hold counts through its *claim*. Such a block may be given up
while someone else still holds it, so it cannot be counted as shared:

    room = pool - firm blocks - claims

In an arena the groups' needs are rounded up to chunks, and must fit together. A chunk with a block
that may not move is anchored: it cannot change hands, so it counts in full for its group.

    sum over groups of max(anchored chunks, chunks that the wanted blocks fill) <= all chunks

Each group always owns the chunks for its firm blocks and claims, so no reservation runs out.

Lists of numbers here have one for each space.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from operator import add, gt

import numpy as np
from numpy.typing import NDArray

from kvstate.errors import OutOfBlocks, RequestTooLarge
from kvstate.model.terms import Blocks, block_list
from kvstate.state import LiveState
from kvstate.state.arena import Anchors
from kvstate.state.sequence import Actor, SequenceState
from kvstate.state.space import BlockSpace
from kvstate.state.tree import DEVICE

_MOST_HOLDERS_NAMED = 5


def check_available(
    state: LiveState, needed: Sequence[int], promised: Sequence[int] | None = None
) -> OutOfBlocks | None:
    """Can so many more blocks be held? `promised` is as `promised_blocks` will be by then."""
    if state.anchors is not None:
        held = _held_blocks(state)
        wanted = list(map(max, map(add, held, needed), promised or promised_blocks(state)))
        return _check_chunks(state, held, wanted, state.anchors.num_chunks)
    for space, count in zip(state.spaces, needed):
        if count > space.num_available:
            return OutOfBlocks(count, space.num_available, space.groups[0])
    return None


def check_room(
    state: LiveState, needed: Sequence[int], to_hold: Actor | None = None
) -> OutOfBlocks | None:
    """Is there room, beside all reservations, for so many more firm or claimed blocks?"""
    promised = promised_blocks(state)
    if state.anchors is not None:
        wanted = list(map(add, promised, needed))
        return _check_chunks(state, promised, wanted, state.anchors.num_chunks, to_hold)
    for space, count, taken in zip(state.spaces, needed, promised):
        if count > space.capacity - taken:
            return OutOfBlocks(count, space.capacity - taken, space.groups[0])
    return None


def tighter(first: OutOfBlocks | None, second: OutOfBlocks | None) -> OutOfBlocks | None:
    """The refusal that lacks more, so that one does not count reserved blocks as available."""
    if first is None or second is None:
        return first or second
    return max(first, second, key=lambda refusal: refusal.needed - refusal.available)


def check_size(state: LiveState, needed: Sequence[int]) -> RequestTooLarge | None:
    """Would so many blocks fit if nothing else were held?"""
    if state.arenas:
        nothing, arena = [0] * len(needed), state.arenas[DEVICE]
        if (short := _check_chunks(state, nothing, needed, nothing)) is None:
            return None
        refusal = RequestTooLarge(short.needed, short.available, short.group)
        refusal.needed_bytes = sum(arena.chunks_for(needed)) * arena.chunk_bytes
        return refusal
    for space, count in zip(state.spaces, needed):
        if count > space.capacity:
            return RequestTooLarge(count, space.capacity, space.groups[0])
    return None


def check_firm_hold(state: LiveState, sequence: SequenceState) -> OutOfBlocks | None:
    """Is there room to hold all of a sequence's blocks firmly, beside what it may claim?"""
    if sequence.reservation is None:
        return None
    held = [table.blocks[table.first :] for table in sequence.tables]
    needed = [num_not_firm(state, s, [held[g] for g in s.groups]) for s in state.spaces]
    return check_room(state, needed, sequence)


def promised_blocks(state: LiveState) -> list[int]:
    """The firm blocks and the claims."""
    if state.firm is None:
        return _held_blocks(state)
    return [state.firm.totals[space] + _claims(state, space.groups) for space in state.spaces]


def num_not_firm(state: LiveState, space: BlockSpace, cached: Iterable[Blocks]) -> int:
    blocks = np.frombuffer(b"".join(cached), np.int32)
    return len(blocks) and len(blocks) - _num_firm_among(state, space, blocks)


def room_in_each_group(state: LiveState, num_states: int = 0) -> int:
    """How many blocks a request with no hit could take of every attention group at once.

    It takes so many recurrent states too. If those alone do not fit, the answer is negative.
    """

    def is_too_many(count: int) -> bool:
        return check_room(state, blocks_by_space(state, count, num_states)) is not None

    if state.arenas or state.recurrent:
        return bisect_left(range(state.groups[0].space.capacity + 1), True, key=is_too_many) - 1
    rooms = zip(state.spaces, promised_blocks(state))
    return min((space.capacity - taken) // len(space.groups) for space, taken in rooms)


def immovable(
    state: LiveState, but_for: Actor | None = None, to_hold: Actor | None = None
) -> Anchors:
    """The anchors: blocks that a transfer holds or is about to, and those that slots point into."""
    anchors = Anchors(state.layout)
    for group in state.groups:
        blocks = block_list()
        for sequence in state.sequences.values():
            if sequence.kind != "pin" and sequence is not but_for:
                table = sequence.tables[group.index]
                is_held = sequence.kind == "hold" or sequence is to_hold
                blocks += table.blocks[table.first if is_held else group.first_writable(table) :]
        anchors.add(group.index, blocks)
    return anchors


def is_held_back(state: LiveState, wanted: Iterable[int], anchored: Sequence[int]) -> bool:
    """Whether chunks could be won by moving the cached blocks of running sequences."""
    may_move = state.layout.arena is not None and state.layout.arena.moves_running
    return may_move and any(map(gt, anchored, state.arenas[DEVICE].chunks_for(wanted)))


def blocks_by_space(state: LiveState, in_each_group: int, num_states: int) -> list[int]:
    return [num_states if s.has_states else in_each_group * len(s.groups) for s in state.spaces]


def largest_holders(state: LiveState, groups: range) -> dict[str, int]:
    """Who holds the most, for a refusal's message. Shared blocks count for each holder."""
    held: dict[str | None, int] = {}
    others: dict[str, dict[str | None, int]] = {"pin": {}, "hold": {}, "dummy": {}}
    for sequence in state.sequences.values():
        count, tally = 0, others.get(sequence.kind, held)
        for index in groups:
            table = sequence.tables[index]
            count += len(table.blocks) - table.first
        if count > tally.get(sequence.request, 0):
            tally[sequence.request] = count
    holders: dict[str, int] = {}
    for kind, tally in (*others.items(), ("request", held)):
        largest = sorted(tally, key=tally.__getitem__, reverse=True)[:_MOST_HOLDERS_NAMED]
        holders |= {f"{kind} {name!r}": tally.pop(name) for name in largest}
        if tally:
            holders[f"{len(tally)} more of kind {kind}"] = sum(tally.values())
    if state.ledger.reservations:
        holders["reservations"] = _claims(state, groups)
    return holders


def _held_blocks(state: LiveState) -> list[int]:
    return [
        sum([group.num_in_use[DEVICE] - group.tree.num_idle[DEVICE] for group in groups])
        for groups in state.spaces.values()
    ]


def _check_chunks(
    state: LiveState,
    before: Sequence[int],
    after: Sequence[int],
    anchored: Sequence[int],
    to_hold: Actor | None = None,
) -> OutOfBlocks | None:
    """A refusal names the group that asks for the most chunks, and what the others leave it.

    `anchored` counts every chunk that a running sequence uses, which mostly settles it at no cost.
    """
    arena = state.arenas[DEVICE]
    chunks = arena.chunks_for(after, anchored)
    is_close = sum(arena.chunks_for(after)) <= arena.num_chunks < sum(chunks)
    if is_close and is_held_back(state, after, anchored):
        chunks = arena.chunks_for(after, anchored := immovable(state, to_hold=to_hold).num_chunks)
    if (excess := sum(chunks) - arena.num_chunks) <= 0:
        return None
    now = arena.chunks_for(before, anchored)
    group = max(range(len(chunks)), key=lambda index: chunks[index] - now[index])
    left = (chunks[group] - excess) * arena.per_chunk[group] - before[group]
    return OutOfBlocks(after[group] - before[group], max(0, left), group)


def _claims(state: LiveState, groups: range) -> int:
    return sum(state.ledger.claims[groups.start : groups.stop])


def _num_firm_among(state: LiveState, space: BlockSpace, blocks: NDArray[np.int32]) -> int:
    if state.firm is None:  # the first reservation is being planned, and all that is held is firm
        tables = (s.tables[index] for s in state.sequences.values() for index in space.groups)
        held = np.frombuffer(b"".join(table.blocks for table in tables), np.int32)
        return int(np.count_nonzero(np.isin(blocks, held)))
    return int(np.count_nonzero(state.firm.holders[space].take(blocks)))
