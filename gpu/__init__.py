"""The torch side of the cache: the block pool, batch tables for kernels, and a plain attention."""

from kvstate.gpu.attention import paged_attention
from kvstate.gpu.batch import Batch
from kvstate.gpu.memory import free_memory
from kvstate.gpu.ownership import OutOfStep
from kvstate.gpu.pool import BlockPool
from kvstate.gpu.pretrained import attention_windows
from kvstate.gpu.shape import KVShape
from kvstate.gpu.tables import BatchTables

__all__ = [
    "Batch",
    "BatchTables",
    "BlockPool",
    "KVShape",
    "OutOfStep",
    "attention_windows",
    "free_memory",
    "paged_attention",
]
