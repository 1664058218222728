"""Rows of hash ids that each hold a whole prompt: Mooncake's, and Bailian's in other units."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from msgspec import Struct, json

from kvstate.files import Record
from kvstate.simulate.readers import aiperf
from kvstate.simulate.readers.reading import Count, Length, Reading, TimeUnit, of_ids
from kvstate.simulate.request import TOKENS_PER_ID, Request

_BAILIAN_TOKENS_PER_ID = 16
_DATES_IN_SECONDS = (1e9, 4e9)


class _Row(Struct):
    input_length: Length
    hash_ids: list[int | str]
    timestamp: Any = None


class _TimedRow(_Row, kw_only=True):
    output_length: Count


def read(records: Iterator[Record], reading: Reading) -> Iterator[Request]:
    for count, record in enumerate(records):
        if aiperf.is_in_a_session(record):
            yield from aiperf.read(chain([record], records), reading)
            return
        request = _request(record, reading, TOKENS_PER_ID, "ms")
        earliest, latest = _DATES_IN_SECONDS
        is_doubtful = not (count or reading.time_unit) and reading.timed
        if is_doubtful and earliest <= request.arrival * 1000 < latest:
            reading.warn(
                "timestamps are read as milliseconds, but the first looks like a date in seconds; "
                "give --time-unit s or ms"
            )
        yield request


def read_bailian(records: Iterator[Record], reading: Reading) -> Iterator[Request]:
    return (_request(record, reading, _BAILIAN_TOKENS_PER_ID, "s") for record in records)


_DECODERS = [json.Decoder(row, strict=False) for row in (_Row, _TimedRow)]


def _request(record: Record, reading: Reading, tokens_per_id: int, unit: TimeUnit) -> Request:
    row = record.decode(_DECODERS[reading.timed])
    prompt = of_ids(record, row.input_length, row.hash_ids, reading.tokens_per_id or tokens_per_id)
    arrival = reading.seconds(record, row.timestamp, unit)
    return prompt._replace(arrival=arrival, output_length=getattr(row, "output_length", 0))
