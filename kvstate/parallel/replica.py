"""A follower's copy of the cache: as much of a manager as a pool and batch tables need."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvstate.gpu import BlockPool
from kvstate.manager.journal import Sink
from kvstate.model import Created, Event, Finished, Layout, Tier
from kvstate.state import LiveState
from kvstate.state.sequence import SequenceState


class Member:
    """A sequence as events tell of it. They do not count its tokens, so each step states them."""

    num_tokens = num_committed_tokens = num_reused_tokens = 0

    def __init__(self, sequence: SequenceState) -> None:
        self.id = sequence.id
        self._tables = sequence.tables

    def block_table(self, group: int = 0) -> NDArray[np.int32]:
        return np.array(self._tables[group].blocks, np.int32)


class Replica:
    def __init__(self, layout: Layout, pool: BlockPool) -> None:
        pool.require_fit(layout)
        self.layout = layout
        self.pool = pool
        self._state = LiveState(layout)
        self._sinks: list[Sink] = []
        self._members: dict[int | None, Member] = {}

    def start(self) -> None:
        self.apply([Created(0, 0.0, None, None, "start", 0, Tier.DEVICE, self.layout)])

    def apply(self, events: Sequence[Event]) -> None:
        self.pool.apply(events)  # first, since it refuses events that are out of order
        for event in events:
            self._state.apply(event)
            if type(event) is Finished:
                self._members.pop(event.sequence, None)
        for sink in self._sinks:
            sink(events)

    def member(self, number: int) -> Member:
        if number not in self._members:
            self._members[number] = Member(self._state.sequences[number])
        return self._members[number]

    def subscribe(self, sink: Sink) -> None:
        self._sinks.append(sink)

    def unsubscribe(self, sink: Sink) -> None:
        self._sinks.remove(sink)

    def can_append(self, sequences: Sequence[Member], num_tokens: int = 1) -> bool:
        """Only rank 0 gives out blocks."""
        return not (sequences and num_tokens)
