"""The KV in torch tensors, and the tables that attention kernels read.

`pool` keeps the KV and `tables` the metadata for kernels; each follows the manager's events and
knows nothing of the other. `attention` reads both. The other modules serve all three.
"""

from kvstate.gpu.attention import paged_attention
from kvstate.gpu.memory import free_memory
from kvstate.gpu.pool import BlockPool
from kvstate.gpu.pool.block_states import OutOfStep
from kvstate.gpu.pretrained import attention_windows
from kvstate.gpu.shape import KVShape
from kvstate.gpu.tables import BatchTables
from kvstate.gpu.tables.batch import Batch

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
