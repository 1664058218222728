"""A space of block ids: which ids there are, which are blank, and who chooses what to evict."""

from collections.abc import Sequence

from kvstate.model.terms import Layout, Tier
from kvstate.state.blanks import BlankCount, BlankStack
from kvstate.state.policy import EvictionPolicy
from kvstate.state.tree import DEVICE, HOST, Tree


class BlockSpace:
    """Serves one group, or all of them if they share their ids.

    In an arena a group's blank ids are those in its own chunks, and it can win more from others.
    """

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
        self.capacity = layout.arena.num_chunks * sizes.per_chunk if layout.arena else len(device)
        self.has_states = bool(sizes.state)
        self.has_host = bool(host)
        self.blanks = [blanks(ids, full=not layout.arena) for ids in (device, host)]  # by tier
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
