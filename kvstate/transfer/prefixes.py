"""Saving cached prefixes with their KV, and loading them after a restart."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from kvstate.arguments import Tokens, check_media, check_scope, pack_prompt
from kvstate.diagnostics import report
from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.manager.handles import Handle, SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Media, ReuseScope, Snapshot, unpack_tokens
from kvstate.model.terms import TOKEN_BYTES
from kvstate.planning.hits import find_hit, num_written_tokens
from kvstate.planning.prompt import prompt_of
from kvstate.planning.retention import Retention
from kvstate.state import LiveState
from kvstate.state.kinds import blocks_for
from kvstate.transfer.blocks import (
    admit_entry,
    collect,
    lacks_blocks,
    pool_of,
    refusing,
    terms_for_loading,
)
from kvstate.transfer.files import check_path, read_file, write_file
from kvstate.transfer.format import Entry, Identity, pack


class Prefix(NamedTuple):
    """Tokens with what keeps them apart from equal ones."""

    tokens: Tokens
    scope: ReuseScope | None = None
    media: tuple[Media, ...] = ()


def save_prefixes(
    cache: KVCacheManager,
    path: str | os.PathLike[str],
    prefixes: Iterable[Tokens | Prefix | Handle] | None = None,
    *,
    model: str,
) -> list[int]:
    """Save as much of each prefix as is cached, in either tier; by default, the whole cache.

    A prefix is a list of tokens, a `Prefix`, a pin or a sequence. `model` names the weights.
    Returns how many tokens of each were saved. The cache does not change.
    """
    pool, target = pool_of(cache), check_path(path)
    identity = Identity.of(pool, model)
    if prefixes is not None and not isinstance(prefixes, Iterable):
        raise InvalidArgument(f"expected a list of prefixes, not {prefixes!r:.60}")
    listed = None if prefixes is None else list(prefixes)  # a generator may use the cache
    cache.can_admit([0])  # raises if it is closed, and so empty: that must not replace a good file
    snapshot = cache.snapshot()
    state = LiveState.restore(snapshot)
    chosen = _branches(snapshot) if listed is None else listed
    entries = [_locate(cache, state, prefix) for prefix in chosen]
    contents = collect(pool, [entry for entry in entries if entry.num_written])
    write_file(target, *pack("prefixes", identity, contents))
    return [entry.num_written for entry in entries if entry.num_written or listed is not None]


def load_prefixes(
    cache: KVCacheManager,
    path: str | os.PathLike[str],
    *,
    model: str,
    retention: Retention | None = None,
) -> list[Prefix]:
    """Cache a file's prefixes, as if each had been requested. A refused file changes nothing.

    Returns what is cached of them in the end, which is less than all in a pool that is too small.
    """
    identity, source = Identity.of(pool_of(cache), model), check_path(path)
    with refusing(repr(str(source))):
        entries, blocks = read_file(source, identity)
        for entry in entries:
            _check_entry(cache, entry)
    _load_all(cache, entries, blocks, retention)
    counts = [_num_cached(cache, entry) for entry in entries]
    size = 1 if cache.layout.partial_reuse else cache.layout.tokens_per_block
    if short := sum(count // size < e.num_written // size for e, count in zip(entries, counts)):
        report(logging.WARNING, "saved prefixes did not fit", path=str(source), prefixes=short)
    return [_as_prefix(e, count) for e, count in zip(entries, counts, strict=True) if count]


def _branches(snapshot: Snapshot) -> Iterator[Prefix]:
    """Each path from a root to the end of a stretch of blocks: without windows, to a leaf."""
    runs, groups = snapshot.runs, snapshot.layout.groups
    group = next((index for index, layout in enumerate(groups) if layout.window), 0)
    continued = {run.parent for run in runs if run.blocks and run.written}
    for index, run in enumerate(runs):
        if run.group == group and run.blocks and run.written and index not in continued:
            path = [run]
            while (parent := path[-1].parent) is not None:
                path.append(runs[parent])
            tokens = np.frombuffer(b"".join(part.tokens for part in reversed(path)), "<i4")
            media = tuple(item for part in reversed(path) for item in part.media)
            yield Prefix(tokens, run.scope, media)


def _locate(cache: KVCacheManager, state: LiveState, item: Tokens | Prefix | Handle) -> Entry:
    """The cached part of a prefix, with the pool's ids in its tables."""
    prefix = item if isinstance(item, (Prefix, Handle)) else Prefix(item)
    packed, scope = pack_prompt(prefix.tokens, cache.config.max_tokens), check_scope(prefix.scope)
    length, size = len(packed) // TOKEN_BYTES, cache.layout.tokens_per_block
    reach = max((m.end for m in prefix.media if isinstance(m, Media)), default=0)
    packed = packed.ljust(min(reach, cache.config.max_tokens) * TOKEN_BYTES, b"\0")
    whole = Entry(
        np.frombuffer(packed, "<i4"), length, scope, check_media(prefix.media, packed), ()
    )
    prompt = prompt_of(cache.layout, packed, scope, whole.media)
    hit = find_hit(state, prompt, length, written_only=True)
    tables = []
    for path in hit.paths if hit.num_tokens else ():
        table = np.full(blocks_for(hit.num_tokens, size), -1, np.int32)
        for run in path:
            if run.blocks:
                table[run.start : run.end] = run.blocks[: len(table) - run.start]
        tables.append(table)
    return _shortened(whole, hit.num_tokens)._replace(tables=tuple(tables))


def _num_cached(cache: KVCacheManager, entry: Entry) -> int:
    """A hit leaves a prompt's last token to compute, so it gets one more."""
    tokens = np.append(entry.tokens, np.int32(0))[: cache.config.max_tokens]
    found = cache.lookup(tokens, entry.scope, media=entry.media)
    return min(entry.num_written, num_written_tokens(found))


def _shortened(entry: Entry, count: int, width: int | None = None) -> Entry:
    """The first `count` tokens. A media item that they cut keeps its end, which is in its key."""
    media = tuple(item for item in entry.media if item.start < count)
    tokens = entry.tokens[: max([count, *(item.end for item in media)])]
    return Entry(tokens, count, entry.scope, media, tuple(t[:width] for t in entry.tables))


def _check_entry(cache: KVCacheManager, entry: Entry) -> None:
    try:
        check_media(entry.media, pack_prompt(entry.tokens, cache.config.max_tokens))
    except InvalidArgument as error:
        raise UnreadableInput(f"a prefix in it cannot be used: {error}") from None
    if lacks_blocks(cache, entry, 0):
        raise UnreadableInput("it is damaged: a prefix lacks some of its blocks")


def _load_all(
    cache: KVCacheManager,
    entries: list[Entry],
    blocks: list[torch.Tensor],
    retention: Retention | None,
) -> None:
    """Loaded prefixes stay held while there is room, or a similar one would take their leaves."""
    held: deque[SequenceHandle] = deque()
    try:
        for entry in entries:
            if _num_cached(cache, entry) == entry.num_written:
                continue
            while held and not _fits(cache, entry, behind_windows=True):
                cache.release(held.popleft())
            if (part := _part_that_fits(cache, entry)) is not None:
                loaded = admit_entry(
                    cache, part, blocks, retention=retention, counted=False, request_id="load"
                )
                held.append(loaded)
    finally:
        for sequence in held:
            cache.release(sequence)


def _fits(cache: KVCacheManager, entry: Entry, *, behind_windows: bool = False) -> bool:
    """With `behind_windows`, there must be room for the blocks that lie there too."""
    terms = terms_for_loading(cache, entry.num_written, entry.tokens, entry.scope, entry.media)
    return not (behind_windows and terms["loaded_tokens"]) and cache.can_admit(
        entry.tokens, **terms
    )


def _part_that_fits(cache: KVCacheManager, entry: Entry) -> Entry | None:
    if _fits(cache, entry):
        return entry
    count = min(entry.num_written, cache.available_tokens())
    part = _shortened(entry, count, blocks_for(count, cache.layout.tokens_per_block))
    return part if count and _fits(cache, part) and not lacks_blocks(cache, part, 0) else None


def _as_prefix(entry: Entry, count: int) -> Prefix:
    """One that `pin` and `match` take as it is."""
    part = _shortened(entry, count)
    return Prefix(unpack_tokens(part.tokens.tobytes()), part.scope, part.media)
