"""The adaptive policy's choice of victims."""

from kvstate.model.terms import TOKEN_BYTES, GroupLayout, Media, ReuseScope
from kvstate.policies.adaptive import kinds
from kvstate.policies.adaptive.candidates import TICKET_BITS, KindQueue
from kvstate.policies.adaptive.fingerprints import Fingerprinter
from kvstate.policies.adaptive.hazard import Hazards
from kvstate.policies.adaptive.history import History, Segment
from kvstate.policies.adaptive.shadow import ShadowLRU, Trust
from kvstate.state.policy import EvictionPolicy
from kvstate.state.run import Run

# Estimates are noisy, so LRU's victim is spared only for one that is clearly worth less.
_MARGIN = 0.85


class Adaptive(EvictionPolicy):
    """Each run is tagged with a segment of the history that lies at or below its last block."""

    def __init__(self, group: GroupLayout, tokens_per_block: int) -> None:
        self._hazards = Hazards()
        self._tokens_per_block = tokens_per_block
        self._shadow = ShadowLRU(group.num_blocks + group.host_blocks)
        self._trust = Trust()
        self._last_departure = -1  # when it last chose a victim other than LRU's
        self._history = History(group.num_blocks, tokens_per_block, self._hazards, self._shadow)
        self._prints = Fingerprinter(tokens_per_block)
        self._queues: dict[int, dict[int, KindQueue]] = {}  # by priority, then kind
        self._offers: dict[Run, tuple[int, int, int]] = {}  # kind, rank, start of the segment
        self._by_rank: dict[int, Run] = {}
        self._tickets = 0
        self._last_victim: Run | None = None
        self._last_prompt: tuple[tuple[object, ...], list[Segment]] | None = None
        self._last_release: tuple[int, tuple[object, ...], Segment] | None = None

    def admitted(
        self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], num_reused: int
    ) -> None:
        self._hazards.tick()
        path = self._history.note_prompt(scope, self._prints.of(tokens, media))
        self._last_prompt, self._last_release = ((tokens, media, scope), path), None
        size = self._tokens_per_block
        most = (len(tokens) // TOKEN_BYTES - 1) // size  # one token is always left to compute
        lead = num_reused // size - min(self._history.lru_hit, most)
        # The shadow is rough. Were its errors held against LRU order too, trust could never return.
        self._trust.note(most, lead if self._last_departure >= self._shadow.horizon else 0)

    def releasing(
        self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], last: Run
    ) -> None:
        request, before = (tokens, media, scope), self._last_release
        if before is not None and before[0] < last.group and before[1] == request:
            segment = before[2]  # the same release, in another group of the space
        elif self._last_prompt is not None and self._last_prompt[0] == request:
            # Nothing was generated, and nobody came between.
            segment = self._history.begin_waits(self._last_prompt[1])
        else:
            path = self._history.note_reply(scope, self._prints.of(tokens, media))
            segment = self._history.begin_waits(path)
        self._last_prompt, self._last_release = None, (last.group, request, segment)
        run = last
        while run.parent is not None:
            run.tag = segment = segment.at(run.end - 1)
            if run in self._offers:  # a window has left it behind
                self._offer_again(run)
            run = run.parent

    def offer(self, run: Run) -> None:
        segment = run.tag and run.tag.at(run.end - 1)
        if segment is None or (run.start >= segment.end and segment.kind >= kinds.SHARED):
            # Never released, or a partial block that has nothing to do with the prefix above.
            kind, last_use, start = kinds.TAIL, self._hazards.now, 0
        else:
            kind, last_use, start = segment.kind, segment.last_use, segment.start
        self._tickets += 1
        rank = last_use << TICKET_BITS | self._tickets
        self._offers[run] = kind, rank, start
        self._by_rank[rank] = run
        queues = self._queues.setdefault(run.priority, {})
        if kind not in queues:
            queues[kind] = KindQueue(kind)
        queues[kind].add(rank)

    def withdraw(self, run: Run) -> None:
        kind, rank, _ = self._offers.pop(run)
        del self._by_rank[rank]
        queues = self._queues[run.priority]
        queues[kind].remove(rank)
        if not queues[kind].ranks:
            del queues[kind]
            if not queues:
                del self._queues[run.priority]

    def victim(self) -> Run:
        run = self._last_victim
        if run is not None and run in self._offers and run.end <= self._offers[run][2]:
            self._offer_again(run)  # it has been trimmed back into another segment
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
            self._last_departure = now
        else:
            rank = oldest.oldest
        self._last_victim = run = self._by_rank[rank]
        return run

    def portion(self, run: Run) -> int:
        """A run may span a prefix that is worth keeping and a tail that is not."""
        return max(1, run.end - max(run.start, self._offers[run][2]))

    def _offer_again(self, run: Run) -> None:
        self.withdraw(run)
        self.offer(run)
