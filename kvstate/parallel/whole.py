"""All ranks' pools as one, so that rank 0 can export, save and load whole blocks.

Heads are joined in the order of `shard_heads`, so such KV suits any number of ranks. Nothing says
how a recurrent state is split, so the ranks' states are put end to end, and suit only as many.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import msgspec
import torch
from numpy.typing import NDArray

from kvstate.errors import ConfigError
from kvstate.gpu import BlockPool
from kvstate.parallel.channel import Channel, Move
from kvstate.parallel.shards import shard_heads

_BYTES_AT_ONCE = 32 << 20  # from each rank; NCCL passes them through device memory
_HEAD_AXIS = 4


def form_of(pool: object) -> str:
    """What the ranks' pools must have in common to be joined."""
    if not isinstance(pool, BlockPool):
        return ""
    return repr((replace(pool.shape, kv_layout="NHD", layer_major=False), pool.scales))


def heads_of_model(pool: BlockPool, world_size: int, stated: int | None) -> int:
    own = pool.shape.num_kv_heads
    if stated is None:
        return 1 if pool.shape.kv_layout == "MLA" else own * world_size
    if shard_heads(stated, 0, world_size).stop != own:
        raise ConfigError(f"{stated} KV heads on {world_size} ranks do not give each {own}")
    return stated


class WholePool:
    """On rank 0, between steps. `ask` tells the followers to take part in a move."""

    def __init__(
        self, pool: BlockPool, channel: Channel, num_heads: int, ask: Callable[[Move], None]
    ) -> None:
        self._pool, self._channel, self._ask = pool, channel, ask
        self.shape, self.scales = replace(pool.shape, num_kv_heads=num_heads), pool.scales
        self._heads = [shard_heads(num_heads, rank, channel.size) for rank in range(channel.size)]
        groups = (
            msgspec.structs.replace(group, block_bytes=group.block_bytes * channel.size)
            for group in pool.layout.groups
        )
        self.layout = msgspec.structs.replace(pool.layout, groups=tuple(groups))

    def read_blocks(self, blocks: NDArray[Any], group: int = 0) -> torch.Tensor:
        own = self._pool.read_blocks(blocks, group)
        shape = list(own.shape)
        if group == self.layout.recurrent:
            shape[1] *= self._channel.size
        else:
            shape[_HEAD_AXIS] = self.shape.num_kv_heads
        whole = torch.empty(shape, dtype=own.dtype)
        for span in _spans(own):
            self._ask(Move(group, blocks[span].tolist(), is_write=False))
            for part, found in zip(
                self._split(whole[span], group), self._channel.gather(own[span])
            ):
                part.copy_(found)
        return whole

    def write_blocks(self, blocks: NDArray[Any], contents: torch.Tensor, group: int = 0) -> None:
        parts = self._split(contents, group)
        self._pool.write_blocks(blocks, parts[0].view(contents.dtype), group)
        for span in _spans(parts[0]):
            self._ask(Move(group, blocks[span].tolist(), is_write=True))
            self._channel.scatter(parts[0][span], [part[span] for part in parts])

    def _split(self, whole: torch.Tensor, group: int) -> list[torch.Tensor]:
        """Each rank's part, as a view of bytes."""
        if group == self.layout.recurrent:
            return list(whole.chunk(self._channel.size, dim=1))
        return [whole.view(torch.uint8)[:, :, :, :, heads] for heads in self._heads]


def take_part(pool: BlockPool, channel: Channel, move: Move) -> None:
    """A follower's side of a move."""
    if move.is_write:
        form = pool.read_blocks([], move.group)
        received = channel.scatter(form.new_empty(len(move.blocks), *form.shape[1:]))
        pool.write_blocks(move.blocks, received.view(form.dtype), move.group)
    else:
        channel.gather(pool.read_blocks(move.blocks, move.group))


def _spans(blocks: torch.Tensor) -> Iterator[slice]:
    step = max(1, _BYTES_AT_ONCE * len(blocks) // max(1, blocks.nbytes))
    return (slice(low, low + step) for low in range(0, len(blocks), step))
