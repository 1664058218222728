"""Prefetching: another thread reads and checks objects, and the cache's thread takes them in.

Reads go to memory of their own, and only `finish` touches the pool. So neither a damaged read nor
a late one can reach it, and a prefetch holds no block while it waits.
"""

import threading
import time
from collections.abc import Callable
from itertools import count
from weakref import WeakValueDictionary

import numpy as np
import torch

from kvstate.errors import OutOfBlocks, QuotaExceeded, UnreadableInput
from kvstate.manager.manager import KVCacheManager
from kvstate.model import ReuseScope
from kvstate.model.events import StoreFault
from kvstate.state.kinds import blocks_for
from kvstate.stores.keys import Chain, Part
from kvstate.stores.reach import Reach
from kvstate.stores.reporting import Reporter
from kvstate.stores.shelf import Generation, Shelf, payloads_of
from kvstate.stores.workers import Workers
from kvstate.transfer.blocks import admit_entry
from kvstate.transfer.cached import shortened
from kvstate.transfer.format import Entry, Identity

_FIRST_PROBE, _LARGEST_PROBE = 16, 512  # in blocks; most prompts that miss do so early
_ROOM_POLL_SECONDS = 0.002


class Loader:
    """What a store's prefetches share."""

    def __init__(
        self,
        cache: KVCacheManager,
        identity: Identity,
        shelf: Shelf,
        reporter: Reporter,
        max_bytes: int,
        workers: Workers,
    ) -> None:
        self.cache, self.identity, self.shelf, self.reporter = cache, identity, shelf, reporter
        self.block_bytes = list(map(identity.block_bytes, range(len(cache.layout.groups))))
        self.workers = workers
        self._max_bytes, self._numbers, self._lock = max_bytes, count(), threading.Lock()
        self._open: WeakValueDictionary[int, Prefetch] = WeakValueDictionary()  # oldest first

    def start(self, chain: Chain, reach: Reach, seconds: float) -> "Prefetch":
        prefetch = Prefetch(self, chain, reach, time.monotonic() + seconds)
        with self._lock:
            self._open[prefetch._number] = prefetch
        if not (reach.whole_ends or reach.tails_after(chain.start_of(reach.start + 1))):
            prefetch.cancel()
        elif self.workers.is_paused:
            prefetch.cancel()
            self.reporter.failed("load", chain, reach.start, "paused")
        else:
            self.workers.submit(prefetch._run)
        return prefetch

    def cancel(self, chosen: Callable[[ReuseScope], bool]) -> None:
        with self._lock:
            prefetches = list(self._open.values())
        for prefetch in prefetches:
            if chosen(prefetch._chain.scope):
                prefetch.cancel()

    def claim(self, prefetch: "Prefetch", num_bytes: int) -> bool:
        """Set memory aside for its reads. One that is oldest, or is waited for, always gets it."""
        with self._lock:
            others = list(self._open.values())
            fits = sum(other._num_bytes for other in others) + num_bytes <= self._max_bytes
            if fits or prefetch._is_awaited or prefetch in others[:1]:
                prefetch._num_bytes = num_bytes
                return True
        return False

    def end(self, prefetch: "Prefetch") -> None:
        with self._lock:
            self._open.pop(prefetch._number, None)


class Prefetch:
    """A prompt's KV on its way from a store, as `PrefixStore.prefetch` returns it."""

    def __init__(self, loader: Loader, chain: Chain, reach: Reach, deadline: float) -> None:
        self._loader, self._chain, self._reach, self._deadline = loader, chain, reach, deadline
        self._number = next(loader._numbers)
        self._reads_ended = threading.Event()
        self._num_gained: int | None = None  # once it is finished or cancelled
        self._is_awaited = self._lacks_room = self._has_failed = False
        self._num_bytes = 0
        self._blocks: list[torch.Tensor] = []
        self._checked: dict[Part, int] = {}  # to its row, which is never written again

    def poll(self) -> bool:
        """Whether `finish` would return without waiting for the store."""
        is_over = self._reads_ended.is_set() or self._is_over()
        if not is_over:
            time.sleep(0)  # or a loop around this would starve the reader
        return is_over

    def finish(self) -> int:
        """Wait for the reads until the deadline, and cache the longest prefix that was checked.

        Returns the tokens that this adds to the prompt's hit. They are idle, so admit it next.
        """
        if self._num_gained is None:
            self._loader.reporter.catch_up()  # first, since it raises where no command may start
            self._is_awaited = True
            in_time = self._reads_ended.wait(max(0.0, self._deadline - time.monotonic()))
            checked, blocks = self._checked.copy(), self._blocks
            self.cancel()
            self._loader.reporter.catch_up()
            self._num_gained = self._take_in(checked, blocks, in_time)
        return self._num_gained

    def cancel(self) -> None:
        """Give it up. Safe at any time."""
        self._num_gained = self._num_gained or 0
        self._blocks = []
        self._loader.end(self)

    def _is_over(self) -> bool:
        return self._num_gained is not None or time.monotonic() >= self._deadline

    def _take_in(self, checked: dict[Part, int], blocks: list[torch.Tensor], in_time: bool) -> int:
        loader, chain, reach = self._loader, self._chain, self._reach
        cache, reporter, end = loader.cache, loader.reporter, reach.longest(checked)
        fault: StoreFault | None = None if in_time else "deadline"
        if self._lacks_room:
            fault = "queue_full"
        else:
            loader.workers.note_outcome(answered=bool(checked) or not (fault or self._has_failed))
        tokens = np.frombuffer(chain.tokens, np.int32)
        before = cache.match(tokens, chain.scope, media=chain.media)
        if reach.hit_at(end) > max(before, reach.start):
            parts, length = reach.needs(end), reach.hit_at(end)
            tables = np.full((len(blocks), blocks_for(length, chain.size)), -1, np.int32)
            for part in parts:
                tables[part.group, (part.end - 1) // chain.size] = checked[part]
            entry = shortened(Entry(tokens, length, chain.scope, chain.media, (*tables,)), length)
            try:
                cache.release(
                    admit_entry(
                        cache, entry, blocks, counted=False, request_id="load", end_only=True
                    )
                )
            except (OutOfBlocks, QuotaExceeded, UnreadableInput):
                # The last of these means that its head was evicted meanwhile.
                fault, end = "no_room", before
            else:
                reporter.remember(chain, parts, written=True)
        after = cache.match(tokens, chain.scope, media=chain.media)
        if after > before:
            reporter.loaded(chain, before, after)
        if fault is not None:
            reporter.failed("load", chain, min(end, chain.length - 1), fault)
        return max(0, after - before)

    # On a reader's thread

    def _run(self) -> None:
        reporter, chain, start = self._loader.reporter, self._chain, self._reach.start
        try:
            if self._is_over():
                return
            chain.digest(chain.length)  # from here on, both threads only read the chain
            generation = self._loader.shelf.generation(chain.scope, create=False)
            if generation is None:
                reporter.later(reporter.lost, "load", chain, self._all_parts())
            elif not self._read(generation):
                return
        except Exception as error:
            self._has_failed, generation = True, None
            reporter.later(reporter.failed, "load", chain, start, error.with_traceback(None))
        self._reads_ended.set()
        if generation is not None and self._checked:
            self._refresh(generation)

    def _all_parts(self) -> list[Part]:
        return self._reach.parts_at(self._reach.whole_ends)

    def _read(self, generation: Generation) -> bool:
        """Returns whether it came to its end before the deadline."""
        loader, chain, reach = self._loader, self._chain, self._reach
        reporter, present = loader.reporter, self._probe(generation)
        if present is None or not self._make_room(reach.needs(reach.longest(present))):
            return False
        rows: dict[Part, tuple[int, memoryview]] = {}
        blocks = []
        for group in range(len(loader.block_bytes)):
            # Untouched memory costs nothing, and damage may make any of these necessary.
            parts = sorted(part for part in present if part.group == group)
            shape, dtype = loader.identity.block_form(group)
            # numpy asks for huge pages, which are several times as fast to fill.
            memory = np.empty(max(1, len(parts)) * loader.block_bytes[group], np.uint8)
            blocks.append(torch.from_numpy(memory).view(dtype).view(-1, *shape))
            rows.update(zip(parts, enumerate(payloads_of(blocks[-1]))))
        self._blocks = blocks
        while wanted := [p for p in reach.needs(reach.longest(present)) if p not in self._checked]:
            names, payloads = generation.names(chain, wanted), [rows[part][1] for part in wanted]
            for part, verdict in zip(wanted, loader.shelf.read(names, payloads)):
                if verdict != "sound":
                    present.remove(part)
                    reporter.later(reporter.lost, "load", chain, [part])
                    if verdict == "damaged":
                        start = chain.start_of(part.end)
                        reporter.later(reporter.failed, "load", chain, start, verdict)
                    break
                self._checked[part] = rows[part][0]
                if self._is_over():
                    return part is wanted[-1]
        return True

    def _probe(self, generation: Generation) -> set[Part] | None:
        """The prompt's parts that the store has, as far as they can be of use."""
        shelf, reporter = self._loader.shelf, self._loader.reporter
        chain, reach = self._chain, self._reach
        present: set[Part] = set()

        def absent(parts: list[Part]) -> list[Part]:
            found = shelf.exists(generation.names(chain, parts))
            present.update(part for part, is_there in zip(parts, found, strict=True) if is_there)
            missing = [part for part in parts if part not in present]
            reporter.later(reporter.lost, "load", chain, missing)
            return missing

        ends, step = reach.whole_ends, _FIRST_PROBE
        while ends and not any(map(reach.bars_the_way, absent(reach.parts_at(ends[:step])))):
            ends, step = ends[step:], min(4 * step, _LARGEST_PROBE)
            if self._is_over():
                return None
        whole = reach.longest(present, stateless=True) // chain.size * chain.size
        absent(reach.parts_at(reach.tails_after(whole)))
        return present

    def _make_room(self, parts: list[Part]) -> bool:
        num_bytes = sum(self._loader.block_bytes[part.group] for part in parts)
        while parts and not self._loader.claim(self, num_bytes):
            self._lacks_room = True
            if self._is_over():
                return False
            time.sleep(_ROOM_POLL_SECONDS)
        self._lacks_room = False
        return True

    def _refresh(self, generation: Generation) -> None:
        """With the heads that were in memory, which the parts are useless without."""
        chain, reach = self._chain, self._reach
        heads = reach.parts_at(range(chain.size, reach.start + 1, chain.size))
        parts = [*filter(reach.bars_the_way, heads), *sorted(self._checked, key=lambda p: p.end)]
        try:
            self._loader.shelf.refresh(generation, generation.names(chain, parts))
        except Exception:  # the load is whole, and the next one will report the fault
            return
