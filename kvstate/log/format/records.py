"""The file format: one line that names it, and then checksummed records.

A record's head has its own checksum, so a length can be trusted before the payload is read. That
tells a record that was cut short from one that was damaged, and lets a reader hop from head to head
to find an event. Every record can be decoded without the others.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest, xxh32_intdigest

from kvstate.log.format.versions import FORMAT
from kvstate.model import Layout, Snapshot

SIGNATURE = b"kvstate-log "
FIRST_LINE = b"%s%d\n" % (SIGNATURE, FORMAT)
SEGMENT_NAME = "{:08d}.kvlog"
SEGMENT_PATTERN = r"[0-9]{8,}\.kvlog"

_FIELDS = struct.Struct("<BQQIQ")
_HEAD_CHECKSUM_BYTES = 4
_HASH_BYTES = 60_000  # xxhash gives up the GIL for more, and a busy thread is slow to give it back
HEAD_BYTES = _FIELDS.size + _HEAD_CHECKSUM_BYTES


class RecordKind(IntEnum):
    HEADER = 1
    EVENTS = 2
    CHECKPOINT = 3
    END = 4


class RecordHead(NamedTuple):
    offset: int
    kind: int
    num_bytes: int  # of the payload
    next_event: int  # the number of the first event in this record or after it
    num_events: int
    checksum: int

    @property
    def end(self) -> int:
        return self.offset + HEAD_BYTES + self.num_bytes


@dataclass(frozen=True, slots=True)
class LogHeader:
    """What a log says of itself. `wall_time` (Unix seconds) and `clock_time` are one moment."""

    format: int
    log_id: str  # shared by the segments of one log
    config: dict[str, Any]  # the `CacheConfig` as JSON, whatever fields its release had
    layout: Layout
    wall_time: float
    clock_time: float
    redacted: bool

    def wall_time_of(self, event_time: float) -> float:
        """Turn an event's `time` into Unix seconds."""
        return self.wall_time + (event_time - self.clock_time)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The state between two commands. `gap_cause` is set if events before it were lost."""

    snapshot: Snapshot
    time: float
    gap_cause: str | None = None


@dataclass(frozen=True, slots=True)
class Gap:
    """Events `first_event` to `last_event` are missing. A checkpoint follows."""

    first_event: int
    last_event: int
    cause: str


@dataclass(frozen=True, slots=True)
class TornTail:
    """The file ends inside the record that begins at `offset`."""

    path: Path
    offset: int
    num_bytes: int


def pack_record(
    kind: int, payload: Sequence[bytes], next_event: int, num_events: int = 0
) -> list[bytes]:
    """The record's head, and then the pieces of its payload, which are not copied."""
    checksum = xxh3_64()
    for piece in payload:
        if len(piece) <= _HASH_BYTES:
            checksum.update(piece)
            continue
        view = memoryview(piece)
        for offset in range(0, len(view), _HASH_BYTES):
            checksum.update(view[offset : offset + _HASH_BYTES])
    size = sum(map(len, payload))
    fields = _FIELDS.pack(kind, size, next_event, num_events, checksum.intdigest())
    return [fields + xxh32_intdigest(fields).to_bytes(_HEAD_CHECKSUM_BYTES, "little"), *payload]


def unpack_head(raw: bytes, offset: int) -> RecordHead | None:
    """The head in these bytes, or None if its checksum is wrong."""
    fields, checksum = raw[: _FIELDS.size], raw[_FIELDS.size :]
    if xxh32_intdigest(fields) != int.from_bytes(checksum, "little"):
        return None
    return RecordHead(offset, *_FIELDS.unpack(fields))


def is_intact(head: RecordHead, payload: bytes) -> bool:
    return len(payload) == head.num_bytes and xxh3_64_intdigest(payload) == head.checksum
