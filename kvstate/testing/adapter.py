"""What the kit needs of a manager."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias


@dataclass(frozen=True, slots=True)
class Stored:
    """A chain of blocks became reusable. Only the last may be partly filled."""

    hashes: Sequence[Hashable]
    parent: Hashable | None
    tokens: Sequence[int]
    salt: str | None = None  # read only at the root


@dataclass(frozen=True, slots=True)
class Removed:
    """One copy of each of these blocks is no longer reusable."""

    hashes: Sequence[Hashable]


@dataclass(frozen=True, slots=True)
class Cleared:
    """No block is reusable any more."""


StreamEvent: TypeAlias = Stored | Removed | Cleared


class Adapter(ABC):
    """One empty manager of full attention on one tier. The kit makes a new one for each example.

    Four methods are required. Each optional one that a subclass defines adds steps or checks.
    """

    supports_salts: ClassVar[bool] = False  # if not, `salt` is always None
    caches_on_admit: ClassVar[bool] = False  # then `commit` follows `admit` and `append` at once

    @abstractmethod
    def __init__(self, num_blocks: int, tokens_per_block: int) -> None:
        """One request must be able to use all `num_blocks`; add any that the manager reserves."""

    @abstractmethod
    def admit(self, tokens: list[int], salt: str | None) -> tuple[Any, int] | None:
        """Take a whole prompt. Returns a handle and the tokens reused, or None for lack of room."""

    @abstractmethod
    def commit(self, handle: Any) -> None:
        """The KV of all of the request's tokens is written."""

    @abstractmethod
    def release(self, handle: Any) -> None:
        """End the request, whether or not it was committed."""

    @abstractmethod
    def match(self, tokens: list[int], salt: str | None) -> int:
        """How many tokens a request with this prompt would reuse."""

    def drain(self) -> Iterable[StreamEvent] | bytes | None:
        """Optional: the events since the last call, or one batch of them in vLLM's wire format."""
        raise self._not_defined("drain")

    def block_ids(self, handle: Any) -> Sequence[Hashable]:
        """Optional: the request's block table."""
        raise self._not_defined("block_ids")

    def append(self, handle: Any, token: int) -> bool:
        """Optional: add a generated token. False for lack of room; the request is then released."""
        raise self._not_defined("append")

    def clear(self) -> None:
        """Optional: forget all that is cached. Called only while no request runs."""
        raise self._not_defined("clear")

    def num_available_blocks(self) -> int:
        """Optional: how many blocks are blank or evictable."""
        raise self._not_defined("num_available_blocks")

    def close(self) -> None:  # noqa: B027
        """Optional: free what the manager has taken. Called after each example."""

    def _not_defined(self, name: str) -> AttributeError:
        return AttributeError(f"{type(self).__name__} does not define {name}")


def defines(adapter: type[Adapter], method: str) -> bool:
    return getattr(adapter, method) is not getattr(Adapter, method)
