"""What becomes of a store's news: events, warnings, and a memory of what it holds."""

import errno
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from kvstate.diagnostics import report
from kvstate.manager.commands.drop import reason_for
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Forgotten, Loaded, ReuseScope, Saved, StoreFailed, Tier
from kvstate.model.events import Extent, Reason, StoreEvent, StoreFault
from kvstate.model.terms import TOKEN_BYTES
from kvstate.stores.backends.protocol import Store
from kvstate.stores.keys import Chain, Part
from kvstate.stores.shelf import DamagedMarker

_MOST_KNOWN = 1 << 18
_QUIET_SECONDS = 600  # after so long without a fault, it is a new outage and is logged again


class Reporter:
    """Used on the cache's thread. Other threads only call `later`."""

    def __init__(self, cache: KVCacheManager, store: Store) -> None:
        self._journal, self._store = cache._journal, store
        self._inbox: deque[Callable[[], object]] = deque()
        self._last_seen: dict[str, float] = {}
        # The labels of what the store has (True) or is about to get. It only saves copying.
        self.known: OrderedDict[bytes, bool] = OrderedDict()

    def later(self, action: Callable[..., object], *arguments: object) -> None:
        self._inbox.append(partial(action, *arguments))

    def catch_up(self) -> None:
        with self._journal:  # raises where no command may start, before any news is lost
            pass
        while self._inbox:
            self._inbox.popleft()()

    def remember(self, chain: Chain, parts: Iterable[Part], *, written: bool) -> None:
        self.known.update(dict.fromkeys(map(chain.label, parts), written))
        while len(self.known) > _MOST_KNOWN:
            self.known.popitem(last=False)

    def forget(self, chain: Chain, parts: Iterable[Part]) -> None:
        for part in parts:
            self.known.pop(chain.label(part), None)

    def saved(self, chain: Chain, parts: list[Part]) -> None:
        self.remember(chain, parts, written=True)
        for group, start, end in _stretches(chain, parts):
            self._emit(Saved, "save", group, chain, start, end)

    def loaded(self, chain: Chain, start: int, end: int) -> None:
        self._emit(Loaded, "load", 0, chain, start, end)

    def lost(self, reason: Reason, chain: Chain, parts: Iterable[Part]) -> bool:
        """The parts are not in the store. Returns whether that is news."""
        missed = [part for part in parts if self.known.get(chain.label(part))]
        self.forget(chain, missed)
        for group, start, end in _stretches(chain, missed):
            self._emit(Forgotten, reason, group, chain, start, end, "blocks")
        return bool(missed)

    def dropped(self, extent: Extent, scope: ReuseScope) -> None:
        self.known.clear()  # it does not say whose they are; the others are only copied again
        reason = reason_for(extent)
        self._record(Forgotten, reason, 0, scope, b"", (), 0, self._store.is_remote, extent)

    def failed(self, reason: Reason, chain: Chain, start: int, why: StoreFault | Exception) -> None:
        cause, detail = _diagnosis(why) if isinstance(why, Exception) else (why, None)
        self._emit(StoreFailed, reason, 0, chain, start, chain.length, cause)
        now, before = time.monotonic(), self._last_seen.get(cause)
        self._last_seen[cause] = now
        if cause != "paused" and (before is None or now - before > _QUIET_SECONDS):
            facts = {"store": self._store.name, "during": reason, "cause": cause}
            report(logging.WARNING, "store failed", **facts, detail=detail)

    def _emit(
        self,
        kind: type[StoreEvent],
        reason: Reason,
        group: int,
        chain: Chain,
        start: int,
        end: int,
        *rest: object,
    ) -> None:
        tokens = chain.tokens[: end * TOKEN_BYTES]
        media = tuple(item for item in chain.media if item.start < end)
        is_remote = self._store.is_remote
        self._record(kind, reason, group, chain.scope, tokens, media, start, is_remote, *rest)

    def _record(self, kind: Any, reason: Reason, group: int, *fields: object) -> None:
        with self._journal:
            self._journal.emit(kind, None, reason, group, Tier.DEVICE, *fields)


def _diagnosis(error: Exception) -> tuple[StoreFault, str]:
    """A client's message may quote a URL or a key's id, so only the error's kind is passed on."""
    if isinstance(error, DamagedMarker):
        return "damaged", "a marker"
    if isinstance(error, OSError) and error.strerror:
        return "full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "error", error.strerror
    return "error", type(error).__name__


def _stretches(chain: Chain, parts: Iterable[Part]) -> Iterator[tuple[int, int, int]]:
    """The group, first token and end of each run of adjoining parts."""
    stretch = None
    for group, end in sorted(parts):
        start = chain.start_of(end)
        if stretch and (stretch[0], stretch[2]) == (group, start):
            start = stretch[1]
        elif stretch:
            yield stretch
        stretch = group, start, end
    if stretch:
        yield stretch
