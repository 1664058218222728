"""A sequence, as far as events tell of it. Its uncommitted tokens are no part of that."""

from typing import Any, Self

from msgspec import Struct
from msgspec.structs import astuple, replace

from kvstate.model.events import Reason
from kvstate.model.snapshot import SequenceView
from kvstate.model.terms import NO_BLOCK, Blocks, ReuseScope
from kvstate.state.kinds import Steps
from kvstate.state.run import Run


class Table(Struct, eq=False, gc=False):
    """A sequence's blocks in one group, and how far its path in the tree has come.

    Blocks `[0, first)` lie behind the window. The path covers `[first, num_stored)`, where each
    block is cached or a duplicate of one that is; `Group.path` reads it. The rest are private.
    The path begins and ends at the edge of a run, so runs can count their holders.
    """

    blocks: Blocks
    first: int = 0
    num_stored: int = 0
    bridge: Run | None = None  # where the path stands just after `Bridged`


class Actor(Struct, eq=False, gc=False):
    """Who causes an event."""

    id: int
    request: str | None


class SequenceState(Actor, eq=False):
    """A request's sequence, a dummy, a pin or a hold."""

    kind: Reason
    scope: ReuseScope
    storing: bool
    tables: list[Table]  # by group
    counted: bool
    retention: Steps
    expires_at: float | None
    reservation: int | None  # a key of `Ledger.reservations`
    family: int  # the id of the sequence that was admitted; its forks keep it
    is_warm_up: bool  # a dummy, or a fork or hold of one; these belong to no tenant

    def view(self) -> SequenceView:
        *fields, _, _ = astuple(self)
        return replace(SequenceView(*fields), tables=tuple(t.blocks[:] for t in self.tables))

    @classmethod
    def restore(cls, view: SequenceView) -> Self:
        """Its paths are empty, and a snapshot does not know its family."""
        fields: tuple[Any, ...] = (*astuple(view), view.id, view.kind == "dummy")
        gaps = [blocks.count(NO_BLOCK) for blocks in view.tables]
        tables = [Table(blocks[:], gap, gap) for blocks, gap in zip(view.tables, gaps)]
        return replace(cls(*fields), tables=tables)
