"""Records a release: its surface, and files that it wrote. Run it once, and never edit the results.

    git worktree add ../release TAG
    TESTS=$PWD/tests; cd ../release
    PYTHONPATH=.:$TESTS python -m compat.record $TESTS/fixtures/VERSION

Expected values come from the live cache. Only those of a redacted log, whose keys are never kept,
come from that release's reader.
"""

import gzip
import json
import random
import re
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import kvstate
from kvstate import (
    AttentionGroup,
    CacheConfig,
    InvalidArgument,
    KVCacheManager,
    LogConfig,
    Media,
    OutOfBlocks,
    PinBudgetExceeded,
    PriorityRange,
    Retention,
    ReuseScope,
    replay,
)
from kvstate.log import LogReader, verify_log
from kvstate.model import EVENT_TYPES
from kvstate.model.schema import to_json
from kvstate.transfer import Export, save_prefixes

from . import outputs, stored, surface

CONFIG = CacheConfig(
    num_blocks=14,
    host_blocks=6,
    tokens_per_block=2,
    groups=[AttentionGroup(), AttentionGroup(window=3, num_blocks=12)],
)
LOGS = {
    "plain.kvlog": {"checkpoint_events": 150},
    "redacted.kvlog": {"checkpoint_events": 150, "redact": True},
    "capped": {"max_bytes": 16 << 10},
}


def serve(cache):
    """Every command that makes events, on a pool so small that it evicts and offloads."""
    rng, running = random.Random(38), []
    scopes = [ReuseScope(), ReuseScope(), ReuseScope(salt="sält"), ReuseScope("lora", "salt")]
    retention = Retention(ranges=[PriorityRange(start=0, end=4, priority=80, duration=3)])
    for dummy in cache.add_dummy_sequences([3]):
        cache.release(dummy)
    for step in range(150):
        action = rng.choice(["admit", "commit", "release", "append"] * 3 + ["fork", "drop", "pin"])
        tokens = rng.choices([7, 2**31 - 1], [4, 1], k=rng.randint(3, 8))
        sequence = rng.choice(running) if running else None
        with suppress(OutOfBlocks, PinBudgetExceeded, InvalidArgument):
            if action == "admit" or sequence is None:
                media = [Media(2, 3, b"\xffimage")] * (step % 7 == 0)
                options = {"media": media, "retention": retention if step % 3 == 0 else None}
                running.append(cache.admit(tokens, rng.choice(scopes), **options))
            elif action == "append":
                cache.append([sequence], tokens[:1])
            elif action == "fork":
                running.append(cache.fork(sequence))
                cache.release_hold(cache.hold(sequence))
            elif action == "drop":
                cache.release_subtree(tokens[:2])
            elif action == "pin":
                cache.pin(tokens, duration=2)
            else:
                cache.commit(sequence)
                if action == "release":
                    cache.release(running.pop(running.index(sequence)))
    for sequence in running:
        cache.release(sequence)
    cache.admit([7, 7, 7, 1], request_id="last")


def write_log(path, options):
    events, snapshots, ticks = [], [], count()
    log = LogConfig(path, **options)
    with KVCacheManager(CONFIG, log=log, clock=lambda: next(ticks) / 4) as cache:
        cache.subscribe(events.extend)
        cache.subscribe(lambda _: snapshots.append(cache.snapshot()))
        serve(cache)
    assert {type(event) for event in events} == set(EVENT_TYPES[1:])
    reader = LogReader(path)
    snapshots = [s for s in snapshots[::12] if s.last_event >= reader.first_event]
    if log.redact:
        events = list(reader.events(1))
        snapshots = [replay(reader, s.last_event).snapshot() for s in snapshots]
    result = verify_log(reader)
    return {
        "num_events": result.events,
        "checkpoints": reader.checkpoints,
        "gaps": [[gap.first_event, gap.last_event] for gap in result.gaps],
        "config": CONFIG.model_dump(mode="json"),
        "events": [to_json(event) for event in events if event.number >= reader.first_event],
        "snapshots": list(map(to_json, snapshots)),
    }


def write_kv(folder):
    with stored.cache_with_pool() as cache:
        sequence = cache.admit(stored.PROMPT, stored.SCOPE, media=stored.MEDIA)
        for layer in range(2):
            kv = stored.kv_of(layer, len(stored.PROMPT))
            cache.pool.write(layer, sequence.slots(group=layer), *kv)
        cache.commit(sequence)
        cache.append([sequence], [99])
        with Export(cache, sequence, model=stored.MODEL) as export:
            (folder / "export.safetensors").write_bytes(export.read())
        save_prefixes(cache, folder / "prefixes.safetensors", model=stored.MODEL)


def write_lines(path, facts):
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in facts.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    expected = {name: write_log(folder / name, options) for name, options in LOGS.items()}
    (folder / "logs.json.gz").write_bytes(gzip.compress(json.dumps(expected).encode(), mtime=0))
    write_kv(folder)
    pages = Path(kvstate.__file__).parents[1].glob("docs/**/*.md")
    code = re.findall(r"`[^`\n]+`|\.\w+", " ".join(page.read_text() for page in pages))
    documented = set(re.findall(r"\w+", " ".join(code)))
    facts = surface.describe(documented=documented) | surface.describe_commands()
    write_lines(folder / "surface.json", facts)
    keys = {"metrics": outputs.metric_names()}
    for command in outputs.COMMANDS:
        with TemporaryDirectory() as scratch:
            keys[command] = outputs.keys_of(command, Path(scratch))
    write_lines(folder / "keys.json", keys)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
