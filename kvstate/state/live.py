"""The live state of a whole cache."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Self

from msgspec.structs import replace

from kvstate.model import events as ev
from kvstate.model.snapshot import (
    DuplicateView,
    Piece,
    ReservationView,
    RunView,
    Snapshot,
    add_canonical_runs,
)
from kvstate.model.terms import TOKEN_BYTES, Layout
from kvstate.state.counters import Counters
from kvstate.state.firm import FirmBlocks, table_entries_changed
from kvstate.state.group import Group
from kvstate.state.ledger import Ledger
from kvstate.state.policy import EvictionPolicy
from kvstate.state.run import Run
from kvstate.state.sequence import SequenceState, Table
from kvstate.state.space import BlockSpace
from kvstate.state.tree import DEVICE, HOST

_piece_fields = attrgetter(*Piece._fields)
_UNKNOWN_WRITER = 0  # a snapshot does not say which sequence will write a block


class LiveState:
    def __init__(
        self, layout: Layout, policies: Sequence[Sequence[EvictionPolicy]] | None = None
    ) -> None:
        """The state before `Created`. A manager gives `policies`, by space and then by tier."""
        self.layout = layout
        self.size = layout.tokens_per_block
        self.counters = Counters()
        self.spaces: dict[BlockSpace, list[Group]] = {}
        for number, indices in enumerate(layout.spaces):
            space = BlockSpace(layout, indices, policies[number] if policies else ())
            self.spaces[space] = [Group(layout, index, space, self.counters) for index in indices]
        self.groups = [group for groups in self.spaces.values() for group in groups]
        self.moving_groups = [group for group in self.groups if group.kind.evicts_interior]
        self.sequences: dict[int, SequenceState] = {}
        self.ledger = Ledger(len(self.groups))
        self.firm: FirmBlocks | None = None  # counted from the first reservation on
        self.has_deadlines = False  # whether any priority or pin was ever given a duration
        self.last_event = -1

    def apply(self, event: ev.Event) -> None:
        if (effect := _GROUP_EFFECTS.get(type(event))) is None:
            if event.sequence is not None:
                _SEQUENCE_EFFECTS[type(event)](self, event.sequence, event)
        elif self.firm is None:
            effect(self.groups[event.group], event)
        else:
            self._apply_and_count_firm(effect, event)
        self.last_event = event.number

    def _apply_and_count_firm(self, effect: Callable[[Group, Any], None], event: ev.Event) -> None:
        assert self.firm is not None
        group, changes = self.groups[event.group], []
        if span := table_entries_changed(event):
            numbers = [event.sequence]
            if type(event) is ev.Deduplicated:
                numbers += group.sharers(event.sequence, event.start, event.blocks)
            changes = [self.sequences[number] for number in numbers if number is not None]
        for sequence in changes:
            self.firm.count(sequence, group.index, span, -1)
        effect(group, event)
        for sequence in changes:
            self.firm.count(sequence, group.index, span, 1)

    def _admitted(self, number: int, event: ev.Admitted) -> None:
        tables = []
        for _ in self.groups:  # on every request's path, where a comprehension's call shows
            tables.append(Table(array("i")))
        expires_at = None if event.duration is None else event.time + event.duration
        sequence = SequenceState(
            number, event.request, event.reason, event.scope, event.storing, tables,
            event.counted, event.retention, expires_at, None, number,
        )  # fmt: skip
        self._begin(sequence)
        if event.counted and event.reason == "request":
            counters = self.counters
            counters.requests += 1
            counters.prompt_tokens += len(event.tokens) // TOKEN_BYTES
            counters.reused_tokens += event.num_reused_tokens

    def _rematched(self, number: int, event: ev.Rematched) -> None:
        sequence = self.sequences[number]
        if sequence.counted and sequence.kind == "request":  # or its beams would count again
            self.counters.reused_tokens += event.num_skipped_tokens

    def _forked(self, number: int, event: ev.Forked) -> None:
        parent = self.sequences[event.parent]
        child = replace(parent, id=number, request=event.request, kind=event.reason)
        child.tables = [group.forked(parent.id, number) for group in self.groups]
        if event.reason != "fork":
            child.reservation = None
        self._begin(child)
        if self.firm is not None:
            self.firm.count_all(child, 1)

    def _reserved(self, number: int, event: ev.Reserved) -> None:
        sequence = self.sequences[number]
        key = sequence.reservation or number
        firm = self.firm = self.firm or FirmBlocks(
            self.groups, self.ledger, self.sequences.values()
        )
        old = self.ledger.reservation_of(sequence)
        members = [sequence] if old is None else old.members.values()
        recounted = [] if old and old.terms.firm == event.firm else list(members)
        for member in recounted:
            firm.count_all(member, -1)
        terms = ReservationView(key, event.firm, event.claims, event.decode_claims)
        sequence.reservation = key
        self.ledger.reserve(terms).members[number] = sequence
        for member in recounted:
            firm.count_all(member, 1)

    def _detached(self, number: int, event: ev.Detached) -> None:
        self.sequences[number].storing = False

    def _finished(self, number: int, event: ev.Finished) -> None:
        sequence = self.sequences.pop(number)
        if sequence.reservation or sequence.kind == "pin":
            self.ledger.leave(sequence)
        for group in self.groups:
            del group.tables[number]

    def _begin(self, sequence: SequenceState) -> None:
        self.sequences[sequence.id] = sequence
        for group in self.groups:
            group.tables[sequence.id] = sequence.tables[group.index]
        if sequence.reservation or sequence.kind == "pin":
            self.ledger.enter(sequence)
        if sequence.retention or sequence.expires_at is not None:
            timed = any(step.duration is not None for step in sequence.retention)
            self.has_deadlines |= timed or sequence.expires_at is not None

    def snapshot(self) -> Snapshot:
        runs: list[RunView] = []
        for group in self.groups:
            add_canonical_runs(
                runs,
                group.index,
                group.tree.block_bytes,
                group.tree.roots.items(),
                lambda run: list(run.children.values()),
                lambda run: Piece(*_piece_fields(run)),
            )
        return self.snapshot_with(tuple(runs))

    def snapshot_with(self, runs: tuple[RunView, ...]) -> Snapshot:
        """All else that a snapshot has, which takes no pass over the tree."""
        sequences = (sequence.view() for _, sequence in sorted(self.sequences.items()))
        reservations = (entry.terms for _, entry in sorted(self.ledger.reservations.items()))
        duplicates = (
            DuplicateView(group.index, *pair)
            for group in self.groups
            for pair in sorted(group.twins.items())
        )
        return Snapshot(
            self.last_event, self.layout, runs,
            tuple(sequences), tuple(reservations), tuple(duplicates),
        )  # fmt: skip

    @classmethod
    def restore(cls, snapshot: Snapshot) -> Self:
        """A state that follows events from a checkpoint on. Its counters begin at zero."""
        state = cls(snapshot.layout)
        state.last_event = snapshot.last_event
        runs: list[Run] = []
        for view in snapshot.runs:
            tree = state.groups[view.group].tree
            run = tree.new_run(
                view.scope, view.start, view.tokens, view.blocks[:], view.media, view.tier
            )
            run.priority, run.duration = view.priority, view.duration
            run.writer = None if view.written else _UNKNOWN_WRITER
            tree.add(tree.root(view.scope) if view.parent is None else runs[view.parent], run)
            runs.append(run)
        for terms in snapshot.reservations:
            state.ledger.reserve(terms)
        for duplicate in snapshot.duplicates:
            state.groups[duplicate.group].twins[duplicate.block] = duplicate.twin
        for sequence in snapshot.sequences:
            state._begin(SequenceState.restore(sequence))
        for group in state.groups:
            _restore_holds(group)
        if snapshot.reservations:
            state.firm = FirmBlocks(state.groups, state.ledger, state.sequences.values())
        return state


def _restore_holds(group: Group) -> None:
    listers: dict[int, set[int | None]] = defaultdict(set)
    for sequence, table in group.tables.items():
        end, path = table.first, group.path(table, 0, len(table.blocks))
        while end < len(path) and group.tree.has_ever_cached(path[end]):
            end += 1
        group.hold_path(table, table.first, end)
        for block in group.private_blocks(table, table.first, len(path)):
            listers[block].add(sequence)
    group.listers = {block: found for block, found in listers.items() if len(found) > 1}
    group.num_in_use = [group.tree.num_cached[DEVICE] + len(listers), group.tree.num_cached[HOST]]
    for blanks, count in zip(group.space.blanks, group.num_in_use):
        blanks.count -= count


_GROUP_EFFECTS: dict[type[ev.Event], Callable[[Group, Any], None]] = {
    ev.Reused: Group.reused,
    ev.Allocated: Group.allocated,
    ev.Copied: Group.copied,
    ev.Stored: Group.stored,
    ev.Deduplicated: Group.deduplicated,
    ev.Advanced: Group.advanced,
    ev.Promoted: Group.promoted,
    ev.Bridged: Group.bridged,
    ev.Written: Group.written,
    ev.Released: Group.released,
    ev.LeafFreed: Group.leaf_freed,
    ev.Evicted: Group.evicted,
    ev.SubtreeReleased: Group.subtree_released,
    ev.Moved: Group.moved,
    ev.Reprioritized: Group.reprioritized,
}
_SEQUENCE_EFFECTS: dict[type[ev.Event], Callable[[LiveState, int, Any], None]] = {
    ev.Admitted: LiveState._admitted,
    ev.Rematched: LiveState._rematched,
    ev.Forked: LiveState._forked,
    ev.Reserved: LiveState._reserved,
    ev.Detached: LiveState._detached,
    ev.Finished: LiveState._finished,
}
