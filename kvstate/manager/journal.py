"""The one path from a decision to a change.

An event goes to the reference model, then to the live state. When the command ends, its events go
as one batch to the pool and then to the sinks, so a sink never sees half a command.
"""

import logging
from array import array
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, Protocol, TypeAlias, TypeVar, TypeVarTuple, runtime_checkable

from msgspec.structs import astuple

from kvstate.arguments import Tokens
from kvstate.config import CacheConfig
from kvstate.diagnostics import report
from kvstate.errors import (
    CacheClosed,
    ConcurrentUse,
    ConfigError,
    KVStateError,
    PluginError,
    QuotaExceeded,
    Refusal,
)
from kvstate.model import (
    Event,
    InvariantViolation,
    Layout,
    Media,
    ModelState,
    ReuseScope,
    Tier,
    fold,
)
from kvstate.model.events import Extent, Reason
from kvstate.planning.line import WaitingLine
from kvstate.planning.room import largest_holders
from kvstate.state import LiveState
from kvstate.state.sequence import Actor

Sink: TypeAlias = Callable[[Sequence[Event]], object]
Answer = TypeVar("Answer")
Arguments = TypeVarTuple("Arguments")

_IN_A_SINK = "a sink may read the cache, but not give it commands"
_UNFINISHED = (
    "the last command has not ended: a policy or a signal handler may not give commands, "
    "and after an interrupt you must close this cache and make a new one"
)
_TWO_THREADS = (
    "another thread is in a command; drive a cache from one thread, or guard it by a lock"
)


@runtime_checkable
class Pool(Protocol):
    """What the manager asks of the KV storage."""

    def require_fit(self, layout: Layout) -> None:
        """Raise unless the pool has this layout's blocks, and serves no other manager."""

    def apply(self, events: Sequence[Event]) -> None:
        """Order all the copies that the events ask for before any later use of the pool."""

    def detach(self) -> None:
        """The manager has closed, so another may use the pool."""


class Fetch(Protocol):
    """A prompt's KV on its way from a store."""

    def poll(self) -> bool: ...

    def finish(self) -> int: ...

    def cancel(self) -> None: ...


class AttachedStore(Protocol):
    """What the manager tells a `PrefixStore`, outside any command."""

    def prefetch(self, tokens: Tokens, scope: ReuseScope, *, media: tuple[Media, ...]) -> Fetch: ...

    def _dropped(self, extent: Extent, scope: ReuseScope) -> None: ...

    def close(self) -> None: ...


class Journal:
    """Open a command with `with journal:`.

    Only the last step of a command that ends well opens the way to the next. So an interrupt,
    wherever it falls, leaves the cache either whole or closed.
    """

    def __init__(
        self, state: LiveState, config: CacheConfig, pool: Pool | None, clock: Callable[[], float]
    ) -> None:
        self.state = state
        self.config = config
        self.model = ModelState.empty(state.layout) if config.verify else None
        self.pool = pool
        self.clock = clock
        self.now = 0.0
        self.asker: Actor | None = None  # for whom room was last made
        self.line: WaitingLine | None = None  # from the first `expect` on
        self.sinks: tuple[Sink, ...] = ()
        self.failures: list[PluginError] = []
        self.refusals = 0
        self.stopped: str | None = None  # why no command may ever start again
        self._open: dict[None, int] = {}  # the thread that is in a command; `setdefault` is atomic
        self._num_commands = 0
        self._publishing = self._is_closed = False
        self._batch: list[Event] = []

    @property
    def in_sink(self) -> bool:
        return self._publishing and not self._is_anothers_turn()

    def require_readable(self) -> None:
        """Raise unless the cache is whole: between two commands, or seen from a sink."""
        if self.stopped is not None or (self._open and not self.in_sink):
            raise self._obstacle()

    def read(self, question: Callable[[*Arguments], Answer], *arguments: *Arguments) -> Answer:
        """Answer, unless another thread's command overlaps. A reader never holds a command up."""
        before = self._num_commands
        if self._open and self.stopped is None and self._is_anothers_turn():
            raise ConcurrentUse(_TWO_THREADS)
        try:
            return question(*arguments)
        finally:
            if self._num_commands != before:
                raise ConcurrentUse(_TWO_THREADS) from None

    def __enter__(self) -> None:
        now = float(self.clock())
        if now - now:  # as for NaN and the infinities
            raise ConfigError(f"the clock must give seconds, not {now}")
        thread = get_ident()
        if self.stopped is not None or self._open or self._open.setdefault(None, thread) != thread:
            raise self._obstacle()
        self._num_commands += 1
        self.now = now

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # Only a refusal, which is ours and precedes every change, leaves the cache as it was.
        if error is not None and (
            self._batch
            or isinstance(error, InvariantViolation)
            or not isinstance(error, KVStateError)
        ):
            self._stop(error)
        if self._batch:
            events, self._batch = self._batch, []
            if self.sinks or self.pool is not None:
                self._publish(events)
        self._open.clear()

    def emit(
        self,
        kind: Callable[[int, float, str | None, int | None, Reason, int, Tier, *Arguments], Event],
        cause: Actor | None,
        reason: Reason,
        group: int,
        tier: Tier,
        *fields: *Arguments,
    ) -> None:
        """Make the next event, with its number and time, and apply it."""
        state = self.state
        if cause is None:
            event = kind(state.last_event + 1, self.now, None, None, reason, group, tier, *fields)
        else:
            number, name = state.last_event + 1, cause.request
            event = kind(number, self.now, name, cause.id, reason, group, tier, *fields)
        if self.model is not None:
            fold(self.model, event)
        state.apply(event)
        self._batch.append(event)

    def refuse(self, refusal: Refusal) -> Refusal:
        """Count a refusal, and name in it who holds the most."""
        if isinstance(refusal, QuotaExceeded):
            assert self.state.tenants is not None
            self.state.tenants.by_salt[refusal.salt].refusals += 1
            return refusal
        groups = self.state.groups
        rivals = range(len(groups)) if self.state.arenas else groups[refusal.group].space.groups
        refusal.holders = largest_holders(self.state, rivals)
        self.refusals += 1
        report(logging.DEBUG, "refused", needed=refusal.needed, available=refusal.available)
        return refusal

    def close(self, last_command: Callable[[], None]) -> None:
        """Give a last command if the cache is whole, and close the sinks in any case."""
        if self._is_closed:
            return
        if self._publishing or (self.stopped is None and self._is_anothers_turn()):
            raise self._obstacle()
        self._is_closed = True
        try:
            if self.stopped is None and not self._open:
                with self:
                    last_command()
        finally:
            self.stopped = "the cache is closed; make a new one"
            for sink in self.sinks:
                self.drop_sink(sink)
            if self.pool is not None:
                self.pool.detach()
        if self.failures:
            raise self.failures[0]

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

    def _publish(self, events: list[Event]) -> None:
        try:
            self._publishing = True
            if self.pool is not None:
                self.pool.apply(_for(self.pool, events))
            for sink in self.sinks:
                try:
                    sink(_for(sink, events))
                except Exception as error:
                    self.note_failure(sink, error)
                    self.drop_sink(sink)
        except BaseException as error:
            self._stop(error)
            raise
        finally:
            self._publishing = False

    def _stop(self, error: BaseException) -> None:
        cause = str(error) if isinstance(error, InvariantViolation) else repr(error)
        self.stopped = f"a command was cut short by {cause}; close this cache and make a new one"
        report(logging.CRITICAL, "cache stopped", after_event=self.state.last_event, cause=cause)

    def _is_anothers_turn(self) -> bool:
        return self._open.get(None) not in (None, get_ident())

    def _obstacle(self) -> KVStateError:
        if self.stopped is not None:
            return CacheClosed(self.stopped)
        if self._open.get(None) != get_ident():
            return ConcurrentUse(_TWO_THREADS)
        return CacheClosed(_IN_A_SINK if self._publishing else _UNFINISHED)


def _for(receiver: object, events: list[Event]) -> list[Event]:
    """Lists and arrays can be edited, so only kvstate's own receivers share them."""
    if str(getattr(receiver, "__module__", "")).startswith("kvstate."):
        return events
    return list(map(_copy_of, events))


def _copy_of(event: Event) -> Event:
    fields: list[Any] = [field[:] if type(field) is array else field for field in astuple(event)]
    return type(event)(*fields)
