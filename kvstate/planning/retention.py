"""Which of a request's blocks should stay cached longest."""

from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from kvstate.config import Count, Settings
from kvstate.errors import ConfigError
from kvstate.model.terms import MAX_PRIORITY, RetentionStep
from kvstate.state.kinds import GroupKind, Steps, blocks_for

Priority = Annotated[Count, Field(ge=0, le=MAX_PRIORITY)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class PriorityRange(Settings):
    """A priority for some prompt tokens. A block takes the range that holds its first token."""

    start: Count = Field(default=0, ge=0)
    """The index of the first token."""
    end: Count | None = None
    """The index after the last token. `None` means the end of the prompt."""
    priority: Priority
    """The lowest is evicted first. Blocks that are given none have 35."""
    duration: Seconds | None = None
    """How many seconds it lasts after each release, before it is 35 again. `None` is for ever."""

    def __init__(self, *in_order: float | None, **fields: Any) -> None:
        names = list(type(self).model_fields)
        if len(in_order) > len(names) or not fields.keys().isdisjoint(names[: len(in_order)]):
            raise ConfigError(f"bad PriorityRange: it takes {', '.join(names)}, each once")
        super().__init__(**dict(zip(names, in_order)), **fields)

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise ValueError(f"end ({self.end}) must be above start ({self.start})")
        return self


class Retention(Settings):
    """The priorities that a request asks for its blocks, from 0 to 100."""

    ranges: tuple[PriorityRange, ...] = ()
    """The `PriorityRange`s of the prompt, which must not overlap."""
    decode_priority: Priority | None = None
    """The priority of the blocks that begin after the prompt."""
    decode_duration: Seconds | None = None
    """How many seconds that priority lasts after each release."""

    @field_validator("ranges")
    @classmethod
    def _in_order(cls, ranges: tuple[PriorityRange, ...]) -> tuple[PriorityRange, ...]:
        ordered = tuple(sorted(ranges, key=lambda span: span.start))
        for before, after in pairwise(ordered):
            if before.end is None or before.end > after.start:
                raise ValueError(f"two ranges overlap at token {after.start}")
        return ordered


def steps_of(retention: Retention, prompt_length: int, tokens_per_block: int) -> Steps:
    """The retention by block index, as steps in ascending order from 0."""

    def first_block_from(token: int) -> int:
        return blocks_for(min(token, prompt_length), tokens_per_block)

    steps: dict[int, tuple[int | None, float | None]] = {0: (None, None)}
    for span in retention.ranges:
        steps[first_block_from(span.start)] = (span.priority, span.duration)
        steps[first_block_from(span.end or prompt_length)] = (None, None)
    steps[first_block_from(prompt_length)] = (retention.decode_priority, retention.decode_duration)
    return tuple(RetentionStep(start, *asked) for start, asked in steps.items())


def spans(
    kind: GroupKind, asked: Steps, start: int, end: int
) -> list[tuple[int, int, int | None, float | None]]:
    """A group's blocks `[start, end)`, cut where their priority and duration change."""
    if not asked:
        return [(start, end, None, None)]
    steps = kind.priorities(asked)
    ends = [*(step.start for step in steps[1:]), end]
    return [
        (max(step.start, start), min(high, end), step.priority, step.duration)
        for step, high in zip(steps, ends, strict=True)
        if max(step.start, start) < min(high, end)
    ]
