"""A step's new blocks for decoding requests, which the cache hands out in one call."""

from collections.abc import Sequence

from kvstate import KVCacheManager
from kvstate.adapters.vllm.blocks import Blocks, Tables
from kvstate.adapters.vllm.running import Running


class Growth:
    """vLLM asks for each request in turn, but at first needs to know only that there is room.

    `settle` must come before any other call that takes blocks, looks for them or ends a request.
    """

    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._size, self._num_groups = cache.config.tokens_per_block, len(cache.config.groups)
        self._promised: dict[Running, _Promised] = {}
        self._num_left = 0

    def promise(self, running: Running) -> Blocks | None:
        """One more block in each group, if there is room for it."""
        if not self._promised:
            self._num_left = self._cache.num_available_blocks
        if self._num_left < self._num_groups:
            return None
        self._num_left -= self._num_groups
        running.room += self._size
        blocks = self._promised[running] = _Promised(self)
        return blocks

    def settle(self) -> None:
        if promised := self._promised:
            self._promised, size = {}, self._size
            slots = self._cache.grow([running.sequence for running in promised], size)
            taken = slots.reshape(self._num_groups, -1)[:, ::size] // size
            for blocks, ids in zip(promised.values(), taken.T[:, :, None].tolist()):
                blocks.tables = tuple(ids)


class _Promised(Blocks):
    def __init__(self, growth: Growth) -> None:
        self._growth, self._is_empty = growth, False

    def get_block_ids(
        self, allow_none: bool = False, *, group_ids: Sequence[int] | None = None
    ) -> Tables | None:
        self._growth.settle()
        return self.tables if group_ids is None else super().get_block_ids(group_ids=group_ids)
