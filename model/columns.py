"""Tables of numbers with two faces, so that one expression serves one row or many.

`Ids` is an int or an index array. `table.face[type(ids)]` has the columns as memoryviews for the
first and as numpy arrays for the second, over the same memory. A comparison then gives a bool or
an array of them, and the functions here read either.
"""

from array import array
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

Ids: TypeAlias = Any
Mask: TypeAlias = Any  # a bool for each of some ids
FEW = 8  # below this many rows, a Python loop is faster than numpy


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
        for name, kind in self.kinds.items():
            column = np.zeros(size, kind)
            setattr(self.many, name, column)
            setattr(self.one, name, (column.view("B") if kind[0] == "V" else column).data)

    def rows(self, count: int) -> list[bytes]:
        """The first rows of each column."""
        return [getattr(self.many, name)[:count].tobytes() for name in self.kinds]

    def fill(self, rows: list[bytes]) -> Self:
        for name, content in zip(self.kinds, rows):
            getattr(self.one, name).cast("B")[: len(content)] = content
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


def first(ids: Ids, mask: Mask) -> int | None:
    """The first id for which the mask is true."""
    if type(ids) is int:
        return ids if mask else None
    index = mask.tobytes().find(1)
    return None if index < 0 else int(ids[index])


def last(ids: Ids, mask: Mask) -> int | None:
    if type(ids) is int:
        return ids if mask else None
    index = mask.tobytes().rfind(1)
    return None if index < 0 else int(ids[index])


def unequal(left: Any, right: Any) -> list[int]:
    """The indices at which two arrays of one type differ."""
    return [] if left.tobytes() == right.tobytes() else (left != right).nonzero()[0].tolist()


def nonzero(values: Ids) -> Ids | None:
    """Those that are not zero, if there are any."""
    if type(values) is int:
        return values or None
    return None if values.tobytes() == bytes(values.nbytes) else values[values.nonzero()]


def pick(ids: Ids, mask: Mask) -> Ids | None:
    """The ids for which the mask is true, if there are any."""
    if type(ids) is int:
        return ids if mask else None
    flags = mask.tobytes()
    return None if 1 not in flags else ids if 0 not in flags else ids[mask]


def survey(numbers: "array[int]") -> tuple[int, int, int | None]:
    """The least, the greatest, and the least that occurs twice."""
    if len(numbers) < 2 * FEW and len(set(numbers)) == len(numbers):
        return min(numbers), max(numbers), None
    ordered = np.frombuffer(numbers[:], np.intc)
    ordered.sort()
    later = ordered[1:]
    return ordered.item(0), ordered.item(-1), first(later, later == ordered[:-1])
