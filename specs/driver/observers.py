"""Those who follow the cache from outside, and must end up with the same picture."""

from collections.abc import Sequence
from dataclasses import replace

from kvstate import Budget, Snapshot
from kvstate.gpu import BlockPool
from kvstate.log import decode_events, decode_snapshot, encode_events, encode_snapshot
from kvstate.log.writing.redaction import Redactor
from kvstate.model import Event, ModelState, Phase, Tier, check_state, fold
from kvstate.planning.questions import CacheQuestions
from kvstate.planning.stats import CacheStats
from kvstate.state import LiveState
from specs.driver import blocks
from specs.driver.failures import Check, require
from specs.driver.mirror import Mirror
from specs.driver.rig import Observer, Rig
from specs.driver.tables import TableWatcher

EVENTS_PER_RECORD = 8


class LogReader:
    """Rebuilds the live state from the encoded events, and asks it what the cache is asked."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self.restart(rig.cache.snapshot())

    def restart(self, snapshot: Snapshot) -> None:
        self._state = LiveState.restore(decode_snapshot(encode_snapshot(snapshot)))
        self._has_every_event = not snapshot.last_event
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
        rig = self._rig
        # Asking a live cache applies its deadlines, and a closed one is not asked.
        if events and events[-1].reason != "close" and not rig.has_due_deadlines():
            limit = rig.config.max_tokens
            replayed = self._answers(CacheQuestions(self._state, limit))
            require(replayed == self._answers(rig.cache), Check.REPLAY_ANSWERS, "{}", replayed)
            stats, live = CacheStats.of(self._state), rig.cache.stats()
            tenants = {salt: replace(told, refusals=0) for salt, told in live.tenants.items()}
            live = replace(live, refusals=0, waiting_requests=0, tenants=tenants)
            same = stats == live if self._has_every_event else stats.groups == live.groups
            require(same, Check.REPLAY_ANSWERS, "{}, not {}", stats, live)

    def _answers(self, cache: CacheQuestions) -> list[int]:
        answers = [cache.available_tokens(beam_width=2)]
        for tokens, scope, media in self._rig.recent[-1:]:
            answers.append(cache.match(tokens, scope, media=media))
            answers.append(cache.can_admit(tokens, scope, media=media, reserve=Budget(1)))
        return answers


class RedactedReader:
    """The model must accept the pseudonyms, which fails if a prefix gets two different ones."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._redactor, self._model = Redactor(snapshot.layout), ModelState.restore(snapshot)

    def restart(self, snapshot: Snapshot) -> None:
        rebuilt = self._model.snapshot()
        same = rebuilt == self._redactor.snapshot(snapshot, snapshot.runs)
        require(same, Check.LOG_REBUILDS_LIVE, "redacted, it rebuilds {}", rebuilt)

    def follow(self, events: Sequence[Event], snapshot: Snapshot) -> None:
        for event in events:
            fold(self._model, self._redactor.event(event))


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
        for group in live.groups:
            same = group.space.num_available == blocks.num_available(model, group.index)
            require(same, Check.CHECKPOINT_RESUMES, "its counts differ")


class PoolWatcher:
    def __init__(self, pool: BlockPool, model: ModelState) -> None:
        self._pool, self._model = pool, model

    def restart(self, snapshot: Snapshot) -> None:
        """A pool stays with its cache."""

    def follow(self, events: Sequence[Event], snapshot: Snapshot) -> None:
        for space in snapshot.layout.spaces:
            in_use = sorted(b for group in space for b in self._pool.blocks_in_use(group).tolist())
            expected = [
                block
                for tier in Tier
                for block in blocks.ids(snapshot.layout, space[0], tier)
                if blocks.phase(self._model, space[0], block) is not Phase.BLANK
            ]
            require(in_use == expected, Check.BLOCKS_ADD_UP, "the pool has {} in use", in_use)


def all_observers(rig: Rig) -> list[Observer]:
    cache = rig.cache
    assert isinstance(cache.pool, BlockPool)
    watchers: list[Observer] = [PoolWatcher(cache.pool, rig.model), TableWatcher(rig)]
    return [LogReader(rig), RedactedReader(cache.snapshot()), Resumer(), Mirror(cache), *watchers]
