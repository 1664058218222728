"""What views are made of."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from kvstate.inspection.misses import bytes_text, duration_text


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Iterable[Sequence[object]]


View: TypeAlias = Iterator[str | Table]


def span(start: int, end: int) -> str:
    return str(start) if end == start + 1 else f"{start}-{end - 1}"


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else duration_text(seconds)


def size(num_bytes: int | None) -> str:
    return bytes_text(num_bytes or 0)


def more(count: int, limit: int, what: str) -> Iterator[str]:
    if 0 < limit < count:
        yield f"and {count - limit:,} more {what}; --limit 0 shows all"
