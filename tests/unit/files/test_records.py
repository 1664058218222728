import bz2
import gzip
import json
import lzma
import os
import threading
import time
import tracemalloc

import msgspec
import pytest
import xopen
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstate import UnreadableInput
from kvstate.files import CutOff, Source, limits, read_records, source
from kvstate.files.limits import MAX_DEPTH

ANY = msgspec.json.Decoder()
VALUES = [
    {"id": 2**64 - 1, "text": 'a "quoted" } ] \\', "list": [-(2**63), {"b": []}]},
    {"id": 2, "text": "naïve 😀\x01\\\\", "flags": [True, False, None, -1.5e-7]},
    {},
]
LINES = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES)
FORMS = {
    "lines": LINES.encode(),
    "no last newline": LINES.strip().encode(),
    "array": json.dumps(VALUES).encode(),
    "pretty array": json.dumps(VALUES, indent=2).encode(),
    "pretty objects": "".join(json.dumps(value, indent="\t") for value in VALUES).encode(),
    "polls appended": f"{json.dumps(VALUES[:1])}[]\n{json.dumps(VALUES[1:])}".encode(),
    "list of polls": json.dumps([VALUES[:2], [], VALUES[2:]]).encode(),
    "bom and crlf": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "boms appended": b"".join(json.dumps(value).encode("utf-8-sig") for value in VALUES),
    "blank lines": ("\n \n" + LINES.replace("\n", "\n\n")).encode(),
    **{name: LINES.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "gzip": gzip.compress(LINES.encode()),
    "gzips appended": b"".join(gzip.compress(json.dumps(value).encode()) for value in VALUES),
    "xz of utf-16": lzma.compress(LINES.encode("utf-16")),
    "bzip2": bz2.compress(LINES.encode()),
    "zstd": xopen.zstd.compress(LINES.encode()),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "input"


def read(path, data=None, into=None):
    if data is not None:
        path.write_bytes(data)
    values = [] if into is None else into
    with Source(path) as opened:
        for record in read_records(opened):
            values.append(record.decode(ANY))
    return values


@pytest.mark.parametrize("chunk_bytes", [8, 9, 11, 1 << 18])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_records(path, monkeypatch, form, chunk_bytes):
    monkeypatch.setattr(source, "CHUNK_BYTES", chunk_bytes)
    assert read(path, FORMS[form]) == VALUES


TRICKY = st.text('"\\{}[],\n é', max_size=6)
JSON = st.recursive(
    st.integers() | TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner)
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.dictionaries(TRICKY, JSON, max_size=3), max_size=3), st.integers(4, 20))
def test_chunk_edges_change_nothing(tmp_path_factory, values, chunk_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "CHUNK_BYTES", chunk_bytes)
        assert read(tmp_path_factory.getbasetemp() / "edges", json.dumps(values).encode()) == values


@pytest.mark.parametrize(("form", "name"), [("lines", "a.gz"), ("gzip", "a.xz")])
def test_a_file_s_name_says_nothing(tmp_path, form, name):
    assert read(tmp_path / name, FORMS[form]) == VALUES


def test_bytes_that_are_not_utf_8_do_not_spoil_a_record(path):
    assert read(path, '{"é": 1}'.encode("cp1252")) == [{"\N{REPLACEMENT CHARACTER}": 1}]


def test_half_a_character_at_the_end_is_a_cut(path):
    with pytest.raises(CutOff):
        read(path, FORMS["utf-16"][:-1], values := [])
    assert values == VALUES


@pytest.mark.parametrize("form", ["utf-16", "gzip", "xz of utf-16", "bzip2", "zstd"])
def test_a_pipe_is_read_though_it_cannot_seek_and_trickles(path, form):
    def trickle():
        with path.open("wb", buffering=0) as pipe:
            pipe.write(FORMS[form][:1])
            time.sleep(0.02)
            pipe.write(FORMS[form][1:])

    os.mkfifo(path)
    writer = threading.Thread(target=trickle)
    writer.start()
    assert read(path) == VALUES
    writer.join()


@pytest.mark.parametrize("form", ["array", "pretty array", "gzip"])
def test_a_cut_anywhere_is_reported_after_the_whole_records(path, form):
    counts = set()
    for length in range(2, len(FORMS[form])):
        with pytest.raises(CutOff):
            read(path, FORMS[form][:length], values := [])
        assert values == VALUES[: len(values)]
        counts.add(len(values))
    assert counts == {0, 1, 2, 3}


def test_a_cut_line_is_named_even_with_a_newline_after_it(path):
    with pytest.raises(CutOff, match="line 4: the last record is cut off"):
        read(path, LINES.encode() + b'{"text": "ab\r\n')


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"a": 1,, "b": 2}', "not valid JSON: expecting property name"),
        ("{'a': 1}", "not valid JSON: expecting property name"),
        ('{"a": "cut', "not valid JSON: invalid control character"),
        ('{"a": [1, 2', "not valid JSON: expecting ',' delimiter .* on line 5"),
        ('{"a": 1]', "not valid JSON"),
        ("timestamp,input_length", "expected a JSON object, found 'timestamp,input_length'"),
        ("[1, 2]", "expected a JSON object, found '1, 2]'"),
        ("]", "expected a JSON object"),
        ("}", "expected a JSON object"),
        ('{"a": ' + "9" * 5000 + "}", "a number has too many digits"),
        ('{"a":' * 100_000, "nested more than 64 levels"),
        ("[" * 100_000, "nested more than 64 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_with_its_cause(path, line, cause):
    with pytest.raises(UnreadableInput, match=f"input, line 4: {cause}") as raised:
        read(path, f"{LINES}{line}\n{LINES}".encode(), values := [])
    assert not isinstance(raised.value, CutOff)
    assert values == VALUES


def test_depth_is_limited_exactly(path):
    def nested(depth):
        return b'{"a":' * depth + b'"[[["' + b"}" * depth

    assert len(read(path, nested(MAX_DEPTH))) == 1
    with pytest.raises(UnreadableInput, match="nested"):
        read(path, nested(MAX_DEPTH + 1))


def test_an_oversized_record_is_refused_before_its_end(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 1 << 20)
    path.write_bytes(b'{}\n{"a": [' + b"1," * (4 << 20) + b"1]}")
    with Source(path) as opened:
        with pytest.raises(UnreadableInput, match="line 2: the record is over the limit of 1 MiB"):
            list(read_records(opened))
        assert opened.position < 2 << 20


def test_memory_does_not_grow_with_a_one_line_array(path):
    path.write_text(json.dumps([{"text": "x" * 2000}] * 10_000))
    tracemalloc.start()
    with Source(path) as opened:
        count = sum(1 for _ in read_records(opened))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000
    assert peak < path.stat().st_size / 5


def test_a_wrong_type_names_the_record_and_the_key(path):
    class Item(msgspec.Struct):
        id: int

    path.write_text('[{"id": 1, "loss": NaN}, {"id": "x"}]')
    with Source(path) as opened:
        first, second = read_records(opened)
    assert first.decode(msgspec.json.Decoder(Item)) == Item(1)
    with pytest.raises(UnreadableInput, match=r"line 1 \(record 2\): Expected `int`.* at `id`"):
        second.decode(msgspec.json.Decoder(Item))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"PK\x03\x04....", "zip archive"),
        (gzip.compress(FORMS["gzip"]), "compressed twice"),
        (FORMS["gzip"][:-8] + bytes(8), "damaged: CRC"),
        (FORMS["xz of utf-16"][:40] + bytes(200), "damaged"),
        ("{}\n".encode("utf-16") + b"\x00\xdc{\x00", "line 2: expected a JSON object"),
        (FORMS["zstd"][:12] + bytes(200), "damaged"),
    ],
    ids=["zip", "twice", "checksum", "xz", "utf-16", "zstd"],
)
def test_other_files_are_refused_with_a_cause(path, data, cause):
    with pytest.raises(UnreadableInput, match=cause):
        read(path, data)


def test_a_missing_file_and_a_folder_are_unreadable(path):
    with pytest.raises(UnreadableInput, match="No such file"):
        read(path)
    with pytest.raises(UnreadableInput, match="directory"):
        read(path.parent)
