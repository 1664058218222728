"""The block hashes that routers are told. `docs/reference/router-format.md` defines them.

A block's hash is its parent's plus a term that depends on the block's tokens, media and depth. A
run of blocks therefore costs one matrix product and one running sum, and the hash of a parent whose
block is gone can be had from its child by subtraction. Each term is mixed together with its depth,
so repeating or reordering blocks changes the sum. The hash is not cryptographic, and no lookup in
the cache relies on it.
"""

from collections.abc import Sequence
from operator import mul
from struct import Struct
from typing import Final, TypeAlias

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope

Hashes: TypeAlias = list[int] | NDArray[np.uint64]  # a list while that is the cheaper of the two

TOKEN_TYPE: Final = np.dtype("<u4")
_FEW_BLOCKS: Final = 3  # up to here, Python's integers beat numpy's cost per call
_FEW_TOKENS: Final = 256
_MASK: Final = (1 << 64) - 1
_TOP_BIT: Final = 1 << 63  # always set: a hash is never 0 and always takes eight bytes on the wire
_GOLDEN: Final = 0x9E3779B97F4A7C15
_FIRST_FACTOR: Final = 0xBF58476D1CE4E5B9
_SECOND_FACTOR: Final = 0x94D049BB133111EB
# numpy takes as long to convert a Python integer as to apply it to a whole run.
_SHIFTS: Final = [np.array(bits, np.uint64) for bits in (30, 27, 31)]
_FACTORS: Final = [np.array(factor, np.uint64) for factor in (_FIRST_FACTOR, _SECOND_FACTOR)]
_TOP_BIT_ARRAY: Final = np.array(_TOP_BIT, np.uint64)


def scope_hash(scope: ReuseScope) -> int:
    """What a first block has in place of a parent's hash."""
    return xxh3_64_intdigest(msgpack.encode((scope.lora, scope.salt))) | _TOP_BIT


class BlockHasher:
    def __init__(self, tokens_per_block: int) -> None:
        self._size = tokens_per_block
        self._block_bytes = tokens_per_block * TOKEN_BYTES
        self._unpack = Struct(f"<{tokens_per_block}I").unpack_from
        self._few = min(_FEW_BLOCKS, _FEW_TOKENS // tokens_per_block)
        self._weights = mix_all(_golden_steps(tokens_per_block)) | 1
        self._weight_list: list[int] = self._weights.tolist()
        self._by_depth = _golden_steps(0)

    def chain(self, parent: int, start: int, tokens: bytes, media: Sequence[Media]) -> Hashes:
        """The hashes of the full blocks in `tokens`. All of `media` starts in the first of them."""
        count = len(tokens) // self._block_bytes
        if count <= self._few:
            hashes = []
            for index in range(count):
                term = self._term(start + index, tokens, index, () if index else media)
                parent = (parent + term) & _MASK | _TOP_BIT
                hashes.append(parent)
            return hashes
        rows = np.ndarray((count, self._size), TOKEN_TYPE, tokens).astype(np.uint64)
        sums: NDArray[np.uint64] = np.vecdot(rows, self._weights)
        if start + count > len(self._by_depth):
            self._by_depth = _golden_steps(2 * (start + count))
        sums += self._by_depth[start : start + count]
        if media:
            sums[:1] += _media_hash(media)
        terms = mix_all(sums)
        terms[0] = (terms.item(0) + parent) & _MASK
        np.add.accumulate(terms, out=terms)
        terms |= _TOP_BIT_ARRAY
        return terms

    def parent_of(self, child: int, start: int, tokens: bytes, media: Sequence[Media]) -> int:
        """The hash before `child`, which is that of the first block in `tokens`."""
        return (child - self._term(start, tokens, 0, media)) & _MASK | _TOP_BIT

    def _term(self, depth: int, tokens: bytes, index: int, media: Sequence[Media]) -> int:
        block = self._unpack(tokens, index * self._block_bytes)
        value: int = sum(map(mul, block, self._weight_list), (depth + 1) * _GOLDEN)
        if media:
            value += _media_hash(media)
        value &= _MASK
        value = (value ^ value >> 30) * _FIRST_FACTOR & _MASK
        value = (value ^ value >> 27) * _SECOND_FACTOR & _MASK
        return value ^ value >> 31


def _media_hash(media: Sequence[Media]) -> int:
    return xxh3_64_intdigest(msgpack.encode([(m.start, m.end, m.digest) for m in media]))


def _golden_steps(count: int) -> NDArray[np.uint64]:
    return np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_GOLDEN)


def mix_all(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser, in place."""
    values ^= values >> _SHIFTS[0]
    values *= _FACTORS[0]
    values ^= values >> _SHIFTS[1]
    values *= _FACTORS[1]
    values ^= values >> _SHIFTS[2]
    return values
