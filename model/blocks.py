"""The reference model's picture of one attention group: plain lists and dicts, block by block.

The tree is made of positions. A position is reached from its parent by one block's tokens and
media, and usually has a block; behind a sliding window it can outlive that block.

A table's path is its blocks, with each duplicate read as the cached twin that it stands for.
"""

from collections.abc import Sequence
from copy import copy
from itertools import pairwise
from typing import Self, TypeAlias

from .kinds import kind_of
from .lifecycle import NEXT_PHASE, Phase
from .rules import InvariantViolation, Rule
from .terms import DEFAULT_PRIORITY, Layout, Media, ReuseScope, Tier

Place: TypeAlias = int | ReuseScope  # a position, or the root of a scope
Edge: TypeAlias = tuple[Place, bytes, tuple[Media, ...]]  # parent, tokens, media
DEFAULT_RETENTION = (DEFAULT_PRIORITY, None)


class GroupModel:
    def __init__(self, layout: Layout, index: int) -> None:
        self.layout = layout.groups[index]
        self.kind = kind_of(layout, index)
        self.first_id, size = layout.reserved_blocks, self.layout.num_ids
        # By block. Groups in one space of ids share the first two.
        self.phase = [Phase.BLANK] * size
        self.holders = [0] * size
        self.position_of: list[int | None] = [None] * size
        self.retention: list[tuple[int, float | None]] = [DEFAULT_RETENTION] * size
        self.twin_of: dict[int, int] = {}  # for duplicates
        self.unwritten: set[int] = set()
        # By position.
        self.position_at: dict[Edge, int] = {}
        self.edge_of: dict[int, Edge] = {}
        self.block_at: dict[int, int] = {}
        self.num_children: dict[Place, int] = {}  # absent for a leaf
        self.next_position = 0

    def copy(self) -> Self:
        twin = copy(self)
        vars(twin).update({name: copy(value) for name, value in vars(self).items()})
        twin.kind = self.kind
        return twin

    def require_tier(self, blocks: Sequence[int], tier: Tier) -> None:
        """The blocks exist, differ, and lie in `tier`."""
        if not blocks:
            raise InvariantViolation(Rule.WELL_FORMED, "it names no block")
        for block in (min(blocks), max(blocks)):
            if not self.first_id <= block < len(self.phase) or self.layout.tier_of(block) != tier:
                detail = f"there is no such {tier.name.lower()} block"
                raise InvariantViolation(Rule.WELL_FORMED, detail, block)
        if len(set(blocks)) != len(blocks):
            twice = next(a for a, b in pairwise(sorted(blocks)) if a == b)
            raise InvariantViolation(Rule.WELL_FORMED, "it is named twice", twice)

    def require(self, trigger: str, blocks: Sequence[int]) -> None:
        """The life cycle lets every block take this step."""
        steps, phase = NEXT_PHASE[trigger], self.phase
        for block in blocks:
            if phase[block] not in steps:
                detail = f"a block that is {phase[block].value} cannot {trigger}"
                raise InvariantViolation(Rule.LIFE_CYCLE, detail, block)

    def advance(self, trigger: str, blocks: Sequence[int]) -> None:
        steps, phase = NEXT_PHASE[trigger], self.phase
        for block in blocks:
            phase[block] = steps[phase[block]]

    def path(self, blocks: Sequence[int]) -> list[int]:
        return [self.twin_of.get(block, block) for block in blocks]

    def is_on_path(self, block: int) -> bool:
        return self.position_of[block] is not None or block in self.twin_of

    def num_listings(self, blocks: Sequence[int]) -> dict[int, int]:
        """How many tables list each block itself, and not a duplicate of it."""
        counts = {block: self.holders[block] for block in blocks}
        for duplicate, twin in self.twin_of.items():
            if twin in counts:
                counts[twin] -= self.holders[duplicate]
        return counts

    def require_written(self, blocks: Sequence[int]) -> None:
        for block in self.unwritten.intersection(blocks) if self.unwritten else ():
            raise InvariantViolation(Rule.UNWRITTEN_STAYS_PUT, "it is not written yet", block)

    def with_twins(self, blocks: Sequence[int]) -> Sequence[int]:
        twin_of = self.twin_of
        return [*blocks, *(twin_of[b] for b in blocks if b in twin_of)] if twin_of else blocks

    def hold(self, blocks: Sequence[int]) -> None:
        holders, blocks = self.holders, self.with_twins(blocks)
        for block in blocks:
            holders[block] += 1

    def let_go(self, blocks: Sequence[int]) -> None:
        holders, blocks = self.holders, self.with_twins(blocks)
        for block in blocks:
            holders[block] -= 1
        unheld = [block for block in blocks if not holders[block]]
        self.advance("release", unheld)
        for block in unheld if self.twin_of else ():
            self.twin_of.pop(block, None)

    def position(self, block: int) -> int:
        position = self.position_of[block]
        if position is None:
            raise InvariantViolation(Rule.LIFE_CYCLE, "it is not in the tree", block)
        return position

    def follow(
        self, place: Place, chunks: Sequence[bytes], media: dict[int, tuple[Media, ...]]
    ) -> list[int]:
        """The positions below `place` that these blocks of tokens lead through."""
        path = []
        for index, chunk in enumerate(chunks):
            position = self.position_at.get((place, chunk, media.get(index, ())))
            if position is None:
                break
            path.append(position)
            place = position
        return path

    def add_position(self, edge: Edge) -> int:
        position = self.next_position
        self.next_position += 1
        self.position_at[edge] = position
        self.edge_of[position] = edge
        self.num_children[edge[0]] = self.num_children.get(edge[0], 0) + 1
        return position

    def put(self, block: int, position: int, retention: tuple[int, float | None]) -> None:
        self.block_at[position] = block
        self.position_of[block] = position
        self.retention[block] = retention

    def require_children_first(self, blocks: Sequence[int]) -> None:
        """Taken from the end of the list, each block is a leaf when its turn comes."""
        if not self.kind.needs_ancestors:
            return
        gone: dict[Place, int] = {}
        for block in reversed(blocks):
            position = self.position(block)
            if self.num_children.get(position, 0) != gone.get(position, 0):
                raise InvariantViolation(Rule.CHILDREN_FIRST, "it still has children", block)
            parent = self.edge_of[position][0]
            gone[parent] = gone.get(parent, 0) + 1

    def take_out(self, blocks: Sequence[int]) -> None:
        """Remove blocks from the tree, and with them every position that no longer leads to one."""
        block_at, num_children = self.block_at, self.num_children
        self.unwritten.difference_update(blocks)
        for block in reversed(blocks):
            place: Place = self.position(block)
            assert isinstance(place, int)
            self.position_of[block] = None
            del block_at[place]
            while isinstance(place, int) and place not in block_at and place not in num_children:
                edge = self.edge_of.pop(place)
                del self.position_at[edge]
                place = edge[0]
                if num_children[place] == 1:
                    del num_children[place]
                else:
                    num_children[place] -= 1
