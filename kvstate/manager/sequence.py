"""What the manager knows of a running sequence beyond block state, and the caller's view of it."""

from array import array
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace
from numpy.typing import NDArray

from kvstate.errors import InvalidSequence
from kvstate.manager.retention import NO_STEPS, Step
from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope, check_count, unpack_tokens
from kvstate.state.live import Holder

if TYPE_CHECKING:
    from kvstate.manager.reservations import Reservation


class Running(Struct, eq=False):
    """A request's sequence, a dummy, a pin or a hold. Its tokens are not block state."""

    id: int
    family: int  # the id of the sequence that was admitted; its forks keep it
    holder: Holder
    head: bytes  # the packed tokens that it began with, which forks share
    tail: "array[int]"  # those added since
    tokens_per_block: int
    prompt_length: int
    num_reused: int = 0
    num_committed: int = 0
    media: tuple[Media, ...] = ()
    media_starts: dict[int, tuple[Media, ...]] = field(default_factory=dict)
    retention: tuple[Step, ...] = NO_STEPS
    reservation: "Reservation | None" = None
    finished: bool = False
    row: int | None = None  # in `NextSlots`, once it has decoded

    @property
    def length(self) -> int:
        return len(self.head) // TOKEN_BYTES + len(self.tail)

    def packed(self, start: int, end: int) -> bytes:
        in_head = len(self.head) // TOKEN_BYTES
        tokens = self.head[start * TOKEN_BYTES : end * TOKEN_BYTES]
        if end <= in_head:
            return tokens
        return tokens + self.tail[max(0, start - in_head) : end - in_head].tobytes()

    def cut_to(self, length: int) -> None:
        self.head = self.head[: length * TOKEN_BYTES]
        del self.tail[length - len(self.head) // TOKEN_BYTES :]

    def starts_with(self, prefix: bytes, media: tuple[Media, ...]) -> bool:
        length = len(prefix) // TOKEN_BYTES
        own_media = tuple(item for item in self.media if item.start < length)
        return own_media == media and self.packed(0, length) == prefix

    def twin(self, number: int, holder: Holder) -> "Running":
        return replace(
            self, id=number, holder=holder, tail=self.tail[:], reservation=None, row=None
        )

    def slots(self, group: int, start: int, end: int) -> NDArray[np.int64]:
        size = self.tokens_per_block
        first = start // size
        blocks = np.array(self.holder.tables[group].blocks[first : -(-end // size)], np.int64)
        slots: NDArray[np.int64] = (blocks[:, None] * size + np.arange(size)).ravel()
        return np.maximum(slots[start - first * size : end - first * size], -1)


class BlockHolder:
    """A read-only view of something that holds blocks."""

    __slots__ = ("_running",)

    def __init__(self, running: Running) -> None:
        self._running = running

    @property
    def id(self) -> int:
        """The number that events call it by, in their `sequence` field."""
        return self._running.id

    @property
    def scope(self) -> ReuseScope:
        return self._running.holder.scope

    @property
    def media(self) -> tuple[Media, ...]:
        return self._running.media

    @property
    def tokens(self) -> list[int]:
        return unpack_tokens(self._running.head) + self._running.tail.tolist()

    @property
    def num_tokens(self) -> int:
        return self._running.length

    @property
    def num_committed_tokens(self) -> int:
        """The tokens whose KV is written, the reused ones included."""
        return self._running.num_committed

    @property
    def is_released(self) -> bool:
        return self._running.finished

    @property
    def block_ids(self) -> list[int]:
        """The first group's block table. Any call that takes the sequence may change it."""
        return self._held().holder.tables[0].blocks.tolist()

    def block_table(self, group: int = 0) -> NDArray[np.int32]:
        """A copy of one group's block table, with -1 for blocks behind its window."""
        return np.array(self._held().holder.tables[self._group(group)].blocks, np.int32)

    def slots(
        self, start: int | None = None, end: int | None = None, *, group: int = 0
    ) -> NDArray[np.int64]:
        """`block * tokens_per_block + offset` for each token; by default the uncommitted ones."""
        running = self._held()
        length = running.length
        start = running.num_committed if start is None else check_count("start", start, 0, length)
        end = length if end is None else check_count("end", end, start, length)
        return running.slots(self._group(group), start, end)

    def _group(self, group: int) -> int:
        return check_count("group", group, 0, len(self._running.holder.tables) - 1)

    def _held(self) -> Running:
        if self._running.finished:
            raise InvalidSequence(f"{self!r} was released, so it has no blocks")
        return self._running

    def __repr__(self) -> str:
        request = self._running.holder.request
        return f"<{type(self).__name__} {self.id} of {request!r}, {self.num_tokens} tokens>"


class SequenceHandle(BlockHolder):
    """A running sequence, as `admit` and `fork` return it."""

    __slots__ = ()

    @property
    def request_id(self) -> str | None:
        return self._running.holder.request

    @property
    def num_reused_tokens(self) -> int:
        """The tokens whose KV came from the cache. Prefill begins after them."""
        return self._running.num_reused


class Hold(BlockHolder):
    """Keeps a sequence's blocks in place for a transfer, whatever becomes of the sequence."""

    __slots__ = ()


class Pin(BlockHolder):
    """Keeps a cached prefix on the device."""

    __slots__ = ("expires_at",)

    def __init__(self, running: Running, expires_at: float | None) -> None:
        super().__init__(running)
        self.expires_at = expires_at  # on the manager's clock

    @property
    def name(self) -> str:
        return self._running.holder.request or ""


def running_of(handle: BlockHolder) -> Running:
    return handle._running
