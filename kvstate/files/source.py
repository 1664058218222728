"""A file or pipe as a stream of UTF-8, whatever its compression and encoding.

Both are told from the first bytes, never from the name, and nothing seeks, so pipes work too.
"""

import codecs
import io
import json
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Self

import xopen

from kvstate.errors import UnreadableInput
from kvstate.files import limits

CHUNK_BYTES = 1 << 18

# xopen's two faster gzip readers drop the last text before a cut; the standard library's keeps it.
xopen.igzip = xopen.gzip_ng = None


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
                self._file = _CountingReader(file)
                buffered = stack.enter_context(io.BufferedReader(self._file))
                self._stream: Any = stack.enter_context(xopen.xopen(buffered, "rb", threads=0))
            except OSError as error:
                raise UnreadableInput(f"cannot read {self.name}: {error.strerror}") from None
            self.size = _size_of(file)  # in bytes as stored; None for a pipe
            self.head = self._read()
            self._cleanup = stack.pop_all()

    @property
    def position(self) -> int:
        """How much of `size` has been read."""
        return self._file.position

    def first_text(self) -> str:
        """`head` as text, to tell what a file is."""
        return self.head.decode(json.detect_encoding(self.head), "replace")

    def chunks(self) -> Iterator[bytes]:
        """The text, in UTF-8. It can be read once."""
        decoder = codecs.getincrementaldecoder(json.detect_encoding(self.head))("replace")
        chunk = self.head
        while chunk:
            yield decoder.decode(chunk).encode()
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
        except Exception as error:  # each decompressor has errors of its own
            raise UnreadableInput(f"{self.name} is damaged: {error}") from None
        return bytes(chunk)


class _CountingReader(io.RawIOBase):
    """Knows its position even in a pipe. It has no name, so xopen goes by the contents."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self.position += count
        return count


def _size_of(file: Any) -> int | None:
    try:
        status = os.fstat(file.fileno())
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None
