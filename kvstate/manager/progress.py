"""Each sequence's tokens, and how far the engine has come with them.

None of this is block state: a decode step that crosses no block's edge emits nothing.
"""

from array import array
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from kvstate.model.terms import TOKEN_BYTES, Layout, Media
from kvstate.planning.prompt import Prompt
from kvstate.state.search import media_starts
from kvstate.state.sequence import SequenceState


class Counts:
    """Numbers of tokens, a row for each sequence, so that a batch's step needs no Python loop."""

    __slots__ = (
        "any_unnamed",
        "committed",
        "length",
        "next_slots",
        "recurrent",
        "store_at",
        "unnamed",
    )

    def __init__(self, num_groups: int, recurrent: int | None) -> None:
        self.recurrent = recurrent  # the group whose slot is the live state, whatever the token
        self.length = array("q")
        self.unnamed = array("q")
        self.any_unnamed = False  # so far; most engines never need that column
        self.committed = array("q")
        self.store_at = array("q")  # a commit of fewer tokens has nothing to do but count them
        # By group. The start of a block means "plan before this sequence writes": it needs a new
        # block, or something has happened that may call for a copy.
        self.next_slots = [array("q") for _ in range(num_groups)]

    def add_row(self) -> int:
        for column in (self.length, self.unnamed, self.committed, self.store_at, *self.next_slots):
            column.append(0)
        return len(self.length) - 1


class FinalCounts(Struct, eq=False, gc=False):
    """What a sequence that has ended keeps in place of its row."""

    length: tuple[int]
    unnamed: tuple[int]
    committed: tuple[int]


class Progress(Struct, eq=False):
    sequence: SequenceState
    counts: Any  # `Counts`, or `FinalCounts` once it has ended
    row: int
    prompt: Prompt
    prompt_length: int
    head: bytes  # the packed tokens that it began with, which forks share
    tail: "array[int]"  # those named since
    size: int  # tokens per block
    shift: int  # from tokens to keys
    media_starts: dict[int, tuple[Media, ...]]
    num_reused: int
    num_loaded: int = 0
    num_scheduled: int = 0
    awaited: dict[int, int] | None = None  # by writer: the end of the unwritten blocks it reused
    handle: Any = None
    checkpoints: tuple[int, ...] = ()

    @property
    def has_ended(self) -> bool:
        return type(self.counts) is FinalCounts

    @property
    def length(self) -> int:
        return self.counts.length[self.row]  # type: ignore[no-any-return]

    @property
    def num_unnamed(self) -> int:
        return self.counts.unnamed[self.row]  # type: ignore[no-any-return]

    @property
    def num_committed(self) -> int:
        return self.counts.committed[self.row]  # type: ignore[no-any-return]

    @property
    def num_keys(self) -> int:
        """The tokens that can be committed, since all that their KV depends on is named."""
        return max(0, len(self.head) // TOKEN_BYTES + len(self.tail) - self.shift)

    @property
    def num_draft_states(self) -> int:
        """With a recurrent group: how many of the last tokens have a state of their own."""
        table = self.sequence.tables[-1]
        return len(table.blocks) - table.first - 1

    def keys(self, start: int, end: int) -> bytes:
        """Packed. Without `kv_lookahead` they are the tokens."""
        start, end = start + self.shift, end + self.shift
        in_head = len(self.head) // TOKEN_BYTES
        if start >= in_head:
            return self.tail[start - in_head : end - in_head].tobytes()
        tokens = self.head[start * TOKEN_BYTES : end * TOKEN_BYTES]
        return tokens if end <= in_head else tokens + self.tail[: end - in_head].tobytes()

    def slots(self, group: int, start: int, end: int) -> NDArray[np.int64]:
        size, table = self.size, self.sequence.tables[group]
        if group == self.counts.recurrent:
            states = np.array(table.blocks[table.first :], np.int64)
            return states[np.maximum(np.arange(start, end) + len(states) - self.length, 0)]
        first, offset = divmod(start, size)
        if start < end <= start - offset + size and first >= table.first:
            slot = table.blocks[first] * size + offset
            return np.arange(slot, slot + end - start, dtype=np.int64)
        blocks = np.array(table.blocks[first : -(-end // size)], np.int64)
        slots: NDArray[np.int64] = (blocks[:, None] * size + np.arange(size)).ravel()
        return np.maximum(slots[offset : offset + end - start], -1)

    def add(self, tokens: bytes, num_unnamed: int = 0) -> None:
        self.tail.frombytes(tokens)
        self.counts.length[self.row] += len(tokens) // TOKEN_BYTES + num_unnamed
        self.counts.unnamed[self.row] += num_unnamed
        self.counts.any_unnamed |= num_unnamed > 0
        self.invalidate()

    def name(self, tokens: bytes) -> None:
        self.tail.frombytes(tokens)
        self.counts.unnamed[self.row] -= len(tokens) // TOKEN_BYTES

    def cut_to(self, length: int) -> None:
        self.head = self.head[: length * TOKEN_BYTES]
        in_head = len(self.head) // TOKEN_BYTES
        del self.tail[length - in_head :]
        self.counts.length[self.row] = length
        self.counts.unnamed[self.row] = length - in_head - len(self.tail)
        self.invalidate()

    def skip_to(self, length: int) -> None:
        """The prompt's first `length` tokens are its tokens, and all are committed."""
        self.num_reused = length
        self.head = self.prompt.tokens[: length * TOKEN_BYTES]
        del self.tail[:]
        self.counts.length[self.row] = self.counts.committed[self.row] = length
        self.invalidate()

    def invalidate(self) -> None:
        """Its next token must be planned for."""
        self.counts.next_slots[0][self.row] = 0

    def invalidate_commit(self) -> None:
        """Its next commit has work to do, even if it fills no block."""
        self.counts.store_at[self.row] = 0


class Roster:
    """The progress of every sequence that runs."""

    def __init__(self, layout: Layout) -> None:
        self.by_id: dict[int, Progress] = {}
        self.counts = Counts(len(layout.groups), layout.recurrent)
        self.num_ended = 0
        self._size, self._shift = layout.tokens_per_block, layout.kv_lookahead
        self._free_rows: list[int] = []
        self._last_id = 0

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def begin(self, sequence: SequenceState, prompt: Prompt, length: int, reused: int) -> Progress:
        """For a sequence that has the prompt's first `length` tokens."""
        progress = self.by_id[sequence.id] = Progress(
            sequence, self.counts, self._new_row(length, 0, reused), prompt, prompt.length,
            prompt.tokens[: length * TOKEN_BYTES],
            array("I"),  # appends twice as fast as "i"
            self._size,
            self._shift,
            media_starts(prompt.key_media, self._size) if prompt.key_media else {},
            reused,
        )  # fmt: skip
        return progress

    def fork(self, parent: Progress, sequence: SequenceState) -> Progress:
        row = self._new_row(parent.length, parent.num_unnamed, parent.num_committed)
        child = self.by_id[sequence.id] = replace(
            parent, sequence=sequence, row=row, tail=parent.tail[:], handle=None
        )
        parent.invalidate()
        return child

    def end(self, progress: Progress) -> None:
        counts, row = self.counts, progress.row
        progress.counts = FinalCounts(
            (counts.length[row],), (counts.unnamed[row],), (counts.committed[row],)
        )
        progress.row, progress.handle = 0, None
        del self.by_id[progress.sequence.id]
        self._free_rows.append(row)
        self.num_ended += 1

    def invalidate_all(self) -> None:
        np.frombuffer(self.counts.next_slots[0], np.int64).fill(0)

    def _new_row(self, length: int, unnamed: int, committed: int) -> int:
        counts = self.counts
        row = self._free_rows.pop() if self._free_rows else counts.add_row()
        counts.length[row], counts.unnamed[row], counts.committed[row] = length, unnamed, committed
        counts.store_at[row] = counts.next_slots[0][row] = 0
        return row
