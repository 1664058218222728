"""kvstate against SGLang and vLLM, as Markdown: `make bench-peers`.

Each measurement is made in a forked child, on a clean heap. Within a run the sides of a row follow
one another, and a speed-up is the ratio of two times from the same run.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from time import process_time
from typing import NamedTuple

import numpy as np
import psutil

from tests.benchmarks import workloads as w

MEMORY_BLOCKS = 1_000_000


class Side(NamedTuple):
    name: str
    module: str
    options: tuple = ()

    def engine(self, pool_tokens, flags=()):
        kind = import_module(f"tests.benchmarks.engines.{self.module}").Engine
        return kind(pool_tokens, **dict(self.options), **dict.fromkeys(flags, True))


DEFAULT = Side("kvstate, default", "ours", (("verify", True), ("partial_reuse", True)))
UNCHECKED = Side("kvstate, `verify=False`", "ours", (("verify", False), ("partial_reuse", True)))
RUST = Side("SGLang, Rust tree", "sglang_peer", (("tree", "rust"),))
RADIX = Side("SGLang, Python tree", "sglang_peer", (("tree", "radix"),))
VLLM = Side("vLLM", "vllm_peer")


class Row(NamedTuple):
    label: str
    workload: str
    peers: tuple[Side, ...]  # the fastest counts
    flags: tuple[str, ...] = ()  # for every side
    our_flags: tuple[str, ...] = ()

    def job(self, side):
        return side, self.workload, self.flags + (() if side in self.peers else self.our_flags)


ROWS = [
    Row("Prefill", "prefill", (RUST, RADIX)),
    Row("Prefill, prompts as Python lists", "prefill", (RUST, RADIX), our_flags=("lists",)),
    Row("Prefill with router events", "prefill", (RUST,), ("events",)),
    Row("Decode, 256 sequences", "decode", (RUST, RADIX)),
    Row("Decode with `BatchTables`", "decode", (RUST, RADIX), our_flags=("tables",)),
    Row("Hot prefix", "hot prefix", (RUST, RADIX)),
    Row("Prefill with router events, against vLLM", "prefill", (VLLM,), ("events",)),
]

COVERAGE = [  # whose time, what it covers, and what it leaves out
    (
        "kvstate, a request",
        "`admit`, reading the block table, `commit` and `release`; hashing and encoding any router "
        "events",
        "Making the prompt's int32 array or list",
    ),
    (
        "SGLang, a request",
        "Making its `Req`, matching, taking whole pages, writing its slot table, caching and "
        "freeing; hashing and encoding any router events",
        "Making the prompt's `array`, even where kvstate is given lists; its slot kernels, which "
        "need a GPU",
    ),
    (
        "vLLM, a request",
        "Matching, allocating, reading the block table, freeing and encoding router events",
        "Making its `Request` and hashing the prompt, which it does off the scheduler's thread",
    ),
    (
        "kvstate, a decode step",
        "`append` and `commit_all`, which caches each block as it fills; a share of the release",
        "The kernels' tables, except in the row with `BatchTables`",
    ),
    (
        "SGLang, a decode step",
        "Adding the tokens, allocating and writing its slot table, in torch on the CPU; a share of "
        "the final caching and release",
        "Caching blocks while the request runs, which it does not do",
    ),
]


def in_child(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function, *arguments).result()


def warm_up(side, flags=()):
    """Load lazy imports here, so that no child is measured with them."""
    w.fill(side.engine(1 << 14, flags), 1 << 14)


def microseconds(side, workload, flags, num_units):
    """The mean and the 99th percentile."""
    engine = side.engine(w.POOL_TOKENS, flags)
    w.settle()
    times = []
    for unit in islice(w.WORKLOADS[workload](engine), num_units):
        start = process_time()
        unit()
        times.append(process_time() - start)
    return np.mean(times) * 1e6, np.percentile(times, 99) * 1e6


def resident_bytes(side, num_blocks):
    """What the process grows by for each block, from before the constructor to a full pool."""
    w.settle()
    before = psutil.Process().memory_info().rss
    engine = w.fill(side.engine(num_blocks * w.BLOCK), num_blocks * w.BLOCK)
    gc.collect()
    grown = psutil.Process().memory_info().rss - before
    del engine
    return grown / num_blocks


def memory_table(num_blocks):
    rows = []
    for side in (DEFAULT, UNCHECKED, VLLM):  # ours first, while the heap has no gaps to fill
        warm_up(side)
        rows.append([side.name, f"{in_child(resident_bytes, side, num_blocks):.0f}"])
    return markdown(["Cache", f"Resident bytes for each of {num_blocks:,} cached blocks"], rows)


def speed_table(num_runs, num_units):
    times = {row.job(side): [] for row in ROWS for side in (DEFAULT, *row.peers, UNCHECKED)}
    for side, _, flags in times:
        warm_up(side, flags)
    for run in range(num_runs):
        print(f"Run {run + 1} of {num_runs}", file=sys.stderr)
        for job, results in times.items():
            results.append(in_child(microseconds, *job, num_units))
    columns = ["Work", "Default", "Speed-up", "`verify=False`", "Speed-up", "Peer", "Its time"]
    return markdown(columns, [speed_row(row, times) for row in ROWS])


def speed_row(row, times):
    def means(side):
        return np.array(times[row.job(side)])[:, 0]

    def time_of(side):
        return "{:,.0f} ({:,.0f})".format(*np.median(times[row.job(side)], axis=0))

    peer, cells = min(row.peers, key=lambda side: np.median(means(side))), [row.label]
    for side in (DEFAULT, UNCHECKED):
        low, median, high = np.percentile(means(peer) / means(side), [0, 50, 100])
        cells += [time_of(side), f"**{median:.2f}×** ({low:.2f}–{high:.2f})"]  # noqa: RUF001
    return [*cells, peer.name, time_of(peer)]


def markdown(columns, rows):
    lines = columns, ["---"] * len(columns), *rows
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="at least 3")
    parser.add_argument("--short", action="store_true", help="only show that every side works")
    options = parser.parse_args()
    if options.runs < 3:
        parser.error("a median and a range need at least 3 runs")
    trace = os.environ.get("KVSTATE_TRACE")
    if trace and not Path(trace).is_file():
        parser.error(f"there is no trace at {trace}")
    os.environ.update(
        VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1"
    )
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("Measuring kvstate and both peers; this takes a few minutes.", file=sys.stderr)
    memory = memory_table(MEMORY_BLOCKS // (20 if options.short else 1))
    speed = speed_table(options.runs, 20 if options.short else None)
    method = (
        f"Against SGLang {version('sglang')} and vLLM {version('vllm')}, on "
        f"{Path(trace).name if trace else 'seeded chats'}. Times are mean microseconds of CPU, "
        "with the 99th percentile in brackets. A speed-up is the peer's time over kvstate's, so "
        f"below 1 kvstate is slower. Each figure is the median of {options.runs} runs, and a "
        "speed-up has their range in brackets."
    )
    if options.short:
        method += " **These runs were cut short, so do not quote them.**"
    coverage = markdown(["Side", "Its time covers", "It leaves out"], COVERAGE)
    print(method, speed, coverage, memory, sep="\n\n")


if __name__ == "__main__":
    main()
