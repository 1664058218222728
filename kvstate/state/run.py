"""A node of the prefix tree."""

from typing import Any, TypeAlias

from sortedcontainers import SortedList

from kvstate.model.terms import DEFAULT_PRIORITY, Blocks, Media, ReuseScope, Tier

# The tokens of a run's first block, with the media that start there if there are any.
Key: TypeAlias = bytes | tuple[bytes, tuple[Media, ...]]


class Run:
    """A chain of positions that agree in tier, retention and holders, and branch only at the end.

    The last block may be partly filled, and then the run is a leaf. A run whose positions have
    outlived their blocks has no tier; neither has the empty run at the root of each scope.
    Policies may read any field, and own `tag`.
    """

    __slots__ = (
        "blocks",
        "children",
        "device_children",
        "duration",
        "end",
        "holders",
        "id",
        "idle_since",
        "key",
        "last_used",
        "media",
        "offered",
        "parent",
        "priority",
        "scope",
        "sorted_keys",
        "start",
        "tag",
        "tier",
        "tokens",
        "view",
    )

    def __init__(
        self,
        scope: ReuseScope,
        start: int,
        tokens: bytearray,
        blocks: Blocks,
        media: tuple[Media, ...],
        tier: Tier | None,
    ) -> None:
        self.id = 0
        self.scope = scope
        self.start = start  # depth in blocks
        self.end = start + len(blocks)
        self.tokens = tokens
        self.blocks = blocks
        self.media = media
        self.tier = tier
        self.key: Key = b""
        self.parent: Run | None = None
        self.children: dict[Key, Run] = {}
        self.sorted_keys: SortedList[bytes] | None = None  # only once there are many children
        self.device_children = 0
        self.holders = 0
        self.priority = DEFAULT_PRIORITY
        self.duration: float | None = None
        self.last_used = 0  # the number of the event that left it idle
        self.idle_since = 0.0
        self.offered = False  # whether its tier's policy counts it as a candidate
        self.tag: Any = None  # both halves keep it when the run is split
        self.view: Any = None  # what a policy from outside sees of it
