"""The live state of a whole cache."""

from array import array
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Self

from msgspec import Struct

from kvstate.model import events as ev
from kvstate.model.snapshot import Piece, RunView, SequenceView, Snapshot, add_canonical_runs
from kvstate.model.terms import NO_BLOCK, Layout, ReuseScope
from kvstate.state.group import Group, Table
from kvstate.state.policy import EvictionPolicy
from kvstate.state.run import Run
from kvstate.state.tree import DEVICE, HOST

_GROUP_EFFECTS: dict[type[ev.Event], Callable[[Group, Any], None]] = {
    ev.Reused: Group.reused,
    ev.Allocated: Group.allocated,
    ev.Copied: Group.copied,
    ev.Stored: Group.stored,
    ev.Deduplicated: Group.deduplicated,
    ev.Released: Group.released,
    ev.LeafFreed: Group.leaf_freed,
    ev.Evicted: Group.evicted,
    ev.SubtreeReleased: Group.subtree_released,
    ev.Moved: Group.moved,
    ev.Reprioritized: Group.reprioritized,
}
_piece_fields = attrgetter(*Piece._fields)


class Holder(Struct, eq=False):
    """A sequence, as far as events tell of it."""

    request: str | None
    kind: ev.Reason
    scope: ReuseScope
    storing: bool
    tables: list[Table]


class LiveState:
    def __init__(
        self, layout: Layout, policies: Sequence[Sequence[EvictionPolicy]] | None = None
    ) -> None:
        """The state before `Created`. A manager gives `policies`, by group and then by tier."""
        self.layout = layout
        self.groups = [
            Group(layout, index, policies[index] if policies else ())
            for index in range(len(layout.groups))
        ]
        self.holders: dict[int, Holder] = {}
        self.last_event = -1

    def apply(self, event: ev.Event) -> None:
        effect = _GROUP_EFFECTS.get(type(event))
        if effect is not None:
            effect(self.groups[event.group], event)
        elif event.sequence is not None:
            self._apply_to_holder(event.sequence, event)
        self.last_event = event.number

    def _apply_to_holder(self, sequence: int, event: ev.Event) -> None:
        if type(event) is ev.Admitted:
            holder = self.holders[sequence] = Holder(
                event.request, event.reason, event.scope, event.storing, []
            )
            for group in self.groups:
                table = group.tables[sequence] = Table(array("i"))
                holder.tables.append(table)
        elif type(event) is ev.Finished:
            del self.holders[sequence]
            for group in self.groups:
                del group.tables[sequence]
        elif type(event) is ev.Forked:
            parent = self.holders[event.parent]
            tables = [group.fork(parent.tables[group.index]) for group in self.groups]
            self._begin(
                sequence, Holder(event.request, event.reason, parent.scope, parent.storing, tables)
            )
        elif type(event) is ev.Detached:
            self.holders[sequence].storing = False

    def _begin(self, sequence: int, holder: Holder) -> None:
        self.holders[sequence] = holder
        for group in self.groups:
            group.tables[sequence] = holder.tables[group.index]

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
        sequences = (
            SequenceView(
                number, h.request, h.kind, h.scope, h.storing, tuple(t.blocks[:] for t in h.tables)
            )
            for number, h in sorted(self.holders.items())
        )
        return Snapshot(self.last_event, self.layout, tuple(runs), tuple(sequences))

    @classmethod
    def restore(cls, snapshot: Snapshot) -> Self:
        """A state that follows events from a checkpoint on."""
        state = cls(snapshot.layout)
        state.last_event = snapshot.last_event
        runs: list[Run] = []
        for view in snapshot.runs:
            tree = state.groups[view.group].tree
            tokens = bytearray(view.tokens)
            run = Run(view.scope, view.start, tokens, view.blocks[:], view.media, view.tier)
            run.end = view.start - (-len(tokens) // tree.block_bytes)
            run.priority, run.duration = view.priority, view.duration
            tree.add(tree.root(view.scope) if view.parent is None else runs[view.parent], run)
            runs.append(run)
        for s in snapshot.sequences:
            tables = [Table(blocks[:], blocks.count(NO_BLOCK)) for blocks in s.tables]
            state._begin(s.id, Holder(s.request, s.kind, s.scope, s.storing, tables))
        for group in state.groups:
            _restore_holds(group)
        return state


def _restore_holds(group: Group) -> None:
    seen: set[int] = set()
    for table in group.tables.values():
        end = table.first
        while end < len(table.blocks) and group.tree.has_ever_cached(table.blocks[end]):
            end += 1
        group.hold_path(table, table.first, end)
        group.extra_holders.update(seen.intersection(table.blocks[end:]))
        seen.update(table.blocks[end:])
    group.blanks[DEVICE].take(group.tree.num_cached[DEVICE] + len(seen))
    group.blanks[HOST].take(group.tree.num_cached[HOST])
