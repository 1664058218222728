"""The kinds of group, as the model knows them. The live state has its own account."""

from typing import TypeAlias

from .terms import Layout


class FullAttention:
    """Every token sees all before it."""

    needs_ancestors = True
    is_recurrent = False

    def first_needed(self, num_committed: int) -> int:
        return 0


class SlidingWindow:
    """A token sees only the last few, so a position can outlive its block."""

    needs_ancestors = False
    is_recurrent = False

    def __init__(self, layout: Layout, group: int) -> None:
        self._group, self._size = layout.groups[group], layout.tokens_per_block

    def first_needed(self, num_committed: int) -> int:
        return self._group.first_needed_block(num_committed, self._size)


class Recurrent:
    """A block is the state after all tokens up to its position's last, so a hit needs only one.

    A table has the sequence's live state, and after it one for each draft token.
    """

    needs_ancestors = False
    is_recurrent = True

    def __init__(self, layout: Layout) -> None:
        self._size = layout.tokens_per_block

    def first_needed(self, num_committed: int) -> int:
        return max(0, num_committed - 1) // self._size


Kind: TypeAlias = FullAttention | SlidingWindow | Recurrent


def kind_of(layout: Layout, group: int) -> Kind:
    if layout.groups[group].state:
        return Recurrent(layout)
    return FullAttention() if layout.groups[group].window is None else SlidingWindow(layout, group)
