"""Agent conversations: a record has all the requests of one, and ids of its own."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, field, json

from kvstate.files import Record
from kvstate.simulate.readers.interleaving import interleave
from kvstate.simulate.readers.reading import (
    Count,
    Length,
    Reading,
    Span,
    check_size,
    of_ids,
    own_key,
)
from kvstate.simulate.request import Request


class _Entry(Struct):
    """A request, or a subagent with `requests` of its own."""

    t: Span
    input_length: Count = field(name="in", default=0)
    out: Count = 0
    hash_ids: list[int | str] | None = None
    model: str | None = None
    requests: "list[_Entry] | None" = None


class _Conversation(Struct):
    requests: list[_Entry]
    block_size: Length | None = None
    hash_id_scope: Literal["local", "global"] | None = None


_DECODER = json.Decoder(_Conversation, strict=False)


def read(records: Iterator[Record], reading: Reading) -> Iterator[Request]:
    return interleave((_requests(record, reading) for record in records), reading)


def _requests(record: Record, reading: Reading) -> Iterator[Request]:
    conversation = record.decode(_DECODER)
    if not (size := reading.tokens_per_id or conversation.block_size):
        raise record.error("no `block_size` says how long an id's piece is; give --tokens-per-id")
    owner = "" if conversation.hash_id_scope == "global" else own_key(record)
    entries = sorted(_flat(conversation.requests, 0.0), key=lambda pair: pair[0])
    for number, (time, entry) in enumerate(entries):
        if entry.hash_ids is None:
            raise record.error(f"the request at t={entry.t} has no `hash_ids`")
        if entry.input_length:
            # The provider counted the tokens and the recorder the ids, so the two can disagree.
            num_ids = -(-entry.input_length // size)
            check_size(record, entry.input_length, num_ids)
            unknown = [own_key(record, number)] * (num_ids - len(entry.hash_ids))
            names = [f"{owner} {entry.model} {name}" for name in entry.hash_ids[:num_ids] + unknown]
            prompt = of_ids(record, entry.input_length, names, size)  # two models share no KV
            yield prompt._replace(arrival=time, output_length=entry.out)


def _flat(entries: list[_Entry], start: float) -> Iterator[tuple[float, _Entry]]:
    """A subagent's times count from its own start if they would otherwise lie before it."""
    offset = start if any(entry.t < start for entry in entries) else 0.0
    for entry in entries:
        if entry.requests is None:
            yield offset + entry.t, entry
        else:
            yield from _flat(entry.requests, offset + entry.t)
