"""The keys of what scripts read: each command's `--json`, and the Prometheus metrics."""

import io
import json
import shutil
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path

from kvstate import CacheConfig, KVCacheManager
from kvstate.cli.main import main
from kvstate.metrics import CacheCollector
from kvstate.router import RouterPublisher

FIXTURES = Path(__file__).parents[1] / "fixtures"
COMMANDS = [
    *(f"{name} log" for name in ("verify", "summary", "events", "audit", "report")),
    *("verify gap", "verify torn", "verify damaged"),
    *("why log last", "why log --tokens 1,2,3", "request log last", "block log 3"),
    *("holders log --at 300", "tree log --at 300", "diff log 150 300"),
    "audit leak --capacity 1",
    "simulate trace --pool-tokens 4096",
    "simulate trace --pool-tokens 2048,4096 --host-tokens 2048",
    "simulate trace --pool-tokens 4096 --timed",
    "record ENDPOINT --batches 1 -o capture",
    "demo --model tiny",
]


def keys_of(command, folder):
    """Paths such as `streams[].gaps`. An event's keys begin with its kind."""
    _write_inputs(folder)
    out = io.StringIO()
    with KVCacheManager(CacheConfig(num_blocks=4)) as cache:
        if "ENDPOINT" in command:
            publisher = RouterPublisher(cache, "tcp://127.0.0.1:*", resync_on_join=True)
            command = command.replace("ENDPOINT", publisher.endpoint)
        with chdir(folder), redirect_stdout(out), suppress(SystemExit):
            main([*command.split(), "--json"])
    results = list(map(json.loads, out.getvalue().splitlines()))
    is_event = command.startswith("events")
    return sorted({key for r in results for key in _paths(r, r["kind"] if is_event else "")})


def metric_names():
    with KVCacheManager(CacheConfig(num_blocks=4, host_blocks=4)) as cache:
        samples = [s for family in CacheCollector(cache).collect() for s in family.samples]
    return sorted({f"{s.name}{sorted(s.labels.items())}" for s in samples})


def _paths(value, above):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield (path := f"{above}.{key}".removeprefix("."))
            yield from _paths(inner, path)
    elif isinstance(value, list):
        for inner in value:
            yield from _paths(inner, f"{above}[]")


def _write_inputs(folder):
    data = (FIXTURES / "0.1.0" / "plain.kvlog").read_bytes()
    for name, contents in {"log": data, "torn": data[:-40], "damaged": data + b"?"}.items():
        (folder / name).write_bytes(contents)
    shutil.copy(FIXTURES / "format-1.kvlog", folder / "gap")
    trace = [
        {"timestamp": n, "input_length": 600, "output_length": 2, "hash_ids": [0, n]}
        for n in range(1, 4)
    ]
    blocks = [{"type": "stored_block", "block_hash": n, "tokens": []} for n in range(3)]
    leak = [
        {"event_id": 0, "data": {"type": "created", "num_blocks_per_cache_level": [1]}},
        {"event_id": 1, "data": {"type": "stored", "parent_hash": None, "blocks": blocks}},
    ]
    for name, records in {"trace": trace, "leak": leak}.items():
        (folder / name).write_text("".join(f"{json.dumps(record)}\n" for record in records))
