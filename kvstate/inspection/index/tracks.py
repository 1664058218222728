"""A value for each token of a strand, kept as the few places where it changes."""

from bisect import bisect_right
from collections.abc import Callable
from typing import TypeAlias

from msgspec import Struct

Mark: TypeAlias = tuple[int, int]
UNMARKED: Mark = (0, 0)


class Track(Struct, array_like=True, gc=False):
    """`marks[i]` holds from token `starts[i]` up to the next start. The first start is 0."""

    starts: list[int]
    marks: list[Mark]

    @classmethod
    def blank(cls) -> "Track":
        return cls([0], [UNMARKED])

    def at(self, position: int) -> Mark:
        return self.marks[bisect_right(self.starts, position) - 1]

    def last_within(self, start: int, end: int, test: Callable[[Mark], object]) -> tuple[int, Mark]:
        """The last mark among tokens `[start, end)` that passes the test, and where it ends."""
        for index in range(bisect_right(self.starts, end - 1) - 1, -1, -1):
            if self.starts[index] < end > start and test(self.marks[index]):
                return end, self.marks[index]
            end = self.starts[index]
        return start, UNMARKED

    def paint(self, start: int, end: int, change: Callable[[Mark], Mark]) -> None:
        first, last = self._cut(start), self._cut(end)
        self.marks[first:last] = map(change, self.marks[first:last])
        for index in range(last, max(first, 1) - 1, -1):
            if self.marks[index] == self.marks[index - 1]:
                del self.starts[index], self.marks[index]

    def add_part(self, other: "Track | None", start: int, end: int) -> None:
        """Go on with `other`'s marks for tokens `[start, end)`, and with none after them."""
        if other is not None:
            first, last = bisect_right(other.starts, start), bisect_right(other.starts, end - 1)
            self.starts += [start, *other.starts[first:last], end]
            self.marks += [*other.marks[first - 1 : last], UNMARKED]

    def _cut(self, position: int) -> int:
        index = bisect_right(self.starts, position) - 1
        if self.starts[index] < position:
            index += 1
            self.starts.insert(index, position)
            self.marks.insert(index, self.marks[index - 1])
        return index
