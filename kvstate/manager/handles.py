"""The caller's read-only views of what holds blocks."""

import numpy as np
from numpy.typing import NDArray

from kvstate.errors import InvalidArgument, InvalidSequence
from kvstate.manager.progress import FinalCounts, Progress
from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope, check_count, unpack_tokens


class Handle:
    __slots__ = ("_progress",)

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        progress.handle = self

    @property
    def id(self) -> int:
        """The number that events call it by, in their `sequence` field."""
        return self._progress.sequence.id

    @property
    def scope(self) -> ReuseScope:
        """Its adapter and salt."""
        return self._progress.sequence.scope

    @property
    def media(self) -> tuple[Media, ...]:
        """Its prompt's media items."""
        return self._progress.prompt.media

    @property
    def tokens(self) -> list[int]:
        """A new list of all its named tokens. `last_tokens` costs less in a decode loop."""
        return unpack_tokens(self._progress.head) + self._progress.tail.tolist()

    def last_tokens(self, count: int = 1) -> list[int]:
        """Return `tokens[-count:]`, without making a copy of the others."""
        head, tail = self._progress.head, self._progress.tail
        from_head = max(0, check_count("count", count, 1) - len(tail))
        earlier = head[max(0, len(head) - from_head * TOKEN_BYTES) :]
        return unpack_tokens(earlier) + tail[-count:].tolist()

    @property
    def num_tokens(self) -> int:
        """How many tokens have slots, whether or not they are named."""
        return self._progress.length

    @property
    def num_unnamed_tokens(self) -> int:
        """How many of its last tokens `grow` gave slots and `resolve` has yet to name."""
        return self._progress.num_unnamed

    @property
    def num_committed_tokens(self) -> int:
        """How many tokens have their KV written, the reused ones included."""
        return self._progress.num_committed

    @property
    def is_released(self) -> bool:
        """Whether it has ended. It then has no blocks."""
        return self._progress.has_ended

    @property
    def block_ids(self) -> list[int]:
        """The first group's block table. Unless tables are stable, a later call may change it."""
        return self._running().sequence.tables[0].blocks.tolist()

    def block_table(self, group: int = 0) -> NDArray[np.int32]:
        """Return a copy of one group's block table, with -1 for blocks behind its window.

        A recurrent group's table has the live state, and then the states of draft tokens.
        """
        progress = self._running()
        table = progress.sequence.tables[self._group(group)]
        start = table.first if group == progress.counts.recurrent else 0
        return np.array(table.blocks[start:], np.int32)

    @property
    def state(self) -> int:
        """The id of its live recurrent state. Growth, a commit or a resize may change it."""
        progress = self._running()
        if progress.counts.recurrent is None:
            raise InvalidArgument("the cache has no RecurrentGroup, so a sequence has no state")
        table = progress.sequence.tables[-1]
        return table.blocks[table.first]

    def slots(
        self, start: int | None = None, end: int | None = None, *, group: int = 0
    ) -> NDArray[np.int64]:
        """Return the slots of tokens `[start, end)`, which by default are the uncommitted ones.

        In a recurrent group, a token's slot is the id of the state that it writes.
        """
        progress = self._running()
        length = progress.length
        start = progress.num_committed if start is None else check_count("start", start, 0, length)
        end = length if end is None else check_count("end", end, start, length)
        return progress.slots(self._group(group), start, end)

    def _group(self, group: int) -> int:
        return check_count("group", group, 0, len(self._progress.sequence.tables) - 1)

    def _running(self) -> Progress:
        if type(self._progress.counts) is FinalCounts:
            raise InvalidSequence(f"{self!r} was released, so it has no blocks")
        return self._progress

    def __repr__(self) -> str:
        request = self._progress.sequence.request
        return f"<{type(self).__name__} {self.id} of {request!r}, {self.num_tokens} tokens>"


class SequenceHandle(Handle):
    """A read-only view of a running sequence, as `admit` and `fork` return it."""

    __slots__ = ()

    @property
    def request_id(self) -> str | None:
        """Its request's name in events and errors."""
        return self._progress.sequence.request

    @property
    def num_reused_tokens(self) -> int:
        """Where its hit ends, or its last `skip_ahead`. Prefill begins there."""
        return self._progress.num_reused

    @property
    def checkpoints(self) -> tuple[int, ...]:
        """The lengths at which a commit saves its recurrent state. Stop a prefill at each."""
        return self._progress.checkpoints


class Hold(Handle):
    """Keeps a sequence's blocks in place for a transfer, whatever becomes of the sequence."""

    __slots__ = ()


class Pin(Handle):
    """Keeps a cached prefix on the device."""

    __slots__ = ()

    @property
    def name(self) -> str:
        """The name that `unpin` knows it by."""
        return self._progress.sequence.request or ""

    @property
    def expires_at(self) -> float | None:
        """When it ends, on the manager's clock, if it has a duration."""
        return self._progress.sequence.expires_at
