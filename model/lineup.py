"""An order of the running sequences in which those that share private blocks stand together."""

from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest

Links = dict[int | None, int | None]  # None stands before the first and after the last


class Lineup:
    """A fork stands behind its parent. The order speeds up a search, and decides nothing."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self._next: Links = {None: None}
        self._previous: Links = {None: None}
        for number in numbers:
            self.insert(number, self._previous[None])

    def insert(self, number: int, behind: int | None = None) -> None:
        after = self._next[number] = self._next[behind]
        self._previous[number] = behind
        self._next[behind] = self._previous[after] = number

    def remove(self, number: int) -> None:
        before, after = self._previous.pop(number), self._next.pop(number)
        self._next[before], self._previous[after] = after, before

    def around(self, number: int | None) -> Iterator[int]:
        """Every sequence, from this one outwards."""
        if number is None or number not in self._next:
            yield from _walk(self._next, None)
            return
        yield number
        pairs = zip_longest(_walk(self._next, number), _walk(self._previous, number))
        yield from (other for other in chain.from_iterable(pairs) if other is not None)


def _walk(links: Links, number: int | None) -> Iterator[int]:
    while (number := links[number]) is not None:
        yield number
