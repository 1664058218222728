"""One file of a log, as a reader sees it: its header, and where its records lie."""

import fcntl
import os
import re
import stat
from pathlib import Path
from typing import BinaryIO

from kvstate.errors import UnreadableInput
from kvstate.log.errors import LogDamaged
from kvstate.log.format.checks import memory_limit
from kvstate.log.format.codec import decode_header
from kvstate.log.format.records import (
    HEAD_BYTES,
    SIGNATURE,
    LogHeader,
    RecordHead,
    RecordKind,
    TornTail,
    is_intact,
    unpack_head,
)
from kvstate.log.format.versions import FORMAT, FORMATS

_CHUNK_BYTES = 1 << 20
_MAX_HEADER_BYTES = 1 << 20
_BODY_KINDS = frozenset({RecordKind.EVENTS, RecordKind.CHECKPOINT, RecordKind.END})
_PACKED = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
}


class NoHeaderYet(UnreadableInput):
    """What there is could be the start of a log."""


class Segment:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.heads: list[RecordHead] = []  # of the complete records after the header
        self.torn_tail: TornTail | None = None
        self.damage: LogDamaged | None = None  # a head past which no record can be found
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnreadableInput(f"{path} is not a regular file; a log is read by seeking in it")
        with self.open() as file:
            self.header, self._end = self._read_header(file)
            self._opening = os.pread(file.fileno(), self._end, 0)

    @property
    def last_event(self) -> int:
        return self.heads[-1].next_event + self.heads[-1].num_events - 1 if self.heads else -1

    @property
    def ended(self) -> bool:
        return bool(self.heads) and self.heads[-1].kind == RecordKind.END

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def is_being_written(self) -> bool:
        try:
            with self.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:  # it is gone, or its file system has no locks
            return False
        return False

    def scan(self) -> None:
        """Find the records that have been added, reading only their heads."""
        with self.open() as file:
            size = os.fstat(file.fileno()).st_size
            if size < self._end or file.read(len(self._opening)) != self._opening:
                raise UnreadableInput(f"{self.path} was cut or replaced while it was being read")
            cause = self._find_heads(file, size)
        self.damage = LogDamaged(self.path, self._end, cause, self.last_event) if cause else None
        is_torn = cause is None and self._end < size
        self.torn_tail = TornTail(self.path, self._end, size - self._end) if is_torn else None

    def payload(self, file: BinaryIO, head: RecordHead) -> bytes:
        limit = _MAX_HEADER_BYTES if head.kind == RecordKind.HEADER else memory_limit()
        if head.num_bytes > limit:
            raise UnreadableInput(
                f"the record has {head.num_bytes:,} bytes; the limit is {limit:,}"
            )
        file.seek(head.offset + HEAD_BYTES)
        payload = file.read(head.num_bytes)
        if not is_intact(head, payload):
            raise UnreadableInput("the record's checksum is wrong")
        return payload

    def _find_heads(self, file: BinaryIO, size: int) -> str | None:
        """Returns what is wrong at the place where it stopped, if anything is."""
        while self._end < size:
            if self.ended:
                return "there are bytes after the end of the log"
            raw = os.pread(file.fileno(), HEAD_BYTES, self._end)
            if len(raw) < HEAD_BYTES:
                break
            head = unpack_head(raw, self._end)
            if head is None:
                return None if _only_zeros(file, self._end) else "the record's head is corrupt"
            if head.kind not in _BODY_KINDS or bool(head.num_events) != (
                head.kind == RecordKind.EVENTS
            ):
                return f"a record cannot be of kind {head.kind} with {head.num_events} events"
            if head.end > size:
                break
            self.heads.append(head)
            self._end = head.end
        return None

    def _read_header(self, file: BinaryIO) -> tuple[LogHeader, int]:
        version = self._format_of(file.readline(64))
        offset, raw = file.tell(), file.read(HEAD_BYTES)
        head = unpack_head(raw, offset) if len(raw) == HEAD_BYTES else None
        if len(raw) < HEAD_BYTES or (head and head.end > os.fstat(file.fileno()).st_size):
            raise NoHeaderYet(f"{self.path} is torn inside its header, so it has no events")
        try:
            if head is None or head.kind != RecordKind.HEADER:
                raise UnreadableInput("the header's head is corrupt")
            header = decode_header(self.payload(file, head))
            if header.format != version:
                raise UnreadableInput(f"the header is of format {header.format}")
        except UnreadableInput as error:
            raise LogDamaged(self.path, offset, str(error), -1) from None
        return header, head.end

    def _format_of(self, line: bytes) -> int:
        if found := re.fullmatch(re.escape(SIGNATURE) + rb"([1-9][0-9]*)(\r?)\n", line):
            if found[2]:
                raise UnreadableInput(
                    f"{self.path} had its line ends changed; copy a log as binary"
                )
            if int(found[1]) in FORMATS:
                return int(found[1])
            raise UnreadableInput(
                f"{self.path} is a log of format {int(found[1])}, and this kvstate reads formats "
                f"up to {FORMAT}; upgrade kvstate"
            )
        if SIGNATURE.startswith(line.rstrip(b"0123456789")) and not line[:1].isdigit():
            what = "is torn inside its header" if line else "is empty"
            raise NoHeaderYet(f"{self.path} {what}, so it has no events")
        for magic, name in _PACKED.items():
            if line.startswith(magic):
                raise UnreadableInput(f"{self.path} is compressed with {name}; unpack it first")
        raise UnreadableInput(f"{self.path} is not a kvstate log: offset 0 has no log's signature")


def _only_zeros(file: BinaryIO, offset: int) -> bool:
    """A power cut can leave a file with its new length and without its new contents."""
    file.seek(offset)
    while chunk := file.read(_CHUNK_BYTES):
        if chunk.count(0) < len(chunk):
            return False
    return True
