"""A node of the prefix tree."""

from typing import Any, TypeAlias

from msgspec import Struct, field
from sortedcontainers import SortedList

from kvstate.model.terms import DEFAULT_PRIORITY, Blocks, Media, ReuseScope, Tier

# The tokens of a run's first block, with the media that start there if there are any.
Key: TypeAlias = bytes | tuple[bytes, tuple[Media, ...]]


class Run(Struct, eq=False, gc=False):
    """A chain of positions that agree in tier, retention and holders, and branch only at the end.

    The last block may be partly filled, and then the run is a leaf. A run whose positions have
    outlived their blocks has no tier; neither has the empty run at the root of each scope.
    Policies may read any field, and own `tag`.

    The garbage collector does not track runs, or a pass over a large tree would stall a step.
    """

    group: int
    scope: ReuseScope
    start: int  # depth in blocks
    end: int
    tokens: bytearray
    blocks: Blocks
    media: tuple[Media, ...]
    tier: Tier | None
    holders: int = 0  # how many paths pass through it
    priority: int = DEFAULT_PRIORITY
    duration: float | None = None
    writer: int | None = None  # the sequence whose scheduled step will write it, until it has
    last_used: int = 0  # the number of the event that left it idle
    idle_since: float = 0.0
    tag: Any = None  # both halves keep it when the run is split
    key: Key = b""
    parent: "Run | None" = None
    id: int = 0
    children: "dict[Key, Run]" = field(default_factory=dict)
    sorted_keys: "SortedList[bytes] | None" = None  # only once there are many children
    device_children: int = 0
    passed: bool = False  # in a sparse window: no hit, checkpoint or sequence has ended on it
    offered: bool = False  # whether its tier's policy counts it as a candidate
    view: Any = None  # what a policy from outside sees of it

    @property
    def written(self) -> bool:
        return self.writer is None

    def __repr__(self) -> str:
        return f"<Run of blocks {self.start} to {self.end} in group {self.group}>"


class Unlinker:
    """Lets the runs of a tree that is gone be freed, by undoing the circles among them."""

    def __init__(self, runs: dict[int, Run]) -> None:
        self._runs = runs

    def __del__(self) -> None:
        for run in self._runs.values():
            run.parent = run.view = None
            run.children.clear()
