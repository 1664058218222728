"""The policies that `CacheConfig.policy` can name, and those that a cache gets."""

from collections.abc import Callable

from msgspec.structs import replace

from kvstate.config import CacheConfig
from kvstate.policies.adaptive import Adaptive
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
    """For each space of blocks, the device's policy and the host's."""
    layout = config.layout
    policies: list[tuple[EvictionPolicy, EvictionPolicy]] = []
    for groups in layout.spaces:
        sizes, count = layout.groups[groups[0]], len(groups)
        # A policy thinks in positions, each of which takes a block of every group.
        share = max(1, (sizes.num_blocks - layout.reserved_blocks) // count)
        sizes = replace(sizes, num_blocks=share, host_blocks=sizes.host_blocks // count)
        device = (factory or BUILT_IN[config.policy])(sizes, config.tokens_per_block)
        if factory is not None:
            device = GuardedPolicy(device, on_failure)
        policies.append((device, LeastRecentlyUsed()))
    return policies
