"""The reference model's state, and its way to and from a snapshot."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from .blocks import ACTIVE, IDLE, PRIVATE, GroupModel
from .columns import Ids, ids_of, listed
from .events import Reason
from .lineup import Lineup
from .quotas import by_salt
from .rules import InvariantViolation, Rule
from .snapshot import (
    ChunksView,
    DuplicateView,
    Piece,
    ReservationView,
    RunView,
    SequenceView,
    Snapshot,
    add_canonical_runs,
)
from .tenants import Tenancy
from .terms import NO_BLOCK, Blocks, Layout, RetentionStep, ReuseScope, block_list
from .tree import NOWHERE, Path
from .views import DEFAULT_RETENTION, Place

_NO_BLOCK_BYTES = block_list([NO_BLOCK]).tobytes()
NO_OWNER = -1


@dataclass(slots=True)
class SequenceModel:
    request: str | None
    kind: Reason
    scope: ReuseScope
    storing: bool
    tables: list[Blocks]
    counted: bool = True
    retention: tuple[RetentionStep, ...] = ()
    expires_at: float | None = None
    reservation: int | None = None
    # The hit that was promised, until each group's `Reused` events have delivered it.
    num_reused_tokens: int = 0
    resumes_at: int = 0  # the token at which windows stand when it next computes
    promised: dict[int, Path] = field(default_factory=dict)
    promised_tail: bytes = b""

    def copy(self) -> Self:
        twin = type(self)(*_sequence_fields(self))  # `replace` is slow, and each fork needs one
        twin.tables, twin.promised = [t[:] for t in self.tables], dict(self.promised)
        return twin

    def view(self, number: int) -> SequenceView:
        tables = tuple(map(block_list, self.tables))
        return SequenceView(
            number, self.request, self.kind, self.scope, self.storing, tables,
            self.counted, self.retention, self.expires_at, self.reservation,
        )  # fmt: skip


_sequence_fields = attrgetter(*(each.name for each in fields(SequenceModel)))


class Bridge(NamedTuple):
    """Where the last event left a path that has no block to end in."""

    sequence: int | None
    group: int
    depth: int
    position: int


@dataclass(slots=True)
class ModelState:
    """The reference model's state. The specification describes its fields."""

    layout: Layout
    groups: list[GroupModel]
    sequences: dict[int, SequenceModel]
    last_event: int
    reservations: dict[int, ReservationView] = field(default_factory=dict)
    bridge: Bridge | None = None
    owners: Blocks = field(default_factory=lambda: array("b"))  # each chunk's group
    num_chunks: int = 0  # how many chunks the device has now
    tenancy: Tenancy | None = None  # from the first quota on
    # Both follow from `sequences`, and spare events a pass over them.
    lineup: Lineup = field(init=False, compare=False)
    num_members: Counter[int | None] = field(init=False, compare=False)  # by reservation

    def __post_init__(self) -> None:
        for group in self.groups if self.layout.shared_blocks else ():
            group.space = self.groups[0].space
            if group.layout.num_blocks == self.groups[0].layout.num_blocks:
                group.tiers = self.groups[0].tiers
        self.lineup = Lineup(self.sequences)
        self.num_members = Counter(sequence.reservation for sequence in self.sequences.values())

    def begin(self, number: int, sequence: SequenceModel, parent: int | None = None) -> None:
        self.sequences[number] = sequence
        self.lineup.insert(number, parent)
        self.num_members[sequence.reservation] += 1

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        """Return the state before the first event, which is `Created`."""
        groups = [GroupModel(layout, index) for index in range(len(layout.groups))]
        state = cls(layout, groups, {}, -1)
        if arena := layout.arena:
            state.owners = array("b", [NO_OWNER]) * (arena.max_chunks + arena.host_chunks)
            state.num_chunks = arena.num_chunks
        return state

    def copy(self) -> Self:
        """Return a copy that can be changed by itself."""
        return replace(
            self,
            groups=[group.copy() for group in self.groups],
            sequences={number: sequence.copy() for number, sequence in self.sequences.items()},
            reservations=dict(self.reservations),
            owners=self.owners[:],
            tenancy=deepcopy(self.tenancy) if self.tenancy else None,
        )

    def snapshot(self) -> Snapshot:
        """Return the state in the form that a manager's `snapshot` has, so that the two compare."""
        runs: list[RunView] = []
        for index, group in enumerate(self.groups):
            _add_runs(runs, index, group)
        sequences = (s.view(number) for number, s in sorted(self.sequences.items()))
        reservations = tuple(view for _, view in sorted(self.reservations.items()))
        duplicates = tuple(
            DuplicateView(index, *pair)
            for index, group in enumerate(self.groups)
            for pair in sorted(group.twin_of.items())
        )
        owners = np.array(self.owners)
        owned = tuple(listed(np.flatnonzero(owners == g)) for g in range(len(self.groups)))
        return Snapshot(
            self.last_event, self.layout, tuple(runs), tuple(sequences), reservations, duplicates,
            ChunksView(self.num_chunks, owned) if self.layout.arena else None,
            by_salt(self.tenancy.quotas.values()) if self.tenancy else (),
        )  # fmt: skip

    @classmethod
    def restore(cls, snapshot: Snapshot) -> Self:
        """Return the state that a snapshot describes. `check_state` tells if it is sound."""
        state = cls.empty(snapshot.layout)
        state.last_event = snapshot.last_event
        if snapshot.chunks is not None:
            state.num_chunks = snapshot.chunks.num_chunks
            for index, chunks in enumerate(snapshot.chunks.owned):
                np.frombuffer(state.owners, np.int8)[chunks] = index
        ends: list[int] = []
        for run in snapshot.runs:
            group = state.groups[run.group]
            tree = group.tree
            place = tree.make_root(run.scope) if run.parent is None else ends[run.parent]
            positions = tree.grow(place, run.tokens, {0: run.media})
            if run.blocks:
                group.put(ids := ids_of(run.blocks), positions)
                group.retain(positions, run.priority, run.duration)
                group.enter(IDLE, ids)
                tree.face[type(ids)].unwritten[positions] = not run.written
            ends.append(listed(positions)[-1])
        state.reservations = {view.id: view for view in snapshot.reservations}
        for duplicate in snapshot.duplicates:
            group = state.groups[duplicate.group]
            if (position := group.positions(duplicate.twin)) == NOWHERE:
                raise InvariantViolation(Rule.ONE_COPY, "its twin is not cached", duplicate.block)
            group.set_twins(duplicate.block, position)
        for view in snapshot.sequences:
            tables = list(map(block_list, view.tables))
            sequence = SequenceModel(
                view.request, view.kind, view.scope, view.storing, tables,
                view.counted, view.retention, view.expires_at, view.reservation,
            )  # fmt: skip
            state.begin(view.id, sequence)
            for group, table in zip(state.groups, tables, strict=True):
                group.hold(ids := held_ids(table))
                group.enter(np.where(group.positions(ids), ACTIVE, PRIVATE), ids)
                twins = group.tree.many.block[group.twin_positions(ids)]
                group.enter(ACTIVE, twins[twins != NO_BLOCK])
        if snapshot.quotas:
            state.tenancy = Tenancy(state.layout, state.groups)
            for quota in snapshot.quotas:
                state.tenancy.set(state.groups, quota)
        return state


def held_blocks(table: Iterable[int]) -> list[int]:
    return [block for block in table if block != NO_BLOCK]


def held_ids(table: Blocks) -> Ids:
    ids = np.frombuffer(table, np.intc).astype(np.intp)
    return ids[ids != NO_BLOCK] if _NO_BLOCK_BYTES in table.tobytes() else ids


def _add_runs(runs: list[RunView], index: int, group: GroupModel) -> None:
    edge_of, at = group.edge_of, group.tree.one
    children: dict[Place, list[Place]] = defaultdict(list)
    for position, (parent, _, _) in edge_of.items():
        children[parent].append(position)

    def piece_of(position: Place) -> Piece:
        assert isinstance(position, int)
        _, tokens, media = edge_of[position]
        if (block := at.block[position]) == NO_BLOCK:
            return Piece(tokens, media, [], None, *DEFAULT_RETENTION)
        tier, written = group.layout.tier_of(block), not at.unwritten[position]
        return Piece(tokens, media, [block], tier, *group.retention_at(position), written)

    roots: list[tuple[ReuseScope, Place]]
    roots = [(place, place) for place in children if isinstance(place, ReuseScope)]
    add_canonical_runs(runs, index, group.tree.width, roots, children.__getitem__, piece_of)
