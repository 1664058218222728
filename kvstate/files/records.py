"""The records of a JSON file, one at a time.

A record is an outermost JSON object. Between records there may be white space, commas, byte order
marks and the brackets of arrays, which covers JSON lines, one array, arrays appended to each other
and any of them pretty-printed. Memory is that of one chunk and one record.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec

from kvstate.errors import UnreadableInput
from kvstate.files.scanner import Scanner
from kvstate.files.source import CutOff, Source

MAX_RECORD_BYTES = 64 << 20
MAX_DEPTH = 64

T = TypeVar("T")

_FILLER = b" \t\r\n,\x1e\xef\xbb\xbf"  # with the separator of RFC 7464, and a byte order mark
_NOT_FILLER = re.compile(b"[^" + _FILLER + b"]")
# What is left of a number, a word or an escape when the text stops in the middle of it.
_UNFINISHED = re.compile(r"(\\?u[0-9a-fA-F]{0,4}|[-+.eE]{0,2}|t|tr|tru|f|fa|fal|fals|n|nu|nul)\Z")
_EXCERPT_BYTES = 30


class Record(NamedTuple):
    """One object's text. Its syntax is checked only by `decode`."""

    source: str
    line: int  # where it begins
    number: int  # from 1
    text: bytes

    def decode(self, decoder: "msgspec.json.Decoder[T]") -> T:
        """The value, as the decoder's type. Keys that a `Struct` lacks cost almost nothing."""
        try:
            try:
                return decoder.decode(self.text)
            except msgspec.ValidationError:
                self._parse()  # a syntax error further on is the likelier cause
                raise
            except (msgspec.DecodeError, UnicodeDecodeError):
                value: T = msgspec.convert(self._parse(), decoder.type, strict=decoder.strict)
                return value
        except msgspec.ValidationError as error:
            raise self.error(str(error).replace("`$.", "`")) from None

    def error(self, cause: str) -> UnreadableInput:
        """An error to raise, which names this record's place."""
        place = f"line {self.line}" + f" (record {self.number})" * (self.number != self.line)
        return UnreadableInput(f"{self.source}, {place}: {cause}")

    def _parse(self) -> Any:
        """The standard library is slower, but takes NaN as Python writes it, and names places."""
        try:
            return json.loads(self.text.decode(errors="replace"))
        except json.JSONDecodeError as error:
            raise _syntax_error(self, error) from None
        except ValueError:
            raise self.error("a number has too many digits") from None


def read_records(source: Source) -> Iterator[Record]:
    """Yield each record, or raise `UnreadableInput` on reaching a fault.

    If the input stops within a record or an array, `CutOff` is raised after the last whole record,
    so the caller can warn or refuse.
    """
    return _Splitter(source).records()


class _Splitter:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._line = 1  # of the first byte not yet dealt with
        self._count = 0
        self._open_arrays = 0
        self._begun: bytearray | None = None  # a record that earlier chunks left open

    def records(self) -> Iterator[Record]:
        scanner = Scanner(MAX_DEPTH)
        for chunk in self._source.chunks():
            edges, too_deep_at = scanner.scan(chunk)
            done = 0
            for edge in edges:
                if self._begun is None:
                    self._skip(chunk[done:edge])
                    self._begun = bytearray()
                else:
                    yield self._finish(self._begun, chunk[done:edge])
                done = edge
            if self._begun is None:
                self._skip(chunk[done:too_deep_at])
            else:
                self._extend(self._begun, chunk[done:too_deep_at])
            if too_deep_at is not None:
                raise self._refusal(f"nested more than {MAX_DEPTH} levels deep, which is the limit")
        self._check_end()

    def _finish(self, begun: bytearray, text: bytes) -> Record:
        if begun or len(text) > MAX_RECORD_BYTES:
            self._extend(begun, text)
            text = bytes(begun)
        record = self._next_record(text)
        self._begun = None
        self._count += 1
        self._line += text.count(b"\n")
        return record

    def _extend(self, begun: bytearray, text: bytes) -> None:
        begun += text
        if len(begun) > MAX_RECORD_BYTES:
            del begun[1 << 20 :]  # enough to tell a broken line, and quick to parse
            raise self._refusal(f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB")

    def _skip(self, gap: bytes) -> None:
        if gap.strip(_FILLER):
            for found in _NOT_FILLER.finditer(gap):
                self._open_arrays += 1 if found[0] == b"[" else -1
                if found[0] not in b"[]" or self._open_arrays < 0:
                    self._line += gap.count(b"\n", 0, found.start())
                    excerpt = gap[found.start() :][:_EXCERPT_BYTES].splitlines()[0]
                    raise UnreadableInput(
                        f"{self._source.name}, line {self._line}: expected a JSON object, "
                        f"found {excerpt.decode(errors='replace')!r}"
                    )
        self._line += gap.count(b"\n")

    def _check_end(self) -> None:
        if self._begun is not None:
            raise self._refusal("the last record is cut off", CutOff)
        if self._open_arrays or self._source.is_cut_off:
            what = "its array is never closed" if self._open_arrays else "its data ends too early"
            raise CutOff(f"{self._source.name}, line {self._line}: the input is cut off: {what}")

    def _refusal(self, cause: str, kind: type[UnreadableInput] = UnreadableInput) -> Exception:
        """A broken line swallows those after it, so it can pass for a long, deep or cut record."""
        record = self._next_record(bytes(self._begun or b""))
        text = record.text.decode(errors="replace").rstrip(" \t\r\n\0")
        try:
            json.loads(text, parse_int=len)
        except json.JSONDecodeError as error:
            if not (error.msg.startswith("Unterminated") or _UNFINISHED.match(text, error.pos)):
                return _syntax_error(record, error)
        return kind(str(record.error(cause)))

    def _next_record(self, text: bytes) -> Record:
        return Record(self._source.name, self._line, self._count + 1, text)


def _syntax_error(record: Record, error: json.JSONDecodeError) -> UnreadableInput:
    cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    near = error.doc[error.pos :][:_EXCERPT_BYTES]
    later = f" on line {record.line + error.lineno - 1}" if error.lineno > 1 else ""
    return record.error(f"not valid JSON: {cause} at {near!r}{later}")
