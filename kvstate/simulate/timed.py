"""Playing requests at their times, through a model of an engine with continuous batching.

In each step every decoding request gets a token, and prompts are prefilled in order of arrival up
to a budget. When decoding finds no block, the newest request is preempted and later recomputed.
The cache is the real one; only the length of a step is modelled.
"""

import os
from array import array
from collections import deque
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from kvstate.config import CacheConfig, Settings
from kvstate.errors import OutOfBlocks, RequestTooLarge
from kvstate.manager.expecting import Expectation
from kvstate.manager.handles import SequenceHandle
from kvstate.simulate.player import BATCH_TOKENS, Player, Result, Timings
from kvstate.simulate.request import Request

if TYPE_CHECKING:
    from kvstate.simulate.tensors import CheckedPool


MOST_ANNOUNCED = 1000  # each takes the memory of its prompt, and an overload has no bound


class Engine(Settings):
    """A step takes `step_ms`, plus the time to prefill tokens and to fetch them from the host."""

    step_ms: float = Field(default=20, ge=0.001, le=1e6)
    prefill_rate: float = Field(default=100_000, ge=1)  # tokens a second
    host_rate: float = Field(default=1_000_000, ge=1)
    store_rate: float = Field(default=200_000, ge=1)  # shared by all reads
    store_deadline: float = Field(default=1, ge=0, le=60)  # seconds that a request waits for them
    batch_tokens: int = Field(default=BATCH_TOKENS, ge=1)
    max_running: int = Field(default=256, ge=1)
    load: float = Field(default=1, ge=1e-6, le=1e6)  # how much faster than traced requests arrive


@dataclass(slots=True)
class _Job:
    request: Request
    arrival: float
    num_generated: int = 0  # when it was last preempted
    num_computed: int = 0  # the most tokens that it had when preempted
    num_fetched: int = 0  # how far its prefetch got
    num_reused: int | None = None  # at its first admission
    tokens: NDArray[np.int32] | None = None  # made only at the head of the queue
    hint: Expectation | None = None

    def context(self) -> NDArray[np.int32]:
        if self.tokens is None:
            output = np.full(self.num_generated, self.request.output_token, np.int32)
            self.tokens = np.concatenate([self.request.prompt(), output])
        return self.tokens


class _Batch:
    """The requests that decode, oldest first, in the form that `append` takes."""

    def __init__(self) -> None:
        self.jobs: list[_Job] = []
        self.sequences: list[SequenceHandle] = []
        self.tokens = array("i")
        self.last_steps: list[int] = []

    def add(self, job: _Job, sequence: SequenceHandle, last_step: int) -> None:
        self.jobs.append(job)
        self.sequences.append(sequence)
        self.tokens.append(job.request.output_token)
        self.last_steps.append(last_step)

    def pop(self, index: int) -> tuple[_Job, SequenceHandle]:
        del self.tokens[index], self.last_steps[index]
        return self.jobs.pop(index), self.sequences.pop(index)


class TimedPlayer(Player):
    def __init__(
        self,
        config: CacheConfig,
        engine: Engine,
        *,
        store: CacheConfig | None = None,
        log: str | os.PathLike[str] | None = None,
        tensors: "CheckedPool | None" = None,
        lookahead: int = MOST_ANNOUNCED,
    ) -> None:
        """The cache is told of the first `lookahead` requests that wait."""
        super().__init__(
            config, batch_tokens=engine.batch_tokens, store=store, log=log, tensors=tensors
        )
        self._lookahead = lookahead
        self._fetched_before_step = 0
        self._engine = engine
        self._fetching: deque[tuple[float, _Job]] = deque()  # with the time at which each is done
        self._waiting: deque[_Job] = deque()
        self._prefilling: tuple[_Job, SequenceHandle] | None = None
        self._batch = _Batch()
        self._latest_arrival = 0.0
        self._first_token_times = array("d")
        self._steps = self._peak_running = self._preemptions = self._out_of_order = 0
        self._recomputed_tokens = 0

    def submit(self, request: Request) -> None:
        arrival = self._since_first(request) / self._engine.load
        self._out_of_order += arrival < self._latest_arrival
        self._latest_arrival = arrival = max(arrival, self._latest_arrival)
        while self.now < arrival and self._is_busy():
            self._step()
        self.now = max(self.now, arrival)
        # The last token of the output is never fed back, so it needs no slot.
        if self._accept(request, request.input_length + max(0, request.output_length - 1)):
            job = _Job(request, arrival)
            if not self._prefetch(job):
                self._enqueue(job)

    def finish(self) -> Result:
        while self._is_busy():
            self._step()
        times = self._first_token_times
        median, slowest = np.percentile(times, [50, 99]).tolist() if times else (None, None)
        timings = Timings(
            self.now,
            median,
            slowest,
            self._peak_running,
            self._preemptions,
            self._recomputed_tokens,
            self._out_of_order,
        )
        return replace(super().finish(), timings=timings)

    def _prefetch(self, job: _Job) -> bool:
        """Begin to read what only the store has, as far as there is time before the deadline."""
        if self._store is None:
            return False
        engine, prompt = self._engine, job.request.prompt()
        start = max(job.arrival, self._fetching[-1][0]) if self._fetching else job.arrival
        seconds = max(0, job.arrival + engine.store_deadline - start)
        cached = self.cache.match(prompt)
        most = min(len(prompt), cached + int(seconds * engine.store_rate))
        if (stored := self._store.cache.match(prompt, max_reuse=most)) > cached:
            job.num_fetched = stored
            self._fetching.append((start + (stored - cached) / engine.store_rate, job))
        return stored > cached

    def _is_busy(self) -> bool:
        return bool(self._batch.jobs or self._prefilling or self._waiting or self._fetching)

    def _step(self) -> None:
        engine, batch = self._engine, self._batch
        self._steps += 1
        while self._fetching and self._fetching[0][0] <= self.now:
            self._enqueue(self._fetching.popleft()[1])
        preemptions, from_host = self._preemptions, self._fetched_before_step
        self._decode()
        num_prefilled, ready = self._prefill(may_admit=self._preemptions == preemptions)
        self.now += (
            engine.step_ms / 1000
            + num_prefilled / engine.prefill_rate
            + (self._tokens_from_host - from_host) / engine.host_rate
        )
        self._fetched_before_step = self._tokens_from_host  # fetching early is not free either
        for job, sequence in ready:
            if not job.num_generated:
                self._first_token_times.append(self.now - job.arrival)
                self._save(job.request)
            num_left = max(0, job.request.output_length - job.num_generated - 1)
            batch.add(job, sequence, self._steps + num_left)
        while self._steps in batch.last_steps:
            _, sequence = batch.pop(batch.last_steps.index(self._steps))
            self.cache.commit(sequence)
            self.cache.release(sequence)

    def _decode(self) -> None:
        while self._batch.jobs:
            try:
                self.cache.append(self._batch.sequences, self._batch.tokens)
            except OutOfBlocks:
                self._preempt_newest()
            else:
                if self._chunk:  # windows move on only at a commit
                    self.cache.commit_all(self._batch.sequences)
                return

    def _preempt_newest(self) -> None:
        is_alone = self._prefilling is None and len(self._batch.jobs) == 1
        if self._prefilling is not None:
            (job, sequence), self._prefilling = self._prefilling, None
        else:
            job, sequence = self._batch.pop(-1)
            self.cache.commit(sequence)
            job.num_generated = sequence.num_tokens - job.request.input_length + 1
        job.num_computed = max(job.num_computed, sequence.num_committed_tokens)
        job.tokens = None
        self.cache.release(sequence)
        if is_alone:
            self._give_up(job)
        else:
            self._waiting.appendleft(job)
            self._preemptions += 1
            self._announce(0, rank=-self._preemptions)

    def _enqueue(self, job: _Job) -> None:
        self._waiting.append(job)
        self._announce(len(self._waiting) - 1)

    def _announce(self, place: int, rank: int = 0) -> None:
        if 0 <= place < min(self._lookahead, len(self._waiting)):
            job = self._waiting[place]
            if job.hint is None:
                job.hint, job.tokens = self.cache.expect(job.context(), rank=rank), None

    def _next_waiting(self) -> _Job:
        job = self._waiting.popleft()
        job.hint = None
        self._announce(self._lookahead - 1)
        return job

    def _give_up(self, job: _Job) -> None:
        """The whole pool is too small for it, so no later step would change the answer."""
        self._too_large += 1
        self._reused_tokens -= job.num_reused or 0

    def _prefill(self, *, may_admit: bool) -> tuple[int, list[tuple[_Job, SequenceHandle]]]:
        """Returns the tokens prefilled, and the requests whose next token that has produced."""
        budget = self._engine.batch_tokens
        ready: list[tuple[_Job, SequenceHandle]] = []
        while budget:
            if self._prefilling is None and may_admit:
                self._prefilling = self._admit_next(len(self._batch.jobs) + len(ready))
            if self._prefilling is None:
                break
            job, sequence = self._prefilling
            start = sequence.num_committed_tokens
            try:
                self._prefill_some(sequence, job.context(), budget)
            except OutOfBlocks:
                if not (self._batch.jobs or ready):
                    self._prefilling = None
                    self.cache.release(sequence)
                    self._give_up(job)
                break
            end = sequence.num_committed_tokens
            self._recomputed_tokens += max(0, min(end, job.num_computed) - start)
            budget -= end - start
            if end == len(job.context()):
                ready.append(self._prefilling)
                self._prefilling = job.tokens = None
        return self._engine.batch_tokens - budget, ready

    def _admit_next(self, num_running: int) -> tuple[_Job, SequenceHandle] | None:
        if not self._waiting or num_running >= self._engine.max_running:
            return None
        job = self._waiting[0]
        try:
            self._load(job.context(), job.num_fetched)
            job.num_fetched = 0
            sequence = self._admit(
                job.request, job.context(), job.hint, counted=job.num_reused is None
            )
        except OutOfBlocks as refusal:
            if not num_running or isinstance(refusal, RequestTooLarge):
                self._give_up(self._next_waiting())
            return None
        self._next_waiting()
        if job.num_reused is None:  # finding its own blocks again after a preemption is no hit
            job.num_reused = sequence.num_reused_tokens
            self._reused_tokens += job.num_reused
        self._peak_running = max(self._peak_running, num_running + 1)
        return job, sequence
