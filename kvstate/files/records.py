"""The records of a JSON file, one at a time.

A record is an outermost JSON object. Between records there may be white space, commas, byte order
marks and the brackets of arrays, which covers JSON lines, one array, arrays appended to each other
and any of them pretty-printed. Memory is that of one chunk and one record, within `limits`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec

from kvstate.errors import UnreadableInput
from kvstate.files import limits
from kvstate.files.scanner import Scan, Scanner, depths_after
from kvstate.files.source import CutOff, Source

T = TypeVar("T")

_FILLER = b" \t\r\n,\x1e\xef\xbb\xbf"  # with the separator of RFC 7464, and a byte order mark
# What is left of a number, a word or an escape when the text stops in the middle of it.
_UNFINISHED = re.compile(r"(\\?u[0-9a-fA-F]{0,4}|[-+.eE]{0,2}|t|tr|tru|f|fa|fal|fals|n|nu|nul)\Z")
_EXCERPT_BYTES = 30
_PRINTED = re.compile(rb"\{'|\w+\(\w+=")
_AS_PRINTED = "; this is what Python's print writes, so save it with json.dumps instead"
_NOT_TEXT = (
    ", which is not text; unpack a zip archive or a file that is compressed twice, "
    "and export other formats as JSON lines"
)


class Record(NamedTuple):
    """One object's text. Its syntax is checked only by `decode`."""

    source: str
    line: int  # where it begins
    number: int  # from 1
    text: bytes

    def decode(self, decoder: "msgspec.json.Decoder[T]") -> T:
        """The value, as the decoder's type. Keys that a `Struct` lacks cost almost nothing."""
        is_short = len(self.text) <= limits.MAX_LENIENT_BYTES
        try:
            try:
                return decoder.decode(self.text)
            except msgspec.ValidationError:
                if is_short:
                    self._parse()  # a syntax error further on is the likelier cause
                raise
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                if not is_short:
                    raise self.error(
                        f"{error}; a record over {limits.MAX_LENIENT_BYTES >> 20} MiB must be "
                        "strict JSON, without NaN"
                    ) from None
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
        self._filler_bytes = 0  # since the last record
        self._begun: bytearray | None = None  # a record that earlier chunks left open

    def records(self) -> Iterator[Record]:
        for chunk, (edges, too_deep_at) in self._scanned():
            done = 0
            for edge in edges:
                if self._begun is None:
                    self._skip(chunk[done:edge])
                    self._begun, self._filler_bytes = bytearray(), 0
                else:
                    yield self._finish(self._begun, chunk[done:edge])
                done = edge
            if self._begun is None:
                self._skip(chunk[done:too_deep_at])
            else:
                self._extend(self._begun, chunk[done:too_deep_at])
            if too_deep_at is not None:
                cause = f"nested more than {limits.MAX_DEPTH} levels deep, which is the limit"
                raise self._refusal(cause)
        self._check_end()

    def _scanned(self) -> Iterator[tuple[bytes, Scan]]:
        """Text that is out of proportion is held back, so no work is spent before its refusal."""
        scanner, held = Scanner(limits.MAX_DEPTH), []
        for chunk in self._source.chunks():
            scan = scanner.scan(chunk)
            held.append((chunk, scan))
            weight = len(chunk) + len(scan.edges) * limits.RECORD_WEIGHT_BYTES // 2
            if self._source.weigh(weight) or scan.too_deep_at is not None:
                yield from held
                held.clear()
        yield from held

    def _finish(self, begun: bytearray, text: bytes) -> Record:
        if begun:
            self._extend(begun, text)
            text = bytes(begun)
            begun.clear()
        record = self._next_record(text)
        if len(text) > limits.MAX_CONTAINERS:
            _check_counts(record)
        self._begun = None
        self._count += 1
        self._line += text.count(b"\n")
        return record

    def _extend(self, begun: bytearray, text: bytes) -> None:
        begun += text
        if len(begun) > limits.MAX_RECORD_BYTES:
            cause = f"the record is over the limit of {limits.MAX_RECORD_BYTES >> 20} MiB"
            raise self._refusal(cause)

    def _skip(self, gap: bytes) -> None:
        if gap.strip(_FILLER):
            depths = depths_after(gap, self._open_arrays)
            at = len(gap) - len(gap.lstrip(_FILLER + b"[]"))  # the first byte that cannot be here
            if depths.min() < 0:
                at = min(at, int((depths < 0).argmax()))
            if at < len(gap):
                self._line += gap.count(b"\n", 0, at)
                excerpt = gap[at:][:_EXCERPT_BYTES].splitlines()[0].decode(errors="replace")
                hint = "" if excerpt.expandtabs().isprintable() else _NOT_TEXT
                hint = _AS_PRINTED if _PRINTED.match(gap, at) else hint
                raise UnreadableInput(
                    f"{self._place}: expected a JSON object, found {excerpt!r}{hint}"
                )
            self._open_arrays = int(depths[-1])
        self._line += gap.count(b"\n")
        self._filler_bytes += len(gap)
        if self._filler_bytes > limits.MAX_FILLER_BYTES:
            raise UnreadableInput(
                f"{self._place}: white space and empty arrays go on past the limit of "
                f"{limits.MAX_FILLER_BYTES >> 20} MiB without a record"
            )

    @property
    def _place(self) -> str:
        return f"{self._source.name}, line {self._line}"

    def _check_end(self) -> None:
        if self._begun is not None:
            raise self._refusal("the last record is cut off", CutOff)
        if self._open_arrays or self._source.is_cut_off:
            what = "its array is never closed" if self._open_arrays else "its data ends too early"
            raise CutOff(f"{self._place}: the input is cut off: {what}")

    def _refusal(self, cause: str, kind: type[UnreadableInput] = UnreadableInput) -> Exception:
        """A broken line swallows those after it, so it can pass for a long, deep or cut record."""
        begun = (self._begun or bytearray()).rstrip(b" \t\r\n\0")
        record = self._next_record(bytes(begun[: limits.MAX_LENIENT_BYTES]))
        text = record.text.decode(errors="replace")
        try:
            json.loads(text, parse_int=len)
        except json.JSONDecodeError as error:
            if not (error.msg.startswith("Unterminated") or _UNFINISHED.match(text, error.pos)):
                return _syntax_error(record, error)
        if len(begun) > len(record.text):
            try:
                msgspec.json.decode(begun, type=msgspec.Raw)
            except msgspec.DecodeError as error:
                if "truncated" not in str(error):
                    return record.error(str(error))
        return kind(str(record.error(cause)))

    def _next_record(self, text: bytes) -> Record:
        return Record(self._source.name, self._line, self._count + 1, text)


def _check_counts(record: Record) -> None:
    count = record.text.count
    if count(b",") >= limits.MAX_VALUES:
        raise record.error(f"the record has more values than the limit of {limits.MAX_VALUES:,}")
    if count(b"{") + count(b"[") > limits.MAX_CONTAINERS:
        raise record.error(
            f"the record has more objects and arrays than the limit of {limits.MAX_CONTAINERS:,}"
        )


def _syntax_error(record: Record, error: json.JSONDecodeError) -> UnreadableInput:
    cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    near = error.doc[error.pos :][:_EXCERPT_BYTES]
    later = f" on line {record.line + error.lineno - 1}" if error.lineno > 1 else ""
    hint = _AS_PRINTED if _PRINTED.match(record.text) else ""
    return record.error(f"not valid JSON: {cause} at {near!r}{later}{hint}")
