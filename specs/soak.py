"""Passes over a request trace through one cache, watching for divergence and growth."""

import gc
import time
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from kvstate import (
    CacheConfig,
    KVCacheManager,
    KVStateError,
    LogConfig,
    RouterFeed,
    SequenceHandle,
    UnreadableInput,
    replay,
)
from kvstate.files import Source
from kvstate.model import ModelState, check_state, fold
from kvstate.model.terms import TOKEN_BYTES
from kvstate.simulate.request import Request
from kvstate.simulate.trace import read_trace
from specs.driver import Check, CheckFailed
from specs.driver.failures import require
from specs.driver.mirror import StrictRouter
from specs.driver.rig import Inbox
from specs.memory import is_flat, resident_megabytes

IN_FLIGHT = 8
LOG_BYTES = 256 << 20


class Soak:
    """The model in lock-step, a capped log and a drained feed, as a careful engine would run."""

    def __init__(self, config: CacheConfig, log: Path) -> None:
        self.log = log
        self.cache = KVCacheManager(config, log=LogConfig(log, max_bytes=LOG_BYTES))
        self.model, self.inbox = ModelState.restore(self.cache.snapshot()), Inbox()
        self.cache.subscribe(self.inbox)
        self.feed, self.router = RouterFeed(self.cache), StrictRouter(keep_contents=False)
        self.running: deque[tuple[SequenceHandle, Request]] = deque()

    def serve(self, request: Request) -> None:
        sequence = self.cache.admit(request.prompt())
        self.cache.commit(sequence)
        self.running.append((sequence, request))
        if len(self.running) == IN_FLIGHT:
            oldest, its_request = self.running.popleft()
            self.cache.extend(oldest, [its_request.output_token] * its_request.output_length)
            self.cache.commit(oldest)
            self.cache.release(oldest)
        self._follow()

    def compare(self) -> None:
        live, model = self.cache.snapshot(), self.model
        check_state(model)
        require(model.snapshot() == live, Check.LIVE_EQUALS_MODEL, "the snapshots differ")
        require(replay(self.log).snapshot() == live, Check.LOG_REBUILDS_LIVE, "it rebuilds another")
        block_bytes = live.layout.tokens_per_block * TOKEN_BYTES
        full, told = sum(len(run.tokens) // block_bytes for run in live.runs), len(self.router.live)
        require(told == full, Check.MIRROR_IS_EXACT, "it has {} of {} blocks", told, full)

    def close(self) -> None:
        self.cache.close()
        self._follow()
        require(not self.router.live, Check.MIRROR_IS_EXACT, "blocks outlive the cache")

    def _follow(self) -> None:
        for event in self.inbox:
            fold(self.model, event)
        self.inbox.clear()
        self.router.read(self.feed.drain())


def main(
    trace: Annotated[Path, typer.Argument(help="In Mooncake's format.")],
    passes: Annotated[int, typer.Option(min=3)] = 10,
    pool_tokens: Annotated[int, typer.Option(min=1)] = 3_000_000,
    tokens_per_block: Annotated[int, typer.Option(min=1)] = 128,
) -> None:
    try:
        num_blocks = pool_tokens // tokens_per_block
        config = CacheConfig(num_blocks=num_blocks, tokens_per_block=tokens_per_block, verify=False)
        with TemporaryDirectory() as folder:
            memory = _run(Soak(config, Path(folder) / "log"), trace, passes)
    except (KVStateError, CheckFailed) as error:
        typer.echo(error, err=True)
        raise typer.Exit(2 if isinstance(error, UnreadableInput) else 1) from None
    print(f"no divergence; memory {'is flat' if is_flat(memory) else 'GROWS'}")
    raise typer.Exit(not is_flat(memory))


def _run(soak: Soak, trace: Path, passes: int) -> list[float]:
    memory = []
    with soak.cache:
        for number in range(1, passes + 1):
            with Source(trace) as source:
                for request in read_trace(source, timed=True):
                    soak.serve(request)
            soak.compare()
            memory.append(resident_megabytes())
            stats = soak.cache.stats()
            print(
                f"pass {number}: {stats.requests:,} requests, {stats.events:,} events, "
                f"{memory[-1]:.1f} MB, {len(gc.get_objects()):,} objects, "
                f"{time.process_time():.0f} CPU s",
                flush=True,
            )
        soak.close()
    return memory


if __name__ == "__main__":
    typer.run(main)
