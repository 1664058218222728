"""Playing requests one at a time, prompts only."""

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvstate.config import CacheConfig
from kvstate.errors import OutOfBlocks
from kvstate.manager.expecting import Expectation
from kvstate.manager.handles import SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.model import Event, Layout, Moved, Tier
from kvstate.simulate.request import Request
from kvstate.simulate.sizes import format_bytes, format_size

if TYPE_CHECKING:
    from kvstate.simulate.tensors import CheckedPool

BATCH_TOKENS = 8192  # prefilled in one step


@dataclass(frozen=True, slots=True)
class Timings:
    """What a timed run adds to a result. Times are in simulated seconds."""

    duration: float
    first_token_p50: float | None  # None if no request could be served
    first_token_p99: float | None
    peak_running: int
    preemptions: int
    recomputed_tokens: int  # computed again after a preemption
    out_of_order: int  # requests dated before the one above them, and so played along with it


@dataclass(frozen=True, slots=True)
class Result:
    policy: str
    pool_tokens: int  # with a budget in bytes: if its widest group had all of it
    tokens_per_block: int
    hit_rate: float
    requests: int
    too_large: int  # requests that the pool could never hold; they count as misses
    prompt_tokens: int
    reused_tokens: int
    evicted_blocks: int
    host_tokens: int
    tokens_from_host: int
    memory_bytes: int | None
    host_bytes: int
    tokens_from_store: int | None  # None without a store
    crowded_out: int = 0  # a log's requests that found the pool full of running ones
    timings: Timings | None = None

    @property
    def size(self) -> int:
        """In the unit in which it was asked for."""
        return self.memory_bytes or self.pool_tokens

    @property
    def label(self) -> str:
        return format_bytes(self.size) if self.memory_bytes else format_size(self.size)

    def as_json(self) -> dict[str, object]:
        fields = asdict(self)
        timings = fields.pop("timings") or {}
        return {**fields, **timings}


def widest_group(layout: Layout) -> int:
    """The attention group that has most of a hit's tokens."""
    windows = [group.window or np.inf for group in layout.groups if not group.state]
    return windows.index(max(windows))


class Player:
    """One cache, and the count of what the requests reused in it."""

    def __init__(
        self,
        config: CacheConfig,
        *,
        batch_tokens: int = BATCH_TOKENS,
        store: CacheConfig | None = None,
        log: str | os.PathLike[str] | None = None,
        tensors: "CheckedPool | None" = None,
        lookahead: int = 0,
    ) -> None:
        """The cache is told of the next `lookahead` requests."""
        self._lookahead = lookahead
        self._ahead: deque[tuple[Request, Expectation | None]] = deque()
        self.now = 0.0  # in the trace's seconds, so that a log does not depend on the machine
        self._origin: float | None = None
        self.tensors = tensors
        pool = None if tensors is None else tensors.pool
        self.cache = KVCacheManager(config, pool, log, clock=lambda: self.now)
        groups, size = self.cache.layout.groups, config.tokens_per_block
        self._widest = widest_group(self.cache.layout)
        # Only a window saves memory by taking a prompt's blocks a chunk at a time.
        self._chunk = batch_tokens if any(group.window for group in groups) else None
        self._longest = config.max_tokens
        if (widest := groups[self._widest]).window is None:
            self._longest = min(self._longest, widest.num_blocks * size)
        if widest.host_blocks:
            self.cache.subscribe(self._count_onboarded)
        self._requests = self._too_large = self._prompt_tokens = self._reused_tokens = 0
        self._tokens_from_host = self._tokens_from_store = 0
        # A store keeps whole blocks and evicts tails first, which is what a second cache does.
        self._store = None if store is None else Player(store, batch_tokens=batch_tokens)

    def submit(self, request: Request) -> None:
        is_announced = self._lookahead and request.input_length <= self._longest
        self._ahead.append((request, self.cache.expect(request.prompt()) if is_announced else None))
        if len(self._ahead) > self._lookahead:
            self._play(*self._ahead.popleft())

    def _play(self, request: Request, hint: Expectation | None) -> None:
        self.now = max(self.now, self._since_first(request))
        if self._accept(request, request.input_length):
            try:
                self._reused_tokens += self._serve(request, hint)
            except OutOfBlocks:  # though it had the pool to itself
                self._too_large += 1

    def finish(self) -> Result:
        while self._ahead:
            self._play(*self._ahead.popleft())
        config, widest = self.cache.config, self.cache.layout.groups[self._widest]
        return Result(
            config.policy,
            widest.num_blocks * config.tokens_per_block,
            config.tokens_per_block,
            self._reused_tokens / max(1, self._prompt_tokens),
            self._requests,
            self._too_large,
            self._prompt_tokens,
            self._reused_tokens,
            self.cache.stats().evicted_blocks,
            widest.host_blocks * config.tokens_per_block,
            self._tokens_from_host,
            config.memory_bytes,
            config.host_bytes,
            None if self._store is None else self._tokens_from_store,
        )

    def _serve(self, request: Request, hint: Expectation | None) -> int:
        """Returns the tokens reused."""
        prompt = request.prompt()
        self._load(prompt, len(prompt))
        sequence = self._admit(request, prompt, hint)
        try:
            while sequence.num_committed_tokens < len(prompt):
                self._prefill_some(sequence, prompt, self._chunk or len(prompt))
        finally:
            self.cache.release(sequence)
        self._save(request)
        return sequence.num_reused_tokens

    def _save(self, request: Request) -> None:
        if self._store is not None:
            self._store.submit(request)

    def _load(self, tokens: NDArray[np.int32], most: int) -> None:
        """Cache what the store has of the first `most` tokens, as a finished prefetch does."""
        stored = self._store.cache.match(tokens, max_reuse=most) if self._store and most else 0
        if stored and (gain := stored - self.cache.match(tokens)) > 0:
            sequence = self.cache.admit(
                tokens[:stored], request_id="load", counted=False, loaded_tokens=stored
            )
            if self.tensors is not None:
                self.tensors.prefill(sequence, tokens[:stored])
            self.cache.commit(sequence)
            self.cache.release(sequence)
            self._tokens_from_store += gain

    def _admit(
        self,
        request: Request,
        tokens: NDArray[np.int32],
        hint: Expectation | None,
        *,
        counted: bool = True,
    ) -> SequenceHandle:
        sequence = self.cache.admit(
            tokens if hint is None else hint,
            request_id=request.number,
            counted=counted,
            chunk_tokens=self._chunk,
            boundaries=request.boundaries,
        )
        if self.tensors is not None:
            self.tensors.prefill(sequence, tokens[: request.input_length])
        return sequence

    def _prefill_some(self, sequence: SequenceHandle, tokens: NDArray[np.int32], most: int) -> None:
        """Commit up to `most` more tokens, and stop at the next checkpoint."""
        start = sequence.num_committed_tokens
        if start == sequence.num_tokens:
            self.cache.extend(sequence, tokens[start : start + most])
        stops = (stop for stop in sequence.checkpoints if stop > start)
        self.cache.commit(sequence, min(start + most, sequence.num_tokens, *stops))

    def _count_onboarded(self, events: Sequence[Event]) -> None:
        for event in events:
            if type(event) is Moved and (event.tier, event.group) == (Tier.DEVICE, self._widest):
                self._tokens_from_host += len(event.blocks) * self.cache.config.tokens_per_block

    def _since_first(self, request: Request) -> float:
        """A trace's clock may begin anywhere, as in 1970."""
        if self._origin is None:
            self._origin = request.arrival
        return request.arrival - self._origin

    def _accept(self, request: Request, num_tokens: int) -> bool:
        """Count a request that grows to `num_tokens`, and say whether it is worth trying."""
        self._requests += 1
        self._prompt_tokens += request.input_length
        self._too_large += num_tokens > self._longest
        return num_tokens <= self._longest
