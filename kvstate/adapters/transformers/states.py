"""Keeping recurrent states in step with their sequences.

A forward pass changes the live state for good. So computing a token twice, skipping one, or
committing fewer than were computed would leave a wrong state, which the cache would then share.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kvstate.config import CacheConfig
from kvstate.errors import InvalidArgument
from kvstate.gpu import BlockPool
from kvstate.log import LogConfig
from kvstate.manager.handles import Hold, SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.model.terms import check_count

_DAMAGED = 1 << 62  # the position of a state that is partly written


class Piece(NamedTuple):
    """Tokens that take a sequence's state from one block to the same or another."""

    sequence: SequenceHandle
    start: int
    end: int
    source: int
    target: int


class RecurrentCache(KVCacheManager):
    """A manager that also knows how far the model has taken each live state."""

    def __init__(
        self, config: CacheConfig, pool: BlockPool, log: str | os.PathLike[str] | LogConfig | None
    ) -> None:
        super().__init__(config, pool, log)
        self._ahead: dict[SequenceHandle, int] = {}  # where the model last left each state

    def commit(
        self,
        sequence: SequenceHandle,
        num_tokens: int | None = None,
        *,
        within_windows: bool = False,
    ) -> None:
        if num_tokens is not None and isinstance(sequence, SequenceHandle):
            count, position = check_count("num_tokens", num_tokens), self._position(sequence)
            if sequence.num_committed_tokens < count < position and not sequence.is_released:
                raise _out_of_step(sequence, f"commit only {count} tokens", position)
        super().commit(sequence, num_tokens, within_windows=within_windows)

    def hold(self, sequence: SequenceHandle) -> Hold:
        """A transfer would pass the live state off as the one after the committed tokens."""
        if isinstance(sequence, SequenceHandle) and not sequence.is_released:
            position = self._position(sequence)
            if position > sequence.num_committed_tokens:
                raise _out_of_step(sequence, "be held before its commit", position)
        return super().hold(sequence)

    def pieces(self, sequence: SequenceHandle, start: int, end: int) -> list[Piece]:
        """The plain tokens advance the live state, and each draft token writes one of its own."""
        states = sequence.block_table(len(self.layout.groups) - 1).tolist()
        drafts = sequence.num_tokens - (len(states) - 1)  # where they begin
        if (position := self._position(sequence)) != min(start, drafts):
            raise _out_of_step(sequence, f"start at token {start}", position)
        plain = Piece(sequence, start, min(end, drafts), states[0], states[0])
        return [plain] * (start < drafts) + [
            Piece(sequence, at, at + 1, states[at - drafts], states[at - drafts + 1])
            for at in range(max(start, drafts), end)
        ]

    @contextmanager
    def advancing(self, pieces: list[Piece]) -> Iterator[None]:
        """Around the writing of the states that the pieces lead to."""
        advanced = {each.sequence: each.end for each in pieces if each.source == each.target}
        self._ahead = dict.fromkeys(advanced, _DAMAGED) | {
            each: position
            for each, position in self._ahead.items()
            if each not in advanced and not each.is_released
        }
        yield
        self._ahead |= advanced

    def _position(self, sequence: SequenceHandle) -> int:
        return max(self._ahead.get(sequence, 0), sequence.num_committed_tokens)


def _out_of_step(sequence: SequenceHandle, action: str, position: int) -> InvalidArgument:
    where = "damaged" if position == _DAMAGED else f"the one after {position} tokens"
    return InvalidArgument(
        f"sequence {sequence.id} cannot {action}: its recurrent state is {where}, and takes each "
        "token once, in order; use prefill to stop at checkpoints, and draft=True for guesses"
    )
