"""A file or pipe as a stream of UTF-8, whatever its compression and encoding.

Both are told from the first bytes, never from the name, and nothing seeks, so pipes work too.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Self

from kvstate.errors import UnreadableInput
from kvstate.files import limits

CHUNK_BYTES = 1 << 18
_MAGIC_BYTES = 8
_STORED_PIECE_BYTES = 1 << 14  # so that `position` is never far ahead of the text
_DECOMPRESSORS: dict[bytes, Callable[[Any], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"BZh": bz2.open,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through `zstd -dc`",
    b"PAR1": "a Parquet file; export it as JSON lines",
    **dict.fromkeys(_DECOMPRESSORS, "compressed twice; unpack it once first"),
}


class CutOff(UnreadableInput):
    """The input ends too early. Every whole record before that point has been delivered."""


class Source:
    """An open input; `-` is standard input. `head` is its beginning, after decompression."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = "standard input" if path == "-" else os.fspath(path)
        self.is_cut_off = False  # whether compressed data or a character was left unfinished
        self._excess = self._weighed_up_to = 0
        with ExitStack() as stack:
            try:
                file = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
                self._file = _Rewound(file)
            except OSError as error:
                raise UnreadableInput(f"cannot read {self.name}: {error.strerror}") from None
            self.size = _size_of(file)  # in bytes as stored; None for a pipe
            self._stream: io.BufferedIOBase = stack.enter_context(io.BufferedReader(self._file))
            for magic, decompressor in _DECOMPRESSORS.items():
                if self._file.magic.startswith(magic):
                    self._stream = stack.enter_context(decompressor(self._stream))
            self.head = self._read()
            self._cleanup = stack.pop_all()

    @property
    def position(self) -> int:
        """How much of `size` has been read."""
        return self._file.position

    def chunks(self) -> Iterator[bytes]:
        """The text, in UTF-8. It can be read once."""
        for magic, what in _OTHER_FORMATS.items():
            if self.head.startswith(magic):
                raise UnreadableInput(f"{self.name} is {what}")
        encoding = json.detect_encoding(self.head)
        decoder = codecs.getincrementaldecoder(encoding)()
        chunk, line = self.head, 1
        while chunk:
            if not encoding.startswith("utf-8"):
                try:
                    chunk = decoder.decode(chunk).encode()
                except UnicodeDecodeError as error:
                    line += error.object[: error.start].count(b"\n")
                    raise UnreadableInput(
                        f"{self.name}, line {line}: not {encoding.upper()} text, though it begins "
                        "like that; save it as JSON in UTF-8"
                    ) from None
                line += chunk.count(b"\n")
            yield chunk
            chunk = self._read()
        self.is_cut_off |= bool(decoder.getstate()[0])

    def binary_chunks(self) -> Iterator[bytes]:
        """The bytes of an input that is not text. They can be read once."""
        chunk, num_zeros = self.head, 0
        while chunk:
            self.weigh(len(chunk))
            num_zeros = 0 if chunk.strip(b"\0") else num_zeros + len(chunk)
            if num_zeros > limits.MAX_FILLER_BYTES:
                raise UnreadableInput(
                    f"{self.name} is damaged: it has more zeros in a row than the limit of "
                    f"{limits.MAX_FILLER_BYTES >> 20} MiB"
                )
            yield chunk
            chunk = self._read()

    def weigh(self, num_bytes: int) -> bool:
        """Count what was last unpacked, and say whether it is in proportion to the file.

        An ordinary beginning earns no credit for the rest.
        """
        earned = limits.MAX_EXPANSION * (self.position - self._weighed_up_to)
        self._excess, self._weighed_up_to = max(0, self._excess + num_bytes - earned), self.position
        if self._excess > limits.EXPANSION_ALLOWANCE_BYTES:
            raise UnreadableInput(
                f"{self.name} unpacks to more than the limit of {limits.MAX_EXPANSION:,} bytes, or "
                f"about {limits.MAX_EXPANSION / limits.RECORD_WEIGHT_BYTES:.0f} records, for each "
                "stored byte; if it is meant to repeat itself so, unpack it first"
            )
        return not self._excess

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self) -> bytes:
        """A full chunk, gathered piece by piece so that data before a sudden end is not lost."""
        chunk = bytearray()
        try:
            while len(chunk) < CHUNK_BYTES and not self.is_cut_off:
                if not (piece := self._stream.read1(CHUNK_BYTES - len(chunk))):
                    break
                chunk += piece
        except EOFError:
            self.is_cut_off = True
        except (OSError, zlib.error, lzma.LZMAError) as error:
            raise UnreadableInput(f"{self.name} is damaged: {error}") from None
        return bytes(chunk)


class _Rewound(io.RawIOBase):
    """A stream whose first bytes can be looked at and are then read again."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.magic: bytes = file.read(_MAGIC_BYTES)
        self.position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.magic[self.position :][: len(buffer)]
        data = data or self._file.read(min(len(buffer), _STORED_PIECE_BYTES))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def _size_of(file: Any) -> int | None:
    try:
        status = os.fstat(file.fileno())
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None
