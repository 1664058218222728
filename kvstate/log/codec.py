"""Events, snapshots and headers to and from the payloads of records.

An event is a MessagePack array of its fields and then its kind. What a sequence stores nearly
always repeats its prompt, and the blocks that it stores or releases repeat those that it was given.
Where the same record has them already, their length in bytes stands in their place.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import astuple
from pydantic import ValidationError

from kvstate.errors import UnreadableInput
from kvstate.log.records import Checkpoint, LogHeader
from kvstate.log.soundness import check_layout, check_snapshot
from kvstate.model import events as ev
from kvstate.model.schema import describe, packed_validator, row_validator
from kvstate.model.snapshot import Snapshot
from kvstate.model.terms import TOKEN_BYTES, Layout

Row: TypeAlias = list[Any]

# A kind's code is its place here, for ever: new kinds go at the end, in a new format.
KINDS: tuple[type[ev.Event], ...] = (
    *(ev.Created, ev.Admitted, ev.Forked, ev.Reused, ev.Allocated, ev.Copied, ev.Stored),
    *(ev.Deduplicated, ev.Released, ev.Finished, ev.Detached, ev.LeafFreed, ev.Evicted),
    *(ev.SubtreeReleased, ev.Moved, ev.Reprioritized),
)
_CODES = {kind: code for code, kind in enumerate(KINDS)}
_SEQUENCE, _GROUP, _START, _BLOCKS = map(
    ev.Stored.__struct_fields__.index, ("sequence", "group", "start", "blocks")
)
_TOKENS: dict[type[ev.Event], int] = {
    kind: kind.__struct_fields__.index("tokens") for kind in (ev.Stored, ev.Deduplicated)
}
_GIVING = frozenset({ev.Reused, ev.Allocated})
_REPEATING = frozenset({ev.Released, *_TOKENS})
_ID_BYTES = 4
_MOST_REPEATS = 4  # bounds how much larger than its record the decoded events can be


def _as_buffer(value: object) -> memoryview:
    if not isinstance(value, array):
        raise TypeError(f"a log cannot hold {type(value).__name__}")
    return memoryview(value)


class _Known:
    """The prompts and tables that one record has spelled out so far."""

    __slots__ = ("credit", "prompts", "tables")

    def __init__(self) -> None:
        self.prompts: dict[int | None, bytes] = {}
        self.tables: dict[tuple[int | None, int], tuple[int, bytearray]] = {}  # from an index on
        self.credit = 0  # the bytes that may still be left out

    def note_prompt(self, event: ev.Admitted) -> None:
        self.prompts[event.sequence] = event.tokens
        self.credit += _MOST_REPEATS * len(event.tokens)

    def note_blocks(self, event: ev.Reused | ev.Allocated) -> None:
        key = event.sequence, event.group
        table = self.tables.get(key)
        if table is not None and len(table[1]) == (event.start - table[0]) * _ID_BYTES:
            table[1].extend(event.blocks.tobytes())
        else:
            self.tables[key] = event.start, bytearray(event.blocks)
        self.credit += _MOST_REPEATS * _ID_BYTES * len(event.blocks)

    def shorten(self, event: Any, row: Row, block_bytes: int) -> None:
        """Put lengths in the row in place of what the record already has."""
        table = self.tables.get((event.sequence, event.group))
        size = len(event.blocks) * _ID_BYTES
        if (
            table is not None
            and event.start >= table[0]
            and size <= self.credit
            and table[1].startswith(event.blocks, (event.start - table[0]) * _ID_BYTES)
        ):
            row[_BLOCKS] = size
            self.credit -= size
        index = _TOKENS.get(type(event))
        if index is not None and (prompt := self.prompts.get(event.sequence)):
            size = len(event.tokens)
            if size <= self.credit and prompt.startswith(event.tokens, event.start * block_bytes):
                row[index] = size
                self.credit -= size

    def lengthen(self, kind: type[ev.Event], row: Row, block_bytes: int) -> None:
        """Undo `shorten`. A row too malformed for that is left for validation to refuse."""
        sequence, group, start = row[_SEQUENCE], row[_GROUP], row[_START]
        if not type(sequence) is type(group) is type(start) is int:
            return
        if type(row[_BLOCKS]) is int:
            first, table = self.tables.get((sequence, group), (0, bytearray()))
            row[_BLOCKS] = self._repeat(table, (start - first) * _ID_BYTES, row[_BLOCKS])
        index = _TOKENS.get(kind)
        if index is not None and type(row[index]) is int:
            prompt = self.prompts.get(sequence, b"")
            row[index] = self._repeat(prompt, start * block_bytes, row[index])

    def _repeat(self, source: bytes | bytearray, offset: int, size: int) -> bytes:
        self.credit -= size
        if min(offset, size, self.credit) < 0 or offset + size > len(source):
            raise UnreadableInput("an event repeats tokens or blocks that its record does not have")
        return bytes(source[offset : offset + size])


class EventPacker:
    """Collects whole commands for one record."""

    def __init__(self, layout: Layout) -> None:
        self._block_bytes = layout.tokens_per_block * TOKEN_BYTES
        self._known = _Known()
        self._commands: list[list[Row]] = []
        self.awaited: set[int | None] = set()  # sequences whose prompt is yet to be repeated

    def add(self, command: Iterable[ev.Event]) -> None:
        known, rows = self._known, []
        event: Any
        for event in command:
            kind = type(event)
            row = [*astuple(event), _CODES[kind]]
            if kind in _GIVING:
                known.note_blocks(event)
            elif kind in _REPEATING:
                known.shorten(event, row, self._block_bytes)
                self.awaited.discard(event.sequence)
            elif kind is ev.Admitted:
                known.note_prompt(event)
                self.awaited.add(event.sequence)
            rows.append(row)
        self._commands.append(rows)

    def pack(self) -> bytes:
        return msgspec.msgpack.encode(self._commands, enc_hook=_as_buffer)


def decode_commands(payload: bytes, layout: Layout) -> list[list[ev.Event]]:
    commands = _unpack(payload)
    if type(commands) is not list or not all(type(rows) is list and rows for rows in commands):
        raise UnreadableInput("the record is not a list of commands")
    known, block_bytes = _Known(), layout.tokens_per_block * TOKEN_BYTES
    return [[_decode_row(row, known, block_bytes) for row in rows] for rows in commands]


def _decode_row(row: object, known: _Known, block_bytes: int) -> ev.Event:
    code = row.pop() if type(row) is list and row else None
    if type(row) is not list or type(code) is not int or not 0 <= code < len(KINDS):
        raise UnreadableInput("an event is of no known kind")
    kind = KINDS[code]
    if len(row) != len(kind.__struct_fields__):
        raise UnreadableInput(f"{kind.__name__} cannot have {len(row)} fields")
    if kind in _REPEATING:
        known.lengthen(kind, row, block_bytes)
    try:
        event: Any = kind(*row_validator(kind)(row))
    except ValidationError as error:
        raise UnreadableInput(describe(error, kind)) from None
    if kind in _GIVING:
        known.note_blocks(event)
    elif kind is ev.Admitted:
        known.note_prompt(event)
    decoded: ev.Event = event
    return decoded


def encode_events(events: Sequence[ev.Event], layout: Layout) -> bytes:
    """The events as a log's record holds them."""
    packer = EventPacker(layout)
    if events:
        packer.add(events)
    return packer.pack()


def decode_events(payload: bytes, layout: Layout) -> list[ev.Event]:
    """The inverse of `encode_events`. Raises `UnreadableInput`."""
    return [event for command in decode_commands(payload, layout) for event in command]


class _CheckpointFields(msgspec.Struct):
    snapshot: Snapshot
    time: float
    gap_cause: str | None


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    fields = _CheckpointFields(checkpoint.snapshot, checkpoint.time, checkpoint.gap_cause)
    return msgspec.msgpack.encode(fields, enc_hook=_as_buffer)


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
    except (ValueError, RecursionError) as error:
        raise UnreadableInput(f"the header is malformed: {error!s:.200}") from None
    check_layout(header.layout)
    return header


def _unpack(payload: bytes) -> Any:
    try:
        return msgspec.msgpack.decode(payload)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise UnreadableInput(f"the record is not MessagePack: {error!s:.200}") from None


def _validate(kind: type[msgspec.Struct], value: object) -> Any:
    try:
        return packed_validator(kind)(value)
    except ValidationError as error:
        raise UnreadableInput(describe(error)) from None
