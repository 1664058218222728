"""What the kit needs of a manager."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias


@dataclass(frozen=True, slots=True)
class Stored:
    """An event for `Adapter.drain`: a chain of blocks became reusable.

    `hashes` has one for each block, and `tokens` has the tokens of them all. Only the last block
    may be partly filled. `parent` is the hash of the block before them, or None if they begin a
    prompt.
    """

    hashes: Sequence[Hashable]
    parent: Hashable | None
    tokens: Sequence[int]
    salt: str | None = None  # it is read only if `parent` is None


@dataclass(frozen=True, slots=True)
class Removed:
    """An event for `Adapter.drain`: one copy of each of these blocks is no longer reusable."""

    hashes: Sequence[Hashable]


@dataclass(frozen=True, slots=True)
class Cleared:
    """An event for `Adapter.drain`: no block is reusable any more."""


StreamEvent: TypeAlias = Stored | Removed | Cleared


class Adapter(ABC):
    """Subclass this to let the kit drive your manager. It makes a new one for each example.

    The manager must serve full attention on one tier. `__init__`, `admit`, `commit`, `release` and
    `match` are required. Each optional method that you define lets the kit check more.
    """

    supports_salts: ClassVar[bool] = False  # if not, `salt` is always None
    caches_on_admit: ClassVar[bool] = False  # then `commit` follows `admit` and `append` at once

    @abstractmethod
    def __init__(self, num_blocks: int, tokens_per_block: int) -> None:
        """Make an empty manager, in which one request can use all `num_blocks` blocks.

        If your manager keeps some blocks for itself, add those on top.
        """

    @abstractmethod
    def admit(self, tokens: list[int], salt: str | None) -> tuple[Any, int] | None:
        """Start a request. Return a handle and the length of its hit, or None if it has no room."""

    @abstractmethod
    def commit(self, handle: Any) -> None:
        """Tell the manager that the KV of all the request's tokens is written. This may repeat."""

    @abstractmethod
    def release(self, handle: Any) -> None:
        """End the request, whether or not it was committed."""

    @abstractmethod
    def match(self, tokens: list[int], salt: str | None) -> int:
        """Return how many tokens a request with this prompt would reuse."""

    def drain(self) -> Iterable[StreamEvent] | bytes | None:
        """Optional: return the events since the last call, or None if there are none.

        Give `Stored`, `Removed` and `Cleared` objects, or the bytes of one batch in vLLM's format.
        """
        raise self._not_defined("drain")

    def block_ids(self, handle: Any) -> Sequence[Hashable]:
        """Optional: return the request's block table."""
        raise self._not_defined("block_ids")

    def append(self, handle: Any, token: int) -> bool:
        """Optional: add a generated token. Return False if it has no room; the kit releases it."""
        raise self._not_defined("append")

    def clear(self) -> None:
        """Optional: forget all that is cached. Called only while no request runs."""
        raise self._not_defined("clear")

    def num_available_blocks(self) -> int:
        """Optional: return how many blocks are free or could be evicted."""
        raise self._not_defined("num_available_blocks")

    def close(self) -> None:  # noqa: B027
        """Optional: free what the manager has taken. Called after each example."""

    def _not_defined(self, name: str) -> AttributeError:
        return AttributeError(f"{type(self).__name__} does not define {name}")


def defines(adapter: type[Adapter], method: str) -> bool:
    return getattr(adapter, method) is not getattr(Adapter, method)
