"""Measuring the memory of long runs."""

import gc

import psutil  # type: ignore[import-untyped]


def resident_megabytes() -> float:
    gc.collect()
    return float(psutil.Process().memory_info().rss) / 1e6
