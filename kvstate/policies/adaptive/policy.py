"""The adaptive policy's choice of victims."""

from copy import copy
from typing import Self

from msgspec.structs import replace

from kvstate.model.terms import TOKEN_BYTES, GroupLayout, Media, ReuseScope
from kvstate.policies.adaptive import kinds
from kvstate.policies.adaptive.candidates import Candidates
from kvstate.policies.adaptive.fingerprints import Fingerprinter
from kvstate.policies.adaptive.hazard import Hazards
from kvstate.policies.adaptive.history import History, Segment
from kvstate.policies.adaptive.shadow import ShadowLRU
from kvstate.state.policy import EvictionPolicy
from kvstate.state.run import Run
from kvstate.state.search import prefix_of

_MOST_APART = 8  # so many floors fit the device, of the size that earns a learner of its own


class Adaptive(EvictionPolicy):
    """The `EvictionPolicy` behind `policy="adaptive"`.

    Each run is tagged with a segment of the history that lies at or below its last block.
    """

    def __init__(self, group: GroupLayout, tokens_per_block: int) -> None:
        self._group, self._hazards = group, Hazards()
        self.apart: dict[str | None, TenantAdaptive] = {}  # by salt
        self._tokens_per_block = tokens_per_block
        shadow = ShadowLRU(group.num_ids)
        self._history = History(group.num_ids, tokens_per_block, self._hazards, shadow)
        self._prints = Fingerprinter(tokens_per_block)
        self._candidates = Candidates(self._hazards, shadow)
        self._offers: dict[Run, int] = {}  # with the start of the run's segment
        self._last_victim: Run | None = None
        self._last_prompt: tuple[tuple[object, ...], list[Segment]] | None = None
        self._last_release: tuple[int, tuple[object, ...], Segment] | None = None

    def sibling(self) -> Self:
        """A policy that ranks other runs, such as the host's, by what this one learns."""
        twin = copy(self)
        twin._candidates, twin._offers, twin._last_victim = self._candidates.sibling(), {}, None
        return twin

    def learn_apart(self, salt: str | None, floor: int) -> None:
        """Also learn from this tenant alone, if its floor of so many blocks is a large one."""
        if floor * _MOST_APART < self._group.num_blocks:
            self.apart.pop(salt, None)
        elif salt in self.apart:
            self.apart[salt].resized(floor / self.apart[salt]._group.num_blocks)
        else:
            own = replace(self._group, num_blocks=floor, host_blocks=0)
            self.apart[salt] = TenantAdaptive(own, self._tokens_per_block)

    def resized(self, factor: float) -> None:
        self._history.resize(factor)

    def admitted(
        self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], num_reused: int
    ) -> None:
        if self.apart and scope.salt in self.apart:
            self.apart[scope.salt].admitted(scope, tokens, media, num_reused)
        self._hazards.tick()
        path = self._history.note_prompt(scope, self._prints.of(tokens, media))
        self._last_prompt, self._last_release = ((tokens, media, scope), path), None
        size = self._tokens_per_block
        most = (len(tokens) // TOKEN_BYTES - 1) // size  # one token is always left to compute
        self._candidates.note_hit(most, num_reused // size - min(self._history.lru_hit, most))

    def releasing(
        self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], last: Run
    ) -> None:
        if self.apart and scope.salt in self.apart:
            self.apart[scope.salt].releasing(scope, tokens, media, last)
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
        self._tag(last, segment)

    def _tag(self, run: Run, segment: Segment) -> None:
        while run.parent is not None:
            run.tag = segment = segment.at(run.end - 1)
            if run in self._offers:  # a window has left it behind
                self._offer_again(run)
            run = run.parent

    def offer(self, run: Run) -> None:
        self._enter(run, run.tag and run.tag.at(run.end - 1))

    def _enter(self, run: Run, segment: Segment | None) -> None:
        if segment is None or (run.start >= segment.end and segment.kind >= kinds.SHARED):
            # Never released, or a partial block that has nothing to do with the prefix above.
            kind, last_use, start = kinds.TAIL, self._hazards.now, 0
        else:
            kind, last_use, start = segment.kind, segment.last_use, segment.start
        self._offers[run] = start
        self._candidates.add(run, kind, last_use)

    def withdraw(self, run: Run) -> None:
        del self._offers[run]
        self._candidates.remove(run)

    def victim(self) -> Run:
        run = self._last_victim
        if run is not None and run in self._offers and run.end <= self._offers[run]:
            self._offer_again(run)  # it has been trimmed back into another segment
        self._last_victim = run = self._candidates.choose()
        return run

    def portion(self, run: Run) -> int:
        """A run may span a prefix that is worth keeping and a tail that is not."""
        return max(1, run.end - max(run.start, self._offers[run]))

    def _offer_again(self, run: Run) -> None:
        self.withdraw(run)
        self.offer(run)


class TenantAdaptive(Adaptive):
    """Ranks the runs under one tenant's floor, as a private pool of that size would.

    A flood would teach the shared policy that new prompts never return, and make its clock race.
    The tags are that policy's, so this one looks runs up.
    """

    def offer(self, run: Run) -> None:
        if segment := self._history.find(run.scope, self._prints.of(*prefix_of(run))):
            self._enter(run, segment)
        else:  # it is older than the quota, or than all that is remembered
            self._offers[run] = 0
            self._candidates.add(run, kinds.TAIL, 0)

    def _tag(self, run: Run, segment: Segment) -> None:
        pass
