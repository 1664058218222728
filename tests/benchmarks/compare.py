"""kvstate against vLLM and SGLang, side by side: `make bench-peers`.

Each measurement runs in a forked child, on a clean heap. The sides take turns, and each keeps its
best round.
"""

import logging
import multiprocessing
import os
import warnings
from importlib import import_module
from time import process_time

import numpy as np

from kvstate.cli.output import print_table
from tests.benchmarks import workloads

ROUNDS = 3
RUST, RADIX = ("sglang_peer", {"tree": "rust"}), ("sglang_peer", {"tree": "radix"})
# Label, workload, router events, our options, and the peers, of which the fastest counts.
ROWS = [
    ("prefill", "prefill", False, {}, [RUST, RADIX]),
    ("prefill, events", "prefill", True, {}, [RUST]),
    ("decode step", "decode", False, {}, [RUST]),
    ("hot prefix", "hot prefix", False, {}, [RUST, RADIX]),
    ("prefill, events, verified", "prefill", True, {"verify": True}, [("vllm_peer", {})]),
]


def engine_class(name):
    return import_module(f"tests.benchmarks.engines.{name}").Engine


def measure(name, options, workload, events):
    engine = engine_class(name)(workloads.POOL_TOKENS, events=events, **options)
    workloads.settle()
    times = []
    for unit in workloads.WORKLOADS[workload](engine):
        start = process_time()
        unit()
        times.append(process_time() - start)
    return np.array(times) * 1e6


def in_child(*arguments):
    with multiprocessing.get_context("fork").Pool(1) as child:
        return child.apply(measure, arguments)


def compare(label, workload, events, options, peers):
    sides = [("ours", options), *peers]
    for name, settings in sides:  # load lazy imports before any child is timed
        workloads.fill(engine_class(name)(1 << 14, events=events, **settings), 1 << 14)
    rounds = [[in_child(*side, workload, events) for side in sides] for _ in range(ROUNDS)]
    ours = min((times[0] for times in rounds), key=np.mean)
    theirs = min((each for times in rounds for each in times[1:]), key=np.mean)
    figures = [f"{x.mean():.0f} ({np.percentile(x, 99):.0f})" for x in (ours, theirs)]
    peer = peers[0][0].removesuffix("_peer")
    return [label, figures[0], peer, figures[1], f"{theirs.mean() / ours.mean():.1f}x"]


if __name__ == "__main__":
    os.environ.update(
        VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1"
    )
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("Timing both peers and kvstate; this takes a few minutes.", flush=True)
    columns = ["work", "kvstate µs (p99)", "peer", "peer µs (p99)", "speed-up"]
    print_table(columns, [compare(*row) for row in ROWS])
