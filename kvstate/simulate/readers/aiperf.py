"""Rows of hash ids with a `session_id`.

AIPerf's rows hold only a turn's new tokens, which follow all earlier inputs and outputs of the
session. Other tools write the same keys on whole prompts. Only the ids tell the two apart, and a
session's rows need not be in order of time with the others', so all rows are read before any plays.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import Struct, json

from kvstate.files import Record
from kvstate.simulate.readers.interleaving import interleave
from kvstate.simulate.readers.reading import (
    Count,
    Length,
    Reading,
    Span,
    Turns,
    check_size,
    of_ids,
    own_key,
)
from kvstate.simulate.request import TOKENS_PER_ID, Request


class _Mark(Struct):
    session_id: Any = None


class _Row(Struct):
    input_length: Length
    hash_ids: list[int | str] | None = None
    output_length: Count | None = None
    session_id: int | str | None = None
    timestamp: Any = None
    delay: Span | None = None  # after the reply to the turn before


class _Turn(NamedTuple):
    record: Record  # without its text
    row: _Row


_MARK, _DECODER = json.Decoder(_Mark), json.Decoder(_Row, strict=False)


def is_in_a_session(record: Record) -> bool:
    return b'"session_id"' in record.text and record.decode(_MARK).session_id is not None


def read(records: Iterator[Record], reading: Reading) -> Iterator[Request]:
    turns = [_Turn(record._replace(text=b""), record.decode(_DECODER)) for record in records]
    sessions: dict[object, list[_Turn]] = defaultdict(list)
    for number, turn in enumerate(turns):
        sessions[(number,) if turn.row.session_id is None else turn.row.session_id].append(turn)
    steps = [pair for session in sessions.values() for pair in pairwise(session)]
    kind = reading.turns or _kind_of(steps, reading.tokens_per_id or TOKENS_PER_ID)
    if kind == "whole" and all(turn.row.delay is None for turn in turns):
        return (request for turn in turns for request in _play([turn], kind, reading, dated=True))
    dated = all(session[0].row.timestamp is not None for session in sessions.values())
    played = (_play(session, kind, reading, dated=dated) for session in sessions.values())
    if dated:
        return heapq.merge(*played, key=lambda request: request.arrival)
    return interleave(played, reading)


def _kind_of(steps: list[tuple[_Turn, _Turn]], tokens_per_id: int) -> Turns:
    """A whole prompt begins with the one before it, unless its history was cut or rewritten."""
    num_telling = num_extending = num_sharing = 0
    for (_, before), (_, after) in steps:
        if ids := (before.hash_ids or [])[: before.input_length // tokens_per_id]:
            num_telling += 1
            num_extending += (after.hash_ids or [])[: len(ids)] == ids
            num_sharing += (after.hash_ids or [])[:1] == ids[:1]
    if any(after.row.delay is not None for _, after in steps):
        if not num_extending:
            return "new"
        if num_extending > num_telling / 2:
            return "whole"
    elif num_sharing or not num_telling:
        return "whole"
    raise steps[0][1].record.error(
        f"{num_extending:,} of {num_telling:,} later turns begin with the ids of the turn before, "
        "so it is unclear what a row holds; give --turns new if only its turn's new tokens, as in "
        "AIPerf's traces, or --turns whole if its whole prompt"
    )


def _play(session: list[_Turn], kind: Turns, reading: Reading, *, dated: bool) -> Iterator[Request]:
    keys: list[int] = []  # of the history
    lengths: list[int] = []
    replied = 0.0
    for number, (record, row) in enumerate(session):
        if row.output_length is None and (reading.timed or kind == "new"):
            raise record.error("Object missing required field `output_length`")
        if row.hash_ids is not None:
            size = reading.tokens_per_id or TOKENS_PER_ID
            request = of_ids(record, row.input_length, row.hash_ids, size)
        elif kind == "new":
            request = Request(0, 0.0, [own_key(record, "input")], [row.input_length], 0)
        else:
            raise record.error(
                "without `hash_ids` a row says nothing of prefixes, unless it follows its "
                "session's earlier turns; if so, give --turns new"
            )
        if dated and (row.timestamp is not None or not number):
            arrival = reading.seconds(record, row.timestamp, "ms")
        else:
            arrival = replied + (row.delay or 0) / (1 if reading.time_unit == "s" else 1000)
        output_length = row.output_length or 0
        replied = arrival + output_length * reading.seconds_per_token
        if kind == "new":
            request = request._replace(
                keys=keys + request.keys,
                lengths=lengths + request.lengths,
                boundaries=() if number else request.boundaries,
            )
            check_size(record, request.input_length, len(request.keys))
            keys = [*request.keys, own_key(record, "output")]
            lengths = [*request.lengths, output_length]
        yield request._replace(arrival=arrival, output_length=output_length)
