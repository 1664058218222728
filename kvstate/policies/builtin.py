"""The policies that `CacheConfig.policy` can name, and those that a cache gets."""

from collections.abc import Callable

from msgspec.structs import replace

from kvstate.config import CacheConfig
from kvstate.model.terms import GroupLayout, Layout
from kvstate.policies.adaptive import Adaptive
from kvstate.policies.adaptive.hybrid import HybridAdaptive
from kvstate.policies.guard import GuardedPolicy
from kvstate.policies.lru import LeastRecentlyUsed
from kvstate.state.policy import EvictionPolicy, PolicyFactory

BUILT_IN: dict[str, PolicyFactory] = {
    "lru": lambda group, tokens_per_block: LeastRecentlyUsed(),
    "adaptive": Adaptive,
}


def policies_for(
    config: CacheConfig,
    factory: PolicyFactory | None,
    on_failure: Callable[[object, Exception], None],
) -> list[tuple[EvictionPolicy, EvictionPolicy]]:
    """For each space of blocks, the device's policy and the host's. An arena has one pair."""
    layout = config.layout
    policies: list[tuple[EvictionPolicy, EvictionPolicy]] = []
    for groups in [range(len(layout.groups))] if layout.arena else layout.spaces:
        sizes = _positions(layout, groups), layout.tokens_per_block
        device: EvictionPolicy
        if factory is not None:
            device = GuardedPolicy(factory(*sizes), on_failure)
        elif config.policy == "adaptive" and (layout.sparse_windows or layout.recurrent):
            device = HybridAdaptive(layout, groups)
        else:
            device = BUILT_IN[config.policy](*sizes)
        device.attached(layout)
        policies.append((device, sibling_of(device)))
    return policies * len(layout.groups) if layout.arena else policies


def sibling_of(policy: EvictionPolicy) -> EvictionPolicy:
    """A policy for other runs, such as the host's, which shares what this one learns."""
    return (
        policy.sibling() if isinstance(policy, Adaptive | HybridAdaptive) else LeastRecentlyUsed()
    )


def _positions(layout: Layout, groups: range) -> GroupLayout:
    """A policy thinks in positions, each of which takes a block of every group that keeps all."""
    sizes = layout.groups[groups[0]]
    if layout.arena is None:
        share = max(1, (sizes.num_blocks - layout.reserved_blocks) // len(groups))
        return replace(sizes, num_blocks=share, host_blocks=sizes.host_blocks // len(groups))
    full = [group for group in layout.groups if group.window is None and not group.state]
    per_chunk = 1 / sum(1 / group.per_chunk for group in full or [sizes])
    on_device, on_host = layout.arena.num_chunks * per_chunk, layout.arena.host_chunks * per_chunk
    return replace(sizes, num_blocks=max(1, int(on_device)), host_blocks=int(on_host))
