"""Those who follow the cache from outside, and must end up with the same picture."""

from collections.abc import Sequence

from kvstate import KVCacheManager, Snapshot
from kvstate.gpu import BlockPool
from kvstate.log import decode_events, decode_snapshot, encode_events, encode_snapshot
from kvstate.model import Event, ModelState, Phase, check_state, fold
from kvstate.state import LiveState
from specs.driver.failures import Check, require
from specs.driver.mirror import Mirror
from specs.driver.rig import Observer

STEPS_PER_CHECKPOINT = 7
EVENTS_PER_RECORD = 8


class LogReader:
    def __init__(self, snapshot: Snapshot) -> None:
        self._state = LiveState.restore(snapshot)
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
    """Starts over from a checkpoint every few steps."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._num_steps = 0
        self._restore(snapshot)

    def follow(self, events: Sequence[Event], snapshot: Snapshot) -> None:
        for event in events:
            fold(self._model, event)
            self._live.apply(event)
        self._num_steps += 1
        if self._num_steps % STEPS_PER_CHECKPOINT == 0:
            self._compare(snapshot)
            self._restore(decode_snapshot(encode_snapshot(snapshot)))
            self._compare(snapshot)

    def _restore(self, snapshot: Snapshot) -> None:
        self._model, self._live = ModelState.restore(snapshot), LiveState.restore(snapshot)

    def _compare(self, snapshot: Snapshot) -> None:
        check_state(self._model)
        for state in (self._model, self._live):
            resumed = state.snapshot()
            require(resumed == snapshot, Check.CHECKPOINT_RESUMES, "it leads to {}", resumed)
        for live, model in zip(self._live.groups, self._model.groups, strict=True):
            free = model.holders[: model.layout.num_blocks].count(0)
            require(live.num_available == free, Check.CHECKPOINT_RESUMES, "its counts differ")


class PoolWatcher:
    def __init__(self, pool: BlockPool, model: ModelState) -> None:
        self._pool, self._model = pool, model

    def follow(self, events: Sequence[Event], snapshot: Snapshot) -> None:
        for index, group in enumerate(self._model.groups):
            in_use = self._pool.blocks_in_use(index).tolist()
            expected = [block for block, phase in enumerate(group.phase) if phase != Phase.BLANK]
            require(in_use == expected, Check.BLOCKS_ADD_UP, "the pool has {} in use", in_use)


def all_observers(cache: KVCacheManager, model: ModelState) -> list[Observer]:
    assert isinstance(cache.pool, BlockPool)
    start = cache.snapshot()
    return [LogReader(start), Resumer(start), Mirror(cache), PoolWatcher(cache.pool, model)]
