"""The room that is left in a space of blocks, beside the reservations.

A reserved request keeps its whole prompt blocks in a full-attention group to the end; those are
*firm*, as is every block that an unreserved holder has, and they count once however many share
them. All else that it holds or will hold counts through its *claim*. Such a block may be given up
while someone else still holds it, so it cannot be counted as shared:

    room = pool - firm blocks - claims
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvstate.errors import OutOfBlocks
from kvstate.model.terms import Blocks
from kvstate.state import LiveState
from kvstate.state.sequence import SequenceState
from kvstate.state.space import BlockSpace

_MOST_HOLDERS_NAMED = 5


def check_room(
    state: LiveState, space: BlockSpace, num_blocks: int, cached: Iterable[Blocks] = ()
) -> OutOfBlocks | None:
    """Is there room, beside all reservations, for new blocks and a firm hold on `cached` ones?"""
    wanted = np.frombuffer(b"".join(cached), np.int32)
    needed, available = num_blocks + len(wanted), room(state, space)
    if needed > available and len(wanted):
        needed -= _num_firm_among(state, space, wanted)
    return OutOfBlocks(needed, available, space.groups[0]) if needed > available else None


def check_firm_hold(state: LiveState, sequence: SequenceState) -> OutOfBlocks | None:
    """Is there room to hold all of a sequence's blocks firmly, beside what it may claim?"""
    for space in state.spaces if sequence.reservation is not None else ():
        tables = [sequence.tables[index] for index in space.groups]
        if refusal := check_room(state, space, 0, [t.blocks[t.first :] for t in tables]):
            return refusal
    return None


def room(state: LiveState, space: BlockSpace) -> int:
    """Blocks that a request with no hit and no reservation could take."""
    if state.firm is None:
        return space.num_available
    return space.capacity - state.firm.totals[space] - _claims(state, space)


def room_in_each_group(state: LiveState) -> int:
    """How many blocks such a request could take of every group at once."""
    return min(room(state, space) // len(space.groups) for space in state.spaces)


def largest_holders(state: LiveState, space: BlockSpace) -> dict[str, int]:
    """Who holds the most, for a refusal's message. Shared blocks count for each holder."""
    held: dict[str | None, int] = {}
    others: dict[str, dict[str | None, int]] = {"pin": {}, "hold": {}, "dummy": {}}
    for sequence in state.sequences.values():
        count, tally = 0, others.get(sequence.kind, held)
        for index in space.groups:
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
        holders["reservations"] = _claims(state, space)
    return holders


def _claims(state: LiveState, space: BlockSpace) -> int:
    return sum(state.ledger.claims[space.groups.start : space.groups.stop])


def _num_firm_among(state: LiveState, space: BlockSpace, blocks: NDArray[np.int32]) -> int:
    if state.firm is None:  # the first reservation is being planned, and all that is held is firm
        tables = (s.tables[index] for s in state.sequences.values() for index in space.groups)
        held = np.frombuffer(b"".join(table.blocks for table in tables), np.int32)
        return int(np.count_nonzero(np.isin(blocks, held)))
    return int(np.count_nonzero(state.firm.holders[space].take(blocks)))
