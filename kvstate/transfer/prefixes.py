"""Saving cached prefixes with their KV, and loading them after a restart."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from kvstate.arguments import Tokens, check_media, pack_prompt
from kvstate.diagnostics import report
from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.manager.handles import Handle, SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Snapshot, unpack_tokens
from kvstate.planning.hits import num_written_tokens
from kvstate.planning.retention import Retention
from kvstate.state.kinds import blocks_for
from kvstate.transfer.blocks import (
    admit_entry,
    collect,
    lacks_blocks,
    pool_of,
    refusing,
    terms_for_loading,
)
from kvstate.transfer.cached import Prefix, locate, shortened
from kvstate.transfer.files import check_path, read_file, write_file
from kvstate.transfer.format import Entry, Identity, pack
from kvstate.transfer.keeping import restore_pin, retention_of, with_pins


def save_prefixes(
    cache: KVCacheManager,
    path: str | os.PathLike[str],
    prefixes: Iterable[Tokens | Prefix | Handle] | None = None,
    *,
    model: str,
) -> list[int]:
    """Save as much of each prefix as is cached, in either tier; by default, the whole cache.

    A prefix is a list of tokens, a `Prefix`, a pin or a sequence. `model` names the weights.
    Their pins and priorities are saved too. Returns how many tokens of each were saved.
    The cache does not change.
    """
    pool, target = pool_of(cache), check_path(path)
    identity = Identity.of(pool, model)
    if prefixes is not None and not isinstance(prefixes, Iterable):
        raise InvalidArgument(f"expected a list of prefixes, not {prefixes!r:.60}")
    listed = None if prefixes is None else list(prefixes)  # a generator may use the cache
    cache.can_admit([0])  # raises if it is closed, and so empty: that must not replace a good file
    chosen = _branches(cache.snapshot()) if listed is None else listed
    entries = [locate(cache, prefix) for prefix in chosen]
    found = [entry for entry in entries if entry.num_written]
    if cache.layout.recurrent is not None:
        found = _one_for_each_state(cache, found)
    contents = collect(cache.layout, pool.read_blocks, with_pins(cache, found))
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

    They get back their pins, and their priorities unless `retention` is given.
    Returns what is cached of them in the end, which is less than all in a pool that is too small.
    """
    identity, source = Identity.of(pool_of(cache), model), check_path(path)
    with refusing(repr(str(source))):
        entries, blocks = read_file(source, identity)
        for entry in entries:
            _check_entry(cache, entry)
    _load_all(cache, entries, blocks, retention)
    entries = [entry for entry in entries if entry.keeping.pin is None]
    counts = [_num_cached(cache, entry) for entry in entries]
    size = 1 if cache.layout.partial_reuse else cache.layout.tokens_per_block
    if short := sum(count // size < e.num_written // size for e, count in zip(entries, counts)):
        report(logging.WARNING, "saved prefixes did not fit", path=str(source), prefixes=short)
    return [_as_prefix(e, count) for e, count in zip(entries, counts, strict=True) if count]


def _branches(snapshot: Snapshot) -> Iterator[Prefix]:
    """Each path from a root to the end of a stretch of blocks: without windows, to a leaf."""
    runs, groups, recurrent = snapshot.runs, snapshot.layout.groups, snapshot.layout.recurrent
    group = recurrent or next((index for index, layout in enumerate(groups) if layout.window), 0)
    # A state's KV may be cached where that of the next state is not.
    continued = set() if recurrent else {run.parent for run in runs if run.blocks and run.written}
    for index, run in enumerate(runs):
        if run.group == group and run.blocks and run.written and index not in continued:
            path = [run]
            while (parent := path[-1].parent) is not None:
                path.append(runs[parent])
            tokens = np.frombuffer(b"".join(part.tokens for part in reversed(path)), "<i4")
            media = tuple(item for part in reversed(path) for item in part.media)
            yield Prefix(tokens, run.scope, media)


def _one_for_each_state(cache: KVCacheManager, entries: list[Entry]) -> list[Entry]:
    """A prefix is loaded with one state, so each state on the way is a prefix of its own."""
    size, by_state = cache.layout.tokens_per_block, {}
    for entry in entries:
        for index in (entry.tables[-1] >= 0).nonzero()[0].tolist():
            part = shortened(entry, min(entry.num_written, index * size + size), index + 1)
            states = np.append(np.full(index, -1, np.int32), part.tables[-1][-1:])
            if not lacks_blocks(cache, part, 0):
                by_state[states[-1]] = part._replace(tables=(*part.tables[:-1], states))
    return list(by_state.values())


def _num_cached(cache: KVCacheManager, entry: Entry) -> int:
    """A hit leaves a prompt's last token to compute, so it gets one more."""
    tokens = np.append(entry.tokens, np.int32(0))[: cache.config.max_tokens]
    found = cache.lookup(tokens, entry.scope, media=entry.media)
    return min(entry.num_written, num_written_tokens(found))


def _check_entry(cache: KVCacheManager, entry: Entry) -> None:
    try:
        check_media(entry.media, pack_prompt(entry.tokens, cache.config.max_tokens))
        retention_of(entry)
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
    has_states = cache.layout.recurrent is not None
    try:
        for entry in entries:
            if _num_cached(cache, entry) < entry.num_written:
                while held and not _fits(cache, entry, behind_windows=True):
                    cache.release(held.popleft())
                if (part := _part_that_fits(cache, entry)) is not None:
                    terms: dict[str, Any] = {"counted": False, "request_id": "load"}
                    terms |= {"retention": retention or retention_of(entry), "end_only": has_states}
                    held.append(admit_entry(cache, part, blocks, **terms))
                    if has_states:  # its state is cached only by its release
                        cache.release(held.pop())
            if entry.keeping.pin is not None:
                restore_pin(cache, entry, entry.keeping.pin)
    finally:
        for sequence in held:
            cache.release(sequence)


def _fits(cache: KVCacheManager, entry: Entry, *, behind_windows: bool = False) -> bool:
    """With `behind_windows`, there must be room for the blocks that lie there too."""
    prefix, end_only = (entry.tokens, entry.scope, entry.media), cache.layout.recurrent is not None
    terms = terms_for_loading(cache, entry.num_written, *prefix, end_only=end_only)
    return not (behind_windows and terms["loaded_tokens"]) and cache.can_admit(
        entry.tokens, **terms
    )


def _part_that_fits(cache: KVCacheManager, entry: Entry) -> Entry | None:
    if _fits(cache, entry):
        return entry
    if cache.layout.recurrent is not None:  # no shorter part has this state
        return None
    count = min(entry.num_written, cache.available_tokens())
    part = shortened(entry, count, blocks_for(count, cache.layout.tokens_per_block))
    return part if count and _fits(cache, part) and not lacks_blocks(cache, part, 0) else None


def _as_prefix(entry: Entry, count: int) -> Prefix:
    """One that `pin` and `match` take as it is."""
    part = shortened(entry, count)
    return Prefix(unpack_tokens(part.tokens.tobytes()), part.scope, part.media)
