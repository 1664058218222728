"""The kinds of group: all that the live side knows about how they differ.

The reference model has its own account in `model/kinds.py`, so that each checks the other.
"""

from abc import ABC, abstractmethod
from typing import TypeAlias

from kvstate.model.terms import DEFAULT_PRIORITY, MAX_COUNT, GroupLayout, RetentionStep

Steps: TypeAlias = tuple[RetentionStep, ...]


def blocks_for(num_tokens: int, size: int) -> int:
    return -(-num_tokens // size)


class GroupKind(ABC):
    # Whether sequences let go of their first blocks, which can then leave before their descendants.
    evicts_interior: bool

    def __init__(self, tokens_per_block: int) -> None:
        self.size = tokens_per_block

    def tail(self, first: int, length: int) -> tuple[int, int]:
        """The index of the block that takes the next token, and the tokens that it has already."""
        return divmod(length, self.size)

    @abstractmethod
    def first_needed(self, num_committed: int) -> int:
        """The index of the first block that a sequence, or a hit, of this length needs."""

    @abstractmethod
    def most_in_view(self, chunk: int) -> int:
        """No fewer blocks than a prompt holds at once if it is committed in chunks of this size."""

    @abstractmethod
    def priorities(self, asked: Steps) -> Steps:
        """The retention that this group's blocks get when a request asks for these steps."""


class FullAttention(GroupKind):
    evicts_interior = False

    def first_needed(self, num_committed: int) -> int:
        return 0

    def most_in_view(self, chunk: int) -> int:
        return MAX_COUNT

    def priorities(self, asked: Steps) -> Steps:
        return asked


class SlidingWindow(GroupKind):
    evicts_interior = True

    def __init__(self, tokens_per_block: int, window: int) -> None:
        super().__init__(tokens_per_block)
        self._num_behind = blocks_for(window - 1, tokens_per_block)  # seen from a block's start

    def first_needed(self, num_committed: int) -> int:
        return max(0, num_committed // self.size - self._num_behind)

    def most_in_view(self, chunk: int) -> int:
        return self._num_behind + blocks_for(self.size - 1 + chunk, self.size)

    def priorities(self, asked: Steps) -> Steps:
        """No block ranks below the next few, whose hits need it."""
        reach = self._num_behind - 1
        # The last step is for decoded blocks, which may never exist, so it lifts only if it asks.
        lifting = asked if asked[-1].priority is not None else asked[:-1]
        result = []
        for index in sorted({max(0, step.start - back) for step in asked for back in (0, reach)}):
            own = [step for step in asked if step.start <= index][-1]
            ahead = [step for step in lifting if index < step.start <= index + reach]
            best = max([own, *ahead], key=_rank)
            result.append(RetentionStep(index, best.priority, best.duration))
        return tuple(result)


class Recurrent(GroupKind):
    """A block is the state after all tokens up to its position's last, so a hit needs only one."""

    evicts_interior = True

    def tail(self, first: int, length: int) -> tuple[int, int]:
        return first, 0

    def first_needed(self, num_committed: int) -> int:
        return max(0, num_committed - 1) // self.size

    def most_in_view(self, chunk: int) -> int:
        return 1

    def priorities(self, asked: Steps) -> Steps:
        return asked


def kind_of(group: GroupLayout, tokens_per_block: int) -> GroupKind:
    if group.state:
        return Recurrent(tokens_per_block)
    if group.window is None:
        return FullAttention(tokens_per_block)
    return SlidingWindow(tokens_per_block, group.window)


def _rank(step: RetentionStep) -> int:
    return DEFAULT_PRIORITY if step.priority is None else step.priority
