"""The policies that `CacheConfig.policy` can name."""

from kvstate.policies.adaptive import Adaptive
from kvstate.policies.lru import LeastRecentlyUsed
from kvstate.state.policy import PolicyFactory

BUILT_IN: dict[str, PolicyFactory] = {
    "lru": lambda group, tokens_per_block: LeastRecentlyUsed(),
    "adaptive": Adaptive,
}
