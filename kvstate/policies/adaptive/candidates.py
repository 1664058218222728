"""The runs on offer, and the choice among them."""

from bisect import bisect_left, insort

from kvstate.policies.adaptive.hazard import Hazards
from kvstate.policies.adaptive.kinds import NUM_STOP_KINDS
from kvstate.policies.adaptive.shadow import ShadowLRU, Trust
from kvstate.state.run import Run

TICKET_BITS = 64  # a rank is the last use, followed by a ticket that tells equals apart
# Estimates are noisy, so LRU's victim is spared only for one that is clearly worth less.
_MARGIN = 0.85


class KindQueue:
    """Ranks in order. Worth mostly rises and then falls with age, so the least is at an end.

    The ends' worth is kept until one of them changes or ages, since few queues do between victims.
    """

    __slots__ = ("kind", "least", "oldest", "oldest_worth", "ranks", "scale", "stale_at")

    def __init__(self, kind: int, scale: float) -> None:
        self.kind = kind
        self.scale = scale
        self.ranks: list[int] = []
        self.oldest = 0
        self.oldest_worth = 0.0
        self.least = (0.0, 0)  # worth and rank
        self.stale_at = 0

    def add(self, rank: int) -> None:
        insort(self.ranks, rank)
        self.stale_at = 0

    def remove(self, rank: int) -> None:
        del self.ranks[bisect_left(self.ranks, rank)]
        self.stale_at = 0

    def appraise(self, hazards: Hazards) -> None:
        self.oldest = oldest = self.ranks[0]
        worth, self.stale_at = hazards.worth(self.kind, oldest >> TICKET_BITS)
        self.oldest_worth = worth * self.scale
        self.least = self.oldest_worth, oldest
        if (newest := self.ranks[-1]) != oldest:
            worth, until = hazards.worth(self.kind, newest >> TICKET_BITS)
            if (worth := worth * self.scale) < self.oldest_worth:
                self.least = worth, newest
            if until < self.stale_at:
                self.stale_at = until


class Candidates:
    """A run's worth is that of its kind at its age, times 2 ** (grade / 2)."""

    def __init__(self, hazards: Hazards, shadow: ShadowLRU, trust: Trust | None = None) -> None:
        self._hazards = hazards
        self._shadow = shadow
        self._trust = trust or Trust()
        self._queues: dict[int, dict[int, KindQueue]] = {}  # by priority, then kind and grade
        self._places: dict[Run, tuple[int, int]] = {}  # the queue's key, and the rank
        self._by_rank: dict[int, Run] = {}
        self._tickets = 0

    def sibling(self) -> "Candidates":
        return Candidates(self._hazards, self._shadow, self._trust)

    @property
    def lowest_priority(self) -> int | None:
        return min(self._queues, default=None)

    def add(self, run: Run, kind: int, last_use: int, grade: int = 0) -> None:
        self._tickets += 1
        key, rank = grade * NUM_STOP_KINDS + kind, last_use << TICKET_BITS | self._tickets
        self._places[run] = key, rank
        self._by_rank[rank] = run
        queues = self._queues.setdefault(run.priority, {})
        if key not in queues:
            queues[key] = KindQueue(kind, 2 ** (grade / 2))
        queues[key].add(rank)

    def remove(self, run: Run) -> None:
        key, rank = self._places.pop(run)
        del self._by_rank[rank]
        queues = self._queues[run.priority]
        queues[key].remove(rank)
        if not queues[key].ranks:
            del queues[key]
            if not queues:
                del self._queues[run.priority]

    def note_hit(self, num_blocks: int, lead: int) -> None:
        """A prompt of `num_blocks` has hit `lead` blocks more than the shadow has."""
        # The shadow is rough. Were its errors held against LRU order too, trust could never return.
        has_departed = self._trust.last_departure >= self._shadow.horizon
        self._trust.note(num_blocks, lead if has_departed else 0)

    def choose(self) -> Run:
        hazards, queues = self._hazards, self._queues[min(self._queues)]
        now = hazards.now
        oldest = least = next(iter(queues.values()))
        for queue in queues.values():
            if queue.stale_at <= now:
                queue.appraise(hazards)
            if queue.oldest < oldest.oldest:
                oldest = queue
            if queue.least < least.least:
                least = queue
        worth, rank = least.least
        if worth < _MARGIN * self._trust.level * oldest.oldest_worth:
            self._trust.last_departure = now
        else:
            rank = oldest.oldest
        return self._by_rank[rank]
