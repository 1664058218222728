"""Playing one workload against several caches. They advance together, so a pipe is read once."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from kvstate.config import CacheConfig
from kvstate.simulate.ceiling import Ceiling
from kvstate.simulate.player import BATCH_TOKENS, Player, Result
from kvstate.simulate.request import Request
from kvstate.simulate.timed import Engine, TimedPlayer

if TYPE_CHECKING:
    from kvstate.simulate.tensors import CheckedPool

ENOUGH = 0.95  # of the most that any size can reuse
_BATCH = 64  # requests; taking turns after each one would empty the processor's caches
_BATCH_KEYS = 1 << 18  # ends a batch of long requests early, to bound its memory
_TOKENS_PER_KEY = 16  # real tokens that take as much memory


@dataclass(frozen=True, slots=True)
class Sweep:
    runs: list[Result]
    ceiling: float  # the hit rate of a pool without a limit
    wrong_tokens: int | None  # slots of real pools that read back wrong; None without such pools
    logged_hit_rate: float | None = None  # that of the log whose traffic was played

    @property
    def enough(self) -> dict[str, Result | None]:
        """By policy, the smallest run past which more memory stops paying, if one was tried.

        The most to be had is the ceiling, or what a cache got that never had to evict.
        """
        found: dict[str, Result | None] = {}
        for policy in dict.fromkeys(run.policy for run in self.runs):
            runs = [run for run in self.runs if run.policy == policy]
            roomy = [r for r in runs if not (r.evicted_blocks or r.too_large or r.crowded_out)]
            most = max((run.hit_rate for run in roomy), default=self.ceiling)
            found[policy] = next((run for run in runs if run.hit_rate >= ENOUGH * most), None)
        return found

    def as_json(self) -> dict[str, object]:
        """A single run's keys are at the top level as well."""
        runs = [run.as_json() for run in self.runs]
        top = runs[0] if len(runs) == 1 else {"requests": self.runs[0].requests}
        checked = {} if self.wrong_tokens is None else {"wrong_tokens": self.wrong_tokens}
        logged = {} if self.logged_hit_rate is None else {"logged_hit_rate": self.logged_hit_rate}
        enough = {policy: run and run.size for policy, run in self.enough.items()}
        return {**top, "ceiling": self.ceiling, **checked, **logged, "enough": enough, "runs": runs}


def sweep(
    requests: Iterable[Request],
    configs: Sequence[CacheConfig],
    *,
    log: str | os.PathLike[str] | None = None,
    engine: Engine | None = None,
    batch_tokens: int = BATCH_TOKENS,
    store: CacheConfig | None = None,
    real_pools: bool = False,
    lookahead: int | None = None,
) -> Sweep:
    """The configs differ in size and policy only. A `log` is for a single one.

    With an `engine`, requests arrive at their times and overlap, and it has the `batch_tokens`.
    Each cache is told of the next `lookahead` requests: by default of none, or the engine's queue.
    """
    rest = iter(requests)
    batch = _next_batch(rest)  # a file that is no trace is refused before a log is begun
    ceiling, pools = Ceiling(configs[0]), [_pool(config, real_pools) for config in configs]
    with ExitStack() as stack:
        players = []
        for config, pool in zip(configs, pools, strict=True):
            parts: dict[str, Any] = {"store": store, "log": log, "tensors": pool}
            if lookahead is not None:
                parts["lookahead"] = lookahead
            if engine is None:
                players.append(Player(config, batch_tokens=batch_tokens, **parts))
            else:
                players.append(TimedPlayer(config, engine, **parts))
            stack.enter_context(players[-1].cache)
        while batch:
            for submit in (ceiling.submit, *(player.submit for player in players)):
                for request in batch:
                    submit(request)
            batch = _next_batch(rest)
        runs = [player.finish() for player in players]
    wrong_tokens = sum(pool.wrong_tokens for pool in pools if pool) if real_pools else None
    return Sweep(runs, ceiling.hit_rate, wrong_tokens)


def _next_batch(requests: Iterator[Request]) -> list[Request]:
    batch, num_keys = [], 0
    for request in islice(requests, _BATCH):
        batch.append(request)
        num_keys += len(request.keys) or request.input_length // _TOKENS_PER_KEY
        if num_keys > _BATCH_KEYS:
            break
    return batch


def _pool(config: CacheConfig, wanted: bool) -> "CheckedPool | None":
    if not wanted:
        return None
    from kvstate.simulate.tensors import CheckedPool  # torch takes a second to load

    return CheckedPool(config)
