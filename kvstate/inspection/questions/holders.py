"""Who holds the pool."""

from operator import attrgetter

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvstate.inspection.index.file import Index
from kvstate.inspection.index.occupancy import ARENA, bytes_per_block, counts_of
from kvstate.model import ReuseScope
from kvstate.state import LiveState


class Holder(Struct, frozen=True):
    """One sequence, pin or hold, and the blocks that it has."""

    sequence: int
    request: str | None
    kind: str  # request, fork, pin, hold or dummy
    scope: ReuseScope
    since_event: int  # when it began; if that is missing from the log, the end of the gap
    age_seconds: float | None  # None if its beginning is missing from the log
    num_blocks: int  # over all groups
    num_unshared_blocks: int  # those that releasing it would make available
    last_event: int  # the last event that it causes in the whole log
    released_at: int | None  # None if it was never released, or only by closing the cache
    num_bytes: int | None = None  # with `memory_bytes`, where blocks differ in size
    num_unshared_bytes: int | None = None


class Holdings(Struct, frozen=True):
    """Who holds the pool just after an event."""

    event: int
    num_blocks: int  # on the device, over all groups; in an arena, of the chunks that they own
    num_held_blocks: int
    holders: tuple[Holder, ...]  # oldest first, unless they were asked for in another order
    num_bytes: int | None = None  # with `memory_bytes`, the budget
    num_held_bytes: int | None = None

    def largest_first(self, *, unshared: bool = False) -> "Holdings":
        """Sort the holders by size, or with `unshared` by what releasing each would free."""
        unit = "blocks" if self.num_bytes is None else "bytes"
        size = attrgetter(f"num_unshared_{unit}" if unshared else f"num_{unit}")
        return replace(self, holders=tuple(sorted(self.holders, key=size, reverse=True)))


def holdings(index: Index, state: LiveState) -> Holdings:
    event = state.last_event
    time = index.time_of(event)
    # By sequence and group: its blocks, and those that it alone lists.
    sizes = {sequence: np.zeros((2, len(state.groups)), np.int64) for sequence in state.sequences}
    for group in state.groups if state.sequences else ():
        tables = {
            sequence: np.array(table.blocks[table.first :], np.int32)
            for sequence, table in group.tables.items()
            if sequence is not None
        }
        counts = np.bincount(np.concatenate(list(tables.values())))
        for sequence, blocks in tables.items():
            sizes[sequence][:, group.index] = len(blocks), (counts[blocks] == 1).sum()
    holders, weights = [], bytes_per_block(state.layout)
    for sequence, holder in sorted(state.sequences.items()):  # sequences are numbered as they begin
        query = "SELECT first, began, last, ended FROM sequences WHERE id = ?"
        first, began, last, ended = index.one(query, sequence)
        age = None if began is None else time - began
        who = (sequence, holder.request, holder.kind, holder.scope)
        held, unshared = sizes[sequence].sum(axis=1).tolist()
        in_bytes = (sizes[sequence] @ weights).tolist() if state.arenas else ()
        holders.append(Holder(*who, first, age, held, unshared, last, ended, *in_bytes))
    spaces = counts_of(state)
    arena = spaces.pop(ARENA, None)
    return Holdings(
        event,
        num_blocks=sum(space.size for space in spaces.values()),
        num_held_blocks=sum(space.held for space in spaces.values()),
        holders=tuple(holders),
        num_bytes=arena.size if arena else None,
        num_held_bytes=arena.held if arena else None,
    )
