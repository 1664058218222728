"""The reference model's picture of one attention group: a table of blocks, and a tree.

A table's path is its blocks, with each duplicate read as the cached twin that it stands for.
"""

from array import array
from collections.abc import Sequence
from copy import copy
from itertools import pairwise
from math import nan
from typing import Any, Self

import numpy as np

from .columns import Ids, Sieve, Table, collapsed, differs, first, is_zero, last, nonzero, pick
from .kinds import kind_of
from .lifecycle import NEXT_PHASE, Phase
from .rules import InvariantViolation, Rule
from .terms import NO_BLOCK, TOKEN_BYTES, Blocks, Layout, Tier
from .tree import NOWHERE, Tree
from .views import PHASES, GroupViews

PRIVATE, ACTIVE, IDLE = map(PHASES.index, (Phase.PRIVATE, Phase.ACTIVE, Phase.IDLE))
_ILLEGAL = 255
_NEXT = {  # tables for `bytes.translate`
    trigger: bytes(PHASES.index(steps[now]) if now in steps else _ILLEGAL for now in PHASES).ljust(
        256
    )
    for trigger, steps in NEXT_PHASE.items()
}


class GroupModel(GroupViews):
    def __init__(self, layout: Layout, index: int) -> None:
        sizes = self.layout = layout.groups[index]
        self.kind = kind_of(layout, index)
        size, reserved = sizes.num_ids, layout.reserved_blocks
        self.tiers = {
            Tier.DEVICE: Sieve(range(reserved, sizes.num_blocks)),
            Tier.HOST: Sieve(range(max(reserved, sizes.num_blocks), size)),
        }
        self.space = Table({"phase": "B", "holders": "i"}, size)  # shared with the ids
        # A cached block's own position, and that of a duplicate's twin.
        self.places = Table({"position": "q", "twin_position": "i"}, size)
        # Each block may have a root to itself. Behind a window, any number of positions may stay.
        most = 2 * size if self.kind.needs_ancestors else 8 * max(g.num_ids for g in layout.groups)
        self.tree = Tree(layout.tokens_per_block * TOKEN_BYTES, most)

    def __eq__(self, other: object) -> bool:
        """Equal in every byte, the names of positions too. Snapshots compare the meaning."""
        return isinstance(other, GroupModel) and self._contents() == other._contents()

    def _contents(self) -> tuple[object, ...]:
        tables = [table.rows(table.size) for table in (self.space, self.places)]
        return self.layout, tables, self.tree.__getstate__()

    def copy(self) -> Self:
        twin = copy(self)
        twin.space, twin.places, twin.tree = self.space.copy(), self.places.copy(), copy(self.tree)
        twin.tiers = {tier: copy(sieve) for tier, sieve in self.tiers.items()}
        return twin

    def select(self, named: Sequence[int], tier: Tier) -> tuple[Blocks, Ids]:
        """The blocks exist, differ, and lie in `tier`. They come back as a list and as an index."""
        sieve = self.tiers[tier]
        blocks = named if type(named) is array and named.typecode == "i" else array("i", named)
        if len(blocks) == 1 and blocks[0] in sieve.allowed:
            return blocks, blocks[0]
        if not blocks:
            raise InvariantViolation(Rule.WELL_FORMED, "it names no block")
        if (ids := sieve.index(blocks)) is not None:
            return blocks, ids
        for block in (min(blocks), max(blocks)):
            if block not in sieve.allowed:
                detail = f"there is no such {tier.name.lower()} block"
                raise InvariantViolation(Rule.WELL_FORMED, detail, block)
        twice = next(a for a, b in pairwise(sorted(blocks)) if a == b)
        raise InvariantViolation(Rule.WELL_FORMED, "it is named twice", twice)

    def require(self, trigger: str, ids: Ids) -> Any:
        """The life cycle lets every block take this step. Returns the phases that it leads to."""
        if type(ids) is int:
            if (phase := _NEXT[trigger][self.space.one.phase[ids]]) != _ILLEGAL:
                return phase
            block = ids
        else:
            phases = self.space.many.phase[ids].tobytes().translate(_NEXT[trigger])
            if _ILLEGAL not in phases:
                return np.frombuffer(phases, np.uint8)
            block = ids.item(phases.find(_ILLEGAL))
        detail = f"a block that is {PHASES[self.phase_of(block)].value} cannot {trigger}"
        raise InvariantViolation(Rule.LIFE_CYCLE, detail, block)

    def enter(self, phases: Any, ids: Ids) -> None:
        self.space.face[type(ids)].phase[ids] = phases

    def phase_of(self, ids: Ids) -> Any:
        return collapsed(self.space.face[type(ids)].phase[ids])

    def holders_of(self, ids: Ids) -> Any:
        return collapsed(self.space.face[type(ids)].holders[ids])

    def total_holders(self, ids: Ids) -> int:
        holders = self.space.face[type(ids)].holders[ids]
        return int(holders if type(ids) is int else holders.sum())

    def add_holders(self, ids: Ids, counts: Any) -> None:
        holders = self.space.face[type(ids)].holders
        holders[ids] = collapsed(holders[ids]) + counts

    def set_holders(self, ids: Ids, counts: Any) -> None:
        self.space.face[type(ids)].holders[ids] = counts

    def positions(self, ids: Ids) -> Ids:
        """`NOWHERE` for a block that is not in this group's tree."""
        return self.places.face[type(ids)].position[ids]

    def require_cached(self, ids: Ids) -> Ids:
        """The blocks are in this group's tree. Returns their positions."""
        positions = self.positions(ids)
        if (block := first(ids, is_zero(positions))) is not None:
            raise InvariantViolation(Rule.LIFE_CYCLE, "it is not in the tree", block)
        return positions

    def require_written(self, ids: Ids) -> None:
        unwritten = self.tree.face[type(ids)].unwritten[self.positions(ids)]
        if (block := first(ids, collapsed(unwritten))) is not None:
            raise InvariantViolation(Rule.UNWRITTEN_STAYS_PUT, "it is not written yet", block)

    def require_children_first(self, ids: Ids, positions: Ids, breaks: list[int]) -> None:
        """Taken from the end of the list, each block is a leaf when its turn comes."""
        if self.kind.needs_ancestors:
            num_children = self.tree.face[type(ids)].num_children[positions]
            block = last(
                ids, differs(num_children, self.tree.num_children_after(positions, breaks))
            )
            if block is not None:
                raise InvariantViolation(Rule.CHILDREN_FIRST, "it still has children", block)

    def place_on_path(self, block: int) -> int:
        """The position that a table's entry stands for, if any."""
        at = self.places.one
        return NOWHERE if block == NO_BLOCK else at.position[block] or at.twin_position[block]

    def twin_positions(self, ids: Ids) -> Ids:
        """`NOWHERE` for a block that is no duplicate."""
        return self.places.face[type(ids)].twin_position[ids]

    def set_twins(self, ids: Ids, positions: Ids) -> None:
        self.places.face[type(ids)].twin_position[ids] = positions

    def num_listings(self, ids: Ids) -> Any:
        """How many tables list each cached block itself, and not a duplicate of it."""
        return self.holders_of(ids) - self.tree.face[type(ids)].num_indirect[self.positions(ids)]

    def hold_twins(self, positions: Ids, counts: Any) -> Ids:
        """The blocks at these positions gain holders that list duplicates. Returns the blocks."""
        at = self.tree.face[type(positions)]
        at.num_indirect[positions] += counts
        self.add_holders(twins := at.block[positions], counts)
        return twins

    def hold(self, ids: Ids) -> None:
        """One more table lists the blocks, which may be duplicates."""
        self.add_holders(ids, 1)
        if (positions := nonzero(self.twin_positions(ids))) is not None:
            self.hold_twins(positions, 1)

    def let_go(self, ids: Ids, holders: Any) -> None:
        """One table fewer lists the blocks, which have these holders and may be duplicates."""
        self.set_holders(ids, holders - 1)
        held_once = pick(ids, holders == 1)
        if (positions := nonzero(self.twin_positions(ids))) is not None:
            twins = self.hold_twins(positions, -1)
            self._release(pick(twins, self.holders_of(twins) == 0))
            if held_once is not None:
                self.set_twins(held_once, NOWHERE)
        self._release(held_once)

    def _release(self, unheld: Ids | None) -> None:
        if unheld is not None:
            self.enter(self.require("release", unheld), unheld)

    def put(self, ids: Ids, positions: Ids) -> None:
        self.tree.face[type(ids)].block[positions] = ids
        self.places.face[type(ids)].position[ids] = positions

    def retain(self, positions: Ids, priority: int, duration: float | None) -> None:
        at = self.tree.face[type(positions)]
        at.priority[positions] = priority
        at.duration[positions] = nan if duration is None else duration

    def displace(self, ids: Ids) -> None:
        """The blocks have no position any more."""
        self.places.face[type(ids)].position[ids] = NOWHERE
