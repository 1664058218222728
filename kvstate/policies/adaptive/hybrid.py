"""The adaptive policy of a hybrid cache: it ranks stops, by the hits they promise for each byte.

A stop saves the blocks back to the nearest one above that is as likely to be kept. It takes the
room of a state or of windows, and at a leaf also that of those blocks, which nothing else needs.
Each run ranks as the stop that it serves, and a run that serves none goes first.
"""

from collections.abc import Iterable
from copy import copy
from itertools import chain
from math import log2
from typing import NamedTuple, Self

from kvstate.model.terms import TOKEN_BYTES, Layout, Media, ReuseScope
from kvstate.policies.adaptive import kinds
from kvstate.policies.adaptive.candidates import Candidates
from kvstate.policies.adaptive.fingerprints import Fingerprinter
from kvstate.policies.adaptive.hazard import Hazards
from kvstate.policies.adaptive.history import Segment, Stop
from kvstate.policies.adaptive.shadow import ShadowLRU
from kvstate.policies.adaptive.stops import StopHistory, segments_below, stops_above
from kvstate.policies.lru import LeastRecentlyUsed
from kvstate.state.kinds import blocks_for
from kvstate.state.policy import EvictionPolicy, Stops
from kvstate.state.run import Run
from kvstate.state.search import prefix_of

_BLOCKS_FOR_A_STOP = 1024  # without full attention, where only stops take room


class Claim(NamedTuple):
    """What a run is kept for."""

    kind: int
    since: int
    grade: int


class Offer(NamedTuple):
    num_tokens: int  # up to the run's end, when it was ranked
    segment: Segment | None  # with its last whole block
    claim: Claim | None


class HybridAdaptive(EvictionPolicy):
    """Runs are ranked late, when the history knows the request that left them."""

    def __init__(self, layout: Layout, space: range) -> None:
        size = self._size = layout.tokens_per_block
        self._recurrent, self._sees_states = layout.recurrent, layout.recurrent in space
        self._first_group = space[0]
        self._stores_any_end = layout.partial_reuse or layout.recurrent is None
        # How many blocks before a stop each group needs; None for all of them.
        self._reach = [
            1 if group.state else group.window and blocks_for(group.window - 1, size)
            for group in layout.groups
        ]
        costs = [layout.groups[g].block_bytes if layout.arena else 1 for g in space]
        reaches = [self._reach[g] for g in space]
        block_cost: float = sum(cost for cost, reach in zip(costs, reaches) if not reach)
        stop_cost = sum(cost * reach for cost, reach in zip(costs, reaches) if reach)
        block_cost = block_cost or stop_cost / _BLOCKS_FOR_A_STOP
        self._stop_blocks = max(1, round(stop_cost / block_cost))
        budget = layout.groups[space[0]].num_ids - layout.reserved_blocks
        if arena := layout.arena:
            budget = (arena.num_chunks + arena.host_chunks) * arena.chunk_bytes
        room = int(budget / block_cost)
        self._hazards, shadow = Hazards(kinds.NUM_STOP_KINDS), ShadowLRU(room)
        self._history = StopHistory(room, size, self._hazards, shadow, self._stop_blocks)
        self._candidates = Candidates(self._hazards, shadow)
        self._prints = Fingerprinter(size)
        self._prompt = ReuseScope(), b""
        self._withdrawn_states: list[tuple[Run, Stop, int]] = []  # siblings share it
        self._begin_empty()

    def sibling(self) -> Self:
        """A policy that ranks other runs, such as the host's, by what this one learns."""
        twin = copy(self)
        twin._candidates = self._candidates.sibling()
        twin._begin_empty()
        return twin

    def _begin_empty(self) -> None:
        self._unclaimed = LeastRecentlyUsed()
        self._num_unclaimed = 0
        self._unranked: dict[Run, None] = {}
        self._offers: dict[Run, Offer] = {}

    def resized(self, factor: float) -> None:
        self._history.resize(factor)

    def admitted(
        self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], num_reused: int
    ) -> None:
        self._rank_new_offers()
        self._hazards.tick()
        self._prompt = scope, self._prints.of(tokens, media)

    def checkpoints(self, stops: Stops) -> Iterable[int]:
        size = self._size
        depths = self._history.note_stops(*self._prompt, stops)
        lead = stops.num_reused // size - self._history.lru_hit
        self._candidates.note_hit(stops.end // size, lead)
        return [depth * size for depth in depths]

    def releasing(
        self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], last: Run
    ) -> None:
        is_stored = self._stores_any_end or not len(tokens) // TOKEN_BYTES % self._size
        if is_stored and last.group == self._first_group:
            self._history.note_end(scope, self._prints.of(tokens, media))

    def offer(self, run: Run) -> None:
        self._unranked[run] = None

    def withdraw(self, run: Run) -> None:
        if run in self._unranked:
            del self._unranked[run]
            return
        num_tokens, segment, _ = self._leave(run)
        if run.group == self._recurrent and segment and segment.stop:
            self._withdrawn_states.append((run, segment.stop, num_tokens))

    def victim(self) -> Run:
        """A rank may be out of date, so a run is named only once it has been confirmed."""
        self._rank_new_offers()
        while True:
            run = self._least()
            offer = self._offers[run]
            if offer != (fresh := self._appraise(run, offer)):
                self._leave(run)
                self._enter(run, fresh)
            else:
                return run

    def portion(self, run: Run) -> int:
        """Down to the next stop, which may be worth more."""
        if (segment := self._offers[run].segment) is None:
            return len(run.blocks)
        above = (s.end for s in chain([segment], stops_above(segment)) if s.stop)
        return run.end - max(run.start, next((end for end in above if end < run.end), 0))

    def _least(self) -> Run:
        if self._num_unclaimed:
            run, lowest = self._unclaimed.victim(), self._candidates.lowest_priority
            if lowest is None or run.priority <= lowest:
                return run
        return self._candidates.choose()

    def _rank_new_offers(self) -> None:
        for run, stop, num_tokens in self._withdrawn_states:
            if stop.state_at == num_tokens and (run.parent is None or run.tier is None):
                stop.state_at = 0
        self._withdrawn_states.clear()
        # States first, since KV is worth keeping only where there is one.
        for run in sorted(self._unranked, key=lambda run: run.group != self._recurrent):
            self._enter(run, self._appraise(run, None))
        self._unranked.clear()

    def _enter(self, run: Run, offer: Offer) -> None:
        self._offers[run] = offer
        if offer.claim:
            self._candidates.add(run, *offer.claim)
        else:
            self._unclaimed.offer(run)
            self._num_unclaimed += 1

    def _leave(self, run: Run) -> Offer:
        if (offer := self._offers.pop(run)).claim:
            self._candidates.remove(run)
        else:
            self._unclaimed.withdraw(run)
            self._num_unclaimed -= 1
        return offer

    def _appraise(self, run: Run, before: Offer | None) -> Offer:
        num_tokens = run.start * self._size + len(run.tokens) // TOKEN_BYTES
        depth = num_tokens // self._size
        if run.passed or not depth:
            segment = None
        elif before is None:
            segment = self._find(run, depth)
        else:
            segment = before.segment and before.segment.at(depth - 1)
        if segment is None:
            return Offer(num_tokens, None, None)
        stop = segment.stop if segment.end == depth else None
        if stop and run.group == self._recurrent and (depth == run.end or not stop.state_at):
            stop.state_at = num_tokens
        return Offer(num_tokens, segment, self._best_claim(run, segment, depth))

    def _find(self, run: Run, depth: int) -> Segment | None:
        prints = self._prints.of(*prefix_of(run))
        segment = self._history.find(run.scope, prints)
        is_stop = segment and segment.stop and segment.end == depth
        if is_stop or self._first_group != self._recurrent:
            return segment
        # The policy of a space that has only states hears of a release through the state it leaves.
        self._history.note_end(run.scope, prints)
        return self._history.find(run.scope, prints)

    def _best_claim(self, run: Run, segment: Segment, depth: int) -> Claim | None:
        """Among the stops that need the run's last block."""
        reach = self._reach[run.group]
        if depth < run.end:
            served = [segment] if segment.end == depth and self._needs_part(segment.stop) else []
        else:
            served = []
            for below in chain([segment], segments_below(segment)):
                if below.end >= depth + (reach or 1):
                    break
                served.append(below)
        best, best_worth = None, -1.0
        for each in served:
            if (stop := each.stop) and self._is_cached(stop):
                rate = self._rate(stop)
                saved = self._blocks_saved(each, rate)
                per_block = saved / (self._stop_blocks + (0 if reach else saved))
                if rate * per_block > best_worth:
                    best = Claim(stop.kind, stop.since, round(2 * log2(per_block)))
                    best_worth = rate * per_block
        return best

    def _needs_part(self, stop: Stop | None) -> bool:
        """Whether a partly filled block after the stop is more than a few tokens' gain."""
        if stop is None or stop.ways > 1:
            return False
        if self._sees_states:
            return stop.state_at % self._size > 0
        return kinds.family_of(stop.kind) == kinds.REPLY_END

    def _blocks_saved(self, segment: Segment, rate: float) -> int:
        for above in stops_above(segment):
            if (stop := above.stop) and self._is_cached(stop) and self._rate(stop) >= rate:
                return segment.end - above.end
        return segment.end

    def _rate(self, stop: Stop) -> float:
        return self._hazards.worth(stop.kind, stop.since)[0]

    def _is_cached(self, stop: Stop) -> bool:
        """As far as this policy can tell."""
        return not self._sees_states or stop.state_at > 0
