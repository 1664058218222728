"""Following workers' caches from Python."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Final, NamedTuple, Self

from kvstate.arguments import Tokens, check_media, check_scope, pack_tokens
from kvstate.diagnostics import report
from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.model import Media, ReuseScope
from kvstate.model.terms import check_count, check_name
from kvstate.router.follow.groups import DEVICE_MEDIUM, HOST_MEDIUM
from kvstate.router.follow.index import BlockIndex
from kvstate.router.follow.prefixes import Prompt
from kvstate.router.wire.decoding import (
    AllBlocksCleared,
    Batch,
    BlockRemoved,
    BlockStored,
    WireEvent,
    decode_batch,
)
from kvstate.router.wire.sockets import MAX_NUMBER, require_zmq

if TYPE_CHECKING:
    from kvstate.router.follow.subscription import Subscription, Subscriptions

MAX_QUERY_TOKENS: Final = 4 << 20
_NOTHING_HEARD: Final = "nothing has been heard from it yet"


class Overlap(NamedTuple):
    """How much of a prompt one worker holds."""

    num_tokens: int  # in whole blocks, on any tier
    in_step: bool  # if not, `num_tokens` is a guess


@dataclass
class _Worker:
    name: str
    capacities: dict[str, int]  # by medium
    subscription: "Subscription | None"
    index: BlockIndex
    rank: int | None = None
    other_rank: int | None = None  # whose batches came too
    next_number: int | None = None
    problem: str | None = None  # the first since the last clear
    is_leaking: bool = False

    def why_out_of_step(self) -> str | None:
        link = self.subscription
        if link is not None and link.is_cut_off:
            return "the connection was lost"
        if link is not None and link.is_catching_up:
            return "it is catching up; poll again"
        if link is not None and self.next_number is None:
            return _NOTHING_HEARD
        if self.other_rank is not None:
            return f"it mixes ranks {self.rank} and {self.other_rank}; add each rank by itself"
        return self.problem or self.index.why_unplaced()

    def overlap(self, prompt: Prompt) -> Overlap:
        num_tokens, is_exact = self.index.overlap(prompt)
        return Overlap(num_tokens, is_exact and self.why_out_of_step() is None)

    def apply(self, payload: bytes, number: int | None) -> None:
        problem = None
        try:
            batch = decode_batch(payload)
        except UnreadableInput as error:
            batch, problem = Batch(0.0, [], None), str(error)
        if self.rank is None:
            self.rank = batch.rank
        elif batch.rank not in (None, self.rank):  # of another cache, whose clear mends nothing
            self.other_rank = batch.rank
            return
        if number is not None:
            problem = self._advance(number) or problem
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                self._start_afresh()
                problem = None
            elif not self.is_leaking:
                found = self._apply_event(event)
                problem = problem or found
        if problem is not None and self.problem is None:
            self._fall_out_of_step(problem)
        for medium, capacity in self.capacities.items():
            if (count := self.index.most_in(medium)) > capacity:
                self.index.clear()
                self.is_leaking = True
                self._fall_out_of_step(
                    f"{count} {medium} blocks look live but it has room for {capacity}, so removals"
                    " are missing; it is ignored until its next clear"
                )

    def _advance(self, number: int) -> str | None:
        expected, self.next_number = self.next_number or 0, number + 1
        if number < expected:  # it restarted, with an empty cache
            self._start_afresh()
            expected = 0
        return f"batches {expected} to {number - 1} were missed" if number > expected else None

    def _apply_event(self, event: WireEvent) -> str | None:
        if isinstance(event, BlockStored):
            return self.index.store(event)
        if isinstance(event, BlockRemoved):
            return self.index.remove(event)
        return f"an event is not understood: {event!r:.80}"

    def _start_afresh(self) -> None:
        self.index.clear()
        self.problem, self.is_leaking = None, False

    def _fall_out_of_step(self, problem: str) -> None:
        self.problem = problem
        report(logging.WARNING, "mirror out of step", worker=self.name, cause=problem)


class Mirror:
    """What each worker holds, from kvstate's, vLLM's or SGLang's events. Use it on one thread.

    A fault in a stream raises nothing: that worker is out of step until its next clear.
    """

    def __init__(self) -> None:
        self._workers: dict[str, _Worker] = {}
        self._links: Subscriptions | None = None  # only once a worker has an endpoint

    def add(
        self,
        worker: str,
        endpoint: str | None = None,
        *,
        replay_endpoint: str | None = None,
        topic: str = "",
        capacity: int | None = None,
        host_capacity: int | None = None,
        reports_hits: bool | None = None,
    ) -> None:
        """Follow a worker at `endpoint`, or without one take its batches through `apply`.

        The capacities are the blocks in one attention group. Each rank is a worker of its own.
        `reports_hits` says whether the worker announces a prefix again when a request hits it.
        """
        check_name("worker", worker)
        if worker in self._workers:
            raise InvalidArgument(f"worker {worker!r} was added already; remove it first")
        if reports_hits is not None and not isinstance(reports_hits, bool):
            raise InvalidArgument(f"reports_hits must be a bool or None, not {reports_hits!r:.60}")
        capacities = {}
        if capacity is not None:
            capacities[DEVICE_MEDIUM] = check_count("capacity", capacity, 1, MAX_NUMBER)
        if host_capacity is not None:
            capacities[HOST_MEDIUM] = check_count("host_capacity", host_capacity, 0, MAX_NUMBER)
        subscription = None
        if endpoint is not None:
            require_zmq()
            from kvstate.router.follow.subscription import Subscriptions

            self._links = self._links or Subscriptions()
            subscription = self._links.add(endpoint, replay_endpoint, topic)
        elif replay_endpoint is not None:
            raise InvalidArgument("replay_endpoint needs an endpoint")
        self._workers[worker] = _Worker(worker, capacities, subscription, BlockIndex(reports_hits))

    def remove(self, worker: str) -> None:
        """Stop following a worker, and forget what it holds."""
        subscription = self._worker(worker).subscription
        if self._links is not None and subscription is not None:
            self._links.remove(subscription)
        del self._workers[worker]

    def apply(self, worker: str, batch: bytes | None, *, sequence: int | None = None) -> None:
        """Take one batch, such as `RouterFeed.drain` returns. With `sequence`, gaps are noticed."""
        record = self._worker(worker)
        if sequence is not None:
            sequence = check_count("sequence", sequence, 0, MAX_NUMBER)
        if batch is not None:
            if not isinstance(batch, bytes | bytearray | memoryview):
                raise InvalidArgument(f"batch must be bytes, not {type(batch).__name__}")
            record.apply(batch, sequence)

    def poll(self, timeout: float = 0.0) -> int:
        """Take the batches that have arrived, waiting up to `timeout` seconds for the first."""
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise InvalidArgument(f"timeout must be 0 or more seconds, not {timeout!r:.60}")
        deadline, count = monotonic() + timeout, 0
        links = {w.subscription: w for w in self._workers.values() if w.subscription is not None}
        while self._links is not None and links:
            self._links.require_own_process()
            for link, worker in links.items():
                for message in link.receive():
                    worker.apply(message.payload, message.number)
                    count += 1
                if link.replay_failed and worker.problem is not None and not link.is_catching_up:
                    link.rewind()
            if count or monotonic() >= deadline:
                break
            self._links.wait(deadline - monotonic())
        return count

    def overlap(
        self, tokens: Tokens, scope: ReuseScope | None = None, *, media: Iterable[Media] = ()
    ) -> dict[str, Overlap]:
        """How much of the prompt each worker holds, as of the last `poll` or `apply`."""
        prompt, scope = pack_tokens(tokens, MAX_QUERY_TOKENS), check_scope(scope)
        query = Prompt(prompt, scope, check_media(media, prompt))
        return {name: worker.overlap(query) for name, worker in self._workers.items()}

    @property
    def out_of_step(self) -> dict[str, str]:
        """The workers of which no answer can be trusted, each with the reason."""
        reasons = {name: worker.why_out_of_step() for name, worker in self._workers.items()}
        return {name: reason for name, reason in reasons.items() if reason is not None}

    def num_blocks(self, worker: str) -> int:
        """The worker's announced blocks, over all groups and tiers."""
        return self._worker(worker).index.num_blocks

    def last_sequence(self, worker: str) -> int | None:
        """The number of the worker's latest batch, if its batches have numbers."""
        following = self._worker(worker).next_number
        return None if following is None else following - 1

    def close(self) -> None:
        self._workers.clear()
        if self._links is not None:
            self._links.close()
            self._links = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _worker(self, name: str) -> _Worker:
        if not isinstance(name, str) or name not in self._workers:
            raise InvalidArgument(f"there is no worker {name!r:.60}; add it first")
        return self._workers[name]
