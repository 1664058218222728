"""The live state of a whole cache."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from operator import attrgetter
from typing import Any, Self

from msgspec.structs import replace

from kvstate.model import events as ev
from kvstate.model.quotas import Quota
from kvstate.model.snapshot import (
    ChunksView,
    DuplicateView,
    Piece,
    ReservationView,
    RunView,
    Snapshot,
    add_canonical_runs,
)
from kvstate.model.terms import TOKEN_BYTES, Blocks, Layout, Tier
from kvstate.state.arena import Anchors, Arena, Renumbering, as_blocks
from kvstate.state.counters import Counters
from kvstate.state.firm import FirmBlocks, count_all, table_entries_changed
from kvstate.state.group import Group
from kvstate.state.ledger import Ledger
from kvstate.state.policy import EvictionPolicy
from kvstate.state.recurrent import StateGroup
from kvstate.state.run import Run
from kvstate.state.sequence import SequenceState, Table
from kvstate.state.space import BlockSpace
from kvstate.state.tenants import Tenants
from kvstate.state.tree import DEVICE, HOST

_piece_fields = attrgetter(*Piece._fields)
_UNKNOWN_WRITER = 0  # a snapshot does not say which sequence will write a block


class LiveState:
    def __init__(
        self, layout: Layout, policies: Sequence[Sequence[EvictionPolicy]] | None = None
    ) -> None:
        """Return the state before the first event, which is `Created`."""
        self.layout = layout
        self.size = layout.tokens_per_block
        self.counters = Counters()
        self.spaces: dict[BlockSpace, list[Group]] = {}
        for number, indices in enumerate(layout.spaces):
            space = BlockSpace(layout, indices, policies[number] if policies else ())
            kind = StateGroup if space.has_states else Group
            self.spaces[space] = [kind(layout, index, space, self.counters) for index in indices]
        self.groups = [group for groups in self.spaces.values() for group in groups]
        self.rivals = [self.groups] if layout.arena else list(self.spaces.values())  # for memory
        self.recurrent = last if isinstance(last := self.groups[-1], StateGroup) else None
        self.attention = [group for group in self.groups if group is not self.recurrent]
        self.moving_groups = [group for group in self.attention if group.kind.evicts_interior]
        self.has_checkpoints = self.recurrent is not None or layout.sparse_windows
        # The device's, each once: the spaces of an arena share theirs.
        self.policies = list(dict.fromkeys(each[DEVICE] for each in policies or ()))
        self.observers = list(dict.fromkeys(filter(None, (s.observer for s in self.spaces))))
        self.arenas = [Arena(layout, t, chooses=bool(policies)) for t in Tier if layout.arena]
        self.sequences: dict[int, SequenceState] = {}
        self.ledger = Ledger(len(self.groups))
        self.firm: FirmBlocks | None = None  # counted from the first reservation on
        self.anchors = Anchors(layout) if layout.arena else None
        self.tallies: list[FirmBlocks | Anchors] = [self.anchors] if self.anchors else []
        self.has_deadlines = False  # whether any priority or pin was ever given a duration
        self.tenants: Tenants | None = None  # counted from the first quota on
        self.last_event = -1
        self._group_effects = _GROUP_EFFECTS

    def apply(self, event: ev.Event) -> None:
        if (effect := self._group_effects.get(type(event))) is None:
            if (on_cache := _CACHE_EFFECTS.get(type(event))) is not None:
                on_cache(self, event)
            elif event.sequence is not None:
                _SEQUENCE_EFFECTS[type(event)](self, event.sequence, event)
            elif isinstance(event, ev.StoreEvent):
                self.counters.count_store_event(event, self.size)
        elif not self.tallies:
            effect(self.groups[event.group], event)
        else:
            self._apply_and_tally(effect, event)
        self.last_event = event.number

    def _apply_and_tally(self, effect: Callable[[Group, Any], None], event: ev.Event) -> None:
        group, changes = self.groups[event.group], []
        if span := table_entries_changed(event):
            numbers = [event.sequence]
            if type(event) is ev.Deduplicated:
                numbers += group.sharers(event.sequence, event.start, event.blocks)
            changes = [self.sequences[number] for number in numbers if number is not None]
        self._tally(changes, group, span, -1)
        effect(group, event)
        self._tally(changes, group, span, 1)

    def _tally(self, sequences: list[SequenceState], group: Group, span: range, sign: int) -> None:
        for sequence in sequences:
            for tally in self.tallies:
                tally.count(sequence, group.index, span, sign)

    def _granted(self, event: ev.Granted) -> None:
        self._grant(event.group, event.tier, event.chunks)

    def _grant(self, group: int, tier: Tier, chunks: Blocks) -> None:
        self.arenas[tier].grant(group, chunks)
        self.groups[group].space.blanks[tier].give(self.arenas[tier].blocks_in(group, chunks))

    def _surrendered(self, event: ev.Surrendered) -> None:
        arena, blanks = self.arenas[event.tier], self.groups[event.group].space.blanks
        blanks[event.tier].take(arena.blocks_in(event.group, event.chunks))
        arena.take_back(event.group, event.chunks)

    def _resized(self, event: ev.Resized | ChunksView) -> None:
        self.arenas[DEVICE].resize(event.num_chunks)
        for space, per_chunk in zip(self.spaces, self.arenas[DEVICE].per_chunk):
            space.capacity = event.num_chunks * per_chunk

    def _relocated(self, event: ev.Relocated) -> None:
        group, span = self.groups[event.group], table_entries_changed(event)
        moved, holders = Renumbering(event.blocks, event.targets), []
        if group.num_idle_among(event.blocks, moved) < len(event.blocks):
            sequences = self.sequences.values()
            holders = [s for s in sequences if moved.count(s.tables[group.index].blocks)]
        self._tally(holders, group, span, -1)
        group.relocated(event, moved, [holder.tables[group.index] for holder in holders])
        self._tally(holders, group, span, 1)

    def _set_quota(self, quota: Quota) -> None:
        if self.tenants is None:
            self.tenants = Tenants(self.layout, self.groups)
            self._group_effects = self.tenants.counting(_GROUP_EFFECTS)
        self.tenants.set(quota, self.sequences.values())

    def _admitted(self, number: int, event: ev.Admitted) -> None:
        tables = []
        for _ in self.groups:  # on every request's path, where a comprehension's call shows
            tables.append(Table(array("i")))
        expires_at = None if event.duration is None else event.time + event.duration
        sequence = SequenceState(
            number, event.request, event.reason, event.scope, event.storing, tables,
            event.counted, event.retention, expires_at, None, number, event.reason == "dummy",
        )  # fmt: skip
        self._begin(sequence)
        if event.counted and event.reason == "request":
            counters = self.counters
            counters.requests += 1
            counters.prompt_tokens += len(event.tokens) // TOKEN_BYTES
            counters.reused_tokens += event.num_reused_tokens
            if event.num_matched_tokens:
                counters.stateless_tokens += event.num_matched_tokens - event.num_reused_tokens
            if self.tenants is not None and (tenant := self.tenants.by_sequence.get(number)):
                tenant.requests += 1
                tenant.prompt_tokens += len(event.tokens) // TOKEN_BYTES
                tenant.reused_tokens += event.num_reused_tokens

    def _rematched(self, number: int, event: ev.Rematched) -> None:
        sequence = self.sequences[number]
        if sequence.counted and sequence.kind == "request":  # or its beams would count again
            self.counters.reused_tokens += event.num_skipped_tokens
            if self.tenants is not None and (tenant := self.tenants.by_sequence.get(number)):
                tenant.reused_tokens += event.num_skipped_tokens

    def _forked(self, number: int, event: ev.Forked) -> None:
        parent = self.sequences[event.parent]
        child = replace(parent, id=number, request=event.request, kind=event.reason)
        child.tables = [group.forked(parent.id, number) for group in self.groups]
        if event.reason != "fork":
            child.reservation = None
        self._begin(child)
        for tally in self.tallies:
            count_all(tally, child, 1)

    def _count_firm(self) -> FirmBlocks:
        if self.firm is None:
            self.firm = FirmBlocks(self.groups, self.ledger, self.sequences.values())
            self.tallies.append(self.firm)
        return self.firm

    def _reserved(self, number: int, event: ev.Reserved) -> None:
        sequence = self.sequences[number]
        key = sequence.reservation or number
        firm = self._count_firm()
        old = self.ledger.reservation_of(sequence)
        members = [sequence] if old is None else old.members.values()
        recounted = [] if old and old.terms.firm == event.firm else list(members)
        for member in recounted:
            count_all(firm, member, -1)
        terms = ReservationView(key, event.firm, event.claims, event.decode_claims)
        sequence.reservation = key
        self.ledger.reserve(terms).members[number] = sequence
        for member in recounted:
            count_all(firm, member, 1)

    def _detached(self, number: int, event: ev.Detached) -> None:
        self.sequences[number].storing = False

    def _finished(self, number: int, event: ev.Finished) -> None:
        sequence = self.sequences.pop(number)
        if sequence.reservation or sequence.kind == "pin":
            self.ledger.leave(sequence)
        for group in self.groups:
            del group.tables[number]
        if self.tenants is not None and (tenant := self.tenants.by_sequence.pop(number, None)):
            del tenant.sequences[number]

    def _begin(self, sequence: SequenceState) -> None:
        self.sequences[sequence.id] = sequence
        for group in self.groups:
            group.tables[sequence.id] = sequence.tables[group.index]
        if sequence.reservation or sequence.kind == "pin":
            self.ledger.enter(sequence)
        if sequence.retention or sequence.expires_at is not None:
            timed = any(step.duration is not None for step in sequence.retention)
            self.has_deadlines |= timed or sequence.expires_at is not None
        if self.tenants is not None:
            self.tenants.begin(sequence)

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
            tuple(sequences), tuple(reservations), tuple(duplicates), self._chunks(),
            self.tenants.quotas() if self.tenants else (),
        )  # fmt: skip

    def _chunks(self) -> ChunksView | None:
        if not self.arenas:
            return None
        device, host = self.arenas
        owned = (
            as_blocks(device.owned(g)) + as_blocks(host.owned(g)) for g in range(len(self.groups))
        )
        return ChunksView(device.num_chunks, tuple(owned))

    @classmethod
    def restore(cls, snapshot: Snapshot) -> Self:
        """A state that follows events from a checkpoint on. Its counters begin at zero."""
        state = cls(snapshot.layout)
        state.last_event = snapshot.last_event
        if snapshot.chunks is not None:
            state._resized(snapshot.chunks)
            for index, chunks in enumerate(snapshot.chunks.owned):
                on_device = bisect_left(chunks, state.arenas[HOST].first)
                state._grant(index, DEVICE, chunks[:on_device])
                state._grant(index, HOST, chunks[on_device:])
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
        for tally, restored in product(state.tallies, state.sequences.values()):
            count_all(tally, restored, 1)
        if snapshot.reservations:
            state._count_firm()
        for quota in snapshot.quotas:
            state._set_quota(quota)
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


_GROUP_EFFECTS: dict[type[ev.Event], Callable[[Any, Any], None]] = {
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
    ev.Checkpointed: StateGroup.checkpointed,
}
_CACHE_EFFECTS: dict[type[ev.Event], Callable[[LiveState, Any], None]] = {
    ev.Granted: LiveState._granted,
    ev.Surrendered: LiveState._surrendered,
    ev.Relocated: LiveState._relocated,
    ev.Resized: LiveState._resized,
    ev.QuotaSet: lambda state, event: state._set_quota(event.quota),
}
_SEQUENCE_EFFECTS: dict[type[ev.Event], Callable[[LiveState, int, Any], None]] = {
    ev.Admitted: LiveState._admitted,
    ev.Rematched: LiveState._rematched,
    ev.Forked: LiveState._forked,
    ev.Reserved: LiveState._reserved,
    ev.Detached: LiveState._detached,
    ev.Finished: LiveState._finished,
}
