"""Block ids in the form that vLLM's scheduler and connectors read."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock, make_block_hash_with_group_id

NULL_BLOCK = 0  # vLLM's padding, which also stands for a block behind a window

Tables = tuple[list[int], ...]


class Blocks(KVCacheBlocks):
    """Ids for each group. An object for each block is made only if a connector asks.

    Connectors load into the blocks that have no hash, so those already filled are given theirs.
    """

    _hashes: Sequence[Any] = ()

    def __init__(self, tables: Tables, filled_hashes: Sequence[Any] = ()) -> None:
        self.tables = tables
        self._hashes = filled_hashes
        self._is_empty = not any(tables)

    def get_block_ids(
        self, allow_none: bool = False, *, group_ids: Sequence[int] | None = None
    ) -> Tables | None:
        if allow_none and self._is_empty:
            return None
        if group_ids is None:
            return tuple(map(list, self.tables))  # a worker in this process extends them
        return tuple(list(self.tables[group]) for group in group_ids)

    @cached_property
    def blocks(self) -> tuple[list[Any], ...]:
        null = KVCacheBlock(NULL_BLOCK, is_null=True)
        groups = tuple(
            [KVCacheBlock(block, ref_cnt=1) if block != NULL_BLOCK else null for block in table]
            for table in self.tables
        )
        for group, blocks in enumerate(groups):
            for block, block_hash in zip(blocks, self._hashes):
                if block is not null:
                    block.set_block_hash(make_block_hash_with_group_id(block_hash, group))
        return groups
