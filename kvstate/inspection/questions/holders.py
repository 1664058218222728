"""Who holds the pool."""

import numpy as np
from msgspec import Struct

from kvstate.inspection.index.file import Index
from kvstate.model import ReuseScope
from kvstate.state import LiveState


class Holder(Struct, frozen=True):
    sequence: int
    request: str | None
    kind: str  # request, fork, pin, hold or dummy
    scope: ReuseScope
    since_event: int  # the end of the missing part, if it began in one
    age_seconds: float | None  # None if so
    num_blocks: int  # over all groups
    num_unshared_blocks: int  # those that releasing it would make available
    last_event: int  # its last one in the whole log
    released_at: int | None  # None if it was never released, or only by closing the cache


class Holdings(Struct, frozen=True):
    event: int
    num_blocks: int  # on the device, over all groups
    num_held_blocks: int
    holders: tuple[Holder, ...]  # oldest first


def holdings(index: Index, state: LiveState) -> Holdings:
    event = state.last_event
    time = index.time_of(event)
    held, unshared = dict.fromkeys(state.sequences, 0), dict.fromkeys(state.sequences, 0)
    for group in state.groups if state.sequences else ():
        tables = {
            sequence: np.array(table.blocks[table.first :], np.int32)
            for sequence, table in group.tables.items()
            if sequence is not None
        }
        counts = np.bincount(np.concatenate(list(tables.values())))
        for sequence, blocks in tables.items():
            held[sequence] += len(blocks)
            unshared[sequence] += int((counts[blocks] == 1).sum())
    holders = []
    for sequence, holder in sorted(state.sequences.items()):  # sequences are numbered as they begin
        query = "SELECT first, began, last, ended FROM sequences WHERE id = ?"
        first, began, last, ended = index.one(query, sequence)
        age = None if began is None else time - began
        who = (sequence, holder.request, holder.kind, holder.scope)
        holders.append(Holder(*who, first, age, held[sequence], unshared[sequence], last, ended))
    total = state.layout.num_device_blocks
    available = sum(space.num_available for space in state.spaces)
    return Holdings(event, total, total - available, tuple(holders))
