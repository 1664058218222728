"""Events, snapshots and headers to and from the payloads of records.

A payload of events is a length, that much MessagePack, and then the prompts, which so go from the
events to the file without a copy. The MessagePack has the number of events in each command, a byte
for each event's kind, and an array of each event's fields. What a sequence stores nearly always
repeats its prompt, so tokens may be given as an offset and a length among the prompts.
"""

import operator
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import chain, compress, count, islice
from typing import Annotated, Any

import msgspec
from msgspec.structs import astuple
from pydantic import ValidationError

from kvstate.config import CacheConfig
from kvstate.errors import UnreadableInput
from kvstate.log.records import Checkpoint, LogHeader
from kvstate.log.soundness import check_snapshot
from kvstate.model import events as ev
from kvstate.model.schema import describe, packed_validator, row_validator
from kvstate.model.snapshot import Snapshot
from kvstate.model.terms import TOKEN_BYTES, Layout

_Body = tuple[list[Annotated[int, msgspec.Meta(ge=1)]], bytes, list[list[Any]]]

# A kind's code is its place here, for ever: new kinds go at the end, in a new format.
KINDS: tuple[type[ev.Event], ...] = (
    *(ev.Created, ev.Admitted, ev.Forked, ev.Reused, ev.Allocated, ev.Copied, ev.Stored),
    *(ev.Deduplicated, ev.Released, ev.Finished, ev.Detached, ev.LeafFreed, ev.Evicted),
    *(ev.SubtreeReleased, ev.Moved, ev.Reprioritized),
)
_CODES = {kind: code for code, kind in enumerate(KINDS)}
_TOKENS_AT: dict[type[ev.Event], int] = {
    kind: kind.__struct_fields__.index("tokens")
    for kind in (ev.Admitted, ev.Stored, ev.Deduplicated)
}
_MOST_USES = 5  # of the prompts' bytes; it bounds how much larger than a record its events can be
_LENGTH_BYTES = 8
_LAYOUT_SETTINGS = ("num_blocks", "tokens_per_block", "partial_reuse", "groups", "host_blocks")


def _plain(value: Any) -> object:
    """Block lists become bytes. A caller's own kind of string or number becomes the usual one."""
    if type(value) is array or isinstance(value, bytes):
        return memoryview(value)
    if isinstance(value, str):
        return "".join(value)
    return operator.index(value) if hasattr(value, "__index__") else float(value)


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def encode_commands(commands: Sequence[Sequence[ev.Event]], layout: Layout) -> list[bytes]:
    """A record's payload, in pieces."""
    events: list[Any] = list(chain.from_iterable(commands))
    kinds, rows = list(map(type, events)), list(map(astuple, events))
    block_bytes = layout.tokens_per_block * TOKEN_BYTES
    prompts: list[bytes] = []
    places: dict[int, tuple[int, bytes]] = {}  # by sequence: its prompt's offset, and the prompt
    end = used = 0
    for index in compress(count(), map(_TOKENS_AT.__contains__, kinds)):
        event, row, kind = events[index], rows[index], kinds[index]
        size = len(event.tokens)
        if kind is ev.Admitted:
            offset, prompt = places[event.sequence] = end, event.tokens
            prompts.append(prompt)
            end += size
        elif event.sequence in places and used + size <= _MOST_USES * end:
            offset, prompt = places[event.sequence]
            if not prompt.startswith(event.tokens, event.start * block_bytes):
                continue
            offset += event.start * block_bytes
        else:
            continue
        used += size
        at = _TOKENS_AT[kind]
        rows[index] = (*row[:at], (offset, size), *row[at + 1 :])
    body = _encode((list(map(len, commands)), bytes(map(_CODES.__getitem__, kinds)), rows))
    return [len(body).to_bytes(_LENGTH_BYTES, "little"), body, *prompts]


def decode_commands(payload: bytes, layout: Layout) -> list[list[ev.Event]]:
    end = _LENGTH_BYTES + int.from_bytes(payload[:_LENGTH_BYTES], "little")
    if end > len(payload):
        raise UnreadableInput("the record's events are longer than the record")
    sizes, codes, rows = _unpack(memoryview(payload)[_LENGTH_BYTES:end], _Body)
    if not sum(sizes) == len(codes) == len(rows):
        raise UnreadableInput("the record's commands, kinds and events do not add up")
    prompts = _Prompts(memoryview(payload)[end:])
    events = map(partial(_decode_event, layout, prompts), codes, rows)
    return [list(islice(events, size)) for size in sizes]


class _Prompts:
    def __init__(self, packed: memoryview) -> None:
        self._packed = packed
        self._bytes_left = _MOST_USES * len(packed)

    def tokens_at(self, place: list[object]) -> bytes:
        match place:
            case [int(offset), int(size)] if 0 <= offset <= offset + size <= len(self._packed):
                self._bytes_left -= size
                if self._bytes_left >= 0:
                    return bytes(self._packed[offset : offset + size])
        raise UnreadableInput("an event refers to tokens that its record does not have")


def _decode_event(layout: Layout, prompts: _Prompts, code: int, row: list[Any]) -> ev.Event:
    if code >= len(KINDS):
        raise UnreadableInput(f"there is no kind of event with code {code}")
    kind = KINDS[code]
    if len(row) != len(kind.__struct_fields__):
        raise UnreadableInput(f"{kind.__name__} cannot have {len(row)} fields")
    at = _TOKENS_AT.get(kind)
    if at is not None and type(row[at]) is list:
        row[at] = prompts.tokens_at(row[at])
    try:
        event = kind(*row_validator(kind)(row))
    except ValidationError as error:
        raise UnreadableInput(describe(error, kind)) from None
    if event.group >= len(layout.groups):
        raise UnreadableInput(f"{kind.__name__}.group: the cache has no group {event.group}")
    return event


def encode_events(events: Sequence[ev.Event], layout: Layout) -> bytes:
    """The events as a log's record holds them."""
    return b"".join(encode_commands([events] if events else [], layout))


def decode_events(payload: bytes, layout: Layout) -> list[ev.Event]:
    """The inverse of `encode_events`. Raises `UnreadableInput`."""
    return list(chain.from_iterable(decode_commands(payload, layout)))


class _CheckpointFields(msgspec.Struct):
    snapshot: Snapshot
    time: float
    gap_cause: str | None


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    fields = _CheckpointFields(checkpoint.snapshot, checkpoint.time, checkpoint.gap_cause)
    return _encode(fields)


def decode_checkpoint(payload: bytes) -> Checkpoint:
    checkpoint = Checkpoint(*astuple(_validate(_CheckpointFields, _unpack(payload))))
    check_snapshot(checkpoint.snapshot)
    return checkpoint


def encode_snapshot(snapshot: Snapshot) -> bytes:
    """The snapshot as a log's checkpoint holds it."""
    return encode_checkpoint(Checkpoint(snapshot, 0.0))


def decode_snapshot(payload: bytes) -> Snapshot:
    """The inverse of `encode_snapshot`. Raises `UnreadableInput`."""
    return decode_checkpoint(payload).snapshot


def encode_header(header: LogHeader) -> bytes:
    return msgspec.json.encode(header)


def decode_header(payload: bytes) -> LogHeader:
    try:
        header = msgspec.json.decode(payload, type=LogHeader)
        layout = CacheConfig(**{name: header.config[name] for name in _LAYOUT_SETTINGS}).layout
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UnreadableInput(f"the header is malformed: {error!s:.200}") from None
    if header.layout != layout:
        raise UnreadableInput("the header's layout is not that of its config")
    return header


def _unpack(payload: bytes | memoryview, shape: Any = Any) -> Any:
    try:
        return msgspec.msgpack.decode(payload, type=shape)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise UnreadableInput(f"the record is malformed: {error!s:.200}") from None


def _validate(kind: type[msgspec.Struct], value: object) -> Any:
    try:
        return packed_validator(kind)(value)
    except ValidationError as error:
        raise UnreadableInput(describe(error)) from None
