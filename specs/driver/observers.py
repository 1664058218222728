"""Those who follow the cache from outside, and must end up with the same picture."""

from collections.abc import Sequence

from kvstate import Snapshot
from kvstate.gpu import BlockPool
from kvstate.log import decode_events, decode_snapshot, encode_events, encode_snapshot
from kvstate.model import Event, ModelState, Phase, check_state, fold
from kvstate.state import LiveState
from specs.driver.failures import Check, require
from specs.driver.mirror import Mirror
from specs.driver.rig import Observer, Rig
from specs.driver.tables import TableWatcher

EVENTS_PER_RECORD = 8


class LogReader:
    def __init__(self, snapshot: Snapshot) -> None:
        self.restart(snapshot)

    def restart(self, snapshot: Snapshot) -> None:
        self._state = LiveState.restore(decode_snapshot(encode_snapshot(snapshot)))
        self._record: list[Event] = []  # several steps, since events may refer to earlier ones

    def follow(self, events: Sequence[Event], snapshot: Snapshot) -> None:
        earlier = self._record if len(self._record) < EVENTS_PER_RECORD else []
        self._record, layout = [*earlier, *events], snapshot.layout
        decoded = decode_events(encode_events(self._record, layout), layout) if events else earlier
        require(decoded == self._record, Check.LOG_REBUILDS_LIVE, "it reads back {}", decoded)
        for event in decoded[len(earlier) :]:
            self._state.apply(event)
        rebuilt = self._state.snapshot()
        require(rebuilt == snapshot, Check.LOG_REBUILDS_LIVE, "it rebuilds {}", rebuilt)


class Resumer:
    """A model and a live state that were restored from a checkpoint, and follow on from it."""

    def __init__(self) -> None:
        self._states: tuple[ModelState, LiveState] | None = None

    def restart(self, snapshot: Snapshot) -> None:
        self._states = ModelState.restore(snapshot), LiveState.restore(snapshot)

    def follow(self, events: Sequence[Event], snapshot: Snapshot) -> None:
        if self._states is None:
            return
        model, live = self._states
        for event in events:
            fold(model, event)
            live.apply(event)
        check_state(model)
        for state in self._states:
            resumed = state.snapshot()
            require(resumed == snapshot, Check.CHECKPOINT_RESUMES, "it leads to {}", resumed)
        for group, modelled in zip(live.groups, model.groups, strict=True):
            free = modelled.holders[: modelled.layout.num_blocks].count(0)
            require(
                group.space.num_available == free, Check.CHECKPOINT_RESUMES, "its counts differ"
            )


class PoolWatcher:
    def __init__(self, pool: BlockPool, model: ModelState) -> None:
        self._pool, self._model = pool, model

    def restart(self, snapshot: Snapshot) -> None:
        """A pool stays with its cache."""

    def follow(self, events: Sequence[Event], snapshot: Snapshot) -> None:
        for index, group in enumerate(self._model.groups):
            in_use = self._pool.blocks_in_use(index).tolist()
            expected = [block for block, phase in enumerate(group.phase) if phase != Phase.BLANK]
            require(in_use == expected, Check.BLOCKS_ADD_UP, "the pool has {} in use", in_use)


def all_observers(rig: Rig) -> list[Observer]:
    cache = rig.cache
    assert isinstance(cache.pool, BlockPool)
    watchers: list[Observer] = [PoolWatcher(cache.pool, rig.model), TableWatcher(rig)]
    return [LogReader(cache.snapshot()), Resumer(), Mirror(cache), *watchers]
