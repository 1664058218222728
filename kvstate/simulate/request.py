"""A request of a workload. Most traces name only pieces of prompts, whose tokens are made up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

TOKENS_PER_ID = 512  # the size of a piece in Mooncake's traces
_TOKEN_MASK = np.uint32((1 << 31) - 1)


class Request(NamedTuple):
    """A prompt is a row of pieces. Equal keys after equal pieces mean equal tokens."""

    number: int  # from 1
    arrival: float  # in seconds
    keys: list[int]
    lengths: list[int]  # of the pieces, in tokens
    output_length: int
    boundaries: tuple[int, ...] = ()  # where messages end, in tokens
    tokens: NDArray[np.int32] | None = None  # real ones, in place of keys

    @classmethod
    def of(cls, tokens: Sequence[int], arrival: float, output_length: int) -> "Request":
        return cls(0, arrival, [], [len(tokens)], output_length, (), np.array(tokens, np.int32))

    @property
    def input_length(self) -> int:
        return sum(self.lengths)

    def apart(self, model: object, salt: object) -> "Request":
        """Two models or salts share no KV. Another first token keeps a whole prompt apart."""
        if self.tokens is not None and (model or salt):
            self.tokens[0] ^= key_of((model or None, salt or None)) & int(_TOKEN_MASK)
        return self

    def prompt(self) -> NDArray[np.int32]:
        return _tokens(self.keys, self.lengths) if self.tokens is None else self.tokens

    @property
    def output_token(self) -> int:
        """The output repeats this token of its own, since traces do not say who quotes it later."""
        return key_of(f"output {self.number}", private=True) & int(_TOKEN_MASK)


def key_of(name: object, *, private: bool = False) -> int:
    """A piece's 64-bit key. Private keys are apart from those of any name in a trace."""
    return xxh3_64_intdigest(str(name).encode(errors="surrogatepass"), seed=private)


def _tokens(keys: list[int], lengths: list[int]) -> NDArray[np.int32]:
    """Each piece counts up from one half of its key in steps of the other.

    Different keys thus agree in their first token once in 2^31 times, and in two once in 2^62.
    """
    halves, counts = np.array(keys, "<u8").view("<u4"), np.array(lengths)
    tokens = halves[1::2].repeat(counts)
    tokens *= np.arange(len(tokens), dtype=np.uint32)
    tokens += halves[::2].repeat(counts)
    tokens &= _TOKEN_MASK
    return tokens.view(np.int32)
