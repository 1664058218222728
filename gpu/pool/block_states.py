"""What the events tell of each block: whether it is in use, read-only, or in need of wiping."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvstate.model.events import (
    Admitted,
    Allocated,
    Created,
    Event,
    Finished,
    Granted,
    LeafFreed,
    Moved,
    Promoted,
    Released,
    Relocated,
    Resized,
    Reused,
    Stored,
    SubtreeReleased,
    Written,
    blocks_freed,
    blocks_taken,
)
from kvstate.model.terms import TOKEN_BYTES, Blocks, KVStateError, Layout, block_list

# A whole cached block is sealed once a holder has let go of it. Until then the engine may still be
# writing it, as one does that commits a step when it schedules it.
BLANK, PRIVATE, CACHED, SEALED = range(4)

_INT32 = np.dtype(np.int32)
_CHANGE_NO_STATE = frozenset({Admitted, Reused, Finished})  # of the kinds that every request has


class OutOfStep(KVStateError, RuntimeError):
    """A pool missed an event, or got one that is not its manager's. Its KV cannot be trusted."""


class BlockStates:
    """An engine that sleeps discards the pool's memory, and a kernel's mask would not hide a NaN.

    So after `clear`, and whenever the pool is empty (when `clear` has nothing to report), a block's
    contents count as arbitrary, and it is wiped when it is next allocated. So it is in a chunk
    that another group may have used, and a recurrent state is wiped whenever it is allocated.
    """

    def __init__(self, layout: Layout) -> None:
        sizes = [group.num_ids for group in layout.groups]
        self.states: list[NDArray[np.int8]] = [np.full(size, BLANK, np.int8) for size in sizes]
        self.last_event = -1
        self.resized_to: int | None = None  # in chunks, if the latest events resized the arena
        self._per_chunk = [group.per_chunk for group in layout.groups]
        self._recurrent = layout.recurrent
        self._arbitrary = [np.ones(size, np.bool_) for size in sizes]
        # The same memory. A decode step's events have one block, for which numpy is slow.
        self._each_state = [states.data for states in self.states]
        self._each_arbitrary = [flags.data for flags in self._arbitrary]
        self._whole_block_bytes = layout.tokens_per_block * TOKEN_BYTES
        self._num_in_use = 0
        self._is_cleared = False  # since a block was last taken
        self._fault: str | None = None

    def follow(self, events: Sequence[Event]) -> dict[int, Blocks]:
        """Returns the blocks to wipe, by event number. An `OutOfStep` is raised from then on."""
        if self._fault is not None:
            raise OutOfStep(self._fault)
        wipes, self.resized_to = {}, None
        for event in events:
            number = event.number
            if number != self.last_event + 1:
                raise self._stop(f"expected event {self.last_event + 1} and got {number}")
            if type(event) is Allocated:
                arbitrary = self._take(event, event.blocks)
                if event.group == self._recurrent:
                    wipes[number] = event.blocks
                elif arbitrary:
                    wipes[number] = arbitrary
            elif type(event) is Stored:
                if event.replaced:
                    self._free(event, event.replaced)
                if event.written:
                    self._mark_whole(event.group, event.blocks, event.tokens, CACHED)
            else:
                if type(event) not in _CHANGE_NO_STATE:
                    self._follow_other(event)
                self._is_cleared |= event.reason == "clear" or not self._num_in_use
            self.last_event = number
        return wipes

    def without_sealed(self, group: int, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        """The slots, with padding in place of those that other requests rely on."""
        blocks = slots // (self._whole_block_bytes // TOKEN_BYTES)
        return np.where(self.states[group][blocks] == SEALED, -1, slots)

    def _follow_other(self, event: Event) -> None:
        if taken := blocks_taken(event):
            self._take(event, taken)  # a copy fills them, so they need no wiping
        states = self.states[event.group]
        if type(event) is Relocated:
            states[_ids(event.targets)] = states.take(_ids(event.blocks))
        if freed := blocks_freed(event):
            self._free(event, freed)
        if type(event) is Released:
            ids = _ids(event.blocks)
            states[ids[states.take(ids) == CACHED]] = SEALED
        elif type(event) is Moved:
            self._mark_whole(event.group, event.targets, event.tokens, SEALED)
        elif type(event) is Written or type(event) is Promoted:
            states[_ids(event.blocks)] = CACHED
        elif type(event) is SubtreeReleased:
            ids = _ids(event.blocks)
            states[ids[states.take(ids) != BLANK]] = PRIVATE
        elif type(event) is LeafFreed:
            states[_ids(event.blocks)] = PRIVATE
        elif type(event) is Granted:
            by_chunk = self._arbitrary[event.group].reshape(-1, self._per_chunk[event.group])
            by_chunk[event.chunks] = True
        elif type(event) is Resized:
            self.resized_to = event.num_chunks
        elif type(event) is Created and event.layout.arena:
            self.resized_to = event.layout.arena.num_chunks

    def _take(self, event: Event, blocks: Blocks) -> Blocks | None:
        """Returns those whose contents are arbitrary."""
        group = event.group
        if self._is_cleared:
            self._is_cleared = False
            for flags in self._arbitrary:
                flags.fill(True)
        if len(blocks) == 1 and self._each_state[group][block := blocks[0]] == BLANK:
            self._each_state[group][block] = PRIVATE
            self._num_in_use += 1
            if not self._each_arbitrary[group][block]:
                return None
            self._each_arbitrary[group][block] = False
            return blocks
        ids, states, flags = _ids(blocks), self.states[group], self._arbitrary[group]
        if np.count_nonzero(found := states.take(ids)):
            raise self._contradiction(event, "takes", ids[found != BLANK][0], "in use")
        states[ids] = PRIVATE
        self._num_in_use += len(ids)
        if not np.count_nonzero(is_arbitrary := flags.take(ids)):
            return None
        flags[ids] = False
        return block_list(ids[is_arbitrary].tolist())

    def _free(self, event: Event, blocks: Blocks) -> None:
        each = self._each_state[event.group]
        if len(blocks) == 1 and each[blocks[0]] != BLANK:
            each[blocks[0]] = BLANK
        else:
            ids, states = _ids(blocks), self.states[event.group]
            if np.count_nonzero(found := states.take(ids)) < len(ids):
                raise self._contradiction(event, "frees", ids[found == BLANK][0], "blank")
            states[ids] = BLANK
        self._num_in_use -= len(blocks)

    def _mark_whole(self, group: int, blocks: Blocks, tokens: bytes, state: int) -> None:
        """A block that is partly filled may be written on."""
        count = len(tokens) // self._whole_block_bytes
        if count == 1:
            self._each_state[group][blocks[0]] = state
        else:
            self.states[group][_ids(blocks)[:count]] = state

    def _contradiction(self, event: Event, verb: str, block: int, found: str) -> OutOfStep:
        return self._stop(
            f"event {event.number} ({event.kind}) {verb} block {block} of group {event.group}, "
            f"which is {found}"
        )

    def _stop(self, cause: str) -> OutOfStep:
        self._fault = f"the pool is out of step with its manager: {cause}; restart the cache"
        return OutOfStep(self._fault)


def _ids(blocks: Blocks) -> NDArray[np.intp]:
    """numpy indexes several times as fast with its own width of integer."""
    return np.frombuffer(blocks, _INT32).astype(np.intp)
