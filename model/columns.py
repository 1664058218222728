"""Tables of numbers with two faces, so that one expression serves one row or many.

`Ids` is an int or an index array. `table.face[type(ids)]` has the columns as memoryviews for the
first and as numpy arrays for the second, over the same memory. A comparison then gives a bool or
an array of them, and the functions here read either. They compare bytes where they can, since
numpy's arithmetic costs several times as much on the few hundred rows of an event.
"""

from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from .zeros import zeros

Ids: TypeAlias = Any
Mask: TypeAlias = Any  # a bool for each of some ids, or one for all of them
FEW = 8  # below this many rows, a Python loop is faster than numpy
_EMPTY = np.empty(0, np.intc)
_UNSIGNED, _INDEX = np.dtype(np.uintc), np.dtype(np.intp)


class Face:
    """Has an attribute for each column."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Table:
    """Columns of zeros. A row takes memory only once it is written to."""

    def __init__(self, kinds: Mapping[str, str], size: int) -> None:
        self.kinds = kinds
        self.one, self.many = Face(), Face()
        self.face: dict[type, Face] = {int: self.one, np.ndarray: self.many}
        self._allocate(size)

    def _allocate(self, size: int) -> None:
        self.size = size
        self._bytes: list[tuple[memoryview, int]] = []
        one, many = self.one, self.many
        for name, kind in self.kinds.items():
            setattr(many, name, column := zeros((size,), kind))
            view = (column.view("B") if kind[0] == "V" else column).data
            setattr(one, name, view)
            self._bytes.append((view.cast("B"), column.itemsize))

    def rows(self, count: int) -> list[bytes]:
        """The first rows of each column."""
        return [view[: count * width].tobytes() for view, width in self._bytes]

    def fill(self, rows: list[bytes]) -> Self:
        for (view, _), content in zip(self._bytes, rows):
            view[: len(content)] = content
        return self

    def enlarge(self, size: int) -> None:
        rows = self.rows(self.size)
        self._allocate(size)
        self.fill(rows)

    def copy(self) -> Self:
        return type(self)(self.kinds, self.size).fill(self.rows(self.size))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kinds, self.size), self.rows(self.size)

    __setstate__ = fill


def ids_of(numbers: Sequence[int]) -> Ids:
    return numbers[0] if len(numbers) == 1 else np.array(numbers, np.intp)


def listed(ids: Ids | None) -> "array[int]":
    if ids is None or type(ids) is int:
        return array("i", () if ids is None else (ids,))
    return array("i", ids.astype(np.intc).tobytes())


def collapsed(values: Any) -> Any:
    """One plain number if all are the same, so that what follows needs no arrays."""
    if type(values) is not np.ndarray:
        return values
    raw = values.tobytes()
    return values.item(0) if raw and raw == raw[: values.itemsize] * len(values) else values


def differs(left: Any, right: Any) -> Mask:
    if type(left) is int or left.tobytes() != right.tobytes():
        return left != right
    return False


def is_zero(values: Any) -> Mask:
    if type(values) is int or np.count_nonzero(values) < len(values):
        return values == 0
    return False


def indices(mask: Mask) -> list[int]:
    return [] if mask is False else mask.nonzero()[0].tolist()


def first(ids: Ids, mask: Mask) -> int | None:
    """The first id for which the mask is true."""
    found = None if mask is False else pick(ids, mask)
    return found if found is None or type(found) is int else found.item(0)


def last(ids: Ids, mask: Mask) -> int | None:
    found = pick(ids, mask)
    return found if found is None or type(found) is int else found.item(-1)


def pick(ids: Ids, mask: Mask) -> Ids | None:
    """The ids for which the mask is true, if there are any."""
    if type(mask) is bool:
        return ids if mask else None
    flags = mask.tobytes()
    if (index := flags.find(1)) < 0:
        return None
    return ids.item(index) if index == flags.rfind(1) else ids[mask]


def nonzero(values: Ids) -> Ids | None:
    if type(values) is int:
        return values or None
    return None if values.tobytes() == bytes(values.nbytes) else values[values.nonzero()]


def num_equal_rows(rows: memoryview, text: bytes, offset: int, width: int) -> int:
    """How many rows of `width` bytes, from the first on, the text has at `offset`."""
    if text.startswith(rows, offset):
        return len(rows) // width
    ends = range(width, len(rows), width)
    return bisect_left(ends, True, key=lambda end: not text.startswith(rows[:end], offset))


class Sieve:
    """Tells whether numbers all differ and lie in a range. What it keeps is scratch."""

    def __init__(self, allowed: range) -> None:
        self.allowed = allowed
        self._marks, self._ramp = zeros((len(allowed),), np.intc), _EMPTY
        # The last numbers to pass, and their index. Blocks are often allocated and then stored.
        self._passed: tuple[bytes | None, Ids] = None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.allowed,)

    def index(self, numbers: "array[int]") -> Ids | None:
        """The numbers as an index array, if they pass."""
        if (raw := numbers.tobytes()) == self._passed[0]:
            return self._passed[1]
        unsigned = np.frombuffer(numbers, _UNSIGNED)  # so one that is too low wraps to too high
        slots = ids = unsigned.astype(_INDEX)
        if self.allowed.start:
            slots = (unsigned - self.allowed.start).astype(_INDEX)
        if len(self._ramp) < len(ids):
            self._ramp = np.arange(2 * len(ids), dtype=np.intc)
        try:
            self._marks[slots] = ramp = self._ramp[: len(ids)]
        except IndexError:
            return None
        if self._marks[slots].tobytes() != ramp.tobytes():
            return None
        self._passed = raw, ids
        return ids
