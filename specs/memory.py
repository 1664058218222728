"""Measuring the memory of long runs."""

import ctypes
import gc
from collections.abc import Sequence
from statistics import median

import psutil  # type: ignore[import-untyped]

TOLERANCE = 0.03


def resident_megabytes() -> float:
    """Without freed memory that glibc keeps, which varies by tens of megabytes."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return float(psutil.Process().memory_info().rss) / 1e6


def is_flat(samples: Sequence[float]) -> bool:
    """Whether the last third is no higher than the middle one. The first is for warming up."""
    third = len(samples) // 3
    if not third:
        return True
    return median(samples[-third:]) <= median(samples[-2 * third : -third]) * (1 + TOLERANCE)
