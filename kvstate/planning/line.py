"""The line of waiting requests, and which cached blocks their hits would use.

None of this decides an answer. Like a policy's order, it is in no snapshot. An admission's event
says since when the request waited, which only `kvstate simulate` uses.
"""

from collections import deque
from collections.abc import Callable
from math import inf
from operator import attrgetter
from typing import NamedTuple

from kvstate.model.terms import TOKEN_BYTES
from kvstate.planning.hits import find_hit
from kvstate.planning.prompt import Prompt
from kvstate.planning.waiting import Branch, Hint, WaitingPrompts
from kvstate.state import LiveState
from kvstate.state.kinds import blocks_for
from kvstate.state.run import Run

PATIENCE = 1024  # a hint lapses once it is so many admissions overdue
_TICKET_BITS = 56
_FEW = 8
_order = attrgetter("order")


class Want(NamedTuple):
    """Who would be hurt by taking blocks from a run's end."""

    hint: Hint | None  # the soonest whose hit uses the last block
    first: int  # the depth from which that hit uses the run
    num_blocks: int  # how many can go before a sooner one is hurt


class WaitingLine:
    def __init__(self, state: LiveState, on_end: Callable[[Hint], None]) -> None:
        self.hints: dict[Hint, None] = {}  # oldest first
        # Handles are cancelled or collected at any moment, so their hints end a little later.
        self.cancelled: deque[Hint] = deque()
        self._state, self._on_end = state, on_end
        self._prompts = WaitingPrompts(state.size)
        self._num_announced = self._num_admitted = 0

    @property
    def num_waiting(self) -> int:
        return len(self.hints.copy().keys() - self.cancelled.copy())

    def add(self, handle: object, prompt: Prompt, rank: int) -> Hint:
        if self.cancelled:
            self.tidy()
        self._num_announced += 1
        hint = Hint(handle, self.cancelled.append)
        hint.prompt, hint.order = prompt, rank << _TICKET_BITS | self._num_announced
        hint.due, hint.withheld = self._num_admitted + len(self.hints) + PATIENCE, {}
        hint.since = self._state.last_event, rank
        self.hints[hint] = None
        self._prompts.add(hint)
        return hint

    def hint_for(self, prompt: Prompt) -> Hint | None:
        """The soonest that announced this prompt."""
        self.tidy()
        return min(self._prompts.equal_to(prompt), key=_order, default=None)

    def admitted(self, hint: Hint | None) -> None:
        self._num_admitted += 1
        if hint is not None:
            self.end(hint)
        if not self._num_admitted % PATIENCE:
            self.cancelled += [each for each in self.hints if each.due < self._num_admitted]
        if self.cancelled:
            self.tidy()

    def tidy(self) -> None:
        while self.cancelled:
            self.end(self.cancelled.popleft())

    def end(self, hint: Hint) -> None:
        if hint in self.hints:
            del self.hints[hint]
            self._prompts.remove(hint)
            while hint.withheld:
                run, give_up = hint.withheld.popitem()
                give_up(run)
            self._on_end(hint)

    def want(self, run: Run) -> Want | None:
        """None if no waiting request's hit uses any of the run."""
        if not (branches := self._prompts.along(run)):
            return None
        width, length = self._state.size * TOKEN_BYTES, len(run.blocks)
        if (reach := branches[-1][1]) < min(width, len(run.tokens)):
            return self._want_part(run, branches[-1][0])
        branches = [pair for pair in branches if pair[1] >= min(width, reach)]
        soonest, first, edge, seen = None, run.start, run.start, set()
        passing = next((b.hints for b, reach in branches if reach > (length - 1) * width), ())
        for hint in sorted(passing, key=_order):
            if (used := self.used(hint, run)).stop == run.end:
                soonest, first = hint, used.start
                break
            seen.add(hint)
            edge = max(edge, used.stop)
        for branch, reach in reversed(branches):
            bound = run.start + blocks_for(reach, width)
            for hint in branch.hints if edge < bound else ():
                if hint not in seen and (soonest is None or hint.order < soonest.order):
                    seen.add(hint)
                    if (edge := max(edge, self.used(hint, run).stop)) >= bound:
                        break
        if soonest is None and edge == run.start:
            return None
        return Want(soonest, first, max(1, run.end - edge))

    def turn_of(self, run: Run) -> float:
        """The order of the soonest request that wants the run's last block, or infinity."""
        want = self.want(run)
        return inf if want is None or want.hint is None else want.hint.order

    def _want_part(self, run: Run, branch: Branch) -> Want | None:
        """Only a part of its first block matches. Among many siblings, another serves as well."""
        assert run.parent is not None
        if self._state.layout.partial_reuse and len(run.parent.children) <= _FEW:
            for hint in sorted(branch.hints, key=_order)[:_FEW]:
                if self.used(hint, run):
                    rest = len(run.blocks) - 1
                    return Want(None if rest else hint, run.start, rest or 1)
        return None

    def used(self, hint: Hint, run: Run) -> range:
        """The depths of the run's blocks that the hint's hit would use now."""
        state, prompt = self._state, hint.prompt
        hit = find_hit(state, prompt, prompt.reusable)
        start = max(run.start, state.groups[run.group].kind.first_needed(hit.num_tokens))
        end = min(run.end, blocks_for(hit.num_tokens, state.size))
        return range(start, end) if start < end and run in hit.paths[run.group] else range(0)
