"""What the fake engine knows from its own calls, without asking the manager or reading events."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from kvstate import Budget, Hold, Media, Pin, ReuseScope, SequenceHandle
from specs.driver.labels import labels_after, root_label

Handle: TypeAlias = SequenceHandle | Hold | Pin


@dataclass(slots=True, eq=False)
class Promise:
    """The terms on which a reserved request and its beams must get their blocks."""

    budget: Budget
    prompt_length: int
    chunk_tokens: int | None
    void: bool = False  # it forked within its prompt

    def covers(self, beams: Sequence[tuple[int, int]], windowed: bool) -> bool:
        """Whether beams with these committed and total lengths are within the budget."""
        budget, prompt = self.budget, self.prompt_length
        longest = max(length for _, length in beams)
        if self.void or len(beams) > budget.beam_width:
            return False
        if not windowed:
            return longest <= prompt + budget.max_new_tokens + budget.lookahead
        # Windows move only on commit, so each chunk or step is committed before the next.
        steps = {committed for committed, _ in beams}
        if longest <= prompt + budget.lookahead and min(steps) <= prompt:
            in_flight = min(longest, prompt) - min(steps)
            on_time = self.chunk_tokens is None or in_flight <= self.chunk_tokens
            return on_time and max(steps) <= prompt
        step = steps.pop()
        decoding = not steps and prompt <= step < prompt + budget.max_new_tokens
        return decoding and longest <= step + 1 + budget.lookahead


@dataclass(slots=True, eq=False)
class Shadow:
    """A sequence, hold or pin."""

    handle: Handle
    scope: ReuseScope
    media: tuple[Media, ...] = ()
    prompt: tuple[int, ...] = ()
    tokens: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    num_committed: int = 0
    may_store: bool = False
    promise: Promise | None = None
    fixed_tables: list[list[int]] | None = None  # of a hold
    deadline: float | None = None  # of a pin
    family: int = -1  # the id of the sequence that it descends from by forks, or its own

    def __post_init__(self) -> None:
        if self.family < 0:
            self.family = self.handle.id

    def __repr__(self) -> str:
        return repr(self.handle)

    @property
    def shortest(self) -> int:
        """The least length that it may be truncated to."""
        reserved = min(self.promise.prompt_length, len(self.tokens)) if self.promise else 0
        return max(1, self.num_committed, reserved)

    def add(self, tokens: Sequence[int]) -> None:
        before = self.labels[-1] if self.labels else root_label(self.scope)
        self.labels += labels_after(before, len(self.tokens), tokens, self.media)
        self.tokens += tokens

    def twin(self, handle: Handle) -> "Shadow":
        return replace(self, handle=handle, tokens=self.tokens[:], labels=self.labels[:])
