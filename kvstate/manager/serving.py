"""The calls that an engine makes for every request."""

from array import array
from collections.abc import Iterable, Sequence
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from kvstate.errors import InvalidArgument, InvalidTokens
from kvstate.manager import admission, branching, capacity, growth, storing
from kvstate.manager.arguments import (
    Tokens,
    check_flag,
    check_length,
    check_lengths,
    check_list,
    check_media,
    check_request_id,
    check_scope,
    check_sequences,
    pack_prompt,
    pack_tokens,
)
from kvstate.manager.base import ManagerBase
from kvstate.manager.hits import find_hit
from kvstate.manager.reservations import refuse, room
from kvstate.manager.retention import Retention
from kvstate.manager.sequence import Running, SequenceHandle
from kvstate.model import Media, ReuseScope
from kvstate.model.terms import TOKEN_BYTES, check_count


class ServingCalls(ManagerBase):
    def match(
        self, tokens: Tokens, scope: ReuseScope | None = None, *, media: Iterable[Media] = ()
    ) -> int:
        """How many tokens `admit` would reuse: at most all but one. Changes nothing."""
        prompt = pack_tokens(tokens, self.config.max_tokens)
        limit = max(0, len(prompt) // TOKEN_BYTES - 1)
        items = check_media(media, prompt)
        hit = self._journal.read(find_hit, self._core, check_scope(scope), prompt, items, limit)
        return hit.num_tokens

    def can_admit(
        self,
        tokens: Tokens,
        scope: ReuseScope | None = None,
        *,
        media: Iterable[Media] = (),
        chunk_tokens: int | None = None,
        reserve: capacity.Budget | None = None,
    ) -> bool:
        """Whether `admit` with these arguments would succeed."""
        self._journal.require_readable()
        return self._plan(tokens, scope, media, chunk_tokens, reserve).refusal is None

    def admit(
        self,
        tokens: Tokens,
        scope: ReuseScope | None = None,
        *,
        media: Iterable[Media] = (),
        chunk_tokens: int | None = None,
        reserve: capacity.Budget | None = None,
        retention: Retention | None = None,
        store: bool = True,
        counted: bool = True,
        request_id: str | int | UUID | None = None,
    ) -> SequenceHandle:
        """Match the prompt, hold the hit and allocate the rest, or raise `OutOfBlocks`.

        With `chunk_tokens`, the sequence takes only so many tokens past its hit; `extend` it with
        the others. With `reserve`, blocks are set aside so that it never runs out within that
        budget. With `store=False` it reuses but adds nothing to the cache. With `counted=False` it
        stays out of the hit rate, as a preempted request that meets its own blocks should.
        """
        name = None if request_id is None else check_request_id(request_id)
        store, counted = check_flag("store", store), check_flag("counted", counted)
        if retention is not None and not isinstance(retention, Retention):
            raise InvalidArgument(f"retention must be a Retention, not {type(retention).__name__}")
        plan = self._plan(tokens, scope, media, chunk_tokens, reserve)
        with self._journal:
            if plan.refusal is not None:
                raise refuse(self._core, plan.refusal)
            running = admission.admit(self._core, plan, name, store, retention)
            if counted:
                self._core.counters.count_request(running.prompt_length, plan.hit.num_tokens)
            return SequenceHandle(running)

    def commit(
        self,
        sequence: SequenceHandle,
        num_tokens: int | None = None,
        *,
        within_windows: bool = False,
    ) -> None:
        """Say that the KV of the first `num_tokens` (default: all) is written, so reusable.

        If equal blocks were cached meanwhile, the sequence switches to them: read its table again.
        `within_windows` is for KV that was copied in without the blocks behind its windows.
        """
        running = self._running(sequence)
        length, within_windows = running.length, check_flag("within_windows", within_windows)
        if num_tokens is not None:
            length = check_count("num_tokens", num_tokens, 0, length)
        with self._journal:
            if within_windows and length > running.num_committed:
                storing.commit_within_windows(self._core, running, length)
            else:
                storing.commit(self._core, running, length)

    def commit_all(self, sequences: Sequence[SequenceHandle]) -> None:
        """`commit` each sequence in full, as after a decode step."""
        core = self._core
        self._journal.require_readable()
        batch = core.next_slots.batch(check_sequences(sequences), self._running)
        with self._journal:
            for running in batch.members:
                storing.commit(core, running, running.length)

    def can_append(self, sequences: Sequence[SequenceHandle], num_tokens: int = 1) -> bool:
        """Whether every one of the sequences can get `num_tokens` more."""
        members = self._all_running(sequences)
        num_tokens = check_count("num_tokens", num_tokens)
        lengths = [member.length for member in members]
        if max(lengths, default=0) + num_tokens > self.config.max_tokens:
            return False
        self.expire()
        return growth.plan_growth(self._core, members, lengths, num_tokens).refusal is None

    def append(self, sequences: Sequence[SequenceHandle], tokens: Tokens) -> NDArray[np.int64]:
        """One decode step: each sequence gets one token, or on `OutOfBlocks` none does.

        Returns each token's slot; with several groups, one row of slots for each.
        """
        core = self._core
        if core.has_deadlines:
            self.expire()
        self._journal.require_readable()
        batch = core.next_slots.batch(check_sequences(sequences), self._running)
        packed = pack_tokens(tokens, len(batch.members) + core.config.max_tokens)
        if len(packed) != len(batch.members) * TOKEN_BYTES:
            raise InvalidTokens(
                f"append takes one token for each of its {len(batch.members)} sequences, "
                f"not {len(packed) // TOKEN_BYTES}; use extend for several"
            )
        with self._journal:
            due = core.next_slots.due(batch)
            lengths = [member.length for member in due]
            if due:
                self._grow(due, lengths, 1)
            # A list's integers exist already, and making them anew is a large part of a step.
            values = tokens if type(tokens) is list else array("I", packed)
            return core.next_slots.advance(batch, due, lengths, values)

    def extend(self, sequence: SequenceHandle, tokens: Tokens) -> NDArray[np.int64]:
        """Add several tokens, such as drafts, to one sequence. Returns slots as `append` does."""
        core, running = self._core, self._running(sequence)
        packed = pack_tokens(tokens, core.config.max_tokens)
        start, count = running.length, len(packed) // TOKEN_BYTES
        self.expire()
        with self._journal:
            self._grow([running], [start], count)
            running.tail.frombytes(packed)
            core.next_slots.look_again(running)
        slots = [running.slots(group.index, start, start + count) for group in core.groups]
        return slots[0] if len(slots) == 1 else np.stack(slots)

    def truncate(self, sequence: SequenceHandle, length: int) -> None:
        """Keep the first `length` tokens, as when drafts are rejected. Commit only afterwards."""
        running = self._running(sequence)
        length = check_count("length", length, 1, running.length)
        if length < running.num_committed:
            raise InvalidArgument(
                f"cannot truncate to {length} tokens, since {running.num_committed} are committed; "
                "truncate rejected drafts first and commit afterwards"
            )
        if running.reservation and length < min(running.prompt_length, running.length):
            raise InvalidArgument("a reservation rests on the prompt, so it cannot be truncated")
        with self._journal:
            branching.truncate(self._core, running, length)

    def fork(self, sequence: SequenceHandle) -> SequenceHandle:
        """A new beam or sample that shares all blocks. A shared tail is copied when written to."""
        running = self._running(sequence)
        with self._journal:
            return SequenceHandle(branching.fork(self._core, running, "fork"))

    def reorder(
        self, beams: Sequence[SequenceHandle], parents: Iterable[int]
    ) -> list[SequenceHandle]:
        """The next step's beams: number i continues `beams[parents[i]]`. Others are released."""
        handles = check_sequences(beams)
        members = self._all_running(handles)
        last = len(members) - 1
        chosen = [check_count("a parent", row, 0, last) for row in check_list("parents", parents)]
        unused, result = dict(enumerate(handles)), []
        with self._journal:
            for index in chosen:
                kept = unused.pop(index, None)
                result.append(
                    kept or SequenceHandle(branching.fork(self._core, members[index], "fork"))
                )
            for index in unused:
                branching.finish(self._core, members[index], "prune")
        return result

    def release(self, sequence: SequenceHandle) -> None:
        """End a sequence, finished or aborted. What it committed stays cached."""
        running = self._running(sequence)
        with self._journal:
            branching.release(self._core, running)

    def blocks_needed(
        self,
        prompt_length: int,
        *,
        max_new_tokens: int = 0,
        beam_width: int = 1,
        draft_tokens: int = 0,
        extra_tokens: int = 0,
    ) -> tuple[int, ...]:
        """For each group, the most blocks that such a request holds at once if it reuses none."""
        length = check_count("prompt_length", prompt_length, 1)
        budget = capacity.Budget(max_new_tokens, beam_width, draft_tokens, extra_tokens)
        size = self._core.block_size
        return tuple(capacity.peak_blocks(g, length, budget, size) for g in self.layout.groups)

    def available_tokens(
        self,
        *,
        beam_width: int = 1,
        draft_tokens: int = 0,
        extra_tokens: int = 0,
        beside: Iterable[int] = (),
    ) -> int:
        """The largest n such that a new prompt of every length up to n fits now.

        `beside` lists the lengths of other such prompts that must fit at the same time.
        """
        core, budget = self._core, capacity.Budget(0, beam_width, draft_tokens, extra_tokens)
        self.expire()
        num_blocks = min(room(core, group) for group in core.groups)
        num_blocks -= capacity.batch_blocks(check_lengths(beside), budget, core.block_size)
        longest = capacity.longest_prompt(num_blocks, budget, core.block_size)
        return max(0, min(longest, core.config.max_tokens - budget.lookahead))

    def add_dummy_sequences(
        self,
        lengths: Iterable[int],
        *,
        beam_width: int = 1,
        draft_tokens: int = 0,
        extra_tokens: int = 0,
    ) -> list[SequenceHandle] | None:
        """Warm-up sequences to release, one for each beam, or None if they do not all fit."""
        budget = capacity.Budget(0, beam_width, draft_tokens, extra_tokens)
        checked = check_lengths(lengths)
        self.expire()
        with self._journal:
            dummies = branching.add_dummies(self._core, checked, budget)
        return None if dummies is None else list(map(SequenceHandle, dummies))

    def _plan(
        self,
        tokens: Tokens,
        scope: ReuseScope | None,
        media: Iterable[Media],
        chunk: int | None,
        reserve: capacity.Budget | None,
    ) -> admission.Plan:
        core = self._core
        prompt = pack_prompt(tokens, core.config.max_tokens)
        scope, items = check_scope(scope), check_media(media, prompt)
        if chunk is not None:
            chunk = check_count("chunk_tokens", chunk, 1)
        if reserve is not None:
            if not isinstance(reserve, capacity.Budget):
                raise InvalidArgument(f"reserve must be a Budget, not {type(reserve).__name__}")
            longest = len(prompt) // TOKEN_BYTES + reserve.max_new_tokens + reserve.lookahead
            check_length(longest, core.config.max_tokens)
        if core.has_deadlines:
            self.expire()
        return self._journal.read(
            admission.plan_admission, core, scope, prompt, items, chunk, reserve
        )

    def _grow(self, members: list[Running], lengths: list[int], num_tokens: int) -> None:
        core = self._core
        check_length(max(lengths) + num_tokens, core.config.max_tokens)
        plan = growth.plan_growth(core, members, lengths, num_tokens)
        if plan.refusal is not None:
            too_large = growth.never_fits(core, members, num_tokens, plan.refusal.group)
            raise refuse(core, too_large or plan.refusal)
        growth.grow(core, plan)
