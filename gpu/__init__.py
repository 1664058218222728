"""The torch side of the cache: the block pool, batch tables for kernels, and a plain attention."""

from kvstate.gpu.memory import free_memory
from kvstate.gpu.ownership import OutOfStep
from kvstate.gpu.pool import BlockPool
from kvstate.gpu.shape import KVShape

__all__ = ["BlockPool", "KVShape", "OutOfStep", "free_memory"]
