"""What the events tell of each block: whether it is in use, read-only, or in need of wiping."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvstate.model.events import (
    Event,
    LeafFreed,
    Moved,
    Promoted,
    Released,
    Stored,
    SubtreeReleased,
    Written,
    blocks_freed,
    blocks_taken,
)
from kvstate.model.terms import TOKEN_BYTES, Blocks, KVStateError, Layout

# A whole cached block is sealed once a holder has let go of it. Until then the engine may still be
# writing it, as one does that commits a step when it schedules it.
BLANK, PRIVATE, CACHED, SEALED = range(4)


class OutOfStep(KVStateError, RuntimeError):
    """A pool missed an event, or got one that is not its manager's. Its KV cannot be trusted."""


class BlockStates:
    """An engine that sleeps discards the pool's memory, and a kernel's mask would not hide a NaN.

    So after `clear`, and whenever the pool is empty (when `clear` has nothing to report), a block's
    contents count as arbitrary, and it is wiped when it is next allocated.
    """

    def __init__(self, layout: Layout) -> None:
        sizes = [group.num_ids for group in layout.groups]
        self.states: list[NDArray[np.int8]] = [np.full(size, BLANK, np.int8) for size in sizes]
        self.last_event = -1
        self._arbitrary = [np.ones(size, np.bool_) for size in sizes]
        self._tokens_per_block = layout.tokens_per_block
        self._num_in_use = 0
        self._is_cleared = False  # since a block was last taken
        self._fault: str | None = None

    def follow(self, events: Sequence[Event]) -> dict[int, list[int]]:
        """Returns the blocks to wipe, by event number. An `OutOfStep` is raised from then on."""
        if self._fault is not None:
            raise OutOfStep(self._fault)
        wipes = {}
        for event in events:
            if event.number != self.last_event + 1:
                raise self._stop(f"expected event {self.last_event + 1} and got {event.number}")
            if taken := blocks_taken(event):
                self._mark(event, taken, PRIVATE)
                if arbitrary := self._take_arbitrary(event.group, taken):
                    wipes[event.number] = arbitrary
            if freed := blocks_freed(event):
                self._mark(event, freed, BLANK)
            self._num_in_use += len(taken) - len(freed)
            self._is_cleared |= event.reason == "clear" or not self._num_in_use
            self._follow_caching(event)
            self.last_event = event.number
        return wipes

    def without_sealed(self, group: int, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        """The slots, with padding in place of those that other requests rely on."""
        return np.where(self.states[group][slots // self._tokens_per_block] == SEALED, -1, slots)

    def _mark(self, event: Event, blocks: Blocks, state: int) -> None:
        states, frees = self.states[event.group], state == BLANK
        if len(blocks) == 1 and (states.item(blocks[0]) == BLANK) != frees:  # as in a decode step
            states[blocks[0]] = state
            return
        ids = np.frombuffer(blocks, np.int32)
        if (wrong := (states[ids] == BLANK) == frees).any():
            verb, found = ("frees", "blank") if frees else ("takes", "in use")
            raise self._stop(
                f"event {event.number} ({event.kind}) {verb} block {ids[wrong][0]} of group "
                f"{event.group}, which is {found}"
            )
        states[ids] = state

    def _take_arbitrary(self, group: int, blocks: Blocks) -> list[int]:
        if self._is_cleared:
            self._is_cleared = False
            for flags in self._arbitrary:
                flags.fill(True)
        flags = self._arbitrary[group]
        if len(blocks) == 1:  # as in a decode step
            was_arbitrary, flags[blocks[0]] = flags.item(blocks[0]), False
            return [blocks[0]] if was_arbitrary else []
        ids = np.frombuffer(blocks, np.int32)
        ids = ids[flags[ids]]
        flags[ids] = False
        found: list[int] = ids.tolist()
        return found

    def _follow_caching(self, event: Event) -> None:
        if type(event) is Stored and event.written:
            self._mark_whole(event.group, event.blocks, event.tokens, CACHED)
        elif type(event) is Moved:
            self._mark_whole(event.group, event.targets, event.tokens, SEALED)
        elif type(event) is Written or type(event) is Promoted:
            self.states[event.group][np.frombuffer(event.blocks, np.int32)] = CACHED
        elif type(event) is SubtreeReleased:
            states, ids = self.states[event.group], np.frombuffer(event.blocks, np.int32)
            states[ids[states[ids] != BLANK]] = PRIVATE
        elif type(event) is LeafFreed:
            self.states[event.group][np.frombuffer(event.blocks, np.int32)] = PRIVATE
        elif type(event) is Released:
            states, ids = self.states[event.group], np.frombuffer(event.blocks, np.int32)
            states[ids[states[ids] == CACHED]] = SEALED

    def _mark_whole(self, group: int, blocks: Blocks, tokens: bytes, state: int) -> None:
        """A block that is partly filled may be written on."""
        count = len(tokens) // TOKEN_BYTES // self._tokens_per_block
        ids = blocks[0] if count == 1 else np.frombuffer(blocks, np.int32)[:count]
        self.states[group][ids] = state

    def _stop(self, cause: str) -> OutOfStep:
        self._fault = f"the pool is out of step with its manager: {cause}; restart the cache"
        return OutOfStep(self._fault)
