"""Which blocks are in use, as the events tell it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvstate.model.events import Event, blocks_freed, blocks_taken
from kvstate.model.terms import Blocks, KVStateError, Layout


class OutOfStep(KVStateError, RuntimeError):
    """A pool missed an event, or got one that is not its manager's. Its KV cannot be trusted."""


class Ownership:
    def __init__(self, layout: Layout) -> None:
        self.in_use: list[NDArray[np.bool_]] = [
            np.zeros(group.num_blocks + group.host_blocks, np.bool_) for group in layout.groups
        ]
        self.last_event = -1
        self._fault: str | None = None

    def follow(self, events: Sequence[Event]) -> None:
        """After one `OutOfStep`, every later call raises it too."""
        if self._fault is not None:
            raise OutOfStep(self._fault)
        for event in events:
            if event.number != self.last_event + 1:
                raise self._stop(f"expected event {self.last_event + 1} and got {event.number}")
            if taken := blocks_taken(event):
                self._mark(event, taken, True)
            if freed := blocks_freed(event):
                self._mark(event, freed, False)
            self.last_event = event.number

    def _mark(self, event: Event, blocks: Blocks, used: bool) -> None:
        flags = self.in_use[event.group]
        if len(blocks) == 1 and flags[blocks[0]] != used:
            flags[blocks[0]] = used
            return
        ids = np.frombuffer(blocks, np.int32)
        if (wrong := flags[ids] == used).any():
            verb, state = ("takes", "in use") if used else ("frees", "blank")
            raise self._stop(
                f"event {event.number} ({event.kind}) {verb} block {ids[wrong][0]} of group "
                f"{event.group}, which is {state}"
            )
        flags[ids] = used

    def _stop(self, cause: str) -> OutOfStep:
        self._fault = f"the pool is out of step with its manager: {cause}; restart the cache"
        return OutOfStep(self._fault)
