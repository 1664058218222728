"""Reading traces in Mooncake's format."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from kvstate.errors import UnreadableInput
from kvstate.files import Record, Source, read_records
from kvstate.simulate.request import TOKENS_PER_ID, Request, key_of

MAX_INPUT_TOKENS = 1 << 26
MAX_HASH_IDS = 1 << 21
_LATEST_MS = 1e15

_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=_LATEST_MS)]


class _Line(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    hash_ids: list[int | str]
    timestamp: Any = None  # only dates a log's events, so nothing is refused for it


class _TimedLine(_Line, kw_only=True):
    timestamp: _Milliseconds
    output_length: Annotated[int, msgspec.Meta(ge=0)]


def read_trace(
    source: Source, *, tokens_per_id: int = TOKENS_PER_ID, timed: bool = False
) -> Iterator[Request]:
    """The trace's requests in file order. Only if `timed` must they have times and outputs."""
    decoder = msgspec.json.Decoder(_TimedLine if timed else _Line, strict=False)
    record = None
    for record in read_records(source):
        line: _Line = record.decode(decoder)
        keys, lengths = _pieces(record, line, tokens_per_id)
        is_dated = isinstance(line.timestamp, (int, float)) and 0 <= line.timestamp <= _LATEST_MS
        arrival = line.timestamp / 1000 if is_dated else 0.0
        # Ids show sharing only in whole steps, so a next turn can resume no later than the last.
        boundary = (line.input_length - 1) // tokens_per_id * tokens_per_id
        output_length, boundaries = getattr(line, "output_length", 0), (boundary,) * bool(boundary)
        yield Request(record.number, arrival, keys, lengths, output_length, boundaries)
    if record is None:
        raise UnreadableInput(f"{source.name} has no requests")


def _pieces(record: Record, line: _Line, tokens_per_id: int) -> tuple[list[int], list[int]]:
    whole, rest = divmod(line.input_length, tokens_per_id)
    num_ids = len(line.hash_ids)
    if num_ids not in (whole, whole + bool(rest)):
        raise record.error(
            f"an input_length of {line.input_length} needs {whole}{f' or {whole + 1}' * bool(rest)}"
            f" hash_ids of {tokens_per_id} tokens each, but there are {num_ids}; "
            "if an id stands for another number of tokens, give --tokens-per-id"
        )
    if line.input_length > MAX_INPUT_TOKENS or num_ids > MAX_HASH_IDS:
        raise record.error(
            f"a request of {line.input_length:,} tokens in {num_ids:,} hash_ids is over the limit "
            f"of {MAX_INPUT_TOKENS:,} tokens in {MAX_HASH_IDS:,}"
        )
    keys = list(map(key_of, line.hash_ids))
    if rest and num_ids == whole:  # nothing is known of the last tokens, so nobody shares them
        keys.append(key_of(record.number, private=True))
    return keys, [tokens_per_id] * whole + [rest] * bool(rest)
