"""What kvstate asks of a system that keeps objects."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeAlias, runtime_checkable
from urllib.parse import urlsplit

Buffers: TypeAlias = Sequence[memoryview]  # an object's bytes, end to end
Item: TypeAlias = tuple[str, Buffers]

MARKER = "marker-"  # begins the key of a tiny object without which many others are out of reach
_BATCH_BYTES, _BATCH_ITEMS = 16 << 20, 256


@runtime_checkable
class Store(Protocol):
    """What a place for KV must offer: objects of bytes under keys. Implement it to add one.

    Keys are short, and safe as file names. Several background threads call at once. A method may
    raise anything, or hang. A full store should raise `OSError(errno.ENOSPC, ...)`.
    """

    name: str  # for logs, so without credentials
    is_remote: bool  # whether other machines can read it

    def exists(self, keys: Sequence[str]) -> list[bool]:
        """Return for each key whether it has an object."""

    def get_into(self, items: Sequence[Item]) -> Iterator[int | None]:
        """Fill each item's buffers in turn, and yield the object's size, or None if it is absent.

        The caller may stop early, and ignores the buffers of an object of another size.
        """

    def put(self, items: Sequence[Item]) -> None:
        """Create the objects in order. One that exists must stay as it is."""

    def touch(self, keys: Sequence[str]) -> None:
        """Count those that exist as used now, the last one most recently."""

    def delete(self, keys: Sequence[str]) -> None:
        """Remove those that exist."""

    def close(self) -> None: ...


def size_of(buffers: Buffers) -> int:
    return sum(map(len, buffers))


def batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    """As many at a time as are worth one round trip."""
    batch: list[Item] = []
    num_bytes = 0
    for item in items:
        batch.append(item)
        num_bytes += size_of(item[1])
        if num_bytes >= _BATCH_BYTES or len(batch) == _BATCH_ITEMS:
            yield batch
            batch, num_bytes = [], 0
    if batch:
        yield batch


def scatter(value: bytes | memoryview | None, buffers: Buffers) -> int | None:
    """What `get_into` does with a value that a client has returned."""
    if value is None:
        return None
    if len(value) == size_of(buffers):
        rest = memoryview(value)
        for buffer in buffers:
            buffer[:], rest = rest[: len(buffer)], rest[len(buffer) :]
    return len(value)


def public_name(url: str) -> str:
    """The URL without its user, password and options.

    Raises `ValueError` where a password with a slash or the like would pass for a host or a path.
    """
    parts = urlsplit(url)
    if "@" in parts.path + parts.query + parts.fragment or not parts.hostname:
        raise ValueError
    _ = parts.port  # raises unless it is a number
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
