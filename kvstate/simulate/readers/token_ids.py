"""Rows that have a prompt's real token ids."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct, json

from kvstate.files import Record
from kvstate.model.terms import MAX_COUNT
from kvstate.simulate.readers.reading import Count, Reading
from kvstate.simulate.request import Request

_Tokens = list[Annotated[int, Meta(ge=0, le=MAX_COUNT)]]
KEYS = ("prompt_token_ids", "input_token_ids", "input_ids", "token_ids")


class _Row(Struct):
    prompt_token_ids: _Tokens | None = None
    input_token_ids: _Tokens | None = None
    input_ids: _Tokens | None = None
    token_ids: _Tokens | None = None  # last, since beside one of the others it is the output
    output_token_ids: _Tokens | None = None
    output_length: Count | None = None
    timestamp: Any = None
    model: Any = None
    cache_salt: Any = None


_DECODER = json.Decoder(_Row, strict=False)


def read(records: Iterator[Record], reading: Reading) -> Iterator[Request]:
    for record in records:
        row = record.decode(_DECODER)
        if not (tokens := next(filter(None, (getattr(row, key) for key in KEYS)), None)):
            raise record.error(f"expected a prompt's token ids in one of {', '.join(KEYS)}")
        output_length = row.output_length or len(row.output_token_ids or ())
        request = Request.of(tokens, reading.seconds(record, row.timestamp, None), output_length)
        yield request.apart(row.model, row.cache_salt)
