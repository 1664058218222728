"""Cutting an arena into chunks, each of which can be filled by the blocks of any one group."""

from collections.abc import Sequence
from math import gcd, lcm

_ALIGNMENT = 256  # bytes; kernels load no wider
_MOST_PADDING = 0.005  # as a share of a chunk
_MOST_LARGE_BLOCKS = 32  # in a chunk


def cut(block_bytes: Sequence[int]) -> tuple[int, list[int]]:
    """The bytes of a chunk, and how many blocks of each group it holds.

    Small chunks change hands cheaply, so this is the smallest that needs next to no padding. Each
    count divides the bytes, so that a group can view the whole arena with one stride.
    """
    unit, tried = gcd(_ALIGNMENT, *block_bytes), []
    for count in range(1, _MOST_LARGE_BLOCKS + 1):
        counts = [round(count * max(block_bytes) / size) for size in block_bytes]
        filled = [each * size for each, size in zip(counts, block_bytes)]
        step = unit * lcm(*counts)
        chunk_bytes = -(-max(filled) // step) * step
        padding = 1 - min(filled) / chunk_bytes
        if padding <= _MOST_PADDING:
            return chunk_bytes, counts
        tried.append((padding, chunk_bytes, counts))
    return min(tried)[1:]
