"""Publishing a cache's events to routers over ZMQ."""

import logging
import math
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Final, Self

from kvstate.diagnostics import report
from kvstate.errors import InvalidArgument, PluginError
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Event
from kvstate.model.terms import check_count
from kvstate.router.publish.batches import NumberedBatches
from kvstate.router.publish.feed import MAX_BYTES, backlog_limit, freeze, require_manager
from kvstate.router.publish.handover import Handover
from kvstate.router.publish.numbering import Numbering, default_sequence_file
from kvstate.router.publish.thread import PublishingThread
from kvstate.router.wire import sockets
from kvstate.router.wire.encoding import EventEncoder, EventShape

_FAILURE_CHECK_SECONDS: Final = 0.1


@dataclass(frozen=True, slots=True)
class PublisherStats:
    """What a publisher has done so far."""

    last_sequence: int  # the number of the latest batch
    joins: int  # subscriptions, reconnections included
    resyncs: int  # times that a clear and the contents were published, the first included
    replays: int  # requests answered on the replay socket
    overflows: int  # times that the publisher's thread fell too far behind the cache


class RouterPublisher:
    """Publishes the cache's changes in vLLM's ZMQ protocol, from a thread of its own.

    Make, flush and close it on the thread that drives the cache; it also closes with the cache. The
    stream carries prompts and has no authentication. To *resync* is to publish a clear, and then
    all that the cache holds.

    Args:
        endpoint: `tcp://HOST:PORT` or `ipc://PATH`. Port `*` picks a free one, which the attribute
            `endpoint` then has.
        replay_endpoint: Where subscribers can ask for batches that they missed.
        topic: The first frame of every message.
        shape: `"array"` is for readers of the events that vLLM sent before 0.24.
        rank: The data-parallel rank. It is sent in each batch and added to both ports.
        bind: If false, the publisher connects to a router that binds.
        sequence_file: The file that keeps the batches' numbers rising over a restart.
        first_sequence: The first batch's number, where no file survives a restart.
        replay_bytes: How much of the stream is kept for replay.
        max_backlog_bytes: How far the thread may lag before it resyncs, as in `RouterFeed`.
        heartbeat_seconds: After so long in silence it sends an empty batch. `None` sends none.
        resync_seconds: Also resync at this interval, for subscribers that cannot use replay.
        resync_on_join: Whether to resync when a subscriber connects.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        endpoint: str = "tcp://127.0.0.1:5557",
        *,
        replay_endpoint: str | None = None,
        topic: str = "",
        shape: EventShape = "map",
        rank: int = 0,
        bind: bool = True,
        sequence_file: str | os.PathLike[str] | None = None,
        first_sequence: int | None = None,
        replay_bytes: int = 32 << 20,
        max_backlog_bytes: int | None = None,
        heartbeat_seconds: float | None = 1.0,
        resync_seconds: float | None = None,
        resync_on_join: bool = True,
    ) -> None:
        require_manager(cache)
        encoder, prefix = EventEncoder(cache.layout, shape, rank), sockets.check_topic(topic)
        endpoint = sockets.check_endpoint("endpoint", endpoint, bind=bind, rank=rank)
        replay_bytes = check_count("replay_bytes", replay_bytes, 0, MAX_BYTES)
        if replay_endpoint is None:
            replay_bytes = 0
        else:
            replay_endpoint = sockets.check_endpoint(
                "replay_endpoint", replay_endpoint, bind=True, rank=rank
            )
        heartbeat_seconds = _interval("heartbeat_seconds", heartbeat_seconds)
        resync_seconds = _interval("resync_seconds", resync_seconds)
        sockets.require_zmq()
        from kvstate.router.publish.endpoints import Endpoints

        self._cache = cache
        with ExitStack() as undo:
            limit = backlog_limit(cache.layout, max_backlog_bytes)
            handover = Handover(partial(freeze, cache), limit)
            undo.callback(handover.close)
            endpoints = Endpoints(endpoint, replay_endpoint, prefix, bind=bind)
            undo.callback(endpoints.close)
            numbering = _numbering(endpoint, prefix, sequence_file, first_sequence)
            undo.callback(numbering.close)
            thread = PublishingThread(
                handover,
                NumberedBatches(cache.layout, encoder, numbering, replay_bytes),
                freeze(cache),
                endpoints,
                heartbeat_seconds=heartbeat_seconds,
                resync_seconds=resync_seconds,
                resync_on_join=resync_on_join,
            )
            self._sink = _Sink(handover, thread, numbering)
            cache.subscribe(self._sink)
            undo.pop_all()
        self.endpoint: Final = endpoints.endpoint
        self.replay_endpoint: Final = endpoints.replay_endpoint
        for address in (self.endpoint, self.replay_endpoint):
            if address is not None and not sockets.is_local(address):
                report(logging.WARNING, "prompts are published unauthenticated", endpoint=address)
        thread.start()

    def flush(self) -> int:
        """Wait until all changes so far are handed to ZMQ. Returns the latest batch's number."""
        if self._sink.is_inherited:
            raise PluginError("a forked process cannot use its parent's publisher; make a new one")
        thread, done = self._sink.thread, threading.Event()
        thread.flushes.append(done)
        self._sink.handover.wake()
        while thread.is_alive() and not done.wait(_FAILURE_CHECK_SECONDS):
            pass
        self._sink.require_health()
        return self._sink.numbering.next - 1

    def stats(self) -> PublisherStats:
        """Return the publisher's counters."""
        sink, thread = self._sink, self._sink.thread
        return PublisherStats(
            sink.numbering.next - 1,
            thread.num_joins,
            thread.num_resyncs,
            thread.num_replays,
            sink.handover.num_overflows,
        )

    def close(self) -> None:
        """Send what is left, withdraw what is still cached and free the ports."""
        self._cache.unsubscribe(self._sink)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(eq=False, repr=False)
class _Sink:
    """The publisher as the cache sees it."""

    handover: Handover
    thread: PublishingThread
    numbering: Numbering
    failure_was_raised: bool = False
    process: int = field(default_factory=os.getpid)

    @property
    def is_inherited(self) -> bool:
        """A forked child has no publishing thread, and the sockets are its parent's."""
        return os.getpid() != self.process

    @property
    def backlog(self) -> int:
        return self.handover.num_events

    def __call__(self, events: Sequence[Event]) -> None:
        if not self.is_inherited:
            self.require_health()
            self.handover.put(events)

    def require_health(self) -> None:
        if (failure := self.thread.failure) is not None:
            self.failure_was_raised = True
            raise PluginError(f"the publisher has stopped: {failure!r}") from failure

    def close(self) -> None:
        if self.is_inherited:
            return
        self.thread.stopping = True
        self.handover.wake()
        self.thread.join()
        self.handover.close()
        self.numbering.close()
        if not self.failure_was_raised:
            self.require_health()

    def __repr__(self) -> str:
        return "RouterPublisher"


def _interval(name: str, seconds: float | None) -> float:
    if seconds is None:
        return math.inf
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise InvalidArgument(f"{name} must be a positive number or None, not {seconds!r:.60}")
    return float(min(seconds, sys.float_info.max))


def _numbering(
    endpoint: str, topic: bytes, path: str | os.PathLike[str] | None, first: int | None
) -> Numbering:
    if first is not None:
        if path is not None:
            raise InvalidArgument("give sequence_file or first_sequence, not both")
        return Numbering(None, check_count("first_sequence", first, 0, sockets.MAX_NUMBER // 2))
    if path is not None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgument(f"sequence_file must be a path, not {path!r:.60}")
        return Numbering(Path(path))
    is_passing = endpoint.endswith(":*")  # no subscriber can come back to a port picked by chance
    return Numbering(None if is_passing else default_sequence_file(endpoint, topic))
