"""Moving entries' KV out of a pool and into a cache."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.gpu import BlockPool
from kvstate.manager.capacity import Budget, blocks_for
from kvstate.manager.manager import KVCacheManager
from kvstate.manager.retention import Retention
from kvstate.manager.sequence import SequenceHandle
from kvstate.model import Layout
from kvstate.transfer.format import Contents, Entry

_BYTES_AT_ONCE = 64 << 20  # bounds the memory that writing needs beside the file's


def pool_of(cache: KVCacheManager) -> BlockPool:
    if not isinstance(cache, KVCacheManager):
        raise InvalidArgument(f"expected a KVCacheManager, not {type(cache).__name__}")
    if not isinstance(cache.pool, BlockPool):
        raise InvalidArgument("the cache has no KV to move; make it with pool=BlockPool(...)")
    if cache.pool.is_shard:
        raise InvalidArgument(
            "a tensor-parallel cache's KV cannot be moved: rank 0 has only a part"
        )
    return cache.pool


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Say which input a refusal is about."""
    try:
        yield
    except UnreadableInput as error:
        raise type(error)(f"{what} was refused, since {error}") from None


def collect(pool: BlockPool, entries: list[Entry]) -> Contents:
    """Copy out the blocks that the entries' tables name in the pool, each block once."""
    size, blocks, tables = pool.layout.tokens_per_block, [], []
    for group, layout in enumerate(pool.layout.groups):
        filled = np.zeros(layout.num_blocks + layout.host_blocks + 1, np.int64)  # -1 is the last
        for entry in entries:
            table = entry.tables[group]
            counts = np.minimum(entry.num_written - np.arange(len(table)) * size, size)
            filled[table] = np.maximum(filled[table], counts)
        ids = filled[:-1].nonzero()[0]
        kv = pool.read_blocks(ids, group)
        for index in (filled[ids] < size).nonzero()[0].tolist():
            # The rest of the block may hold the KV of an earlier owner, such as another tenant.
            kv.view(torch.uint8)[index, :, :, filled[ids[index]] :] = 0
        renumbered = np.full(len(filled), -1, np.int32)
        renumbered[ids] = np.arange(len(ids))
        blocks.append(kv)
        tables.append([renumbered[entry.tables[group]] for entry in entries])
    moved = [e._replace(tables=tuple(rows)) for e, *rows in zip(entries, *tables, strict=True)]
    return Contents(moved, blocks)


def lacks_blocks(cache: KVCacheManager, entry: Entry, num_present: int) -> bool:
    """Whether a sequence with the KV of `num_present` tokens needs a block that is not there."""
    size, count = cache.layout.tokens_per_block, entry.num_written
    return num_present < count and any(
        (table[max(num_present // size, group.first_needed_block(count, size)) :] < 0).any()
        for group, table in zip(cache.layout.groups, entry.tables, strict=True)
    )


def fill(
    cache: KVCacheManager, sequence: SequenceHandle, entry: Entry, blocks: list[torch.Tensor]
) -> None:
    """Write and commit the KV that a sequence with all the entry's blocks lacks."""
    _write(pool_of(cache), sequence, entry, blocks, entry.num_written)
    for end, crosses_gap in _stops(cache.layout, entry, sequence.num_committed_tokens):
        cache.commit(sequence, end, within_windows=crosses_gap)


def admit_entry(
    cache: KVCacheManager,
    entry: Entry,
    blocks: list[torch.Tensor],
    *,
    reserve: Budget | None = None,
    retention: Retention | None = None,
    store: bool = True,
    counted: bool = True,
    request_id: str | int | None = None,
) -> SequenceHandle:
    """A running sequence with the entry's tokens, whose written ones are committed."""
    tokens, scope, media = entry.tokens, entry.scope, entry.media
    # A window's pool may be shorter than the prompt, which then passes through it in chunks.
    in_chunks = any(group.window for group in cache.layout.groups) and not cache.can_admit(
        tokens, scope, media=media, reserve=reserve
    )
    if lacks_blocks(cache, entry, cache.match(tokens, scope, media=media)):
        raise UnreadableInput("it leaves out KV that this cache does not have; export all of it")
    sequence = cache.admit(
        tokens,
        scope,
        media=media,
        chunk_tokens=2 * cache.layout.tokens_per_block if in_chunks else None,
        reserve=reserve or (Budget() if in_chunks else None),
        retention=retention,
        store=store and not in_chunks,  # chunks are committed whether they have KV or not
        counted=counted,
        request_id=request_id,
    )
    try:
        (_fill_in_chunks if in_chunks else fill)(cache, sequence, entry, blocks)
    except BaseException:
        cache.release(sequence)
        raise
    return sequence


def _fill_in_chunks(
    cache: KVCacheManager, sequence: SequenceHandle, entry: Entry, blocks: list[torch.Tensor]
) -> None:
    pool, size = pool_of(cache), cache.layout.tokens_per_block
    while (committed := sequence.num_committed_tokens) < entry.num_written:
        cache.extend(sequence, entry.tokens[sequence.num_tokens : committed + 2 * size])
        length = sequence.num_tokens
        end = entry.num_written if entry.num_written <= length else length - length % size
        _write(pool, sequence, entry, blocks, end)
        cache.commit(sequence, end)
    cache.extend(sequence, entry.tokens[sequence.num_tokens :])


def _write(
    pool: BlockPool, sequence: SequenceHandle, entry: Entry, blocks: list[torch.Tensor], end: int
) -> None:
    """Fill those uncommitted blocks with tokens below `end` that the entry has KV for."""
    size, start = pool.layout.tokens_per_block, sequence.num_committed_tokens
    span = slice(start // size, blocks_for(end, size) if start < end else 0)
    for group, kv in enumerate(blocks):
        targets, sources = sequence.block_table(group)[span], entry.tables[group][span]
        targets, sources = targets[sources >= 0], sources[sources >= 0]
        stride = max(1, _BYTES_AT_ONCE * len(kv) // max(1, kv.nbytes))
        for low in range(0, len(targets), stride):
            chosen = kv.view(torch.uint8)[torch.from_numpy(sources[low : low + stride])]
            pool.write_blocks(targets[low : low + stride], chosen.view(kv.dtype), group)


def _stops(layout: Layout, entry: Entry, start: int) -> Iterator[tuple[int, bool]]:
    """The lengths to commit in turn, and whether a window's blocks are missing on the way to each.

    A gap is crossed to the first length whose windows are whole, so all that can be hit is kept.
    """
    size, count = layout.tokens_per_block, entry.num_written
    gaps = [(table < 0).nonzero()[0] for table in entry.tables]

    def first_gap(indices: NDArray[np.intp], least: int) -> int:
        at = indices.searchsorted(max(least, start // size))
        return int(indices[at]) * size if at < len(indices) else count

    def is_whole(end: int) -> bool:
        return all(
            first_gap(indices, group.first_needed_block(end, size)) >= end
            for group, indices in zip(layout.groups, gaps, strict=True)
        )

    while (gap := min(first_gap(indices, 0) for indices in gaps)) < count and start < count:
        yield gap, False
        start = next(filter(is_whole, range(gap + size, count, size)), count)
        yield start, True
    yield count, False
