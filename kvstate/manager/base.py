"""The manager's life and its view outwards: sinks, snapshots, counters and closing."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Self

from kvstate.config import CacheConfig
from kvstate.errors import ConfigError, InvalidArgument, InvalidSequence
from kvstate.log import LogConfig, LogWriter
from kvstate.manager.arguments import check_sequences
from kvstate.manager.branching import finish
from kvstate.manager.core import Core
from kvstate.manager.decoding import require_distinct
from kvstate.manager.dropping import drop_scopes
from kvstate.manager.expiry import expire
from kvstate.manager.journal import Pool, Sink
from kvstate.manager.sequence import Running, SequenceHandle
from kvstate.manager.stats import CacheStats, GroupStats
from kvstate.model import Created, Layout, Snapshot
from kvstate.state.policy import PolicyFactory


class ManagerBase:
    def __init__(
        self,
        config: CacheConfig,
        pool: Pool | None = None,
        log: str | os.PathLike[str] | LogConfig | None = None,
        *,
        policy: PolicyFactory | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Start an empty cache. `policy` makes each group's policy, in place of the config's."""
        if not isinstance(config, CacheConfig):
            raise ConfigError(f"config must be a CacheConfig, not {type(config).__name__}")
        if policy is not None and not callable(policy):
            raise ConfigError("policy must be a factory; name a built-in one in the CacheConfig")
        if pool is not None:
            if not isinstance(pool, Pool):
                raise ConfigError(f"pool must be a BlockPool, not {type(pool).__name__}")
            pool.require_fit(config.layout)
        self._core = Core(config, pool, policy, clock)
        self._journal = journal = self._core.journal
        self._closed = False
        self._log = None
        if log is not None:
            self._log = LogWriter(log, config, self._core.state.snapshot, clock)
            journal.sinks = (self._log,)
        with journal:
            journal.emit(Created(*journal.stamp(None, "start"), self.layout))

    @property
    def config(self) -> CacheConfig:
        return self._core.config

    @property
    def layout(self) -> Layout:
        return self._core.state.layout

    @property
    def pool(self) -> Pool | None:
        return self._journal.pool

    @property
    def num_available_blocks(self) -> int:
        """Blank plus evictable device blocks, over all groups."""
        return sum(group.num_available for group in self._core.groups)

    @property
    def num_cached_blocks(self) -> int:
        """Blocks in the tree, held or not, over all groups and tiers."""
        return sum(sum(group.tree.num_cached) for group in self._core.groups)

    def snapshot(self) -> Snapshot:
        """The tree and its holders now. Costs a pass over the tree."""
        return self._journal.read(self._core.state.snapshot)

    def stats(self) -> CacheStats:
        journal = self._journal
        return CacheStats(
            **asdict(self._core.counters),
            groups=tuple(map(GroupStats.of, self._core.groups)),
            events=self._core.state.last_event + 1,
            sink_backlog=max((getattr(sink, "backlog", 0) for sink in journal.sinks), default=0),
            log_lost_events=0 if self._log is None else self._log.lost_events,
            plugin_failures=len(journal.failures),
        )

    def subscribe(self, sink: Sink) -> None:
        """Call `sink` with each later command's events, on this thread, once they are applied.

        A sink that raises is dropped, logged and counted, and `close` then raises `PluginError`.
        If it has a `close` method, that is called when it is dropped or the cache closes.
        """
        if not callable(sink):
            raise InvalidArgument("a sink must be a callable that takes a list of events")
        with self._journal:
            self._journal.sinks += (sink,)

    def unsubscribe(self, sink: Sink) -> None:
        if sink in self._journal.sinks:
            self._journal.drop_sink(sink)

    def flush(self, *, sync: bool = False) -> None:
        """Wait until the log has every event so far; with `sync`, until the disk has them."""
        if self._log is not None:
            self._log.flush(sync=sync)

    def expire(self) -> None:
        """End the pins and priorities whose time is up. Calls that take blocks do this first."""
        if self._core.has_deadlines and not self._journal.in_sink:
            expire(self._core)

    def close(self) -> None:
        """Release every holder, empty the tree and close the sinks. A second call does nothing."""
        core, journal = self._core, self._journal
        if self._closed:
            return
        journal.require_closable()
        self._closed = True
        try:
            if journal.is_usable:
                with journal:
                    for running in list(core.running.values()):
                        finish(core, running, "close")
                    drop_scopes(core, lambda scope: True, "close")
        finally:
            journal.stopped = "the cache is closed; make a new one"
            for sink in journal.sinks:
                journal.drop_sink(sink)
            if journal.pool is not None:
                journal.pool.detach()
        if journal.failures:
            raise journal.failures[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _running(self, sequence: SequenceHandle) -> Running:
        """The sequence's record, if it is one of ours and still runs."""
        self._journal.require_readable()
        if not isinstance(sequence, SequenceHandle):
            raise InvalidSequence(f"expected a sequence from admit or fork, not {sequence!r:.60}")
        running = sequence._running
        if self._core.running.get(running.id) is not running:
            if running.finished:
                raise InvalidSequence(f"{sequence!r} was released; admit its tokens again")
            raise InvalidSequence(f"{sequence!r} belongs to another manager; use that one")
        return running

    def _all_running(self, sequences: Iterable[SequenceHandle]) -> list[Running]:
        members = list(map(self._running, check_sequences(sequences)))
        require_distinct(members)
        return members
