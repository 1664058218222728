"""`PrefixStore`: joins a cache to a store."""

import atexit
import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self
from weakref import WeakSet, finalize

import numpy as np

from kvstate.arguments import Tokens, check_duration, check_media, check_scope, pack_prompt
from kvstate.diagnostics import report
from kvstate.errors import CacheClosed, InvalidArgument
from kvstate.manager.commands.drop import scopes_within
from kvstate.manager.handles import Handle
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Media, ReuseScope
from kvstate.model.events import Extent
from kvstate.model.terms import check_count
from kvstate.planning.hits import num_written_tokens
from kvstate.stores.backends import Place, open_store
from kvstate.stores.keys import Chain
from kvstate.stores.loading import Loader, Prefetch
from kvstate.stores.reach import Reach
from kvstate.stores.reporting import Reporter
from kvstate.stores.saving import Saver
from kvstate.stores.shelf import Shelf
from kvstate.stores.workers import Workers
from kvstate.transfer.blocks import pool_of
from kvstate.transfer.cached import Prefix
from kvstate.transfer.format import Identity

_NUM_READERS = 4
_LONGEST_WAIT_SECONDS = 1e6
_CLOSING_SECONDS = 30.0


class PrefixStore:
    """Saves a cache's prefixes to a store, and brings them back. It is used on the cache's thread.

    Whatever goes wrong in the store is a miss, an event and a warning, and never an exception.
    """

    _workers_type = Workers

    def __init__(
        self,
        cache: KVCacheManager,
        place: Place,
        *,
        model: str | Callable[[], str],
        deadline: float = 1.0,
        max_queue_bytes: int = 1 << 30,
    ) -> None:
        """`place` is a folder, a URL or a `Store`. `model` names the weights and their revision.

        A function for `model` is asked again at the first `save` or `prefetch` after a `clear`,
        or after an adapter is dropped.
        A prefetch gets `deadline` seconds. Blocks that wait to be written may take
        `max_queue_bytes` of host memory, and so may blocks that were read and wait for `finish`.
        """
        self._cache, self._name_model = cache, model if callable(model) else lambda: model
        self._identity = Identity.of(pool_of(cache), self._name_model())
        self._may_have_new_weights = False
        self.deadline = deadline
        limit = check_count("max_queue_bytes", max_queue_bytes, 1, 1 << 62)
        cache.can_admit([0])  # raises if it is closed
        store = open_store(place)
        self._owns_store = store is not place
        self._shelf, self._reporter = Shelf(store, self._identity.model), Reporter(cache, store)
        shared = cache, self._identity, self._shelf, self._reporter, limit
        self._saver = Saver(*shared, self._workers_type("kvstate-store-writer", 1))
        self._loader = Loader(*shared, self._workers_type("kvstate-store-reader", _NUM_READERS))
        self._num_failures_told = 0
        cache._stores += (self,)
        _OPEN.add(self)
        for workers in (self._saver.workers, self._loader.workers):
            finalize(self, workers.stop).atexit = False

    @property
    def deadline(self) -> float:
        """In seconds, for prefetches that name none, and for drops. It may be changed."""
        return self._deadline

    @deadline.setter
    def deadline(self, seconds: float) -> None:
        self._deadline = _check_seconds("deadline", seconds)

    def save(self, prefix: Tokens | Prefix | Handle) -> int:
        """Copy as much of the prefix as is cached, and write it to the store in the background.

        Its KV must be written. A prefix is a list of tokens, a `Prefix`, a pin or a sequence, even
        a released one. Returns how many tokens are saved or on their way, which is fewer if the
        queue is full.
        """
        self._begin_use()
        return self._saver.save(prefix)

    def prefetch(
        self,
        tokens: Tokens,
        scope: ReuseScope | None = None,
        *,
        media: Iterable[Media] = (),
        deadline: float | None = None,
    ) -> Prefetch:
        """Begin to read what the store has of a prompt beyond its hit in memory."""
        seconds = self._deadline if deadline is None else _check_seconds("deadline", deadline)
        cache, packed = self._cache, pack_prompt(tokens, self._cache.config.max_tokens)
        self._begin_use()
        chain = Chain(self._identity, check_scope(scope), packed, check_media(media, packed))
        found = cache.lookup(np.frombuffer(packed, np.int32), scope, media=chain.media)
        reach = Reach(cache.layout, num_written_tokens(found), chain.length)
        return self._loader.start(chain, reach, seconds)

    def poll(self) -> None:
        """Turn what the background threads have done into events. The other calls do so too."""
        if self not in self._cache._stores:
            raise CacheClosed("the store is closed; make a new one")
        self._reporter.catch_up()

    def flush(self, timeout: float | None = None) -> bool:
        """Wait for the writes. Returns whether all saves and drops since the last flush worked."""
        seconds = _LONGEST_WAIT_SECONDS if timeout is None else _check_seconds("timeout", timeout)
        self.poll()
        return self._drain(seconds)

    def close(self, timeout: float = _CLOSING_SECONDS) -> None:
        """Wait up to `timeout` seconds for the writes, and close. Closing the cache does so too."""
        cache, seconds = self._cache, _check_seconds("timeout", timeout)
        if self not in cache._stores:
            return
        _OPEN.discard(self)
        self._loader.cancel(lambda scope: True)
        try:
            with suppress(CacheClosed):  # after an interrupt, the writes end without events
                self._drain(seconds)
        finally:
            cache._stores = tuple(other for other in cache._stores if other is not self)
            for job in self._saver.jobs:
                job.is_cancelled = True
            self._loader.workers.stop()
            if self._owns_store:
                self._saver.workers.submit(self._shelf.store.close)
            self._saver.workers.stop()
        if self._shelf.undone_drops:
            name = self._shelf.store.name
            report(logging.ERROR, "a drop never reached the store; repeat it", store=name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin_use(self) -> None:
        """A drop may come before the change of weights, and so may a `flush` that waits for it."""
        self.poll()
        if self._may_have_new_weights:
            self._identity = Identity.of(pool_of(self._cache), self._name_model())
            self._saver.identity, self._shelf.model = self._identity, self._identity.model
            self._may_have_new_weights = False

    def _dropped(self, extent: Extent, scope: ReuseScope) -> None:
        """The cache has dropped these scopes. Other workers should know before it returns."""
        is_name_stale = self._may_have_new_weights
        self._may_have_new_weights |= extent in ("all", "lora")
        chosen = scopes_within(extent, scope)
        self._loader.cancel(chosen)
        for job in self._saver.jobs:
            job.is_cancelled |= chosen(job.chain.scope)
        self._shelf.drop(self._identity.model, extent, scope)
        self._reporter.dropped(extent, scope)
        if is_name_stale and (name := self._name_model()) != self._identity.model:
            self._shelf.drop(name, extent, scope)
        self._loader.workers.wait_for(self._try_drops, self._deadline)
        if self._shelf.undone_drops:
            self._reporter.failed("drop", Chain(self._identity, scope, b"", ()), 0, "deadline")

    def _try_drops(self) -> None:
        with suppress(Exception):  # they stay undone, and every later use of the store tries again
            self._shelf.carry_out_drops()

    def _drain(self, seconds: float) -> bool:
        saver, end = self._saver, time.monotonic() + seconds
        while saver.workers.wait_for(self._try_drops, max(0.0, end - time.monotonic())):
            self._reporter.catch_up()  # which may queue again what the store had lost
            if not saver.jobs:
                break
        told, self._num_failures_told = self._num_failures_told, saver.num_failures
        return not (saver.jobs or self._shelf.undone_drops or saver.num_failures > told)


_OPEN: WeakSet[PrefixStore] = WeakSet()
os.register_at_fork(after_in_child=_OPEN.clear)  # a child has none of their threads


@atexit.register
def _finish_writes() -> None:
    """The writers are daemons, so a program that closes nothing would lose its last saves."""
    end = time.monotonic() + _CLOSING_SECONDS
    for store in list(_OPEN):
        store._saver.workers.wait_for(store._try_drops, max(0.0, end - time.monotonic()))


def _check_seconds(name: str, seconds: float) -> float:
    try:
        checked = check_duration(seconds)
    except InvalidArgument:
        checked = None
    if checked is None:
        raise InvalidArgument(f"{name} must be a number of seconds from 0, not {seconds!r:.60}")
    return min(checked, _LONGEST_WAIT_SECONDS)
