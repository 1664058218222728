"""Arrays with a row for each block, whose memory is taken a small page at a time."""

from math import prod
from mmap import MAP_PRIVATE, mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE_BYTES = 2 << 20


def zeros(shape: tuple[int, ...], kind: DTypeLike) -> NDArray[Any]:
    """`np.zeros` asks for huge pages, and touching a new one can stall a call for 10 ms or more."""
    if (num_bytes := prod(shape) * np.dtype(kind).itemsize) < _HUGE_PAGE_BYTES:
        return np.zeros(shape, kind)
    return np.ndarray(shape, kind, mmap(-1, num_bytes, MAP_PRIVATE))
