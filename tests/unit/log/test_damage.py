"""Logs that were cut, flipped, forged, or never were logs."""

import gzip
import json
import os
import random
import tracemalloc
from contextlib import suppress

import msgspec
import pytest
from msgspec.structs import replace

from kvstate import (
    CacheConfig,
    InvalidArgument,
    KVCacheManager,
    KVStateError,
    UnreadableInput,
    replay,
)
from kvstate.log import (
    LogConfig,
    LogDamaged,
    LogReader,
    decode_events,
    decode_snapshot,
    encode_events,
    verify_log,
)
from kvstate.log.format.records import FIRST_LINE, RecordKind
from kvstate.model import Reused
from tests.unit.log.support import PLAIN, RICH, join, record, serve_many, split

NONSENSE = [
    *(None, True, -1, 0, 1, 2, 3, 7, 17, 2**26, 2**31 - 1, 2**63 - 1, 2**64 - 1, 0.5, float("nan")),
    *("", "pin", "x" * 2000, b"", b"\1", b"\xff" * 4, b"\1\0\0\0" * 40, [], [0, 8], [[]], {}),
]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A log of every kind of record: its bytes, its records' heads and its events."""
    path = tmp_path_factory.mktemp("small") / "log"
    with KVCacheManager(PLAIN, log=LogConfig(path, checkpoint_events=9)) as cache:
        serve_many(cache, [1, 4])
    heads = [head for head, _ in split(path.read_bytes())]
    assert {head.kind for head in heads} == set(RecordKind)
    return path.read_bytes(), heads, list(LogReader(path).events())


def events_before(offset, heads):
    return sum(head.num_events for head in heads if head.end <= offset)


def test_cutting_at_every_byte(tmp_path, small):
    data, heads, events = small
    path = tmp_path / "log"
    path.write_bytes(data)
    for size in reversed(range(len(data))):
        os.truncate(path, size)
        if size < heads[0].end:
            with pytest.raises(UnreadableInput, match="has no events"):
                LogReader(path)
            continue
        reader, whole = LogReader(path), max(head.end for head in heads if head.end <= size)
        assert list(reader.events()) == events[: events_before(size, heads)]
        assert replay(reader).last_event == events_before(size, heads) - 1
        assert not reader.closed
        torn = reader.torn_tail
        assert (torn and (torn.offset, torn.num_bytes)) == (
            (whole, size - whole) if size > whole else None
        )


def test_flipping_a_bit_of_every_byte(tmp_path, small):
    data, heads, events = small
    path = tmp_path / "log"
    path.write_bytes(data)
    with path.open("r+b", buffering=0) as file:
        for offset, byte in enumerate(data):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << offset % 8]), offset)
            shown = []
            with pytest.raises(UnreadableInput) as caught:  # noqa: PT012
                for item in LogReader(path).read():
                    shown += item if isinstance(item, list) else []
            assert shown == events[: events_before(offset, heads)]
            if offset >= len(FIRST_LINE):
                start = max(head.offset for head in heads if head.offset <= offset)
                assert (caught.value.offset, caught.value.last_event) == (start, len(shown) - 1)
                assert f"offset {start}" in str(caught.value)
            os.pwrite(file.fileno(), bytes([byte]), offset)


def test_replay_stops_short_of_damage_and_resumes_at_a_checkpoint_after_it(tmp_path):
    path = tmp_path / "log"
    _, snapshots = record(LogConfig(path, checkpoint_events=100))
    data = bytearray(path.read_bytes())
    head = next(head for head, _ in split(bytes(data)) if head.num_events and head.next_event > 20)
    data[head.end - 1] ^= 1
    path.write_bytes(data)
    assert replay(path, until=head.next_event - 1).last_event == head.next_event - 1
    with pytest.raises(LogDamaged, match=f"offset {head.offset}"):
        replay(path, until=head.next_event)
    assert replay(path).snapshot() == snapshots[-1]


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data[:60] + b"?" + data[61:]])
def test_an_oldest_segment_without_a_header_spares_the_others(tmp_path, spoil):
    _, snapshots = record(LogConfig(tmp_path / "log", max_bytes=1 << 20, checkpoint_events=80))
    oldest, *others = sorted((tmp_path / "log").iterdir())
    oldest.write_bytes(spoil(oldest.read_bytes()))
    assert replay(tmp_path / "log").snapshot() == snapshots[-1]
    assert verify_log(tmp_path / "log").damage.path == oldest
    for path in others:
        path.write_bytes(b"")
    with pytest.raises(UnreadableInput, match=oldest.name):
        LogReader(tmp_path / "log")


def test_a_torn_tail_is_reported_by_replay(tmp_path, small, caplog):
    data, heads, events = small
    (tmp_path / "log").write_bytes(data[: heads[-1].offset] + bytes(5000))  # as after a power cut
    assert replay(tmp_path / "log").last_event == len(events) - 1
    assert "torn tail" in caplog.text
    with pytest.raises(InvalidArgument, match=f"torn tail at offset {heads[-1].offset}"):
        replay(tmp_path / "log", until=len(events))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.replace(FIRST_LINE, b"kvstate-log 99\n"), "format 99.*upgrade"),
        (lambda data: data.replace(b"\n", b"\r\n"), "line ends"),
        (gzip.compress, "gzip"),
        (lambda data: b'{"input_length": 3}\n', "not a kvstate log"),
        (lambda data: data + data, "after the end"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, small, change, message):
    (tmp_path / "log").write_bytes(change(small[0]))
    with pytest.raises(UnreadableInput, match=message):
        replay(tmp_path / "log")


def test_paths_that_are_no_files_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    causes = {"pipe": "regular", "missing": "not exist", ".": "no log segments", "loop": "cannot"}
    for name, cause in {**causes, "a\0b": "cannot"}.items():
        with pytest.raises(UnreadableInput, match=cause):
            LogReader(tmp_path / name)


def test_a_log_that_is_replaced_under_its_reader_is_noticed(tmp_path, small):
    (tmp_path / "log").write_bytes(small[0])
    reader = LogReader(tmp_path / "log")
    record(tmp_path / "other")
    (tmp_path / "log").write_bytes((tmp_path / "other").read_bytes())
    with pytest.raises(UnreadableInput, match="replaced"):
        reader.refresh()


def body(value):
    packed = value if isinstance(value, bytes) else msgspec.msgpack.encode(value)
    return len(packed).to_bytes(8, "little") + packed


def admitted(place):
    return [1, 0.0, None, 0, "request", 0, 0, {"lora": None, "salt": None}, place, [], 0, True]


@pytest.mark.parametrize(
    "payload",
    [
        b"\xff" * 9,
        body(b"\x93\xdd\xff\xff\xff\xff"),
        body(b"\x93\x91\x01\xc4\x01\x01\x91\x91\xdd\xff\xff\xff\xff"),
        body(b"\x93\x91\x01\xc4\x01\x01\x91\x91\xdf\xff\xff\xff\xff"),
        body(b"\x93\x91\x01\xc4\x01\x01" + b"\x91" * 100_000),
        body([[1], b"\x01", [admitted([0, 2**40])]]),
        body([[2000], b"\x01" * 2000, [admitted([0, 200_000])] * 2000]) + bytes(200_000),
        body([[1], b"\x01", [[[]] * 500_000]]),
        body([[1], b"\x01", [[*admitted(b"")[:9], [{}] * 500_000, 0, True]]]),
        body(b"\x93\x91\x01\xc4\x01\x01\xdd\x00\x30\x00\x00" + b"\x90" * 0x300000),
    ],
    ids=[
        *("length", "commands", "array", "map", "nesting", "reference", "repetition"),
        *("long row", "empty media", "too many events"),
    ],
)
def test_a_small_record_cannot_ask_for_much_memory(payload):
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableInput):
            decode_events(payload, PLAIN.layout)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_a_malformed_checkpoint_is_refused_before_it_is_unpacked():
    payload = msgspec.msgpack.encode(
        {"snapshot": {"runs": [{}] * 500_000}, "time": 0.0, "gap_cause": None}
    )
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableInput, match="runs"):
            decode_snapshot(payload)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_a_record_past_its_limit_is_not_read(tmp_path, small, monkeypatch):
    (head, header), (second, _), *_ = split(small[0])
    (tmp_path / "log").write_bytes(join([(head, header + b" " * (1 << 20))]))
    with pytest.raises(LogDamaged, match="the limit is 1,048,576"):
        LogReader(tmp_path / "log")
    (tmp_path / "log").write_bytes(join([(head, header), (second, bytes(5000))]))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 4, "SC_PAGE_SIZE": 4096}.get)
    assert "5,000 bytes; the limit is 4,096" in str(verify_log(tmp_path / "log").damage)


def test_a_pool_that_would_swamp_the_machine_is_refused(tmp_path, small):
    ((head, payload), *_) = split(small[0])
    header, most = json.loads(payload), 1 << 26
    config = CacheConfig(num_blocks=most, tokens_per_block=4, host_blocks=most, groups=[{}] * 64)
    header["layout"] = msgspec.to_builtins(config.layout)
    (tmp_path / "log").write_bytes(join([(head, json.dumps(header).encode())]))
    with pytest.raises(LogDamaged, match="not that of its config"):
        replay(tmp_path / "log")
    header["config"] = config.model_dump(mode="json")
    (tmp_path / "log").write_bytes(join([(head, json.dumps(header).encode())]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1 << 22, "SC_PAGE_SIZE": 4096}.get)
        for tool in (replay, verify_log):
            with pytest.raises(UnreadableInput, match="memory"):
                tool(tmp_path / "log")


def test_a_hit_far_beyond_its_prompt_is_refused(tmp_path, small):
    data, heads, events = small
    hit = next(event for event in events if isinstance(event, Reused))
    forged = [*events[: hit.number], replace(hit, start=2**31 - 1)]
    head = heads[1]._replace(num_events=len(forged))
    (tmp_path / "log").write_bytes(
        join([split(data)[0], (head, encode_events(forged, PLAIN.layout))])
    )
    with pytest.raises(UnreadableInput, match=f"impossible cache by event {hit.number}"):
        replay(tmp_path / "log")


def mutate(value, rng):
    """The value with one part of it replaced, dropped, repeated or nudged."""
    if isinstance(value, list | dict) and value and rng.random() < 0.95:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if isinstance(value, list) and len(value) == 3 and isinstance(value[1], bytes):
            key = rng.choice([key, 2, 2, 2])  # mostly the events themselves
        changed = value.copy()
        if rng.random() < 0.03:
            del changed[key]
        elif rng.random() < 0.03 and isinstance(value, list):
            changed[key] = rng.choice(value)
        else:
            changed[key] = mutate(value[key], rng)
        return changed
    if isinstance(value, bytes) and value and rng.random() < 0.8:
        at = rng.randrange(len(value)) & ~3
        middle = rng.choice([b"", rng.randrange(20).to_bytes(4, "little"), value[:4], value[:8]])
        return value[:at] + middle + value[at + 4 :]
    if type(value) is int and rng.random() < 0.6:
        return value + rng.choice([-1, 1])
    return rng.choice(NONSENSE)


def forge(head, payload, rng):
    if rng.random() < 0.05:
        field = rng.choice(["kind", "next_event", "num_events"])
        return head._replace(**{field: rng.choice([0, 1, 2, 3, 4, 200])}), payload
    if rng.random() < 0.1 or head.kind == RecordKind.END:
        return head, mutate(payload or b"?", rng) if rng.random() < 0.5 else rng.randbytes(20)
    if head.kind == RecordKind.HEADER:
        return head, msgspec.json.encode(mutate(json.loads(payload), rng))
    if head.kind == RecordKind.CHECKPOINT:
        return head, msgspec.msgpack.encode(mutate(msgspec.msgpack.decode(payload), rng))
    end = 8 + int.from_bytes(payload[:8], "little")
    return head, body(mutate(msgspec.msgpack.decode(payload[8:end]), rng)) + payload[end:]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 40))]
)
def test_nonsense_with_right_checksums_gives_clear_errors(tmp_path, seed):
    path, rng = tmp_path / "log", random.Random(seed)
    record(LogConfig(path, checkpoint_events=60), seed=seed, num_steps=25, config=RICH)
    records, outcomes = split(path.read_bytes()), set()
    for _ in range(300):
        index = rng.randrange(len(records))
        head, payload = forge(*records[index], rng)
        forged = [*records[:index], (head, payload if type(payload) is bytes else b"")]
        forged += records[index + 1 : index + 4]
        if head.kind == RecordKind.CHECKPOINT and index and rng.random() < 0.7:
            del forged[1:index]  # so that the model has to trust the checkpoint
        path.write_bytes(join(forged))
        with suppress(KVStateError):
            replay(path).snapshot()
        with suppress(UnreadableInput):
            result = verify_log(path)
            outcomes.add("ok" if result.ok else "fault" if result.violation else "damage")
            if result.ok:
                replay(path).snapshot()
    assert outcomes == {"ok", "fault", "damage"}
