"""Four bytes for each block of a prompt. A collision can only make the policy guess worse."""

import numpy as np
from xxhash import xxh3_64_intdigest

from kvstate.model.terms import TOKEN_BYTES, Media

PRINT_BYTES = 4


class Fingerprinter:
    """A print is the top of a block's weighted sum, taken two tokens at a time where possible."""

    def __init__(self, tokens_per_block: int) -> None:
        self._block_bytes = tokens_per_block * TOKEN_BYTES
        word = np.dtype("<u4" if tokens_per_block % 2 else "<u8")
        seeds = range(self._block_bytes // word.itemsize)
        odd = np.array([xxh3_64_intdigest(b"", seed) | 1 for seed in seeds], np.uint64)
        self._factors = odd.astype(word)
        self._tops = slice(None) if tokens_per_block % 2 else slice(1, None, 2)

    def of(self, tokens: bytes, media: tuple[Media, ...]) -> bytes:
        """The prints of the full blocks."""
        count, factors = len(tokens) // self._block_bytes, self._factors
        blocks = np.ndarray((count, len(factors)), factors.dtype, tokens)
        prints = np.vecdot(blocks, factors).view("<u4")[self._tops]
        for item in media:
            if (index := item.start * TOKEN_BYTES // self._block_bytes) < count:
                prints[index] ^= xxh3_64_intdigest(repr(item).encode()) >> 32
        packed: bytes = prints.tobytes()
        return packed
