"""The form of the page's data: parts that the script unpacks only when it needs them.

A part is a JSON document and tables of integers, deflated. `unpack` in data.js reads it.
"""

import zlib
from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvstate.inspection.index.file import Index

Column: TypeAlias = NDArray[np.int64]
Table: TypeAlias = dict[str, Column]

MOST = 1 << 50  # in size; differences of such numbers are exact in JavaScript


class Names(dict[str | None, int]):
    """Numbers each name as it is first looked up."""

    def __missing__(self, name: str | None) -> int:
        return self.setdefault(name, len(self))


def table_of(index: Index, query: str, *values: object) -> Table:
    """The query's columns, by their names. All must be integers."""
    cursor = index.database.execute(query, values)
    names = [name for name, *_ in cursor.description]
    cells = np.fromiter(chain.from_iterable(cursor), np.int64)
    return dict(zip(names, cells.reshape(-1, len(names)).T))


def rows_of(table: Table, chosen: Any) -> Table:
    return {name: column[chosen] for name, column in table.items()}


def joined(*tables: Table) -> Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def pack(document: Mapping[str, object], tables: Mapping[str, Table]) -> bytes:
    """A column goes one byte of all its numbers at a time, which deflates best."""
    columns, planes = [], []
    for table_name, table in tables.items():
        for name, column in table.items():
            plain, steps = _unsigned(column), _unsigned(np.diff(column, prepend=0))
            is_stepped = bool(np.log2(steps + 1).sum() < np.log2(plain + 1).sum())
            numbers = steps if is_stepped else plain
            width = (int(numbers.max(initial=0)).bit_length() + 7) // 8
            planes.append(numbers.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes())
            columns.append([table_name, name, len(column), width, is_stepped])
    head = msgspec.json.encode({**document, "columns": columns})
    return zlib.compress(b"".join([head, b"\n", *planes]))


def _unsigned(column: Column) -> NDArray[np.uint64]:
    return (column << 1 ^ column >> 63).astype("<u8")
