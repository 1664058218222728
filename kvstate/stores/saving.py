"""Writing behind: the cache's thread copies new blocks, and another hashes and writes them.

A copy holds no block of the pool, so a slow store cannot keep a request out, and a block may be
evicted or moved before it is written.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, compress, takewhile

import numpy as np

from kvstate.arguments import Tokens
from kvstate.manager.handles import Handle
from kvstate.manager.manager import KVCacheManager
from kvstate.model.terms import TOKEN_BYTES
from kvstate.stores.keys import Chain, Part, tail_step
from kvstate.stores.reporting import Reporter
from kvstate.stores.shelf import Shelf, payloads_of
from kvstate.stores.workers import Workers
from kvstate.transfer.blocks import pool_of, read_filled
from kvstate.transfer.cached import Prefix, locate
from kvstate.transfer.format import Identity

_BYTES_PER_PART = 200  # what a job takes beside its KV


@dataclass(eq=False)
class _Job:
    chain: Chain
    parts: list[Part]  # the whole prefix, from head to tail
    payloads: dict[Part, memoryview]  # of those that the store was not known to have
    num_bytes: int
    retry: Callable[[], object] | None
    is_cancelled: bool = False
    fresh: list[Part] = field(init=False)

    def __post_init__(self) -> None:
        self.fresh = list(self.payloads)


class Saver:
    def __init__(
        self,
        cache: KVCacheManager,
        identity: Identity,
        shelf: Shelf,
        reporter: Reporter,
        max_bytes: int,
        workers: Workers,
    ) -> None:
        self._cache, self.identity, self._shelf, self._reporter = cache, identity, shelf, reporter
        self._max_bytes = max_bytes
        self._block_bytes = list(map(identity.block_bytes, range(len(cache.layout.groups))))
        self.jobs: set[_Job] = set()
        self.num_bytes = self.num_failures = 0
        self.workers = workers

    def save(self, prefix: Tokens | Prefix | Handle, *, may_retry: bool = True) -> int:
        """Queue the prefix's cached blocks. Returns the tokens that the store will then have."""
        entry = locate(self._cache, prefix)
        size, count = self.identity.tokens_per_block, entry.num_written
        count -= count % size % tail_step(size)
        if not count:
            return 0
        tokens = entry.tokens.tobytes()[: count * TOKEN_BYTES]
        chain, known = Chain(self.identity, entry.scope, tokens, entry.media), self._reporter.known
        tables = [table.tolist() for table in entry.tables]
        blocks = {
            Part(group, min(start + size, count)): table[index]
            for index, start in enumerate(range(0, count, size))
            for group, table in enumerate(tables)
            if table[index] >= 0
        }
        if count < entry.num_written and (group := self._cache.layout.recurrent) is not None:
            last = entry.num_written - 1  # its state is not that of the shorter tail
            blocks = {
                p: b for p, b in blocks.items() if p.group != group or p.end <= last - last % size
            }
        fresh = [part for part in blocks if chain.label(part) not in known]
        overhead = len(tokens) + _BYTES_PER_PART * len(blocks)
        room = self._max_bytes - self.num_bytes - overhead
        totals = accumulate(self._block_bytes[part.group] for part in fresh)
        fitting = list(takewhile(lambda total: total <= room, totals))
        if len(fitting) < len(fresh):
            count = chain.start_of(fresh[len(fitting)].end)
            self.num_failures += 1
            self._reporter.failed("save", chain, count, "queue_full")
        if room > 0 and count:
            payloads = self._copy(chain, {part: blocks[part] for part in fresh[: len(fitting)]})
            parts = [part for part in blocks if part.end <= count or part in payloads]
            prefix = Prefix(entry.tokens, entry.scope, entry.media)
            retry = partial(self.save, prefix, may_retry=False) if may_retry else None
            job = _Job(chain, parts, payloads, overhead + max(fitting, default=0), retry)
            self._reporter.remember(chain, payloads, written=False)
            self.jobs.add(job)
            self.num_bytes += job.num_bytes
            self.workers.submit(partial(self._run, job))
        return count

    def _copy(self, chain: Chain, blocks: dict[Part, int]) -> dict[Part, memoryview]:
        payloads: dict[Part, memoryview] = {}
        for group in sorted({part.group for part in blocks}):
            parts = [part for part in blocks if part.group == group]
            filled = np.array([part.end - chain.start_of(part.end) for part in parts])
            ids = np.array([blocks[part] for part in parts])
            kv = read_filled(
                self._cache.layout, pool_of(self._cache).read_blocks, group, ids, filled
            )
            payloads.update(zip(parts, payloads_of(kv), strict=True))
        return payloads

    def _run(self, job: _Job) -> None:
        """On the writer's thread."""
        outcome: list[Part] | Exception | None = None
        if not self.workers.is_paused:
            try:
                outcome = self._write(job)
            except Exception as error:
                outcome = error.with_traceback(None)
            self.workers.note_outcome(answered=isinstance(outcome, list))
        job.payloads = {}
        self._reporter.later(self._finish, job, outcome)

    def _write(self, job: _Job) -> list[Part]:
        """Returns the parts that the store lacks, and that the job has no copy of."""
        shelf, generation = self._shelf, self._shelf.generation(job.chain.scope, create=True)
        if job.is_cancelled:  # asked only now, so the generation is from before any drop
            return []
        if generation is None:
            raise LookupError("the store lost a marker as soon as it was written")
        names = dict(zip(job.parts, generation.names(job.chain, job.parts)))
        found = shelf.exists(list(names.values()))
        missing = [part for part, is_there in zip(names, found, strict=True) if not is_there]
        if wanted := [part for part in reversed(missing) if part in job.payloads]:
            # Room for the tail must not be made by evicting its head.
            shelf.refresh(generation, list(compress(names.values(), found)))
            shelf.write([names[part] for part in wanted], [job.payloads[part] for part in wanted])
        shelf.refresh(generation, list(names.values()))
        return [part for part in missing if part not in job.payloads]

    def _finish(self, job: _Job, outcome: list[Part] | Exception | None) -> None:
        self.jobs.remove(job)
        self.num_bytes -= job.num_bytes
        reporter, chain = self._reporter, job.chain
        if job.is_cancelled:
            return
        if isinstance(outcome, list):
            reporter.saved(chain, job.fresh)
            if reporter.lost("save", chain, outcome) and job.retry is not None:
                job.retry()
        else:
            reporter.forget(chain, job.fresh)
            self.num_failures += 1
            start = chain.start_of(min((part.end for part in job.fresh), default=chain.length))
            reporter.failed("save", chain, start, outcome or "paused")
