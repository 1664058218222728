"""Handing a running sequence to another cache, as in disaggregated prefill.

The sender reads bytes from an `Export`, and carries them by any means. The receiver gives them to
`import_sequence`, or to an `Import` that took its blocks before they were sent.
"""

from collections.abc import Iterable
from io import BytesIO
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from kvstate.arguments import Tokens, check_media, pack_prompt
from kvstate.errors import (
    InvalidArgument,
    KVStateError,
    OutOfBlocks,
    QuotaExceeded,
    UnreadableInput,
)
from kvstate.gpu import BlockPool
from kvstate.manager.handles import Hold, SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Media, ReuseScope
from kvstate.model.terms import check_count
from kvstate.planning.capacity import Budget
from kvstate.planning.retention import Retention
from kvstate.state.kinds import blocks_for
from kvstate.transfer.blocks import (
    admit_entry,
    collect,
    fill,
    lacks_blocks,
    pool_of,
    refusing,
    terms_for_loading,
)
from kvstate.transfer.format import Entry, Identity, pack, read_metadata, unpack


class TransferEnded(KVStateError, RuntimeError):
    """The export was given up, or its cache closed, so its blocks may hold other KV now."""


class _Transfer:
    _cache: KVCacheManager
    hold: Hold

    def close(self) -> None:
        """End the hold, whether the transfer is complete or given up. Safe at any time."""
        self._cache.release_hold(self.hold)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Export(_Transfer):
    """A sequence as it is now. Its blocks stay in place until `close`, even if it is aborted."""

    def __init__(self, cache: KVCacheManager, sequence: SequenceHandle, *, model: str) -> None:
        """`model` is a name for the weights. The receiver must give the same one."""
        self._cache, self._pool = cache, pool_of(cache)
        self._identity = Identity.of(self._pool, model)
        if isinstance(sequence, SequenceHandle) and any(
            item.end > sequence.num_tokens for item in sequence.media
        ):  # no receiver could admit it
            raise InvalidArgument("the sequence's media reach past its tokens; extend it first")
        self.hold = hold = cache.hold(sequence)
        count = hold.num_committed_tokens
        width = blocks_for(count, cache.layout.tokens_per_block)
        tables = [hold.block_table(g)[:width] for g in range(len(cache.layout.groups))]
        self._copies: dict[int, tuple[NDArray[np.int32], torch.Tensor]] = {}
        if (group := cache.layout.recurrent) is not None:
            tables[group] = np.append(np.full(width, -1, np.int32), tables[group][:1])[1:]
        try:
            for index, table in enumerate(tables):
                # The next step changes a state in place, and other ranks answer only between steps.
                if index == group or not isinstance(self._pool, BlockPool):
                    self._copy_now(index, table)
        except BaseException:
            self.close()
            raise
        tokens = np.array(hold.tokens, np.int32)
        self._entry = Entry(tokens, count, hold.scope, hold.media, tuple(tables))

    def read(self, *, skip_tokens: int = 0) -> bytes:
        """Return the bytes to send, which have all the tokens and the KV of the committed ones.

        `skip_tokens` leaves out the whole blocks of a prefix that the receiver has. This is the
        only call that may run on another thread.
        """
        skipped = check_count("skip_tokens", skip_tokens) // self._identity.tokens_per_block
        tables = tuple(np.where(np.arange(len(t)) < skipped, -1, t) for t in self._entry.tables)
        self._require_held()
        contents = collect(self._cache.layout, self._read, [self._entry._replace(tables=tables)])
        self._require_held()  # so they were held all through the copy
        return safetensors.torch.save(*pack("sequence", self._identity, contents))

    def _copy_now(self, group: int, table: NDArray[np.int32]) -> None:
        ids = np.unique(table[table >= 0])
        self._copies[group] = ids, self._pool.read_blocks(ids, group)

    def _read(self, blocks: NDArray[Any], group: int) -> torch.Tensor:
        if group not in self._copies:
            return self._pool.read_blocks(blocks, group)
        ids, kv = self._copies[group]
        return kv.view(torch.uint8)[torch.from_numpy(ids.searchsorted(blocks))].view(kv.dtype)

    def _require_held(self) -> None:
        if self.hold.is_released:
            raise TransferEnded("the export has ended and its blocks are no longer held")


class Import(_Transfer):
    """Takes a prompt's blocks now, for KV that will arrive later. They stay until `close`."""

    def __init__(
        self,
        cache: KVCacheManager,
        tokens: Tokens,
        scope: ReuseScope | None = None,
        *,
        model: str,
        media: Iterable[Media] = (),
        reserve: Budget | None = None,
        retention: Retention | None = None,
        store: bool = True,
        request_id: str | int | None = None,
    ) -> None:
        """The prompt is admitted at once, as the attribute `sequence`. You must release that."""
        self._cache = cache
        self._identity = Identity.of(pool_of(cache), model)
        prompt = np.frombuffer(pack_prompt(tokens, cache.config.max_tokens), np.int32)
        items = check_media(media, prompt.tobytes())
        terms = terms_for_loading(cache, len(prompt) - 1, prompt, scope, items, reserve)
        self._loaded: int = terms["loaded_tokens"]
        self.sequence = cache.admit(
            prompt, retention=retention, store=store, request_id=request_id, **terms
        )
        try:
            self.hold = cache.hold(self.sequence)
        except BaseException:
            cache.release(self.sequence)
            raise
        self._is_open = True

    def complete(self, data: bytes) -> bool:
        """Write and commit what `Export.read` gave, and end the hold.

        Returns False, and writes nothing, if the import had ended or its sequence was aborted.
        """
        cache, sequence = self._cache, self.sequence
        if not self._is_open or sequence.is_released:
            self.close()
            return False
        with refusing("the data"):
            entry, blocks = _decode(data, self._identity)
            own = sequence.tokens
            if (entry.scope, entry.media) != (sequence.scope, sequence.media) or (
                entry.tokens[: len(own)].tolist() != own
            ):
                raise UnreadableInput("its tokens, scope or media are not this import's")
            if lacks_blocks(cache, entry, sequence.num_committed_tokens):
                raise UnreadableInput("it leaves out KV that this import did not find cached")
            if entry.num_written < self._loaded:
                raise UnreadableInput(
                    "it has only part of the prompt's KV, "
                    "and this import's windows have blocks only for its end"
                )
        cache.release_hold(self.hold)  # or the last block, which it shares, would be copied
        try:
            cache.extend(sequence, entry.tokens[len(own) :])
        except (OutOfBlocks, QuotaExceeded, InvalidArgument):  # the import stays open
            self.hold = cache.hold(sequence)
            raise
        fill(cache, sequence, entry, blocks, self._loaded)
        self._is_open = False
        return True

    def close(self) -> None:
        super().close()
        self._is_open = False


def import_sequence(
    cache: KVCacheManager,
    data: bytes,
    *,
    model: str,
    reserve: Budget | None = None,
    retention: Retention | None = None,
    store: bool = True,
    request_id: str | int | None = None,
) -> SequenceHandle:
    """Continue an exported sequence here. The options are `admit`'s; a refusal changes nothing."""
    identity = Identity.of(pool_of(cache), model)
    with refusing("the data"):
        return admit_entry(
            cache,
            *_decode(data, identity),
            reserve=reserve,
            retention=retention,
            store=store,
            request_id=request_id,
        )


def _decode(data: bytes, identity: Identity) -> tuple[Entry, list[torch.Tensor]]:
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise InvalidArgument(f"expected the bytes of Export.read, not {type(data).__name__}")
    data = bytes(data)
    metadata = read_metadata(BytesIO(data).read)
    entries, blocks = unpack("sequence", identity, metadata, lambda: safetensors.torch.load(data))
    if len(entries) != 1:
        raise UnreadableInput(f"it has {len(entries)} sequences")
    return entries[0], blocks
