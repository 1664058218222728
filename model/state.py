"""The reference model's state, and its way to and from a snapshot."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from .blocks import DEFAULT_RETENTION, GroupModel, Place
from .events import Reason
from .lifecycle import Phase
from .lookup import split_blocks
from .snapshot import (
    DuplicateView,
    Piece,
    ReservationView,
    RunView,
    SequenceView,
    Snapshot,
    add_canonical_runs,
)
from .terms import NO_BLOCK, TOKEN_BYTES, Layout, RetentionStep, ReuseScope, block_list


@dataclass(slots=True)
class SequenceModel:
    request: str | None
    kind: Reason
    scope: ReuseScope
    storing: bool
    tables: list[list[int]]
    counted: bool = True
    retention: tuple[RetentionStep, ...] = ()
    expires_at: float | None = None
    reservation: int | None = None
    # The hit that was promised, until each group's `Reused` events have delivered it.
    num_reused_tokens: int = 0
    resumes_at: int = 0  # the token at which windows stand when it next computes
    promised: dict[int, list[int]] = field(default_factory=dict)
    promised_tail: bytes = b""

    def copy(self) -> Self:
        return replace(self, tables=[list(t) for t in self.tables], promised=dict(self.promised))

    def view(self, number: int) -> SequenceView:
        tables = tuple(map(block_list, self.tables))
        return SequenceView(
            number, self.request, self.kind, self.scope, self.storing, tables,
            self.counted, self.retention, self.expires_at, self.reservation,
        )  # fmt: skip


class Bridge(NamedTuple):
    """Where the last event left a path that has no block to end in."""

    sequence: int | None
    group: int
    depth: int
    position: Place


@dataclass(slots=True)
class ModelState:
    layout: Layout
    groups: list[GroupModel]
    sequences: dict[int, SequenceModel]
    last_event: int
    reservations: dict[int, ReservationView] = field(default_factory=dict)
    bridge: Bridge | None = None

    def __post_init__(self) -> None:
        for group in self.groups if self.layout.shared_blocks else ():
            group.phase, group.holders = self.groups[0].phase, self.groups[0].holders

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        """The state before `Created`."""
        return cls(
            layout, [GroupModel(layout, index) for index in range(len(layout.groups))], {}, -1
        )

    def copy(self) -> Self:
        return replace(
            self,
            groups=[group.copy() for group in self.groups],
            sequences={number: sequence.copy() for number, sequence in self.sequences.items()},
            reservations=dict(self.reservations),
        )

    def snapshot(self) -> Snapshot:
        runs: list[RunView] = []
        for index, group in enumerate(self.groups):
            _add_runs(runs, index, group, self.layout.tokens_per_block)
        sequences = (s.view(number) for number, s in sorted(self.sequences.items()))
        reservations = tuple(view for _, view in sorted(self.reservations.items()))
        duplicates = tuple(
            DuplicateView(index, *pair)
            for index, group in enumerate(self.groups)
            for pair in sorted(group.twin_of.items())
        )
        return Snapshot(
            self.last_event, self.layout, tuple(runs), tuple(sequences), reservations, duplicates
        )

    @classmethod
    def restore(cls, snapshot: Snapshot) -> Self:
        """Resume from a checkpoint. `check_state` tells whether it is a sound one."""
        state = cls.empty(snapshot.layout)
        state.last_event = snapshot.last_event
        ends: list[Place] = []
        for run in snapshot.runs:
            group = state.groups[run.group]
            place = run.scope if run.parent is None else ends[run.parent]
            for index, chunk in enumerate(split_blocks(run.tokens, state.layout.tokens_per_block)):
                place = group.add_position((place, chunk, () if index else run.media))
                if run.blocks:
                    group.put(run.blocks[index], place, (run.priority, run.duration))
                    group.phase[run.blocks[index]] = Phase.IDLE
            group.unwritten.update(() if run.written else run.blocks)
            ends.append(place)
        state.reservations = {view.id: view for view in snapshot.reservations}
        for duplicate in snapshot.duplicates:
            state.groups[duplicate.group].twin_of[duplicate.block] = duplicate.twin
        for view in snapshot.sequences:
            tables = [list(table) for table in view.tables]
            state.sequences[view.id] = SequenceModel(
                view.request, view.kind, view.scope, view.storing, tables,
                view.counted, view.retention, view.expires_at, view.reservation,
            )  # fmt: skip
            for group, table in zip(state.groups, tables, strict=True):
                for block in group.with_twins(held_blocks(table)):
                    group.holders[block] += 1
                    cached = group.position_of[block] is not None
                    group.phase[block] = Phase.ACTIVE if cached else Phase.PRIVATE
        return state


def held_blocks(table: list[int]) -> list[int]:
    return [block for block in table if block != NO_BLOCK]


def _add_runs(runs: list[RunView], index: int, group: GroupModel, tokens_per_block: int) -> None:
    children: dict[Place, list[Place]] = defaultdict(list)
    for position, (parent, _, _) in group.edge_of.items():
        children[parent].append(position)

    def piece_of(position: Place) -> Piece:
        assert isinstance(position, int)
        _, tokens, media = group.edge_of[position]
        block = group.block_at.get(position)
        if block is None:
            return Piece(tokens, media, [], None, *DEFAULT_RETENTION)
        tier, written = group.layout.tier_of(block), block not in group.unwritten
        return Piece(tokens, media, [block], tier, *group.retention[block], written)

    roots: list[tuple[ReuseScope, Place]]
    roots = [(place, place) for place in children if isinstance(place, ReuseScope)]
    block_bytes = tokens_per_block * TOKEN_BYTES
    add_canonical_runs(runs, index, block_bytes, roots, children.__getitem__, piece_of)
