"""How far a set of objects takes a prompt."""

from collections.abc import Collection, Iterable

from kvstate.model import Layout
from kvstate.state.kinds import blocks_for, kind_of
from kvstate.stores.keys import Part, tail_step


class Reach:
    """For a prompt of `length` tokens, the first `start` of which are in memory."""

    def __init__(self, layout: Layout, start: int, length: int) -> None:
        self.start, self._last, self._layout = start, length - 1, layout
        self._size = size = layout.tokens_per_block
        # The last token is always computed, but an object that has it serves those before it.
        can_rewind = layout.partial_reuse and layout.recurrent is None
        takes_last = can_rewind and start < self._last and self._last % size > 0
        self._limit = limit = self._last + takes_last
        self._kinds = [kind_of(group, size) for group in layout.groups]
        self._first = start // size
        self.whole_ends = range(self._first * size + size, limit + 1, size)

    def hit_at(self, end: int) -> int:
        return min(end, self._last)

    def parts_at(self, ends: Iterable[int]) -> list[Part]:
        return [Part(group, end) for end in ends for group in range(len(self._kinds))]

    def bars_the_way(self, missing: Part) -> bool:
        """Whether no later end can do without it."""
        return not self._kinds[missing.group].evicts_interior

    def tails_after(self, whole: int) -> list[int]:
        """The ends within the block that begins at token `whole`."""
        step = tail_step(self._size)
        ends = range(whole + step, min(whole + self._size, self._limit + 1), step)
        return [end for end in ends if end > self.start and self._layout.partial_reuse]

    def needs(self, end: int) -> list[Part]:
        """The objects that a hit of `end` tokens needs, from head to tail."""
        size, count = self._size, blocks_for(end, self._size)
        parts = [
            Part(group, min(index * size + size, end))
            for group, kind in enumerate(self._kinds)
            for index in range(max(self._first, kind.first_needed(self.hit_at(end))), count)
        ]
        return sorted(parts, key=lambda part: part.end) if end > self.start else []

    def longest(self, parts: Collection[Part], *, stateless: bool = False) -> int:
        """The longest hit that every group can serve from these parts; at least `start`.

        With `stateless`, a recurrent group is not asked.
        """
        if not parts:
            return self.start
        size, ends = self._size, sorted({part.end for part in parts}, reverse=True)
        flags = [
            bytes(Part(group, end) in parts for end in self.whole_ends)
            for group in range(len(self._kinds))
        ]

        def serves(group: int, end: int) -> bool:
            first = max(0, self._kinds[group].first_needed(self.hit_at(end)) - self._first)
            before = (end - 1) // size - self._first
            return Part(group, end) in parts and flags[group].find(0, first, before) < 0

        groups = range(len(self._kinds))[: self._layout.recurrent if stateless else None]
        return next((end for end in ends if all(serves(g, end) for g in groups)), self.start)
