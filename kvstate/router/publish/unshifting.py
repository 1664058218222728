"""Routers match tokens, so a cache with `kv_lookahead` must turn its keys back into them.

A block's keys begin k tokens into it. Those k tokens are the last keys before it, or at the root
the digest of the first media item, and they are kept here for both ends of each cached block.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvstate.model.terms import TOKEN_BYTES, Blocks, Layout, Media
from kvstate.model.zeros import zeros
from kvstate.planning.prompt import true_media


class Unshifter:
    def __init__(self, layout: Layout) -> None:
        self._size, self._shift = layout.tokens_per_block, layout.kv_lookahead
        self._leads = [zeros((g.num_ids, 2, self._shift), np.int32) for g in layout.groups]

    def lead(self, group: int, block: int, *, after: bool) -> bytes:
        """The first k tokens of the block, or of the one after it."""
        return bytes(self._leads[group][block, int(after)])

    def lead_after(self, lead: bytes, keys: bytes) -> bytes:
        return (lead + keys)[-self._shift * TOKEN_BYTES :]

    def tokens(self, group: int, blocks: Blocks, lead: bytes, keys: bytes) -> bytes:
        """The tokens of these blocks, whose leads it notes."""
        tokens = np.frombuffer(lead + keys, np.int32)
        leads = sliding_window_view(tokens, self._shift)[:: self._size]
        ids = np.frombuffer(blocks, np.int32)
        self._leads[group][ids, 0] = leads[: len(ids)]
        self._leads[group][ids[: len(leads) - 1], 1] = leads[1:]
        return tokens.tobytes()[: len(keys)]

    def move(self, group: int, blocks: Blocks, targets: Blocks) -> None:
        self._leads[group][targets] = self._leads[group][blocks]

    def media(self, start: int, key_media: Sequence[Media]) -> list[Media]:
        """The true items, of those that are keyed from block `start` on."""
        return true_media(key_media if start else key_media[1:], self._shift)
