"""The kinds of attention group, as the model knows them. The live state has its own account."""

from typing import TypeAlias

from .terms import Layout


class FullAttention:
    """Every token sees all before it."""

    needs_ancestors = True

    def first_needed(self, num_committed: int) -> int:
        return 0


class SlidingWindow:
    """A token sees only the last few, so a position can outlive its block."""

    needs_ancestors = False

    def __init__(self, layout: Layout, group: int) -> None:
        self._group, self._size = layout.groups[group], layout.tokens_per_block

    def first_needed(self, num_committed: int) -> int:
        return self._group.first_needed_block(num_committed, self._size)


Kind: TypeAlias = FullAttention | SlidingWindow


def kind_of(layout: Layout, group: int) -> Kind:
    return FullAttention() if layout.groups[group].window is None else SlidingWindow(layout, group)
