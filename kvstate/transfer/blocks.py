"""Moving entries' KV out of a pool and into a cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.arguments import Tokens
from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.gpu import BlockPool
from kvstate.manager.handles import SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Layout, Media, ReuseScope
from kvstate.planning.capacity import Budget
from kvstate.planning.hits import num_written_tokens
from kvstate.planning.retention import Retention
from kvstate.state.kinds import blocks_for, kind_of
from kvstate.transfer.format import Contents, Entry, Source

Reader: TypeAlias = Callable[[NDArray[Any], int], torch.Tensor]  # as `BlockPool.read_blocks`

_BYTES_AT_ONCE = 64 << 20  # bounds the memory that writing needs beside the file's


def pool_of(cache: KVCacheManager) -> Source:
    if not isinstance(cache, KVCacheManager):
        raise InvalidArgument(f"expected a KVCacheManager, not {type(cache).__name__}")
    wholes = (getattr(sink, "whole_pool", None) for sink in cache._journal.sinks)
    whole: Source | None = next(filter(None, wholes), None)
    if whole is None and not isinstance(cache.pool, BlockPool):
        raise InvalidArgument("the cache has no KV to move; make it with pool=BlockPool(...)")
    if whole is None and getattr(cache.pool, "is_shard", False):
        raise InvalidArgument("the ranks' pools differ in shape or scales, so no KV can be moved")
    if cache.layout.kv_lookahead:
        raise InvalidArgument("KV that depends on later tokens (kv_lookahead) cannot be moved")
    return whole or cast(BlockPool, cache.pool)


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Say which input a refusal is about."""
    try:
        yield
    except UnreadableInput as error:
        raise type(error)(f"{what} was refused, since {error}") from None


def read_filled(
    layout: Layout, read: Reader, group: int, blocks: NDArray[Any], filled: NDArray[Any]
) -> torch.Tensor:
    """A copy of the blocks, with only so many tokens in each."""
    kv = read(blocks, group)
    partly_filled = (filled < layout.tokens_per_block) & (group != layout.recurrent)
    for index in partly_filled.nonzero()[0].tolist():
        # The rest of the block may hold the KV of an earlier owner, such as another tenant.
        kv.view(torch.uint8)[index, :, :, filled[index] :] = 0
    return kv


def collect(layout: Layout, read: Reader, entries: list[Entry]) -> Contents:
    """Copy out the blocks that the entries' tables name in the pool, each block once."""
    size, blocks, tables = layout.tokens_per_block, [], []
    for group, own in enumerate(layout.groups):
        filled = np.zeros(own.num_ids + 1, np.int64)  # -1 is the last
        for entry in entries:
            table = entry.tables[group]
            counts = np.minimum(entry.num_written - np.arange(len(table)) * size, size)
            filled[table] = np.maximum(filled[table], counts)
        ids = filled[:-1].nonzero()[0]
        kv = read_filled(layout, read, group, ids, filled[ids])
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
        (table[max(num_present // size, kind_of(group, size).first_needed(count)) :] < 0).any()
        for group, table in zip(cache.layout.groups, entry.tables, strict=True)
    )


def fill(
    cache: KVCacheManager,
    sequence: SequenceHandle,
    entry: Entry,
    blocks: list[torch.Tensor],
    loaded: int,
) -> None:
    """Write and commit the KV that a sequence lacks. `loaded` is what `admit` was given."""
    start, size = sequence.num_committed_tokens, cache.layout.tokens_per_block
    span = slice(start // size, blocks_for(entry.num_written, size) * (start < entry.num_written))
    for group, kv in enumerate(blocks):
        targets, sources = sequence.block_table(group), entry.tables[group][span]
        if group == cache.layout.recurrent:
            targets, sources = targets[: len(sources)], sources[-1:]
        else:
            targets = targets[span]
        both = (sources >= 0) & (targets >= 0)
        _write(pool_of(cache), group, kv, sources[both], targets[both])
    at_once = loaded or cache.layout.recurrent is not None  # a state is right at one length only
    stops = [(entry.num_written, True)] if at_once else _stops(cache.layout, entry, start)
    for end, crosses_gap in stops:
        cache.commit(sequence, end, within_windows=crosses_gap)


def terms_for_loading(
    cache: KVCacheManager,
    count: int,
    tokens: Tokens,
    scope: ReuseScope | None,
    media: tuple[Media, ...],
    reserve: Budget | None = None,
    *,
    end_only: bool = False,
) -> dict[str, Any]:
    """The arguments of `admit` for a prompt whose first `count` tokens' KV will be copied in.

    It reuses no scheduled block, since its commit would vouch for a step that has not run.
    A window group takes all of the prompt if that fits, so that all is cached; with `end_only`,
    it takes just what a hit of `count` tokens needs.
    """
    found = cache.lookup(tokens, scope, media=media)
    written = num_written_tokens(found)
    terms: dict[str, Any] = {"scope": scope, "media": media, "reserve": reserve}
    terms["max_reuse"] = written if written < found.num_tokens else None
    has_windows = any(group.window for group in cache.layout.groups)
    skips_ahead = has_windows and (end_only or not cache.can_admit(tokens, **terms))
    terms["loaded_tokens"] = count if skips_ahead else 0
    if end_only and cache.layout.recurrent is not None:
        # The state is cached at release only if no token follows it, as the rest of an image may.
        terms |= {"loaded_tokens": count, "chunk_tokens": 1}
    return terms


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
    end_only: bool = False,
) -> SequenceHandle:
    """A running sequence with the entry's tokens, whose written ones are committed."""
    tokens, scope, media = entry.tokens, entry.scope, entry.media
    if lacks_blocks(cache, entry, num_written_tokens(cache.lookup(tokens, scope, media=media))):
        raise UnreadableInput("it leaves out KV that this cache does not have; export all of it")
    terms = terms_for_loading(
        cache, entry.num_written, tokens, scope, media, reserve, end_only=end_only
    )
    sequence = cache.admit(
        tokens, retention=retention, store=store, counted=counted, request_id=request_id, **terms
    )
    try:
        fill(cache, sequence, entry, blocks, terms["loaded_tokens"])
    except BaseException:
        cache.release(sequence)
        raise
    return sequence


def _write(
    pool: Source, group: int, kv: torch.Tensor, sources: NDArray[Any], targets: NDArray[Any]
) -> None:
    stride = max(1, _BYTES_AT_ONCE * len(kv) // max(1, kv.nbytes))
    for low in range(0, len(targets), stride):
        rows = sources[low : low + stride]
        in_order = (np.diff(rows) == 1).all()  # then they need no copy of their own
        place = slice(rows[0], rows[-1] + 1) if in_order else torch.from_numpy(rows)
        chosen = kv.view(torch.uint8)[place]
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
            first_gap(indices, kind_of(group, size).first_needed(end)) >= end
            for group, indices in zip(layout.groups, gaps, strict=True)
        )

    while (gap := min(first_gap(indices, 0) for indices in gaps)) < count and start < count:
        yield gap, False
        start = next(filter(is_whole, range(gap + size, count, size)), count)
        yield start, True
    yield count, False
