"""A group's facts as plain lists and dicts, for snapshots, whole-state checks and tests.

Each is built anew by a pass over the pool or the tree, so no event's rule may use one.
"""

from math import isnan
from typing import TypeAlias

from .columns import Table
from .lifecycle import Phase
from .terms import DEFAULT_PRIORITY, NO_BLOCK, Media, ReuseScope
from .tree import Tree

Place: TypeAlias = int | ReuseScope  # a position, or the root of a scope
Edge: TypeAlias = tuple[Place, bytes, tuple[Media, ...]]  # parent, tokens, media
PHASES = tuple(Phase)  # a table has the index; blank comes first
DEFAULT_RETENTION = (DEFAULT_PRIORITY, None)


class GroupViews:
    space: Table
    places: Table
    tree: Tree

    @property
    def phase(self) -> list[Phase]:
        return [PHASES[code] for code in self.space.one.phase]

    @property
    def holders(self) -> list[int]:
        return list(self.space.one.holders)

    @property
    def position_of(self) -> list[int | None]:
        return [position or None for position in self.places.one.position]

    @property
    def retention(self) -> list[tuple[int, float | None]]:
        positions = self.places.one.position
        return [self.retention_at(at) if at else DEFAULT_RETENTION for at in positions]

    @property
    def twin_of(self) -> dict[int, int]:
        block_at, position = self.tree.one.block, self.places.one.twin_position
        duplicates = self.places.many.twin_position.nonzero()[0].tolist()
        return {block: block_at[position[block]] for block in duplicates}

    @property
    def unwritten(self) -> set[int]:
        at, end = self.tree.one, self.tree.end
        return {block for block, flag in zip(at.block[:end], at.unwritten) if flag}

    @property
    def block_at(self) -> dict[int, int]:
        blocks = enumerate(self.tree.one.block[: self.tree.end])
        return {position: block for position, block in blocks if block != NO_BLOCK}

    @property
    def edge_of(self) -> dict[int, Edge]:
        tree, scopes, media = self.tree, {}, {}
        for shard in tree.labels:
            for position, label in shard.items():
                if isinstance(label, ReuseScope):
                    scopes[position] = label
                else:
                    media[position] = label
        return {
            at: (scopes.get(parent, parent), tree.tokens_at(at), media.get(at, ()))
            for at, parent in enumerate(tree.one.parent[: tree.end])
            if parent
        }

    def retention_at(self, position: int) -> tuple[int, float | None]:
        duration = self.tree.one.duration[position]
        return self.tree.one.priority[position], None if isnan(duration) else duration
