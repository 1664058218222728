"""`KVCacheManager`. Each call checks its arguments, plans, and has a command emit the events."""

import os
import time
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Self, TypeVar, TypeVarTuple
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from kvstate.arguments import (
    NO_BOUNDARIES,
    Tokens,
    check_boundaries,
    check_duration,
    check_flag,
    check_indices,
    check_lengths,
    check_list,
    check_request_id,
    check_sequences,
    pack_tokens,
)
from kvstate.config import CacheConfig
from kvstate.errors import ConfigError, InvalidArgument, InvalidTokens
from kvstate.log import LogConfig, LogWriter
from kvstate.manager import growing
from kvstate.manager import preconditions as require
from kvstate.manager.commands import (
    admit,
    branch,
    commit,
    drop,
    evict,
    grow,
    pin,
    retain,
    schedule,
    skip,
)
from kvstate.manager.decoding import DecodeBatch
from kvstate.manager.expecting import Expectation, WaitingRoom
from kvstate.manager.handles import Hold, Pin, SequenceHandle
from kvstate.manager.journal import AttachedStore, Journal, Pool, Sink
from kvstate.manager.prefill import compute
from kvstate.manager.progress import Progress, Roster
from kvstate.model import Created, Media, QuotaSet, ReuseScope, Tier
from kvstate.model.events import Extent
from kvstate.model.terms import MAX_COUNT, TOKEN_BYTES, check_count
from kvstate.planning import growth, pins, quotas
from kvstate.planning.admission import Terms, terms_of
from kvstate.planning.capacity import Budget, batch_blocks, num_states
from kvstate.planning.hits import Lookup, find_hit, prompt_in
from kvstate.planning.prompt import Prompt
from kvstate.planning.questions import CacheQuestions
from kvstate.planning.resizing import chunks_in, plan_resize
from kvstate.planning.retention import Retention
from kvstate.planning.room import check_firm_hold, room_in_each_group
from kvstate.planning.stats import CacheStats
from kvstate.policies.builtin import policies_for
from kvstate.policies.stack import reconsider, stack_layers
from kvstate.state import LiveState
from kvstate.state.policy import PolicyFactory

Answer = TypeVar("Answer")
Arguments = TypeVarTuple("Arguments")


class KVCacheManager(CacheQuestions):
    """Manages one paged KV cache, from one thread. It is a context manager that closes itself."""

    def __init__(
        self,
        config: CacheConfig,
        pool: Pool | None = None,
        log: str | os.PathLike[str] | LogConfig | None = None,
        *,
        policy: PolicyFactory | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`pool` is a `BlockPool` that has the KV. Leave it out if the engine has its own tensors.

        `log` is a path or a `LogConfig`. `policy` makes an `EvictionPolicy` of your own, in place
        of the config's. `clock` gives the seconds for events and deadlines.
        """
        if not isinstance(config, CacheConfig):
            raise ConfigError(f"config must be a CacheConfig, not {type(config).__name__}")
        if policy is not None and not callable(policy):
            raise ConfigError("policy must be a factory; name a built-in one in the CacheConfig")
        if not callable(clock):
            raise ConfigError(f"clock must be a function that gives seconds, not {clock!r:.60}")
        if pool is not None and not isinstance(pool, Pool):
            raise ConfigError(f"pool must be a BlockPool, not {type(pool).__name__}")
        if not config.is_sized and (sizes := getattr(pool, "bytes_per_token", None)):
            config = config.sized(sizes)
        layout = config.layout
        if pool is not None:
            pool.require_fit(layout)
        state = LiveState(layout, policies_for(config, policy, self._note_failure))
        super().__init__(state, config.max_tokens)
        self._journal = journal = Journal(state, config, pool, clock)
        self._roster = Roster(layout)
        self._last_batch: DecodeBatch | None = None
        self._restored_pins: set[Pin] = set()  # from a file; the caller may place them again
        self._stores: tuple[AttachedStore, ...] = ()
        self._waiting: WaitingRoom | None = None
        self._log = (
            None if log is None else LogWriter(log, config, state.snapshot, clock, state=state)
        )
        journal.sinks = () if self._log is None else (self._log,)
        with journal:
            journal.emit(Created, None, "start", 0, Tier.DEVICE, layout)

    @property
    def config(self) -> CacheConfig:
        return self._journal.config

    @property
    def pool(self) -> Pool | None:
        return self._journal.pool

    # Beginning and ending

    def expect(
        self,
        tokens: Tokens | Lookup,
        scope: ReuseScope | None = None,
        *,
        media: Iterable[Media] = (),
        max_reuse: int | None = None,
        rank: int = 0,
    ) -> Expectation:
        """Say that a waiting request will want this prompt, so that its hit is evicted last.

        Keep the handle, and give it to `admit` or cancel it. It holds no block. Requests are taken
        to wait by `rank`, lowest first, and then in the order of these calls.
        """
        request = self._request(tokens, scope, media, max_reuse)
        prompt = request if isinstance(request, Prompt) else prompt_in(request, self._state)
        if not prompt.tokens:
            raise InvalidTokens("a prompt needs at least one token")
        rank = check_count("rank", rank, -MAX_COUNT)
        with (journal := self._journal):
            if self._waiting is None:
                self._waiting = WaitingRoom(journal, self._roster, self._attached_stores)
            handle = self._waiting.expect(prompt, rank)
        if self._waiting.fetches:
            self._waiting.fetch()
        return handle

    def admit(
        self,
        tokens: Tokens | Lookup,
        scope: ReuseScope | None = None,
        *,
        media: Iterable[Media] = (),
        chunk_tokens: int | None = None,
        reserve: Budget | None = None,
        retention: Retention | None = None,
        store: bool = True,
        counted: bool = True,
        request_id: str | int | UUID | None = None,
        max_reuse: int | None = None,
        unnamed_tokens: int = 0,
        loaded_tokens: int = 0,
        headroom: int = 0,
        exact_chunk: bool = False,
        boundaries: Iterable[int] = NO_BOUNDARIES,
    ) -> SequenceHandle:
        """Start a request: hold its hit and allocate the rest, or raise `OutOfBlocks`.

        Args:
            tokens: The prompt, or a `Lookup` or `Expectation` of it.
            scope: The adapter and salt within which it shares KV.
            media: The prompt's media items, which must not overlap.
            chunk_tokens: Take only so many tokens past the hit; `extend` with the rest, from
                `num_tokens` on. If a hit shifts the chunks so that a window group has no room for
                them, the first chunk is shorter.
            reserve: Set blocks aside, so that the request never runs out within this budget.
            retention: The priorities of its blocks.
            store: If false, it reuses blocks but adds none to the cache.
            counted: If false, it stays out of the hit rate, as a preempted request should.
            request_id: Its name in events and errors. By default it is the sequence's number.
            max_reuse: Reuse at most so many tokens.
            unnamed_tokens: Take so many more slots, as `grow` would.
            loaded_tokens: The KV of the first so many tokens will be copied in, so window groups
                get no blocks behind their windows.
            headroom: Refuse unless so many blocks stay available in each space of ids.
            exact_chunk: Refuse where the first chunk would be shortened, as a fixed step needs.
            boundaries: Lengths at which a later prompt may part from this one, such as the ends of
                messages. A recurrent state or a sparse window is kept there.
        """
        name = None if request_id is None else check_request_id(request_id)
        if store is not True or counted is not True:
            store, counted = check_flag("store", store), check_flag("counted", counted)
        if retention is not None and not isinstance(retention, Retention):
            raise InvalidArgument(f"retention must be a Retention, not {type(retention).__name__}")
        request = self._request(tokens, scope, media, max_reuse)
        terms = terms_of(
            chunk_tokens, reserve, unnamed_tokens, loaded_tokens, headroom, exact_chunk
        )
        stops = () if boundaries is NO_BOUNDARIES else check_boundaries(boundaries)
        self._expire_some()
        waiting = self._waiting  # loads, pins and the like leave the queue as it is
        if waiting is not None and not (counted or isinstance(request, Expectation)):
            waiting = None
        if waiting is not None and waiting.fetches:
            self._await_stores(waiting, request, terms)
        with (journal := self._journal):
            plan = self._plan(request, terms)
            if plan.refusal is not None:
                raise self._journal.refuse(plan.refusal)
            hint = None if waiting is None else waiting.hint_of(request, plan.prompt)
            progress = admit.admit(
                journal, self._roster, plan, name, store, counted, retention, stops, hint
            )
            if waiting is not None:
                waiting.admitted(hint)
            sequence = SequenceHandle(progress)
        if waiting is not None and waiting.fetches:
            waiting.fetch(may_move=True)
        return sequence

    def skip_ahead(self, sequence: SequenceHandle) -> int:
        """Let a chunked sequence reuse whole blocks of its prompt that were cached since.

        All its tokens must be committed. Returns how many it gains, which count as committed too.
        """
        self._expire_some()
        with self._journal:
            return skip.skip_ahead(self._journal, require.running(self._roster, sequence))

    def fork(self, sequence: SequenceHandle) -> SequenceHandle:
        """Return a new beam or sample that shares all of the sequence's blocks.

        A shared last block is copied when it is written to. A sequence that has unnamed or
        scheduled tokens cannot be forked.
        """
        return self.reorder([sequence], (0, 0))[1]

    def reorder(
        self, beams: Sequence[SequenceHandle], parents: Iterable[int]
    ) -> list[SequenceHandle]:
        """Do one step of beam search: new beam i continues `beams[parents[i]]`.

        It returns the new beams, and releases the old ones that none of them continues.
        """
        handles, roster = check_sequences(beams), self._roster
        chosen = check_indices("parents", "a parent", parents, len(handles))
        with (journal := self._journal):
            members = require.all_running(roster, handles)
            pruned = dict(enumerate(members))
            result = [handles[index] if pruned.pop(index, None) else None for index in chosen]
            forked = [members[index] for index, kept in zip(chosen, result) if kept is None]
            require.can_branch(roster, self.config, forked, pruned.values())
            if self.config.stable_tables:
                growing.prune_for_forks(journal, roster, forked, list(pruned.values()))
                pruned.clear()
            forks = (SequenceHandle(branch.fork(journal, roster, p, "fork")) for p in forked)
            next_beams = [kept or next(forks) for kept in result]
            for progress in pruned.values():
                branch.finish(journal, roster, progress, "prune")
            return next_beams

    def release(self, sequence: SequenceHandle) -> None:
        """End a sequence, finished or aborted. What it committed stays cached.

        A second release is an error, and so is one while others rely on its scheduled blocks.
        """
        with (journal := self._journal):
            progress = require.running(self._roster, sequence)
            if progress.num_scheduled:
                require.no_followers(self._roster, progress)
            branch.release(journal, self._roster, progress)
            if self._waiting is not None and self._waiting.far:
                self._waiting.bring_back()
        if self._waiting is not None and self._waiting.fetches:
            self._waiting.fetch()

    def add_dummy_sequences(
        self,
        lengths: Iterable[int],
        *,
        beam_width: int = 1,
        draft_tokens: int = 0,
        extra_tokens: int = 0,
    ) -> list[SequenceHandle] | None:
        """Make sequences of these lengths for a warm-up, with one for each beam.

        They reuse and cache nothing, and you must release them. If they do not all fit, this
        returns None and changes nothing.
        """
        budget, checked = Budget(0, beam_width, draft_tokens, extra_tokens), check_lengths(lengths)
        self._expire_some()
        with (journal := self._journal):
            too_long = max(checked, default=0) + budget.lookahead > self._max_tokens
            needed = batch_blocks(checked, budget, self._state.size)
            if too_long or needed > room_in_each_group(
                self._state, len(checked) * num_states(budget)
            ):
                return None
            dummies = branch.add_dummies(journal, self._roster, checked, budget)
            return list(map(SequenceHandle, dummies))

    # Growing

    def can_append(
        self, sequences: Sequence[SequenceHandle], num_tokens: int = 1, *, draft: bool = False
    ) -> bool:
        """Return whether every one of the sequences can get `num_tokens` more."""
        handles, count = check_sequences(sequences), check_count("num_tokens", num_tokens)
        self._catch_up()
        return self._read(
            growing.can_grow,
            self._journal,
            self._roster,
            handles,
            count,
            check_flag("draft", draft),
        )

    def append(self, sequences: Sequence[SequenceHandle], tokens: Tokens) -> NDArray[np.int64]:
        """Give each sequence one token, as in a decode step, and return the tokens' slots.

        If it raises `OutOfBlocks`, no sequence has changed.
        """
        handles = check_sequences(sequences)
        packed = pack_tokens(tokens, len(handles) + self._max_tokens)
        self._expire_some()
        with self._journal:
            batch = self._batch(handles)
            if len(packed) != len(handles) * TOKEN_BYTES:
                raise InvalidTokens(
                    f"append takes one token for each of its {len(handles)} sequences, "
                    f"not {len(packed) // TOKEN_BYTES}; use extend for several"
                )
            if self._roster.counts.any_unnamed and batch.unnamed().any():
                require.all_named(batch.members)
            # A list's integers exist already, and making them anew is a large part of a step.
            values = tokens if type(tokens) is list else array("I", packed)
            return growing.add_one(self._journal, batch, values)

    def extend(
        self, sequence: SequenceHandle, tokens: Tokens, *, draft: bool = False
    ) -> NDArray[np.int64]:
        """Add several tokens, such as a chunk or drafts, to one sequence, and return their slots.

        With `draft`, each token gets a recurrent state of its own, so that it can be truncated.
        """
        packed, draft = pack_tokens(tokens, self._max_tokens), check_flag("draft", draft)
        self._expire_some()
        with self._journal:
            progress, count = require.running(self._roster, sequence), len(packed) // TOKEN_BYTES
            require.all_named([progress] if count else [])
            return growing.add_several(self._journal, [progress], count, packed, draft)

    def grow(
        self, sequences: Sequence[SequenceHandle], num_tokens: int = 1, *, draft: bool = False
    ) -> NDArray[np.int64]:
        """Give each sequence `num_tokens` slots for tokens that are not known yet.

        It returns the first sequence's slots, then the second's, and so on. If it raises
        `OutOfBlocks`, no sequence has changed. `resolve` names the tokens later. Until then,
        `append` and `extend` refuse these sequences.
        """
        handles, count = check_sequences(sequences), check_count("num_tokens", num_tokens)
        draft = check_flag("draft", draft)
        self._expire_some()
        with self._journal:
            if count == 1 and not draft:
                return growing.add_one(self._journal, self._batch(handles), None)
            members = require.all_running(self._roster, handles)
            return growing.add_several(self._journal, members, count, None, draft)

    def resolve(self, sequences: Sequence[SequenceHandle], tokens: Tokens) -> None:
        """Name the tokens that `grow` made slots for, oldest first.

        Give one token for each sequence, or k for each: the first sequence's, then the second's.
        """
        handles = check_sequences(sequences)
        packed = pack_tokens(tokens, len(handles) * self._max_tokens)
        count, extra = divmod(len(packed) // TOKEN_BYTES, len(handles) or 1)
        if extra:
            raise InvalidTokens(
                f"resolve takes equally many tokens for each of its {len(handles)} sequences, "
                f"not {len(packed) // TOKEN_BYTES} in all"
            )
        with self._journal:
            if count == 1 and (batch := self._batch(handles)).unnamed().all():
                batch.add_unnamed(-1)
                batch.name(array("I", packed))
                return
            members, size = require.all_running(self._roster, handles), count * TOKEN_BYTES
            require.unnamed(members, count)
            for index, progress in enumerate(members):
                progress.name(packed[index * size : (index + 1) * size])

    def truncate(self, sequence: SequenceHandle, length: int, *, keep_blocks: bool = False) -> None:
        """Drop the uncommitted tokens past `length`, as when drafts are rejected.

        With `keep_blocks`, and always with stable tables, later tokens get the same blocks again. A
        sequence that has a reservation keeps its prompt.
        """
        keep_blocks = check_flag("keep_blocks", keep_blocks) or self.config.stable_tables
        length = check_count("length", length, 1)
        with (journal := self._journal):
            progress = require.running(self._roster, sequence)
            require.can_truncate(self._state, self.config, progress, length)
            is_own = growth.owns_from(self._state, progress.sequence, length)
            grow.truncate(
                journal, progress, length, keep_blocks and (is_own or length == progress.length)
            )

    # Writing

    def schedule(self, sequence: SequenceHandle, num_tokens: int | None = None) -> None:
        """Say that the step now being built will write the first `num_tokens` (default: all).

        Requests admitted for the same step can then reuse their whole blocks. `commit` says that
        the step has run, and `retract` that it will not.
        """
        count = None if num_tokens is None else check_count("num_tokens", num_tokens)
        with self._journal:
            progress = require.running(self._roster, sequence)
            schedule.schedule(self._journal, progress, require.committable(progress, count))

    def retract(self, sequence: SequenceHandle) -> list[SequenceHandle]:
        """Say that the sequence's scheduled, uncommitted tokens will not be written.

        It keeps its blocks. Returns the sequences that had reused them, which are now released.
        """
        with self._journal:
            leader = require.running(self._roster, sequence)
            ended = schedule.followers(self._roster, leader)
            handles = [progress.handle for progress in ended]
            branch.retract(self._journal, self._roster, leader, ended)
            return handles

    def commit(
        self,
        sequence: SequenceHandle,
        num_tokens: int | None = None,
        *,
        within_windows: bool = False,
    ) -> None:
        """Say that the KV of the first `num_tokens` (default: all that are named) is written.

        Others can then reuse it. Fewer tokens than before does nothing. If equal blocks were cached
        meanwhile, the sequence switches to them, unless tables are stable. `within_windows` is for
        KV that was copied in without the blocks behind its windows, which are then never hit.
        """
        count = None if num_tokens is None else check_count("num_tokens", num_tokens)
        within_windows = within_windows is not False and check_flag(
            "within_windows", within_windows
        )
        with (journal := self._journal):
            progress = require.running(self._roster, sequence)
            count = require.committable(progress, count)
            if progress.num_loaded > count:
                require.whole_windows(self._state, progress, count)
            if within_windows and count > progress.num_committed:
                require.own_gaps(self._state, self._roster, progress, count)
                commit.commit_within_windows(journal, self._roster, progress, count)
            else:
                commit.commit(journal, self._roster, progress, count)

    def commit_all(self, sequences: Sequence[SequenceHandle]) -> None:
        """Commit each sequence in full, as after a decode step."""
        handles, roster = check_sequences(sequences), self._roster
        with (journal := self._journal):
            shift = self._state.layout.kv_lookahead
            for progress, count in self._batch(handles).commit_within_blocks(shift):
                commit.commit(journal, roster, progress, count)

    # Keeping

    @property
    def pins(self) -> tuple[Pin, ...]:
        """The pins, oldest first."""
        return tuple(progress.handle for progress in self._pinned())

    def pin(
        self,
        tokens: Tokens,
        scope: ReuseScope | None = None,
        *,
        media: Iterable[Media] = (),
        name: str | None = None,
        duration: float | None = None,
    ) -> Pin:
        """Keep as much of `tokens` as is cached on the device, for `duration` seconds if given."""
        prompt, duration = self._prompt(tokens, scope, media), check_duration(duration)
        if not prompt.tokens:
            raise InvalidTokens("a prompt needs at least one token")
        self._expire_some()
        (name,) = [None] if name is None else self._free_names([name])
        return self._pin(prompt, name, duration, within_budget=True)

    def pin_prompts(
        self,
        prompts: Iterable[Tokens],
        prefill: Callable[[SequenceHandle], object],
        scope: ReuseScope | None = None,
        *,
        names: Sequence[str] | None = None,
        duration: float | None = None,
        chunk_tokens: int | None = None,
    ) -> list[Pin]:
        """Compute and pin each prompt. `prefill` writes the KV of a sequence's uncommitted tokens.

        With `chunk_tokens` it is called for each chunk. The budget is checked before any work.
        If a prompt fails, none of them stays pinned.
        """
        state, share, duration = self._state, self.config.pin_budget, check_duration(duration)
        if not callable(prefill):
            raise InvalidArgument(f"prefill must be a callable, not {type(prefill).__name__}")
        wanted = [self._prompt(tokens, scope) for tokens in check_list("prompts", prompts)]
        names = None if names is None else check_list("names", names)
        if names is not None and len(names) != len(wanted):
            raise InvalidArgument(f"there are {len(wanted)} prompts but {len(names)} names")
        self._expire_some()
        names = self._free_names(names or ())
        present = [(progress.prompt, progress.num_reused) for progress in self._pinned()]
        pins.check_estimate(state, share, present, wanted)
        placed: list[Pin] = []
        try:
            for prompt, name in zip_longest(wanted, names):
                compute(self, prompt, prefill, name, chunk_tokens)
                placed.append(self._pin(prompt, name, duration, within_budget=False))
            pins.check_budget(state, share)
        except BaseException:
            for each in placed:
                self.unpin(each)
            raise
        return placed

    def unpin(self, pin: Pin | str) -> bool:
        """Remove a pin, given or named. Returns False if it had ended already."""
        if isinstance(pin, str):
            found = self._state.ledger.pins.get(pin)
            return found is not None and self._end(self._roster.by_id[found.id].handle, Pin)
        return self._end(pin, Pin)

    def hold(self, sequence: SequenceHandle) -> Hold:
        """Keep the sequence's present blocks in place for a transfer, even if it is aborted."""
        with self._journal:
            progress = require.running(self._roster, sequence)
            require.nothing_scheduled(self._roster, progress)
            if refusal := check_firm_hold(self._state, progress.sequence):
                raise self._journal.refuse(refusal)
            return Hold(branch.fork(self._journal, self._roster, progress, "hold"))

    def release_hold(self, hold: Hold) -> bool:
        """End a hold, completed or given up. Returns False if it had ended already."""
        return self._end(hold, Hold)

    def set_quota(
        self,
        salt: str | None,
        floor_tokens: int = 0,
        max_held_tokens: int | None = None,
        lapse_after: float | None = 600,
        *,
        label: str | None = None,
    ) -> None:
        """Give the tenant with this salt a quota, in place of any before. A salt alone ends it.

        Other tenants do not evict its last `floor_tokens` from the device, until a block has been
        idle for `lapse_after` seconds or nothing else can go. A call that would have it hold more
        than `max_held_tokens` raises `QuotaExceeded`. Metrics know it only by its `label`.
        """
        quota = quotas.checked_quota(salt, floor_tokens, max_held_tokens, lapse_after, label)
        with (journal := self._journal):
            quotas.require_fit(self._state, quota)
            is_first = self._state.tenants is None
            journal.emit(QuotaSet, None, "quota", 0, Tier.DEVICE, quota)
            if is_first:
                stack_layers(self._state, journal)
            reconsider(self._state, quota.salt)

    def expire(self) -> None:
        """End the pins and priorities whose time is up. Calls that take blocks do this too."""
        self._expire_some(MAX_COUNT)

    def resize(self, memory_bytes: int) -> None:
        """Grow or shrink a cache that has `memory_bytes`, or raise `ResizeBlocked`.

        Call it between steps: shrinking moves the blocks of running sequences, so read their
        tables anew. Blocks of holds and of uncommitted tokens, and stable tables, never move.
        """
        num_chunks = chunks_in(self._state, memory_bytes)
        if require_room := getattr(self.pool, "require_room", None):
            require_room(num_chunks)
        self._expire_some()
        with (journal := self._journal):
            in_use = require.blocks_in_use(self._roster, self.config)
            evict.resize(journal, num_chunks, plan_resize(self._state, num_chunks, in_use))
            self._roster.invalidate_all()

    # Dropping

    def release_subtree(
        self, prefix: Tokens, scope: ReuseScope | None = None, *, media: Iterable[Media] = ()
    ) -> int:
        """Drop the block that completes `prefix` and all below it; for no tokens, the whole scope.

        Returns the number of blocks dropped. Sequences that begin with the prefix run on, but store
        nothing more.
        """
        prompt = self._prompt(prefix, scope, media)
        if not prompt.tokens:
            return self._drop_scopes("scope", prompt.scope)
        if not prompt.num_keys:
            raise InvalidArgument("a prefix must have more tokens than CacheConfig.kv_lookahead")
        with self._journal:
            return drop.drop_prefix(self._journal, self._roster, prompt)

    def release_scopes(self, *, lora: str | None = None, salt: str | None = None) -> int:
        """Drop all blocks of one adapter, or all blocks of one salt, and return how many."""
        if (lora is None) == (salt is None):
            raise InvalidArgument("give either lora or salt; for one scope, use release_subtree")
        return self._drop_scopes("salt" if lora is None else "lora", ReuseScope(lora, salt))

    def clear(self) -> int:
        """Drop all blocks and return how many. Running sequences go on, but store nothing more."""
        return self._drop_scopes("all", ReuseScope())

    # Looking outwards

    def stats(self) -> CacheStats:
        """Return the cache's counters. Any thread may call this."""
        stats, sinks = CacheStats.of(self._state), self._journal.sinks
        stats.refusals, stats.plugin_failures = self._journal.refusals, len(self._journal.failures)
        stats.sink_backlog = max((getattr(sink, "backlog", 0) for sink in sinks), default=0)
        stats.log_lost_events = 0 if self._log is None else self._log.lost_events
        stats.waiting_requests = 0 if self._waiting is None else self._waiting.line.num_waiting
        return stats

    def subscribe(self, sink: Sink) -> None:
        """Call `sink` with each later command's events, on this thread, once they are applied.

        A sink may read the cache, but not change it. One that raises is dropped, logged and
        counted, and `close` then raises `PluginError`. A sink's own `close` method, if it has one,
        is called when it is dropped or the cache closes.
        """
        if not callable(sink):
            raise InvalidArgument("a sink must be a callable that takes a list of events")
        with self._journal:
            self._journal.sinks += (sink,)

    def unsubscribe(self, sink: Sink) -> None:
        """Stop calling a sink."""
        if sink in self._journal.sinks:
            self._journal.drop_sink(sink)

    def flush(self, *, sync: bool = False) -> None:
        """Wait until the log has every event so far; with `sync`, until the disk has them."""
        if self._log is not None:
            self._log.flush(sync=sync)

    def close(self) -> None:
        """Release every holder, empty the tree and close the sinks. A second call does nothing."""
        try:
            for store in self._stores:
                store.close()
        finally:
            self._journal.close(self._empty)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # What the calls share

    def _read(self, question: Callable[[*Arguments], Answer], *arguments: *Arguments) -> Answer:
        return self._journal.read(question, *arguments)

    def _catch_up(self) -> None:
        self._journal.require_readable()
        self._expire_some()

    def _expire_some(self, most_runs: int = retain.RUNS_PER_CALL) -> None:
        if self._state.has_deadlines and not (journal := self._journal).in_sink:
            with journal:
                pin.expire_pins(journal, self._roster)
                retain.expire_priorities(journal, most_runs)

    def _attached_stores(self) -> tuple[AttachedStore, ...]:
        return self._stores

    def _await_stores(self, waiting: WaitingRoom, request: Prompt | Lookup, terms: Terms) -> None:
        """Cache what was read for the request, unless it is about to be refused."""
        with self._journal:
            plan = self._plan(request, terms)
            hint = waiting.hint_of(request, plan.prompt)
        if plan.refusal is None and hint is not None and hint in waiting.fetches:
            waiting.finish_fetches(hint)

    def _batch(self, handles: list[SequenceHandle]) -> DecodeBatch:
        batch, roster = self._last_batch, self._roster
        if batch is None or batch.num_ended != roster.num_ended or not batch.is_of(handles):
            members = require.all_running(roster, handles)
            batch = self._last_batch = DecodeBatch(roster, handles, members)
        return batch

    def _pinned(self) -> list[Progress]:
        return [self._roster.by_id[each.id] for each in self._state.ledger.pins.values()]

    def _free_names(self, names: Iterable[str]) -> list[str]:
        yielding = {each.name for each in self._restored_pins if not each.is_released}
        return pins.check_names(self._state, names, yielding)

    def _pin(
        self, prompt: Prompt, name: str | None, duration: float | None, *, within_budget: bool
    ) -> Pin:
        with (journal := self._journal):
            hit = find_hit(self._state, prompt, prompt.num_keys, written_only=True)
            if not hit.num_tokens:
                raise InvalidArgument("none of these tokens are cached; use pin_prompts instead")
            if within_budget:
                pins.check_budget(self._state, self.config.pin_budget, hit)
            if refusal := pins.check_holder(self._state, prompt.scope, hit):
                raise self._journal.refuse(refusal)
            for old in [each._progress for each in self._restored_pins if not each.is_released]:
                if old.sequence.request == name or pins.is_same(old.prompt, prompt):
                    branch.finish(journal, self._roster, old, "release")
                    hit = find_hit(self._state, prompt, prompt.num_keys, written_only=True)
            return Pin(pin.place(journal, self._roster, prompt, hit, name, duration))

    def _end(self, holder: Pin | Hold, kind: type[Pin | Hold]) -> bool:
        if isinstance(holder, kind) and holder.is_released:
            return False
        with self._journal:
            progress = require.running(self._roster, holder, kind)
            branch.finish(self._journal, self._roster, progress, "release")
        return True

    def _drop_scopes(self, extent: Extent, scope: ReuseScope) -> int:
        chosen = drop.scopes_within(extent, scope)
        with (journal := self._journal):
            reason = drop.reason_for(extent)
            num_dropped = drop.drop_scopes(journal, self._roster, chosen, reason)
        for store in self._stores:
            store._dropped(extent, scope)
        return num_dropped

    def _empty(self) -> None:
        if self._waiting is not None:
            self._waiting.close()
        branch.finish_all(self._journal, self._roster)
        drop.drop_scopes(self._journal, self._roster, lambda scope: True, "close")

    def _note_failure(self, policy: object, error: Exception) -> None:
        self._journal.note_failure(policy, error)
