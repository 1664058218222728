"""What a pool without a limit would reuse."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvstate.config import CacheConfig
from kvstate.simulate.request import Request

# By first token: a run of tokens, and what follows it.
_Branches: TypeAlias = dict[int, tuple[NDArray[np.int32], "_Branches"]]


class Ceiling:
    """Needs about 100 bytes for each distinct piece, or 4 for each distinct real token."""

    def __init__(self, config: CacheConfig) -> None:
        self._unit = 1 if config.partial_reuse else config.tokens_per_block
        self._longest: dict[int, int] = {}  # by the hash of a piece and all before it
        self._root: _Branches = {}
        self._prompt_tokens = 0
        self._reused_tokens = 0

    @property
    def hit_rate(self) -> float:
        return self._reused_tokens / max(1, self._prompt_tokens)

    def submit(self, request: Request) -> None:
        tokens, total = request.tokens, request.input_length
        known = self._add_pieces(request) if tokens is None else self._add_tokens(tokens)
        self._prompt_tokens += total
        self._reused_tokens += min(known, total - 1) // self._unit * self._unit

    def _add_pieces(self, request: Request) -> int:
        longest, prefix, known = self._longest, 0, 0
        for key, length in zip(request.keys, request.lengths, strict=True):
            prefix = hash((prefix, key))
            seen = longest.get(prefix, 0)
            known += min(seen, length)
            if seen < length:
                longest[prefix] = length
        return known

    def _add_tokens(self, tokens: NDArray[np.int32]) -> int:
        branches, known = self._root, 0
        while known < len(tokens):
            rest, first = tokens[known:], int(tokens[known])
            if first not in branches:
                branches[first] = rest.copy(), {}
                break
            run, below = branches[first]
            differs = run[: len(rest)] != rest[: len(run)]
            count = int(differs.argmax()) or len(differs)
            if count < len(differs):
                below = {int(run[count]): (run[count:], below)}
                branches[first] = run[:count], below
            branches, known = below, known + count
        return known
