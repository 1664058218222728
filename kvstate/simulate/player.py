"""Playing requests one at a time, prompts only."""

import os
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from kvstate.config import CacheConfig
from kvstate.manager.manager import KVCacheManager
from kvstate.simulate.request import Request

if TYPE_CHECKING:
    from kvstate.simulate.tensors import CheckedPool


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
    pool_tokens: int
    tokens_per_block: int
    hit_rate: float
    requests: int
    too_large: int  # requests that the pool could never hold; they count as misses
    prompt_tokens: int
    reused_tokens: int
    evicted_blocks: int
    host_tokens: int
    tokens_from_host: int
    timings: Timings | None = None

    def as_json(self) -> dict[str, object]:
        fields = asdict(self)
        timings = fields.pop("timings") or {}
        return {**fields, **timings}


class Player:
    """One cache, and the count of what the requests reused in it."""

    def __init__(
        self,
        config: CacheConfig,
        *,
        log: str | os.PathLike[str] | None = None,
        tensors: "CheckedPool | None" = None,
    ) -> None:
        self.now = 0.0  # in the trace's seconds, so that a log does not depend on the machine
        self._origin: float | None = None
        self.tensors = tensors
        pool = None if tensors is None else tensors.pool
        self.cache = KVCacheManager(config, pool, log, clock=lambda: self.now)
        self._pool_tokens = config.num_blocks * config.tokens_per_block
        self._longest = min(self._pool_tokens, config.max_tokens)
        self._requests = self._too_large = self._prompt_tokens = self._reused_tokens = 0

    def submit(self, request: Request) -> None:
        self.now = max(self.now, self._since_first(request))
        if self._accept(request, request.input_length):
            prompt = request.prompt()
            sequence = self.cache.admit(prompt, request_id=request.number)
            self._reused_tokens += sequence.num_reused_tokens
            if self.tensors is not None:
                self.tensors.prefill(sequence, prompt)
            self.cache.commit(sequence)
            self.cache.release(sequence)

    def finish(self) -> Result:
        config, stats = self.cache.config, self.cache.stats()
        return Result(
            config.policy,
            self._pool_tokens,
            config.tokens_per_block,
            self._reused_tokens / max(1, self._prompt_tokens),
            self._requests,
            self._too_large,
            self._prompt_tokens,
            self._reused_tokens,
            stats.evicted_blocks,
            config.host_blocks * config.tokens_per_block,
            stats.onboarded_blocks * config.tokens_per_block,
        )

    def _since_first(self, request: Request) -> float:
        """A trace's clock may begin anywhere, as in 1970."""
        if self._origin is None:
            self._origin = request.arrival
        return request.arrival - self._origin

    def _accept(self, request: Request, num_tokens: int) -> bool:
        """Count a request that grows to `num_tokens`, and say whether it can be served."""
        self._requests += 1
        self._prompt_tokens += request.input_length
        self._too_large += num_tokens > self._longest
        return num_tokens <= self._longest
