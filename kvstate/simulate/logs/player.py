"""Playing a log's steps. Each says how far a sequence has got, and the player brings it there.

In another cache a request hits more or less than it did, so it may be ahead of a step already, or
have to catch up. The log's times stand, so nobody can queue: a sequence that finds the pool full of
running ones is let go, and tries again at each of its later steps.
"""

import os
from contextlib import suppress
from dataclasses import replace

from kvstate.config import CacheConfig
from kvstate.errors import (
    InvalidArgument,
    OutOfBlocks,
    PinBudgetExceeded,
    QuotaExceeded,
    RequestTooLarge,
)
from kvstate.manager.expecting import Expectation
from kvstate.manager.handles import Hold, Pin, SequenceHandle
from kvstate.model.terms import TOKEN_BYTES
from kvstate.simulate.logs.stories import Step, Story
from kvstate.simulate.logs.traffic import Traffic
from kvstate.simulate.player import BATCH_TOKENS, Player, Result


class LogPlayer(Player):
    def __init__(
        self, config: CacheConfig, traffic: Traffic, *, log: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__(config, log=log)
        self._traffic = traffic
        self._has_state = self.cache.layout.recurrent is not None
        self._running: dict[Story, SequenceHandle] = {}
        self._holders: dict[Story, Hold | Pin] = {}
        self._unserved: set[Story] = set()  # counted requests that have yet to be admitted
        self._crowded: set[Story] = set()
        self._hopeless: set[Story] = set()
        self._hints: dict[Story, Expectation] = {}  # dropping one cancels it
        self._crowded_out = self.num_refused = 0

    def play(self, step: Step) -> None:
        self._origin = step.time if self._origin is None else self._origin
        self.now, story = step.time - self._origin, step.story
        if story.kind not in ("request", "fork"):
            try:
                self._play_other(step)
            except (OutOfBlocks, PinBudgetExceeded, QuotaExceeded, InvalidArgument):
                self.num_refused += 1
        elif step.action == "expect":
            self._hints[story] = self.cache.expect(
                story.tokens(0, story.prompt_length), story.scope, media=story.media,
                max_reuse=story.options.get("max_reuse"), rank=step.detail or 0,
            )  # fmt: skip
        elif step.action == "end":
            self._end(story, step.detail)
        elif story not in self._hopeless:
            try:
                self._play_request(step)
            except (OutOfBlocks, QuotaExceeded) as refusal:
                self._end_sequence(story, "release")
                if isinstance(refusal, RequestTooLarge):
                    self._hopeless.add(story)
                    self._too_large += story.is_counted
                elif story not in self._crowded:
                    self._crowded.add(story)
                    self._crowded_out += story.is_counted

    def finish(self) -> Result:
        return replace(super().finish(), crowded_out=self._crowded_out)

    def _play_request(self, step: Step) -> None:
        cache, story, count = self.cache, step.story, step.num_tokens
        if step.action == "admit" and story.is_counted:
            self._requests += 1
            self._prompt_tokens += story.prompt_length
            self._unserved.add(story)
        sequence = self._running.get(story)
        if sequence is None or sequence.is_released:
            sequence = self._begin(story, count)
        match step.action:
            case "admit" | "grow":
                self._grow(sequence, story, count)
            case "write":
                self._truncate(sequence, count)
                self._grow(sequence, story, count + 1)
            case "truncate":
                self._truncate(sequence, count)
            case "schedule":
                self._grow(sequence, story, count)
                cache.schedule(sequence, count)
            case "commit":
                rest = min(story.prompt_length, sequence.num_tokens) - count
                if 0 < rest < story.size and not self._traffic.layout.partial_reuse:
                    count += rest * (count + rest == story.prompt_length)  # which no event shows
                self._commit(sequence, story, count)
            case "skip":
                self._reused_tokens += cache.skip_ahead(sequence) * story.is_counted
                self._commit(sequence, story, count)
            case "retract":
                cache.retract(sequence)
            case "fork":
                self._fork(sequence, step)

    def _begin(self, story: Story, length: int) -> SequenceHandle:
        """Admit it with `length` slots, and compute what the log's cache had spared it."""
        options, is_first = dict(story.options), story in self._unserved
        is_back = story in self._crowded and not is_first
        total = max(story.prompt_length, length * is_back)
        limit = options.pop("max_reuse", None)
        found = self.cache.lookup(
            story.tokens(0, total), story.scope, media=story.media, max_reuse=limit
        )
        chunk = max(1, length - found.num_tokens)
        if self._chunk and found.num_tokens < story.num_reused:
            chunk = min(chunk, BATCH_TOKENS)
        self._running[story] = sequence = self.cache.admit(
            found,
            request_id=story.request,
            counted=is_first,
            chunk_tokens=chunk,
            exact_chunk=True,
            **options,
        )
        self._unserved.discard(story)
        self._hints.pop(story, None)
        self._reused_tokens += sequence.num_reused_tokens * is_first
        if story.num_reused > options.get("loaded_tokens", 0):
            self._commit(sequence, story, story.num_reused)
        return sequence

    def _grow(self, sequence: SequenceHandle, story: Story, length: int) -> None:
        if self._has_state:  # it cannot be cut back, so it never gets the drafts that were rejected
            length = min(length, story.num_blocks * story.size)
        if length > (start := sequence.num_tokens):
            self.cache.extend(sequence, story.tokens(start, length))

    def _truncate(self, sequence: SequenceHandle, length: int) -> None:
        if length < sequence.num_tokens and not self._has_state:
            with suppress(InvalidArgument):  # here they were a hit
                self.cache.truncate(sequence, max(length, sequence.num_committed_tokens))

    def _commit(self, sequence: SequenceHandle, story: Story, count: int) -> None:
        stops = sequence.checkpoints if self._traffic.stops_at_checkpoints else ()
        loaded = story.options.get("loaded_tokens", 0)
        while (start := sequence.num_committed_tokens) < count:
            end = min([count, *(stop for stop in stops if stop > start and self._has_state)])
            if self._chunk:
                end = min(end, max(sequence.num_tokens, start + self._chunk))
            end = max(end, loaded)
            if end > sequence.num_tokens:
                self.cache.extend(sequence, story.tokens(sequence.num_tokens, end))
            self.cache.commit(sequence, end)

    def _fork(self, sequence: SequenceHandle, step: Step) -> None:
        (child, start, page, num_copies), story = step.detail, step.story
        if page is not None:
            length = story.size if page.is_full else len(page.known) // TOKEN_BYTES
            self._grow(sequence, story, start + (*page.copies[num_copies:], length)[0])
        if self._has_state or (self.cache.config.stable_tables and child.kind == "fork"):
            self._commit(sequence, story, sequence.num_tokens)
        with suppress(InvalidArgument):  # the beam is then admitted by itself
            if child.kind == "hold":
                self._holders[child] = self.cache.hold(sequence)
            else:
                self._running[child] = self.cache.fork(sequence)

    def _end(self, story: Story, reason: str) -> None:
        self._end_sequence(story, reason)
        self._hints.pop(story, None)
        for stories in (self._unserved, self._crowded, self._hopeless):
            stories.discard(story)

    def _end_sequence(self, story: Story, reason: str) -> None:
        sequence = self._running.pop(story, None)
        if sequence is None or sequence.is_released:
            return
        for _ in range(2):
            with suppress(InvalidArgument):
                if reason == "release":
                    self.cache.release(sequence)
                else:
                    self.cache.reorder([sequence], ())  # as a pruned beam, which stores nothing
                return
            self.cache.retract(sequence)  # others follow it here

    def _resize(self, memory_bytes: int) -> None:
        """Uncommitted tokens cannot be moved, and a log shows no commit within a block."""
        for story, sequence in self._running.items():
            start, end = sequence.num_committed_tokens, sequence.num_tokens
            if not sequence.is_released and story.prompt_length <= start > end - story.size:
                self.cache.commit(sequence)
        self.cache.resize(memory_bytes)

    def _play_other(self, step: Step) -> None:
        """Pins, holds, dummies and calls on the whole cache."""
        cache, story = self.cache, step.story
        if step.action == "resize":
            if cache.config.max_memory_bytes:  # a size that the user gave stays as it is
                self._resize(step.num_tokens)
        elif step.action == "call":
            step.detail(cache)
        elif step.action == "admit" and story.kind == "pin":
            tokens = story.tokens(0, story.prompt_length)
            self._holders[story] = cache.pin(
                tokens, story.scope, media=story.media, name=story.request, **story.options
            )
        elif step.action == "admit" and story not in self._running:
            for dummy in cache.add_dummy_sequences([step.num_tokens]) or ():
                self._running[story] = dummy
        elif step.action == "end":
            self._end_sequence(story, "release")
            if isinstance(holder := self._holders.pop(story, None), Pin):
                cache.unpin(holder)
            elif holder is not None:
                cache.release_hold(holder)
