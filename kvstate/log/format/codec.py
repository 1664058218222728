"""Events, snapshots and headers to and from the payloads of records.

A payload of events is a length, that much MessagePack, and then the prompts, which so go from the
events to the file without a copy. The MessagePack has the number of events in each command, a byte
for each event's kind, and an array of each event's fields. What a sequence stores nearly always
repeats its prompt, so tokens may be given as an offset and a length among the prompts.
"""

import operator
import sys
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import chain, compress, count, islice
from typing import Annotated, Any

import msgspec
from msgspec.structs import astuple

from kvstate.config import CacheConfig
from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.log.format.checks import check_snapshot
from kvstate.log.format.records import Checkpoint, LogHeader
from kvstate.log.format.upgrade import parse, read_struct, row_decoder, upgrade
from kvstate.log.format.versions import KINDS
from kvstate.model import events as ev
from kvstate.model.snapshot import Snapshot
from kvstate.model.terms import MAX_NAME_LENGTH, TOKEN_BYTES, Layout

MAX_EVENTS = 1 << 21  # in one record, and so in one command

_AT_MOST = msgspec.Meta(max_length=MAX_EVENTS)
_Sizes = Annotated[list[Annotated[int, msgspec.Meta(ge=1)]], _AT_MOST]
_BODY = msgspec.msgpack.Decoder(tuple[_Sizes, bytes, Annotated[list[msgspec.Raw], _AT_MOST]])
_CODES = {kind: code for code, kind in enumerate(KINDS)}
_TOKENS_AT: dict[type[ev.Event], int] = {
    kind: kind.__struct_fields__.index("tokens")
    for kind in (ev.Admitted, ev.Stored, ev.Deduplicated, ev.Advanced)
}
_MOST_USES = 5  # of the prompts' bytes; it bounds how much larger than a record its events can be
_LENGTH_BYTES = 8
_NO_HINTS = ((), None, 0)  # the usual end of an `Admitted`, which is left out
# A release may add a policy without a new format, and no layout depends on it.
_LAYOUT_SETTINGS = CacheConfig.model_fields.keys() - {"policy"}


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
    if len(events) > MAX_EVENTS:
        raise InvalidArgument(f"a record holds {MAX_EVENTS:,} events at most")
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
            if row[-len(_NO_HINTS) :] == _NO_HINTS:
                row = row[: -len(_NO_HINTS)]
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
    sizes, codes, rows = parse(memoryview(payload)[_LENGTH_BYTES:end], _BODY)
    if not sum(sizes) == len(codes) == len(rows):
        raise UnreadableInput("the record's commands, kinds and events do not add up")
    prompts = _Prompts(memoryview(payload)[end:])
    events = map(partial(_decode_event, layout, prompts), codes, rows)
    return [list(islice(events, size)) for size in sizes]


class _Prompts:
    def __init__(self, packed: memoryview) -> None:
        self._packed = packed
        self._bytes_left = _MOST_USES * len(packed)

    def tokens_at(self, offset: int, size: int) -> bytes:
        self._bytes_left -= size
        if 0 <= offset <= offset + size <= len(self._packed) and self._bytes_left >= 0:
            return bytes(self._packed[offset : offset + size])
        raise UnreadableInput("an event refers to tokens that its record does not have")


def _decode_event(layout: Layout, prompts: _Prompts, code: int, raw: msgspec.Raw) -> ev.Event:
    if code >= len(KINDS):
        raise UnreadableInput(f"there is no kind of event with code {code}")
    kind = KINDS[code]
    row = parse(raw, row_decoder(kind))
    if kind in _TOKENS_AT and type(row.tokens) is tuple:
        row.tokens = prompts.tokens_at(*row.tokens)
    event: ev.Event = upgrade(kind, row)
    if event.group >= len(layout.groups):
        raise UnreadableInput(f"{kind.__name__}.group: the cache has no group {event.group}")
    return event


def encode_events(events: Sequence[ev.Event], layout: Layout) -> bytes:
    """The events as a log's record holds them."""
    return b"".join(encode_commands([events] if events else [], layout))


def decode_events(payload: bytes, layout: Layout) -> list[ev.Event]:
    """The inverse of `encode_events`. Raises `UnreadableInput`."""
    return list(chain.from_iterable(decode_commands(payload, layout)))


class _CheckpointRow(msgspec.Struct, forbid_unknown_fields=True):
    snapshot: msgspec.Raw
    time: Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
    gap_cause: Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)] | None


_CHECKPOINT = msgspec.msgpack.Decoder(_CheckpointRow)


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    return _encode({name: getattr(checkpoint, name) for name in _CheckpointRow.__struct_fields__})


def decode_checkpoint(payload: bytes) -> Checkpoint:
    row = parse(payload, _CHECKPOINT)
    snapshot = read_struct(Snapshot, row.snapshot)
    check_snapshot(snapshot)
    return Checkpoint(snapshot, row.time, row.gap_cause)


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
        fields = msgspec.json.decode(payload)
        fields["layout"] = read_struct(Layout, _encode(fields["layout"]))
        header = msgspec.convert(fields, LogHeader)
        settings = _LAYOUT_SETTINGS & header.config.keys()
        layout = CacheConfig(**{name: header.config[name] for name in settings}).layout
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise UnreadableInput(f"the header is malformed: {error!s:.200}") from None
    if header.layout != layout:
        raise UnreadableInput("the header's layout is not that of its config")
    return header
