"""The adaptive policy: learn how soon each kind of prefix returns, and evict the least likely."""

from kvstate.policies.adaptive.policy import Adaptive

__all__ = ["Adaptive"]
