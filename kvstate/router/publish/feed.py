"""Router events for an engine that carries them itself."""

from collections.abc import Sequence
from typing import Final

from kvstate.errors import InvalidArgument
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Event, Layout
from kvstate.model.terms import check_count
from kvstate.router.publish.projection import Projection
from kvstate.router.wire.encoding import EventEncoder, EventShape

MAX_BYTES: Final = 1 << 40
_MIN_DEFAULT_BACKLOG_BYTES: Final = 16 << 20


class RouterFeed:
    """The cache's changes as vLLM's KV events, beginning with a clear and what it holds now.

    Use it on the thread that drives the cache. If more than `max_backlog_bytes` wait undrained,
    they are dropped, and the next batch is a clear followed by the contents. The default is 16 MiB
    or the size of a full pool's contents, whichever is more.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        *,
        shape: EventShape = "map",
        rank: int = 0,
        max_backlog_bytes: int | None = None,
    ) -> None:
        require_manager(cache)
        self._cache = cache
        self._limit = backlog_limit(cache.layout, max_backlog_bytes)
        self._encoder = EventEncoder(cache.layout, shape, rank)
        self._projection = Projection(cache.layout, self._encoder)
        self._start_over()
        cache.subscribe(self._follow)

    def drain(self) -> bytes | None:
        """All that changed since the last call, as one msgpack batch; None if nothing did."""
        if self._overflowed:
            self._start_over()
        if not self._projection.pending:
            return None
        return self._encoder.batch(self._projection.take())

    def close(self) -> None:
        """Stop following the cache. What has gathered can still be drained."""
        self._cache.unsubscribe(self._follow)

    def _start_over(self) -> None:
        snapshot = self._cache.snapshot()
        self._projection.start_from(snapshot)
        # An earlier sink may drain, and so take a snapshot, before this one has seen the command.
        self._covered = snapshot.last_event
        self._overflowed = False

    def _follow(self, events: Sequence[Event]) -> None:
        if not self._overflowed and events[0].number > self._covered:
            self._projection.apply(events)
            if self._projection.pending_bytes > self._limit:
                self._projection.take()
                self._overflowed = True


def require_manager(cache: object) -> None:
    if not isinstance(cache, KVCacheManager):
        raise InvalidArgument(f"cache must be a KVCacheManager, not {type(cache).__name__}")


def backlog_limit(layout: Layout, asked: int | None) -> int:
    """By default, start over only once that is cheaper than catching up."""
    if asked is not None:
        return check_count("max_backlog_bytes", asked, 1, MAX_BYTES)
    num_blocks = sum(group.num_blocks + group.host_blocks for group in layout.groups)
    hash_bytes, token_bytes = 9, 5
    contents = num_blocks * (hash_bytes + token_bytes * layout.tokens_per_block)
    return max(_MIN_DEFAULT_BACKLOG_BYTES, contents)
