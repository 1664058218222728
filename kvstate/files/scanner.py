"""Finding where JSON objects begin and end, a chunk at a time and without parsing them.

Only quotes and brackets matter. Their positions go through numpy, so the cost in Python is per
record, and the few values that are carried from chunk to chunk let a record be of any length.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_QUOTE, _OPEN_OBJECT, _CLOSE_OBJECT = b'"{}'
_IS_MARK = bytes(byte in b'"{}[]' for byte in range(256))
_STEPS = bytes(((byte in b"{[") - (byte in b"}]")) % 256 for byte in range(256))


def depths_after(brackets: bytes, depth: int) -> NDArray[np.int32]:
    """How deep the text is after each byte, if it has no strings and begins at `depth`."""
    steps = np.frombuffer(brackets.translate(_STEPS), np.int8)
    depths: NDArray[np.int32] = steps.cumsum(dtype=np.int32) + depth
    return depths


class Scan(NamedTuple):
    edges: list[int]  # where outermost objects begin and end, by turns
    too_deep_at: int | None  # the first bracket past the limit; no edge follows it


class Scanner:
    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self._depth = 0
        self._open_objects = 0
        self._in_string = False
        self._escaped = False

    def scan(self, chunk: bytes) -> Scan:
        """What the next chunk holds. Past a syntax error the answer means nothing."""
        chunk = self._without_escapes(chunk)
        places = np.flatnonzero(np.frombuffer(chunk.translate(_IS_MARK), np.bool_))
        marks = np.frombuffer(chunk, np.uint8)[places]
        if not len(marks):
            return Scan([], None)
        quotes = marks == _QUOTE
        in_string = np.logical_xor.accumulate(quotes) ^ self._in_string
        self._in_string = bool(in_string[-1])
        is_bracket = ~(in_string | quotes)
        places, marks = places[is_bracket], marks[is_bracket]
        if not len(marks):
            return Scan([], None)
        opens, closes = marks == _OPEN_OBJECT, marks == _CLOSE_OBJECT
        depths = depths_after(marks.tobytes(), self._depth)
        objects = self._open_objects + np.cumsum(opens.view(np.int8) - closes, dtype=np.int32)
        self._depth, self._open_objects = int(depths[-1]), int(objects[-1])
        is_edge = opens & (objects == 1) | closes & (objects == 0)
        edges = places[is_edge] + closes[is_edge]
        if depths.max() <= self._max_depth:
            return Scan(edges.tolist(), None)
        too_deep_at = int(places[np.argmax(depths > self._max_depth)])
        return Scan(edges[edges <= too_deep_at].tolist(), too_deep_at)

    def _without_escapes(self, chunk: bytes) -> bytes:
        """The same length of text, with escaped quotes and backslashes blanked out."""
        if self._escaped and chunk:
            chunk, self._escaped = b" " + chunk[1:], False
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
            self._escaped = chunk.endswith(b"\\")
        return chunk
