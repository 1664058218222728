"""Telling a trace's format from its first record, and handing it to that format's reader."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import UNSET, defstruct, json

from kvstate.errors import UnreadableInput
from kvstate.files import Record, Source, read_records
from kvstate.log.format.records import SIGNATURE
from kvstate.simulate.readers import agents, messages, mooncake, token_ids
from kvstate.simulate.readers.reading import Reading
from kvstate.simulate.request import Request

Reader = Callable[[Iterator[Record], Reading], Iterator[Request]]

# The first format of which a record has all these keys, the last with a value, is its own.
_FORMATS: list[tuple[tuple[str, ...], Reader]] = [
    (("chat_id", "parent_chat_id", "hash_ids"), mooncake.read_bailian),
    (("hash_ids",), mooncake.read),
    (("requests",), agents.read),
    *(((key,), token_ids.read) for key in token_ids.KEYS),
    *(((key,), messages.read) for key in messages.KEYS),
    (("session_id", "input_length"), mooncake.read),
]
_KEYS = sorted({key for keys, _ in _FORMATS for key in keys})
_MARKS = json.Decoder(defstruct("Marks", [(key, Any, UNSET) for key in _KEYS]))
_NO_PREFIXES = (
    "says nothing of which prompts share a prefix, so it has no hit rate; "
    "a trace needs `hash_ids`, `token_ids` or `messages`"
)


def read_trace(source: Source, **options: Any) -> Iterator[Request]:
    """A file's requests in order of arrival. The options are those of `Reading`."""
    return read_traces([source], source.name, Reading(**options))


def read_traces(sources: Iterable[Source], name: str, reading: Reading) -> Iterator[Request]:
    """The requests of several files of one format, as one trace."""
    records, number = chain.from_iterable(map(_records, sources)), 0
    if (first := next(records, None)) is not None:
        requests = _reader_of(first)(chain([first], records), reading)
        for number, request in enumerate(requests, 1):
            yield request._replace(number=number)
    if not number:
        raise UnreadableInput(f"{name} has no requests")


def files_of(trace: str) -> list[str]:
    """The file itself, or a folder's JSON files by name."""
    if trace == "-" or not Path(trace).is_dir():
        return [trace]
    paths = (path for path in Path(trace).glob("[!.]*") if ".json" in path.name.lower())
    if not (names := sorted(str(path) for path in paths if path.is_file())):
        raise UnreadableInput(f"{trace} has neither .json or .jsonl files nor a log's segments")
    return names


def _records(source: Source) -> Iterator[Record]:
    if source.head.startswith(SIGNATURE):
        raise UnreadableInput(f"{source.name} is a compressed or piped log; give it as a file")
    records = read_records(source)
    try:
        first = next(records, None)
    except UnreadableInput:
        _refuse_table(source)
        raise
    return iter(()) if first is None else chain([first], records)


def _refuse_table(source: Source) -> None:
    text = source.first_text()
    if text.lstrip()[:1] in "[{" or len(rows := text.splitlines()[:2]) < 2:
        return
    for delimiter in ",;\t":
        head, row = (next(csv.reader([each[:1000]], delimiter=delimiter), []) for each in rows)
        if len(head) > 1 < len(row) and "".join(head).isprintable():
            has_ids = {"hash_ids", *token_ids.KEYS, "messages", "prompt"} & set(head)
            cause = "must be exported as JSON lines" if has_ids else _NO_PREFIXES
            raise UnreadableInput(f"{source.name}: a table of {', '.join(head):.200} {cause}")


def _reader_of(record: Record) -> Reader:
    marks = record.decode(_MARKS)
    for keys, reader in _FORMATS:
        values = [getattr(marks, key) for key in keys]
        if UNSET not in values and values[-1] is not None:
            return reader
    raise record.error(f"{record.text[:80].decode(errors='replace')!r} {_NO_PREFIXES}")
