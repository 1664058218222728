"""Noting what each sequence holds whenever that changes, so the report has it at any event.

Tables are compared before and after an event, so what an event does is not repeated here.
"""

import sqlite3
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from msgspec import Struct

from kvstate.inspection.index.history import ROOT
from kvstate.inspection.index.occupancy import bytes_per_block
from kvstate.inspection.index.tree_tracker import TreeTracker
from kvstate.model import Layout
from kvstate.model import events as ev
from kvstate.state import LiveState
from kvstate.state.search import common_tokens
from kvstate.state.tree import DEVICE

_ID_BYTES = 4
_HOLD = "INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"

Key: TypeAlias = tuple[int, int]  # a sequence and a group


class _Hold(Struct, gc=False):
    first: int = 0
    blocks: bytes = b""  # the table from `first` on
    unshared: int = 0
    path: tuple[int, int, int] = (ROOT, 0, 0)  # its last strand, and its tokens


class HoldTracker:
    def __init__(self, database: sqlite3.Connection, tree: TreeTracker, layout: Layout) -> None:
        self._database, self._tree = database, tree
        self._holds: dict[Key, _Hold] = {}
        # By group and block: how many tables list it, and the sum of their sequences.
        self._counts = [np.zeros(len(strands), np.int32) for strands in tree.strands]
        self._sums = [np.zeros(len(strands), np.int64) for strands in tree.strands]
        self._weights, self._num_held = [each or 1 for each in bytes_per_block(layout)], 0

    def affected_by(self, event: ev.Event, state: LiveState) -> list[Key]:
        """The tables that the event, which is yet to be applied, can change."""
        if event.sequence is not None and isinstance(event, ev.Forked | ev.Finished):
            return [(event.sequence, group.index) for group in state.groups]
        group, sequences = state.groups[event.group], [event.sequence]
        if isinstance(event, ev.Stored | ev.Deduplicated | ev.Advanced):
            sequences += group.sharers(event.sequence, event.start, event.blocks)
        elif isinstance(event, ev.Relocated):
            sequences = list(group.tables)
        elif isinstance(event, ev.SubtreeReleased | ev.LeafFreed):
            most = max(run.holders for run in group.tree.carve(event.blocks))
            if most > isinstance(event, ev.LeafFreed):
                sequences = list(group.tables)
        return [(sequence, event.group) for sequence in sequences if sequence is not None]

    def catch_up(self, state: LiveState) -> None:
        """After a checkpoint."""
        running = ((number, group.index) for number in state.sequences for group in state.groups)
        self.update(dict.fromkeys([*self._holds, *running]), state)

    def update(self, keys: Iterable[Key], state: LiveState) -> None:
        changed: dict[Key, _Hold] = {}
        for key in keys:
            self._compare(key, state, changed)
        num_held = 0
        for group, weight in zip(state.groups, self._weights):
            num_held += weight * (group.num_in_use[DEVICE] - group.tree.num_idle[DEVICE])
        if num_held != self._num_held and not changed:
            changed[0, 0] = _Hold()  # of no sequence
        self._num_held = num_held
        for key, hold in changed.items():
            sizes = (len(hold.blocks) // _ID_BYTES, hold.unshared, num_held)
            self._database.execute(_HOLD, (state.last_event, *key, *sizes, *hold.path))

    def _compare(self, key: Key, state: LiveState, changed: dict[Key, _Hold]) -> None:
        group, first, blocks, path = state.groups[key[1]], 0, b"", (ROOT, 0, 0)
        if (table := group.tables.get(key[0])) is not None:
            first, blocks = table.first, table.blocks[table.first :].tobytes()
            if run := group.last_run(table):
                strand = int(self._tree.strands[group.index][run.blocks[-1]])
                path = (strand, first * group.size, group.end_in_tokens(run))
        hold = self._holds.get(key) or self._holds.setdefault(key, _Hold())
        if (blocks, path) != (hold.blocks, hold.path):
            changed[key] = hold
        if blocks != hold.blocks:
            behind = max(0, first - hold.first) * _ID_BYTES  # what a window has left
            same = common_tokens(blocks, hold.blocks[behind:]) * _ID_BYTES
            self._count(key, hold.blocks[:behind] + hold.blocks[behind + same :], -1, changed)
            self._count(key, blocks[same:], 1, changed)
        hold.first, hold.blocks, hold.path = first, blocks, path
        if table is None:
            del self._holds[key]

    def _count(self, key: Key, blocks: bytes, sign: int, changed: dict[Key, _Hold]) -> None:
        if not blocks:
            return
        (sequence, group), ids = key, np.frombuffer(blocks, np.int32).astype(np.intp)
        counts, sums = self._counts[group][ids], self._sums[group][ids]
        self._counts[group][ids], self._sums[group][ids] = counts + sign, sums + sign * sequence
        if sign < 0:  # from here on, both are of the other tables
            counts, sums = counts - 1, sums - sequence
        self._holds[key].unshared += sign * (len(ids) - int(np.count_nonzero(counts)))
        for other in sums[counts == 1].tolist():
            hold = changed[other, group] = self._holds[other, group]
            hold.unshared -= sign
