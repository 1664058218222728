"""What the fake engine knows from its own calls, without asking the manager or reading events."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from kvstate import Budget, Hold, Media, Pin, ReuseScope, SequenceHandle
from specs.driver.labels import labels_of

Handle: TypeAlias = SequenceHandle | Hold | Pin
Prompt: TypeAlias = tuple[tuple[int, ...], ReuseScope, tuple[Media, ...]]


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
    shift: int  # the cache's `kv_lookahead`
    scope: ReuseScope
    media: tuple[Media, ...] = ()
    prompt: tuple[int, ...] = ()
    max_reuse: int | None = None
    stops: tuple[int, ...] = ()  # its checkpoints
    tokens: list[int] = field(default_factory=list)  # the named ones
    labels: list[int] = field(default_factory=list)  # as many as can be committed
    states: list[int] = field(default_factory=list)  # what its live state and its drafts' hold
    num_unnamed: int = 0
    num_reused: int = 0
    num_loaded: int = 0
    num_scheduled: int = 0
    num_written: int = 0  # by the engine, or reused
    num_committed: int = 0
    num_kept_blocks: int = 0  # the length of its table when it last kept rejected drafts' blocks
    has_gaps: bool = False  # a commit left out blocks behind its windows
    late: bool = False  # its KV is written only just before a commit
    awaited: dict["Shadow", int] = field(default_factory=dict)  # by writer: the blocks it reused
    stalled_at: int = 0  # the committed blocks when another's unwritten block was in their way
    may_store: bool = False
    is_warm_up: bool = False
    promise: Promise | None = None
    fixed_tables: list[list[int]] | None = None  # of a hold; with stable tables, the latest
    deadline: float | None = None  # of a pin
    family: int = -1  # the id of the sequence that it descends from by forks, or its own

    def __post_init__(self) -> None:
        if self.family < 0:
            self.family = self.handle.id

    def __repr__(self) -> str:
        return repr(self.handle)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_unnamed

    @property
    def num_drafts(self) -> int:
        """The last tokens, which have states of their own."""
        return len(self.states[1:])

    @property
    def is_scheduled(self) -> bool:
        return self.num_scheduled > self.num_committed

    @property
    def shortest(self) -> int:
        """The least length that it may be truncated to."""
        settled = max(self.num_committed, self.num_scheduled, self.num_loaded) + self.shift
        if self.states:
            settled = max(settled, self.length - self.num_drafts)
        return min(self.length, max(1, settled, self.promise.prompt_length if self.promise else 0))

    def extent(self, added: int = 0) -> tuple[int, int]:
        """For `Promise.covers`. Tokens that cannot be committed yet count as committed."""
        return self.num_committed + self.shift * bool(self.num_committed), self.length + added

    def add(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.labels = labels_of(self.scope, self.tokens, self.media, self.shift)

    def cut_to(self, length: int) -> None:
        del self.states[max(0, len(self.states) - self.length + length) :]
        del self.tokens[length:], self.labels[max(0, length - self.shift) :]
        self.num_unnamed = length - len(self.tokens)
        self.num_written = min(self.num_written, len(self.labels))

    def twin(self, handle: Handle) -> "Shadow":
        lists = {"tokens": self.tokens[:], "labels": self.labels[:], "awaited": {**self.awaited}}
        lists["states"] = self.states[:]
        return replace(self, handle=handle, num_kept_blocks=0, fixed_tables=None, **lists)  # type: ignore[arg-type]
