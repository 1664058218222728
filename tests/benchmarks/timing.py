"""One round of pytest-benchmark is one unit of work, and the time between units is not counted.

Where two set-ups are compared their units take turns, so that noise hits both alike.
"""

import gc
from itertools import chain

import numpy as np
import pytest

from tests.benchmarks import workloads as w


def microseconds(benchmark, units, count):
    """The time of each of the next `count` units."""
    if benchmark.disabled:
        pytest.skip("needs --benchmark-enable")
    w.settle()  # with the engines that were filled beforehand
    benchmark.pedantic(lambda unit: unit(), setup=lambda: ((next(units),), {}), rounds=count)
    gc.unfreeze()
    return np.array(benchmark.stats.stats.data) * 1e6


def report(benchmark, **figures):
    benchmark.extra_info.update(figures)
    print(f"\n{benchmark.name}:", *(f"{name}={value:.2f}" for name, value in figures.items()))


def in_turns(benchmark, base, other, count, *, average=np.mean, scale=1):
    """`scale` is how many times as much work a unit of `other` has."""
    times = microseconds(benchmark, chain.from_iterable(zip(base, other)), 2 * count)
    base_us, other_us = average(times.reshape(-1, 2), axis=0)
    report(benchmark, base_us=base_us, other_us=other_us, ratio=other_us / base_us / scale)
