"""Read-only views for the parts of vLLM, and of tools built on it, that look behind the manager."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvstate import KVCacheManager
from kvstate.adapters.vllm.blocks import NULL_BLOCK
from kvstate.adapters.vllm.running import Running


class Pool:
    """Stands where vLLM's `BlockPool` did. Nothing can be taken from it, or found by a hash."""

    def __init__(
        self,
        stock: Any,
        cache: KVCacheManager,
        running: Mapping[str, Running],
        free_blocks: Callable[[Iterable[Any]], None],
    ) -> None:
        self.num_gpu_blocks: int = stock.num_gpu_blocks
        self.hash_block_size: int = stock.hash_block_size
        self.free_blocks = free_blocks  # takes what `pop_blocks_for_free` gave
        self._cache, self._running = cache, running

    def get_num_free_blocks(self) -> int:
        return self._cache.num_available_blocks

    def get_usage(self) -> float:
        return 1 - self.get_num_free_blocks() / (self.num_gpu_blocks - 1)

    num_free_blocks = property(get_num_free_blocks)

    @property
    def free_block_queue(self) -> "Pool":
        return self

    @property
    def blocks(self) -> list[Any]:
        """Copies, each with the number of running requests that hold it."""
        holders = Counter(
            block
            for running in self._running.values()
            for table in running.tables()
            for block in table
            if block != NULL_BLOCK
        )
        return [
            KVCacheBlock(block, holders[block], is_null=block == NULL_BLOCK)
            for block in range(self.num_gpu_blocks)
        ]


class _ByRequest(Mapping[str, Any]):
    def __init__(self, running: Mapping[str, Running], read: Callable[[Running], Any]) -> None:
        self._running, self._read = running, read

    def __getitem__(self, request_id: str) -> Any:
        return self._read(self._running[request_id])

    def __iter__(self) -> Iterator[str]:
        return iter(self._running)

    def __len__(self) -> int:
        return len(self._running)


def hollow_out(manager: Any, group: int, pool: Pool, running: Mapping[str, Running]) -> None:
    """Keep a group's manager for its class and block size, which the engine reads.

    This lets go of vLLM's pool, and of its object for each block.
    """
    manager.block_pool = pool
    manager.req_to_blocks = _ByRequest(running, lambda one: one.blocks().blocks[group])
    manager.num_cached_block = _ByRequest(running, lambda one: one.num_cached_blocks)
