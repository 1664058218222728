"""The one path from a decision to a change.

An event goes to the reference model, then to the live state. When the command ends, its events go
as one batch to the pool and then to the sinks, so a sink never sees half a command.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from kvstate.diagnostics import report
from kvstate.errors import CacheClosed, KVStateError, PluginError
from kvstate.manager.sequence import Running
from kvstate.model import Event, InvariantViolation, Layout, ModelState, Tier, fold
from kvstate.model.events import Reason
from kvstate.state import LiveState

Sink: TypeAlias = Callable[[Sequence[Event]], object]
Stamp: TypeAlias = tuple[int, float, str | None, int | None, Reason, int, Tier]

IN_A_SINK = "a sink may read the cache, but not give it commands"


@runtime_checkable
class Pool(Protocol):
    """What the manager asks of the KV storage."""

    def require_fit(self, layout: Layout) -> None:
        """Raise unless the pool has this layout's blocks, and serves no other manager."""

    def apply(self, events: Sequence[Event]) -> None:
        """Order all the copies that the events ask for before any later use of the pool."""

    def detach(self) -> None:
        """The manager has closed, so another may use the pool."""


class Journal:
    """Open a command with `with journal:`."""

    def __init__(
        self, state: LiveState, verify: bool, pool: Pool | None, clock: Callable[[], float]
    ) -> None:
        self.state = state
        self.model = ModelState.empty(state.layout) if verify else None
        self.pool = pool
        self.clock = clock
        self.now = 0.0
        self.sinks: tuple[Sink, ...] = ()
        self.failures: list[PluginError] = []
        self.unusable: str | None = None  # why no command may start
        self._batch: list[Event] = []
        self._intact = True  # no event is half applied

    def require_usable(self) -> None:
        if self.unusable is not None:
            raise CacheClosed(self.unusable)

    def require_readable(self) -> None:
        if self.unusable is not IN_A_SINK:
            self.require_usable()

    def __enter__(self) -> None:
        if self.unusable is not None:
            raise CacheClosed(self.unusable)
        self.now = float(self.clock())

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # Only a refusal, which is ours and precedes every change, leaves the cache as it was.
        cut_short = error is not None and (
            bool(self._batch) or not self._intact or not isinstance(error, KVStateError)
        )
        if self.sinks or self.pool is not None:
            self._publish()
        else:
            self._batch.clear()
        if cut_short:
            self._break(error)

    def stamp(
        self, cause: Running | None, reason: Reason, group: int = 0, tier: Tier = Tier.DEVICE
    ) -> Stamp:
        """The fields that the next event begins with."""
        number = self.state.last_event + 1
        if cause is None:
            return number, self.now, None, None, reason, group, tier
        return number, self.now, cause.holder.request, cause.id, reason, group, tier

    def emit(self, event: Event) -> None:
        self._intact = False
        if self.model is not None:
            fold(self.model, event)
        self.state.apply(event)
        self._batch.append(event)
        self._intact = True

    def note_failure(self, plugin: object, error: Exception) -> None:
        failure = PluginError(f"{plugin!r:.100} failed and was dropped: {error!r}")
        failure.__cause__ = error
        self.failures.append(failure)
        report(logging.ERROR, "plugin failed", plugin=f"{plugin!r:.100}", error=repr(error))

    def drop_sink(self, sink: Sink) -> None:
        """Stop feeding the sink, and close it if it can be closed."""
        self.sinks = tuple(other for other in self.sinks if other != sink)
        try:
            getattr(sink, "close", lambda: None)()
        except Exception as error:
            self.note_failure(sink, error)

    def _publish(self) -> None:
        if not self._batch:
            return
        events, self._batch = self._batch, []
        self.unusable = IN_A_SINK
        try:
            if self.pool is not None:
                self.pool.apply(events)
            for sink in self.sinks:
                try:
                    sink(events)
                except Exception as error:
                    self.note_failure(sink, error)
                    self.drop_sink(sink)
        except BaseException as error:
            self._break(error)
            raise
        self.unusable = None

    def _break(self, error: BaseException | None) -> None:
        cause = str(error) if isinstance(error, InvariantViolation) else repr(error)
        self.unusable = f"a command was cut short by {cause}; close this cache and make a new one"
        report(logging.CRITICAL, "cache stopped", after_event=self.state.last_event, cause=cause)
