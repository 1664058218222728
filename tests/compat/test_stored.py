"""What 0.1.0 wrote opens whole. Never write these files again: `record.py` made them once."""

import gzip
import json

import pytest
import torch

from kvstate import CacheConfig, replay
from kvstate.log import LogReader, verify_log
from kvstate.log.format.versions import KINDS
from kvstate.model.schema import event_from_json, to_json
from kvstate.transfer import Prefix, import_sequence, load_prefixes
from tests.compat.outputs import FIXTURES
from tests.compat.stored import MEDIA, MODEL, PROMPT, SCOPE, cache_with_pool, kv_of

RELEASE = FIXTURES / "0.1.0"
LOGS = json.loads(gzip.decompress((RELEASE / "logs.json.gz").read_bytes()))


def assert_reads_as(value, released):
    """Equal, apart from fields that came later."""

    def cut(new, old):
        if isinstance(old, dict) and isinstance(new, dict):
            return {key: cut(new[key], old[key]) for key in old if key in new}
        if isinstance(old, list) and isinstance(new, list) and len(new) == len(old):
            return list(map(cut, new, old))
        return new

    assert cut(to_json(value), released) == released


@pytest.mark.parametrize("name", LOGS)
def test_a_log_opens_whole(name):
    reader, expected = LogReader(RELEASE / name), LOGS[name]
    assert (reader.header.format, reader.header.redacted) == (1, name == "redacted.kvlog")
    assert reader.header.config == expected["config"]
    assert reader.header.layout == CacheConfig(**expected["config"]).layout
    result = verify_log(reader)
    assert (result.ok, result.closed, result.events) == (True, True, expected["num_events"])
    assert reader.checkpoints == expected["checkpoints"]
    assert [[gap.first_event, gap.last_event] for gap in result.gaps] == expected["gaps"]
    for event, released in zip(reader.events(1), expected["events"], strict=True):
        assert_reads_as(event, released)
        assert_reads_as(event_from_json(released), released)
    for snapshot in expected["snapshots"]:
        assert_reads_as(replay(reader, snapshot["last_event"]).snapshot(), snapshot)


def test_a_log_with_a_gap_opens_whole():
    reader = LogReader(FIXTURES / "format-1.kvlog")
    expected = json.loads((FIXTURES / "format-1.kvlog.json").read_text())
    result = verify_log(reader)
    assert (result.ok, result.closed, result.events) == (True, True, expected["events"])
    assert [[gap.first_event, gap.last_event] for gap in result.gaps] == expected["gaps"]
    for event in expected["samples"]:
        assert_reads_as(next(reader.events(event["number"])), event)
    snapshot = expected["snapshot"]
    assert_reads_as(replay(reader, snapshot["last_event"]).snapshot(), snapshot)


def test_format_2_opens_whole():
    """Logs of `tests/story.py`, beside their events and checkpoints as JSON."""
    logs, kinds = (
        json.loads(gzip.decompress((FIXTURES / "format-2/logs.json.gz").read_bytes())),
        set(),
    )
    for name, expected in logs.items():
        reader = LogReader(FIXTURES / "format-2" / name)
        assert (reader.header.format, verify_log(reader).ok) == (2, True)
        for event, stored in zip(reader.events(), expected["events"], strict=True):
            assert_reads_as(event, stored)
            kinds.add(type(event))
        for number, stored in zip(reader.checkpoints, expected["checkpoints"], strict=True):
            assert_reads_as(replay(reader, number).snapshot(), stored)
    assert kinds == set(KINDS[:22])


def assert_has_the_prompts_kv(cache, sequence):
    for layer, first in ((0, 0), (1, 8)):  # the window no longer needs the tokens before the ninth
        found = cache.pool.gather(layer, sequence.block_table(layer), len(PROMPT))
        for part, expected in zip(found, kv_of(layer, len(PROMPT)), strict=True):
            assert torch.equal(part[first:], expected[first:])


def test_an_export_opens_whole():
    cache = cache_with_pool()
    sequence = import_sequence(cache, (RELEASE / "export.safetensors").read_bytes(), model=MODEL)
    assert (list(sequence.tokens), sequence.num_committed_tokens) == ([*PROMPT, 99], len(PROMPT))
    assert (sequence.scope, sequence.media) == (SCOPE, MEDIA)
    assert_has_the_prompts_kv(cache, sequence)


def test_saved_prefixes_open_whole():
    cache = cache_with_pool()
    loaded = load_prefixes(cache, RELEASE / "prefixes.safetensors", model=MODEL)
    assert loaded == [Prefix(PROMPT, SCOPE, MEDIA)]
    sequence = cache.admit([*PROMPT, 99], SCOPE, media=MEDIA)
    assert sequence.num_reused_tokens == len(PROMPT)
    assert_has_the_prompts_kv(cache, sequence)
