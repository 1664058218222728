"""The slowest call on the serving thread, over the median request: `make bench-stalls`.

A request admits, commits and releases a prompt that shares nothing, so the tree is as wide as it
can be. The first stage has no sink, and shows what the manager and the machine do by themselves.
The others share one cache with a log. Exits with 1 if a call's CPU time passes the target.
"""

import argparse
import gc
import sys
import tempfile
import time
from array import array
from pathlib import Path

import numpy as np

from kvstate import CacheConfig, KVCacheManager, LogConfig
from kvstate.log import LogReader
from kvstate.router import RouterFeed, RouterPublisher
from tests.unit.log.support import serve

TARGET = 100
PROMPT_TOKENS = 1024
ENDPOINT = "tcp://127.0.0.1:*"


class Stopwatch:
    """Notes each call's thread CPU time and wall time, and whether a collection met it."""

    def __init__(self, pause):
        self.pause, self.collector_moves = pause, 0
        self.requests, self.others = array("d"), array("d")
        self.random = np.random.default_rng(0)

    def on_collection(self, *_):
        self.collector_moves += 1

    def call(self, function, *arguments, **options):
        moves, wall, cpu = self.collector_moves, time.perf_counter(), time.thread_time()
        result = function(*arguments, **options)
        cpu, wall = time.thread_time() - cpu, time.perf_counter() - wall
        times = self.requests if function is serve else self.others
        times.extend((cpu, wall, moves != self.collector_moves))
        return result

    def serve(self, cache, count=1):
        for _ in range(count):
            self.call(serve, cache, self.random.integers(0, 1 << 30, PROMPT_TOKENS, np.int32))
            if self.pause:
                time.sleep(self.pause)

    def report(self, stage):
        """Print a row, and return whether it meets the target."""
        median = np.median(np.reshape(self.requests, (-1, 3))[:, :2], axis=0)
        calls = np.reshape(self.requests + self.others, (-1, 3))
        cells = [
            f"{worst * 1e3:.1f} ms ({worst / usual:.0f}x)"
            for some in (calls, calls[calls[:, 2] == 0])
            for worst, usual in zip(some.max(axis=0), median)
        ]
        print(f"| {stage} | {median[0] * 1e6:.0f} us |", " | ".join(cells), "|", flush=True)
        self.requests, self.others = array("d"), array("d")
        return calls[:, 0].max() <= TARGET * median[0]


def stages(watch, config, log):
    """Yields the name of each stage once it is over."""
    filling = config.num_blocks * config.tokens_per_block // PROMPT_TOKENS
    with KVCacheManager(config) as cache:
        watch.serve(cache, filling * 3 // 2)
        yield "No log and no publisher"
    with KVCacheManager(config, log=log) as cache:
        with RouterPublisher(cache, ENDPOINT, resync_seconds=10) as publisher:
            watch.serve(cache, filling * 3)
            cache.flush()
            checkpoints, stats = len(LogReader(log.path).checkpoints), publisher.stats()
            yield f"Log and publisher ({checkpoints} checkpoints, {stats.resyncs} resyncs)"
        with watch.call(RouterPublisher, cache, ENDPOINT, max_backlog_bytes=4 << 20) as publisher:
            watch.serve(cache, filling // 4)
            yield f"A late publisher ({publisher.stats().overflows} overflows)"
        feed = watch.call(RouterFeed, cache)
        for stage in ("A late feed", "A feed that overflowed"):
            drains = 0
            while watch.call(feed.drain) and watch.call(feed.drain):
                watch.serve(cache)
                drains += 2
            watch.serve(cache, filling * 5 // 4)  # undrained, so that it overflows
            yield f"{stage} ({drains} drains)"
        feed.close()
        assert cache.stats().log_lost_events == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=2_000_000)
    parser.add_argument("--pause-ms", type=float, default=0.2, help="between two requests")
    parser.add_argument("--only", choices=["default", "unchecked"])
    parser.add_argument("--redact", action="store_true")
    options = parser.parse_args()
    watch, met = Stopwatch(options.pause_ms / 1000), []
    gc.freeze()  # as engines do once they have started
    gc.callbacks.append(watch.on_collection)
    for name in [options.only] if options.only else ["default", "unchecked"]:
        print(f"\n| {name} | Median | CPU | Wall | CPU, no collection | Wall, no collection |")
        print("| --- " * 6 + "|")
        config = CacheConfig(num_blocks=options.blocks, verify=name == "default")
        with tempfile.TemporaryDirectory() as folder:
            log = LogConfig(Path(folder, "run.kvlog"), redact=options.redact)
            met += map(watch.report, stages(watch, config, log))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
