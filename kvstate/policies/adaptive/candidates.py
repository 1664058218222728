"""The runs on offer that have one priority and one kind."""

from bisect import bisect_left, insort

from kvstate.policies.adaptive.hazard import Hazards

TICKET_BITS = 64  # a rank is the last use, followed by a ticket that tells equals apart


class KindQueue:
    """Ranks in order. Worth mostly rises and then falls with age, so the least is at an end.

    The ends' worth is kept until one of them changes or ages, since few queues do between victims.
    """

    __slots__ = ("kind", "least", "oldest", "oldest_worth", "ranks", "stale_at")

    def __init__(self, kind: int) -> None:
        self.kind = kind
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
        self.oldest_worth, self.stale_at = hazards.worth(self.kind, oldest >> TICKET_BITS)
        self.least = self.oldest_worth, oldest
        if (newest := self.ranks[-1]) != oldest:
            worth, until = hazards.worth(self.kind, newest >> TICKET_BITS)
            if worth < self.oldest_worth:
                self.least = worth, newest
            if until < self.stale_at:
                self.stale_at = until
