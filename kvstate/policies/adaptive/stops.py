"""The history of a hybrid cache, in which a hit can end only where a state or a window was kept.

So it is such a *stop* that waits to be used again, and not a stretch of blocks. A prompt uses the
deepest stop on its path, cached or not, and the one at which its hit did end. Depths are in blocks.
"""

from bisect import bisect_left
from collections.abc import Iterator
from operator import attrgetter

from kvstate.model.terms import ReuseScope
from kvstate.policies.adaptive import kinds
from kvstate.policies.adaptive.fingerprints import PRINT_BYTES
from kvstate.policies.adaptive.hazard import Hazards
from kvstate.policies.adaptive.history import History, Segment, Stop
from kvstate.policies.adaptive.kinds import BOUNDARY, END, FORK, PASSED, REPLY_END, SPARE
from kvstate.policies.adaptive.shadow import ShadowLRU
from kvstate.policies.adaptive.spares import Spares
from kvstate.state.policy import Stops

_end_of = attrgetter("end")


class StopHistory(History):
    """Segments are cut at every stop, and never joined."""

    def __init__(
        self,
        num_blocks: int,
        tokens_per_block: int,
        hazards: Hazards,
        shadow: ShadowLRU,
        stop_blocks: int,
    ) -> None:
        """A stop takes the room of `stop_blocks` in the shadow."""
        super().__init__(num_blocks, tokens_per_block, hazards, shadow)
        self._stop_blocks = stop_blocks
        self._spares = Spares()

    def note_stops(self, scope: ReuseScope, prints: bytes, stops: Stops) -> list[int]:
        """Learn from a request's prompt. Returns the depths at which to checkpoint."""
        size = self._tokens_per_block
        reused, step = stops.num_reused // size, stops.step // size
        end = stops.end // stops.step * step
        path = self._match(scope, prints, hit=True)
        known = path[-1] if path else self._root
        passed = {s.end: s.stop for s in path if s.stop and s.end <= max(end, reused)}
        horizon = self._shadow.horizon
        self.lru_hit = max((at for at, stop in passed.items() if stop.since >= horizon), default=0)
        resumed = max(passed, default=0)
        last, new = passed.get(resumed), prints[known.end * PRINT_BYTES :]
        fork = min(known.end, end) // step * step if new and known.children else 0
        if fork > resumed or (fork and last and kinds.family_of(last.kind) == SPARE):
            self._note_distance(known, fork)
        if stops.fork > known.end * size:  # cached for longer than it was remembered
            fork = min(stops.fork // size, end) // step * step
        if last and new and fork <= resumed:
            last.ways += 1
        if new:
            path.append(self._add(known, scope, new))
        turn = last.turn + 1 if last and last.ways < 2 else 0
        shape = kinds.tail_kind(turn, len(new) // PRINT_BYTES * size)

        if reused != resumed and (used := passed.get(reused)):
            self._wait_again(used, used.kind, hit=True)
        if last:
            self._wait_again(last, PASSED + shape, hit=True)
        if fork > resumed:
            self._mark(path, fork, FORK, turn, ways=2)
        boundaries = sorted(
            min(at // stops.step * step, len(prints) // PRINT_BYTES) for at in stops.boundaries
        )
        own = {at: PASSED for at in boundaries if at > reused and at not in passed}
        if distance := self._spares.distance(self._hazards.now, end - known.end):
            own[(end - distance) // step * step] = SPARE
        own |= {end: END} | dict.fromkeys(boundaries[-1:], BOUNDARY)
        for depth, family in own.items():
            if depth and (depth >= resumed or depth not in passed or family != BOUNDARY):
                self._mark(path, depth, family + shape, turn, ways=int(family == PASSED))
        self._renew(path)
        forks = [s.end for s in path if s.stop and s.stop.ways > 1 and s.end <= end]
        return sorted(at for at in {*own, *boundaries, *forks[-1:]} if at > reused)

    def note_end(self, scope: ReuseScope, prints: bytes) -> None:
        """A request ends, and leaves a state or a window after these blocks."""
        path = self.note_reply(scope, prints)
        if path and not path[-1].stop:
            above = next(stops_above(path[-1]), None)
            stop = above and above.stop
            shape, turn = (stop.kind % kinds.FAMILY_SIZE, stop.turn) if stop else (0, 0)
            self._mark(path, path[-1].end, REPLY_END + shape, turn, ways=0)

    def _note_distance(self, known: Segment, fork: int) -> None:
        for segment in segments_below(known):
            family = segment.stop and kinds.family_of(segment.stop.kind)
            if family is not None and family != SPARE:
                if family != FORK:
                    self._spares.note(self._hazards.now, segment.end - fork)
                return

    def _mark(self, path: list[Segment], depth: int, kind: int, turn: int, *, ways: int) -> None:
        index = bisect_left(path, depth, key=_end_of)
        if (segment := path[index]).end > depth:
            path.insert(index, segment := self._split(segment, depth - segment.start))
        if stop := segment.stop:
            stop.ways = max(stop.ways, ways)
            stop.turn = turn if stop.ways < 2 else stop.turn
            self._wait_again(stop, kind, hit=False)
        else:
            segment.stop = Stop(kind, 0, turn, ways)
            self._begin_wait(segment.stop, kind)

    def _wait_again(self, stop: Stop, kind: int, *, hit: bool) -> None:
        self._hazards.end_wait(stop.kind, stop.since, 1, hit=hit)
        self._shadow.take(stop.since, self._stop_blocks)
        self._begin_wait(stop, kind)

    def _begin_wait(self, stop: Stop, kind: int) -> None:
        stop.kind = kinds.fork_kind(stop.turn, stop.ways) if stop.ways > 1 else kind
        stop.since = self._hazards.now
        self._hazards.begin_wait(stop.kind, 1)
        self._shadow.put(stop.since, self._stop_blocks)

    def _forget(self, leaf: Segment) -> None:
        super()._forget(leaf)
        if leaf.stop:
            self._hazards.end_wait(leaf.stop.kind, leaf.stop.since, 1, hit=False)


def stops_above(segment: Segment) -> Iterator[Segment]:
    """The segments above this one that end in a stop, nearest first."""
    while segment.start:
        segment = segment.parent
        if segment.stop:
            yield segment


def segments_below(segment: Segment) -> Iterator[Segment]:
    """Down the newest branch."""
    while segment.children:
        yield (segment := next(reversed(segment.children.values())))
