"""Router events for an engine that carries them itself."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from kvstate.arguments import check_flag
from kvstate.errors import InvalidArgument
from kvstate.io.pacing import Litter
from kvstate.io.queue import weigh
from kvstate.log.writing.frozen import FrozenState
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Event, Layout, RunView
from kvstate.model.terms import check_count
from kvstate.router.publish.projection import PROJECTED_KINDS, Projection
from kvstate.router.wire.encoding import EventEncoder, EventShape
from kvstate.untracking import untracked

MAX_BYTES: Final = 1 << 40
_MIN_DEFAULT_BACKLOG_BYTES: Final = 16 << 20
_MOST_BLOCKS_AT_ONCE: Final = 1 << 19  # a larger pool's contents are spread over several batches
_SPREAD_BATCH_BYTES: Final = 2 << 20
# Work is counted in bytes of tokens, so that where a batch ends does not depend on the clock.
_WORK_PER_ITEM: Final = 8 << 10
_WORK_PER_DRAIN: Final = 192 << 10


class RouterFeed:
    """Turns the cache's changes into vLLM's KV events, for you to carry to a router.

    The events begin with a clear and what the cache holds now. Use the feed on the thread that
    drives the cache. `shape` and `rank` are as in `RouterPublisher`.

    If more than `max_backlog_bytes` wait undrained, they are dropped, and the next batch is a clear
    followed by the contents. The default is 16 MiB or the size of a full pool's contents, whichever
    is more.

    With `spread`, no call does much work, and the contents take several batches. It is the default
    for a pool of more than 524,288 blocks.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        *,
        shape: EventShape = "map",
        rank: int = 0,
        max_backlog_bytes: int | None = None,
        spread: bool | None = None,
    ) -> None:
        require_manager(cache)
        self._cache = cache
        self._limit = backlog_limit(cache.layout, max_backlog_bytes)
        self._encoder = EventEncoder(cache.layout, shape, rank)
        self._projection = Projection(cache.layout, self._encoder)
        is_large = _count_blocks(cache.layout) > _MOST_BLOCKS_AT_ONCE
        self._spreads = is_large if spread is None else check_flag("spread", spread)
        self._work: Iterator[int] | None = None  # what is left of catching up, in steps
        self._waiting: deque[Event] = deque()  # for the contents, which must go first
        self._litter: Litter[Any] = Litter()
        self._start_over()
        cache.subscribe(self._follow)

    def drain(self) -> bytes | None:
        """What changed since the last call, as one msgpack batch; None if nothing did.

        That is all of it, unless the feed spreads its work. Then only None says that none is left.
        """
        if self._overflowed:
            self._start_over()
        projection = self._projection
        if self._work is not None:
            self._catch_up(_WORK_PER_DRAIN)
        if not projection.pending:
            return None
        if self._spreads and projection.pending_bytes > _SPREAD_BATCH_BYTES:
            return self._encoder.batch(projection.take_some(_SPREAD_BATCH_BYTES))
        return self._encoder.batch(projection.take())

    def close(self) -> None:
        """Stop following the cache. What has gathered can still be drained."""
        self._cache.unsubscribe(self._follow)

    def _start_over(self) -> None:
        if self._spreads:
            frozen = freeze(self._cache)
            snapshot, self._waiting = frozen.rest, deque()
            self._work = _steps(self._projection, frozen.pieces(), self._waiting)
        else:
            snapshot = self._cache.snapshot()
            deque(self._projection.start_from(snapshot.runs), maxlen=0)
        # An earlier sink may drain, and so take a snapshot, before this one has seen the command.
        self._covered = snapshot.last_event
        self._overflowed = False

    def _follow(self, events: Sequence[Event]) -> None:
        if self._litter.heaps:
            self._litter.sweep()
        if self._overflowed or events[0].number <= self._covered:
            return
        if self._work is None:
            self._projection.apply(events)
        elif news := [event for event in events if type(event) in PROJECTED_KINDS]:
            self._waiting += untracked(news)
            self._catch_up(2 * weigh(news, _WORK_PER_ITEM))  # so it gains on the busiest cache
        if self._projection.pending_bytes > self._limit:
            dropped = self._projection.take()
            if self._spreads:
                self._litter.heaps += (dropped, self._waiting)
            self._overflowed, self._work = True, None

    def _catch_up(self, allowance: int) -> None:
        self._overflowed = True  # an interrupt ends the steps early, so it must start over
        for work in self._work or ():
            allowance -= work
            if allowance <= 0 and self._projection.pending:
                break
        else:
            self._work = None
        self._overflowed = False


def _steps(projection: Projection, runs: Iterable[RunView], later: deque[Event]) -> Iterator[int]:
    """Announce the runs and then the later events. Yields the work that each took."""
    for run in projection.start_from(runs):
        yield _WORK_PER_ITEM + len(run.tokens)
    while later:
        projection.apply(events := [later.popleft()])
        yield weigh(events, _WORK_PER_ITEM)


def freeze(cache: KVCacheManager) -> FrozenState:
    return cache._read(FrozenState, cache._state)


def require_manager(cache: object) -> None:
    if not isinstance(cache, KVCacheManager):
        raise InvalidArgument(f"cache must be a KVCacheManager, not {type(cache).__name__}")


def backlog_limit(layout: Layout, asked: int | None) -> int:
    """By default, start over only once that is cheaper than catching up."""
    if asked is not None:
        return check_count("max_backlog_bytes", asked, 1, MAX_BYTES)
    hash_bytes, token_bytes = 9, 5
    contents = _count_blocks(layout) * (hash_bytes + token_bytes * layout.tokens_per_block)
    return max(_MIN_DEFAULT_BACKLOG_BYTES, contents)


def _count_blocks(layout: Layout) -> int:
    return sum(group.num_blocks + group.host_blocks for group in layout.groups)
