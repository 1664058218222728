"""What the log costs, and how fast it is read: `python -m tests.benchmarks.log_cost TRACE`.

Two caches, one with a log, take turns at the same stretches of the trace, so that both see the same
load on the machine. The times are CPU times.
"""

import argparse
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

from kvstate import CacheConfig, KVCacheManager, LogConfig, replay
from kvstate.log import LogReader, verify_log
from tests.benchmarks.workloads import trace_prompts
from tests.unit.log.support import serve

CONFIG = CacheConfig(num_blocks=3_000_000 // 16, partial_reuse=False, verify=False)
STRETCH = 250


def measure_writing(requests, log):
    seconds, num_requests = np.zeros((2, 2)), 0  # without and with; serving thread and process
    with KVCacheManager(CONFIG) as bare, KVCacheManager(CONFIG, log=log) as logged:
        turns = [(0, bare), (1, logged)]
        while prompts := list(islice(requests, STRETCH)):
            for row, cache in turns:
                process, thread = time.process_time(), time.thread_time()
                for prompt in prompts:
                    serve(cache, prompt)
                thread = time.thread_time() - thread
                cache.flush()
                seconds[row] += thread, time.process_time() - process
            turns.reverse()
            num_requests += len(prompts)
    for name, (without, with_log) in zip(["serving thread", "process"], seconds.T / num_requests):
        print(f"{name}: {without * 1e6:.0f} -> {with_log * 1e6:.0f} us a request", end=" ")
        print(f"({with_log / without - 1:+.0%})")
    print(f"{log.path.stat().st_size / num_requests / 1000:.1f} kB a request")


def cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def measure_reading(path, verify):
    reader = LogReader(path)
    print(f"{reader.last_event + 1} events, {len(reader.checkpoints)} checkpoints")
    farthest = [number - 1 for number in reader.checkpoints] + [reader.last_event]
    slowest = max(cpu_seconds(lambda n=n: replay(path, until=n).snapshot()) for n in farthest)
    print(f"open: {cpu_seconds(lambda: LogReader(path)):.3f} s; slowest replay: {slowest:.2f} s")
    print(f"read every event: {cpu_seconds(lambda: sum(1 for _ in reader.events())):.1f} s")
    if verify:
        print(f"verify: {cpu_seconds(lambda: print(verify_log(path))):.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int, help="use only the first so many")
    parser.add_argument("--redact", action="store_true")
    parser.add_argument("--verify", action="store_true", help="also time the reference model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = LogConfig(Path(folder, "run.kvlog"), redact=options.redact)
        measure_writing(islice(trace_prompts(options.trace), options.requests), log)
        measure_reading(log.path, options.verify)


if __name__ == "__main__":
    main()
