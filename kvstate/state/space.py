"""A space of block ids: which ids there are, which are blank, and who chooses what to evict."""

from array import array
from collections.abc import Sequence

import numpy as np

from kvstate.model.terms import Blocks, Layout, Tier
from kvstate.state.policy import EvictionPolicy
from kvstate.state.tree import DEVICE, HOST, Tree


class BlankCount:
    """Enough for a state that only follows events, since they name the blocks that they take."""

    __slots__ = ("count",)

    def __init__(self, ids: range) -> None:
        self.count = len(ids)

    def peek(self, num_blocks: int) -> Blocks:
        raise TypeError("a state that only follows events cannot choose blocks")

    def take(self, blocks: Blocks) -> None:
        self.count -= len(blocks)

    def give(self, blocks: Blocks) -> None:
        self.count += len(blocks)


class BlankStack(BlankCount):
    """The blank ids, at the end of one array. Taking those that `peek` showed is fastest."""

    __slots__ = ("_ids", "_size")

    def __init__(self, ids: range) -> None:
        super().__init__(ids)
        self._size = len(ids)
        self._ids = array("i", np.arange(ids.start, ids.stop, dtype=np.int32).tobytes())

    def peek(self, num_blocks: int) -> Blocks:
        top = self._size - self.count
        return self._ids[top : top + num_blocks]

    def take(self, blocks: Blocks) -> None:
        top, count = self._size - self.count, len(blocks)
        if self._ids[top : top + count] != blocks:
            blank = np.frombuffer(self._ids, np.int32)[top:]
            blank[count:] = blank[~np.isin(blank, blocks)]
        self.count -= count

    def give(self, blocks: Blocks) -> None:
        top = self._size - self.count
        self.count += len(blocks)
        self._ids[self._size - self.count : top] = blocks


class BlockSpace:
    """Serves one group, or all of them if they share their ids."""

    def __init__(self, layout: Layout, groups: range, policies: Sequence[EvictionPolicy]) -> None:
        """`policies` has one for each tier. Without them the space can only follow events."""
        sizes = layout.groups[groups[0]]
        device = range(layout.reserved_blocks, sizes.num_blocks)
        host = range(sizes.num_blocks, sizes.num_ids)
        blanks = BlankStack if policies else BlankCount
        self.groups = groups
        self.policies = policies
        # Plain LRU has no hooks, so it is spared the cost of their arguments.
        self.observer = policies[DEVICE] if policies and _has_hooks(policies[DEVICE]) else None
        self.num_ids = sizes.num_ids
        self.capacity = len(device)
        self.has_host = bool(host)
        self.blanks = (blanks(device), blanks(host))  # by tier
        self.trees: list[Tree] = []  # each group adds its own
        self._first_host_id = host.start

    @property
    def num_available(self) -> int:
        """Device blocks that are blank or can be evicted."""
        count = self.blanks[DEVICE].count
        for tree in self.trees:
            count += tree.num_idle[DEVICE]
        return count

    def tier_of(self, block: int) -> Tier:
        return DEVICE if block < self._first_host_id else HOST


def _has_hooks(policy: EvictionPolicy) -> bool:
    kind = type(policy)
    return (kind.admitted, kind.releasing) != (EvictionPolicy.admitted, EvictionPolicy.releasing)
