"""A request that holds blocks, and how far the cache has been told about it.

    | committed | scheduled | named | unnamed |
    0                                       room

The cache is asked for whole blocks, and is given their tokens only when they are to be cached. So
a request that stays within a block costs no call, and a rejected draft needs none.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from kvstate import KVCacheManager, SequenceHandle
from kvstate.adapters.vllm.blocks import NULL_BLOCK, Blocks, Tables


class Running:
    __slots__ = (
        "cache",
        "committed",
        "first_commit",
        "is_stored",
        "loading",
        "lookahead",
        "named",
        "num_groups",
        "prefill_end",
        "quiet_room",
        "request",
        "room",
        "scheduled",
        "sequence",
        "size",
    )

    def __init__(
        self, cache: KVCacheManager, sequence: SequenceHandle, request: Any, *, is_stored: bool
    ) -> None:
        config = cache.config
        self.cache, self.sequence, self.request = cache, sequence, request
        self.size, self.lookahead = config.tokens_per_block, config.kv_lookahead
        self.num_groups, self.is_stored = len(config.groups), is_stored
        self.room = sequence.num_tokens
        self.named = self.room - sequence.num_unnamed_tokens
        self.committed = self.scheduled = self.prefill_end = sequence.num_reused_tokens
        self.quiet_room = 0  # a step that ends within it needs no attention
        self.loading = 0  # a connector has yet to deliver this many tokens, and may fail to
        self.first_commit = 0  # a window has no blocks for a shorter commit

    def tables(self) -> Tables:
        return tuple(
            np.maximum(self.sequence.block_table(group), NULL_BLOCK).tolist()
            for group in range(self.num_groups)
        )

    def blocks(self) -> Blocks:
        return Blocks(self.tables(), self.request.block_hashes[: self.committed // self.size])

    @property
    def num_cached_blocks(self) -> int:
        return self.scheduled // self.size if self.is_stored else 0

    def grow(self, room: int) -> Tables:
        """The new blocks of each group, or `OutOfBlocks`."""
        slots = self.cache.grow([self.sequence], room - self.room)
        self.room = room
        blocks = slots.reshape(self.num_groups, -1)[:, :: self.size] // self.size
        return tuple(blocks.tolist())

    def written(self) -> int:
        """The tokens whose step has come back. A step that follows a load vouches for it."""
        request = self.request
        written: int = request.num_computed_tokens - request.num_in_flight_tokens
        if written > self.loading:
            self.loading = 0
        return 0 if self.loading else written

    def dispatched(self) -> int:
        """Those, and the tokens of steps in flight, which run before any that is built now."""
        self.written()
        return 0 if self.loading else int(self.request.num_computed_tokens)

    def settled(self, num_tokens: int) -> int:
        """Of so many computed tokens, those that are no drafts and will not be computed again."""
        known = min(len(self.request._all_token_ids), self.room) - self.lookahead
        return min(num_tokens - max(self.lookahead - 1, 0), known)

    def schedule_for(self, tokens: Sequence[int]) -> None:
        """If these tokens could gain by it, let them hit the blocks that have been given a step."""
        start = self.scheduled
        if start >= len(tokens) or tokens[start] != self.request._all_token_ids[start]:
            return
        end = self.settled(self.prefill_end) // self.size * self.size
        if end > start and self.is_stored and self.committed >= self.first_commit:
            self._name(end)
            self.cache.schedule(self.sequence, end)
            self.scheduled = end

    def commit(self, end: int) -> None:
        if end > self.committed and end >= self.first_commit:
            self._name(end)
            self.cache.commit(self.sequence, end)
            self.committed, self.scheduled = end, max(end, self.scheduled)

    def expects_blocks(self) -> bool:
        """Whether it will have whole blocks to commit before it next asks for room."""
        due = max(self.room - self.size, self.prefill_end // self.size * self.size)
        return self.committed < due or self.loading > 0

    def release(self, end: int) -> None:
        # What is scheduled has been dispatched: vLLM preempts before it looks anything up.
        self.commit(max(end, self.scheduled))
        self.cache.release(self.sequence)

    def _name(self, end: int) -> None:
        end += self.lookahead
        if end > self.named:
            self.cache.resolve([self.sequence], self.request._all_token_ids[self.named : end])
            self.named = end


def commit_written(cache: KVCacheManager, writers: Collection[Running]) -> None:
    """Commit the whole blocks that are written. Those who have decoded one share the calls."""
    sequences, tokens = [], []
    for one in writers:
        size = one.size
        end = one.settled(one.written()) // size * size
        if end + one.lookahead == one.named + size and end >= one.first_commit:
            sequences.append(one.sequence)
            tokens += one.request._all_token_ids[one.named : one.named + size]
            one.named += size
            one.committed = one.scheduled = end
        elif end > one.committed:
            one.commit(end)
    if sequences:
        cache.resolve(sequences, tokens)
        cache.commit_all(sequences)
