"""Tensor parallelism: rank 0 decides, and every rank applies the same events to its own heads."""

from kvstate.parallel.ranks import Follower, Leader, Step
from kvstate.parallel.shards import shard_heads, shard_shape

__all__ = ["Follower", "Leader", "Step", "shard_heads", "shard_shape"]
