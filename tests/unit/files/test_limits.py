"""Input past a limit is refused by its cause, and before its end. Large limits are scaled down."""

import base64
import bz2
import gzip
import json
import random
import tracemalloc

import msgspec
import pytest

from kvstate import CacheConfig, KVCacheManager, UnreadableInput
from kvstate.audit import audit_capture
from kvstate.files import Source, limits, read_records
from kvstate.simulate import sweep
from kvstate.simulate.request import Request

MIB = 1 << 20
TOO_MANY = (1 << 21) + 1
REQUEST = b'{"input_length":1,"hash_ids":[1]}\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "input"


def packed(head, unit, mebibytes):
    return gzip.compress(head) + gzip.compress(unit * (MIB // len(unit))) * mebibytes


def varied_requests(count):
    rng = random.Random(0)
    return b"".join(REQUEST.replace(b"[1]", b"[%d]" % rng.getrandbits(32)) for _ in range(count))


def refusal(path, data):
    """The error, the records that came before it, and the share of the file that was read."""
    path.write_bytes(data)
    records = []
    with Source(path) as source, pytest.raises(UnreadableInput) as raised:
        records.extend(read_records(source))
    return str(raised.value), records, source.position / len(data)


@pytest.mark.parametrize("unit", [b" ", b"\n", b"[]", b",", b"[[]]\r\n"])
def test_endless_filler(path, monkeypatch, unit):
    monkeypatch.setattr(limits, "MAX_FILLER_BYTES", MIB)
    error, records, share = refusal(path, packed(REQUEST, unit, 1024))
    assert "past the limit of 1 MiB without a record" in error
    assert len(records) == 1
    assert share < 0.2  # since Python 3.12, gzip reads an eighth of this file at once


def test_filler_is_counted_anew_after_each_record(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILLER_BYTES", MIB)
    path.write_bytes((b"[]" * (MIB // 3) + b"{}") * 3)
    with Source(path) as source:
        assert len(list(read_records(source))) == 3


@pytest.mark.parametrize("num_ordinary", [0, 30_000])
def test_endless_tiny_records_are_not_handed_on(path, num_ordinary):
    error, records, share = refusal(path, packed(varied_requests(num_ordinary), REQUEST, 1024))
    assert "2 records, for each stored byte" in error
    assert num_ordinary <= len(records) < num_ordinary + 40_000
    assert share < 0.1


def test_endless_large_records(path, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE_BYTES", 4 * MIB)
    error, _, _ = refusal(path, bz2.compress(b'{"a":"%s"}' % (b"x" * MIB)) * 1000)
    assert "the limit of 2,000 bytes" in error


@pytest.mark.parametrize(
    "text", [REQUEST * 100_000, varied_requests(150_000)], ids=["allowance", "in proportion"]
)
def test_many_small_records_within_the_limit_are_all_read(path, text):
    path.write_bytes(gzip.compress(text, 1))
    with Source(path) as source:
        assert [record.text for record in read_records(source)] == text.split()


@pytest.mark.parametrize(
    ("unit", "count", "cause"),
    [
        (b"1,", limits.MAX_VALUES, "more values than the limit of 5,000,000"),
        (b"[[{}]],", limits.MAX_CONTAINERS // 3, "objects and arrays than the limit of 1,500,000"),
    ],
)
def test_a_record_of_too_many_values(path, unit, count, cause):
    assert cause in refusal(path, b'{"a":[' + unit * count + b"1]}")[0]


@pytest.mark.parametrize(
    ("head", "tail", "cause"),
    [
        (b'{"a":[', b",]}", "JSON is malformed"),
        (b'{"id":"x","a":[', b"1]}", "Expected `int`"),
        (b'{"a":[', b"", "cut off"),
        (b'{"a":[', b'1\n{"id": 2}\n', "JSON is malformed"),
    ],
)
def test_a_large_bad_record_is_not_parsed_for_a_message(path, monkeypatch, head, tail, cause):
    class Item(msgspec.Struct):
        id: int

    monkeypatch.setattr(limits, "MAX_LENIENT_BYTES", 1 << 16)
    path.write_bytes(head + b'{"key":{}},' * 300_000 + tail)
    tracemalloc.start()
    with Source(path) as source, pytest.raises(UnreadableInput, match=cause):
        next(read_records(source)).decode(msgspec.json.Decoder(Item))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * path.stat().st_size


@pytest.mark.parametrize(("num_ids", "tokens_per_id"), [(131_073, 512), (TOO_MANY, 1)])
def test_a_request_of_too_many_tokens_or_ids(run_cli, path, num_ids, tokens_per_id):
    request = {"input_length": num_ids * tokens_per_id, "hash_ids": [1] * num_ids}
    path.write_text(json.dumps(request))
    status, _, err = run_cli("simulate", path, "--tokens-per-id", tokens_per_id)
    assert status == 2
    assert "over the limit of 67,108,864 tokens in 2,097,152" in err


@pytest.mark.parametrize(
    "events",
    [[[]] * TOO_MANY, [["BlockRemoved", [1] * TOO_MANY]], [["BlockStored", [1] * TOO_MANY]]],
    ids=["events", "removed", "stored"],
)
def test_a_batch_of_too_many_events_or_blocks(path, events):
    payload = base64.b64encode(msgspec.msgpack.encode([0.0, events]))
    path.write_bytes(b'{"seq": 0, "payload_b64": "%s"}' % payload)
    with pytest.raises(UnreadableInput, match="length <= 2097152"):
        audit_capture(path)


def test_long_requests_are_not_gathered_before_they_are_played(monkeypatch):
    taken, played = [], []

    def requests():
        for number in range(1, 4):
            taken.append(number)
            yield Request(number, 0, [1] * 3, [1] * 3, 0)

    monkeypatch.setattr(sweep, "_BATCH_KEYS", 2)
    monkeypatch.setattr(sweep.Ceiling, "submit", lambda *_: played.append(len(taken)))
    sweep.sweep(requests(), [CacheConfig(num_blocks=4)])
    assert played == [1, 2, 3]


@pytest.fixture
def log(tmp_path):
    """A log of 3 MB, which is looked at twice while it is unpacked."""
    with KVCacheManager(
        CacheConfig(num_blocks=64, tokens_per_block=512), log=tmp_path / "log"
    ) as c:
        for first in range(40):
            c.release(c.admit(list(range(first, first + 20_000))))
    return tmp_path / "log"


def test_a_long_compressed_log_is_read_whole(path, log):
    path.write_bytes(gzip.compress(log.read_bytes(), 1))
    assert audit_capture(path) == audit_capture(log)


@pytest.mark.parametrize(
    ("kept", "unit", "cause"),
    [(14, b"\0", "head is corrupt"), (-1, b"x", "is damaged"), (-33, b"\0", "zeros in a row")],
)
def test_what_only_begins_as_a_log_does_not_fill_the_disk(
    path, log, monkeypatch, kept, unit, cause
):
    monkeypatch.setattr(limits, "MAX_FILLER_BYTES", 2 * MIB)
    path.write_bytes(packed(log.read_bytes()[:kept], unit, 1024))
    sizes, chunks = [], Source.binary_chunks
    monkeypatch.setattr(
        Source, "binary_chunks", lambda self: (sizes.append(len(c)) or c for c in chunks(self))
    )
    with pytest.raises(UnreadableInput, match=cause):
        audit_capture(path)
    assert sum(sizes) < 10 * MIB


def test_a_prompt_of_too_many_tokens(run_cli, path, log):
    path.write_text("1," * (1 << 22) + "1")
    status, _, err = run_cli("why", log, "--tokens-file", path)
    assert (status, "limit of 4,194,304 tokens" in err) == (2, True)
