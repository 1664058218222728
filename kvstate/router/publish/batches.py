"""A publisher's numbered batches and its answers to replay requests, apart from any socket.

The events are folded into a state of their own here, so that the cache's contents can be stated at
any time without touching the cache, whose thread may be busy or asleep.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, Final, TypeAlias

from msgspec.structs import replace

from kvstate.io.pacing import paced
from kvstate.log.writing.frozen import FrozenState, dismantle
from kvstate.model import Event, Layout
from kvstate.router.publish.numbering import Numbering
from kvstate.router.publish.projection import Projection
from kvstate.router.wire.encoding import EventEncoder
from kvstate.state import LiveState

Numbered: TypeAlias = tuple[int, bytes]

BATCH_BYTES: Final = 256 << 10  # a batch ends with the event that takes it past this
MAX_BATCHES_AT_ONCE: Final = 64  # the contents must fit a subscriber's queue, however large
MAX_FILLERS: Final = 100_000
_BATCH_OVERHEAD_BYTES: Final = 128  # so that heartbeats count towards the history's limit


class NumberedBatches:
    """Methods that return batches have numbered them: the caller must publish them, in order."""

    def __init__(
        self, layout: Layout, encoder: EventEncoder, numbering: Numbering, replay_bytes: int
    ) -> None:
        self._encoder = encoder
        self._numbering = numbering
        self._state: LiveState  # from the first resync on
        self._projection = Projection(layout, encoder)
        self._replay_bytes = replay_bytes
        self._history: deque[Numbered] = deque()
        self._history_bytes = 0
        self._history_is_whole = False  # it begins with a clear, so it serves any subscriber

    def follow(self, events: Sequence[Event]) -> list[Numbered]:
        """Take a command's events. They are held back until they fill a batch, or `flush`."""
        for event in events:
            self._state.apply(event)
        self._projection.apply(events)
        return self.flush() if self._projection.pending_bytes >= BATCH_BYTES else []

    def flush(self) -> list[Numbered]:
        return list(map(self._number, self._pack(self._projection.take())))

    def heartbeat(self) -> list[Numbered]:
        """An empty batch, from whose number a subscriber learns that it missed the last ones."""
        return [self._number(self._encoder.batch([]))]

    def resync(self, frozen: FrozenState | None = None) -> list[Numbered]:
        """A clear and the contents. With a frozen state, the stream goes on from there."""
        if frozen is not None:
            self._adopt(frozen)
        self._restate()
        self._forget_history()
        self._history_is_whole = True
        return self.flush()

    def farewell(self) -> list[Numbered]:
        """Withdraw what is still cached, since nobody will hear of its eviction."""
        if not any(group.tree.roots for group in self._state.groups):
            return []
        return [self._number(self._encoder.batch([self._encoder.cleared()]))]

    def replay(self, first: int) -> Iterator[Numbered]:
        """What brings a subscriber that has all before `first` up to date. Call `flush` first.

        If the batches are no longer kept, the answer has a clear and the contents under the latest
        numbers. Empty batches stand in for the numbers before, since llm-d wants every one.
        """
        oldest = self._numbering.next - len(self._history)
        if first >= oldest:
            return iter(list(islice(self._history, min(first - oldest, len(self._history)), None)))
        answer = list(self._history) if self._history_is_whole else self._stand_ins(first)
        missing = range(first, answer[0][0] if answer[0][0] - first <= MAX_FILLERS else first)
        empty = self._encoder.batch([])
        return chain(((number, empty) for number in missing), answer)

    def _stand_ins(self, first: int) -> list[Numbered]:
        end = self._numbering.next
        self._restate()
        payloads = self._pack(self._projection.take(), min(MAX_BATCHES_AT_ONCE, end - first))
        # These numbers now mean two things. Whoever resumes among them must get a clear again.
        self._forget_history()
        return list(enumerate(payloads, end - len(payloads)))

    def _adopt(self, frozen: FrozenState) -> None:
        for group in self._state.groups if hasattr(self, "_state") else ():
            dismantle(group.tree)
        runs: Any = paced(frozen.pieces())  # `restore` reads them once, so they need not all exist
        self._state = LiveState.restore(replace(frozen.rest, runs=runs))

    def _restate(self) -> None:
        deque(paced(self._projection.start_from(FrozenState(self._state).runs())), maxlen=0)

    def _pack(self, events: list[bytes], most: int = MAX_BATCHES_AT_ONCE) -> list[bytes]:
        size = max(BATCH_BYTES, sum(map(len, events)) // most + 1)
        payloads, start, filled = [], 0, 0
        for end, event in paced(enumerate(events, 1)):
            filled += len(event)
            if filled >= size or end == len(events):
                payloads.append(self._encoder.batch(events[start:end]))
                start, filled = end, 0
        return payloads

    def _number(self, payload: bytes) -> Numbered:
        batch = (self._numbering.take(), payload)
        self._history.append(batch)
        self._history_bytes += len(payload) + _BATCH_OVERHEAD_BYTES
        while self._history_bytes > self._replay_bytes:
            self._history_bytes -= len(self._history.popleft()[1]) + _BATCH_OVERHEAD_BYTES
            self._history_is_whole = False
        return batch

    def _forget_history(self) -> None:
        self._history.clear()
        self._history_bytes = 0
        self._history_is_whole = False
