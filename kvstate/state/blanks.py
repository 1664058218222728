"""Which ids of a range are free to hand out: blank blocks, or chunks without an owner."""

from array import array

import numpy as np
from numpy.typing import NDArray

from kvstate.model.terms import Blocks


class BlankCount:
    """Enough for a state that only follows events, since they name the ids that they take."""

    __slots__ = ("count",)

    def __init__(self, ids: range, *, full: bool = True) -> None:
        self.count = len(ids) if full else 0

    def peek(self, num_blocks: int) -> Blocks:
        raise TypeError("a state that only follows events cannot choose blocks")

    def all(self) -> NDArray[np.int32]:
        return np.frombuffer(self.peek(self.count), np.int32)

    def take(self, blocks: Blocks) -> None:
        self.count -= len(blocks)

    def give(self, blocks: Blocks) -> None:
        self.count += len(blocks)


class BlankStack(BlankCount):
    """The blank ids, at the end of one array. Taking those that `peek` showed is fastest."""

    __slots__ = ("_ids", "_size")

    def __init__(self, ids: range, *, full: bool = True) -> None:
        super().__init__(ids, full=full)
        self._size = len(ids)
        self._ids = array("i", np.arange(ids.start, ids.stop, dtype=np.int32).tobytes())

    def peek(self, num_blocks: int) -> Blocks:
        top = self._size - self.count
        return self._ids[top : top + num_blocks]

    def take(self, blocks: Blocks) -> None:
        top, count = self._size - self.count, len(blocks)
        if self._ids[top : top + count] != blocks:
            blank = np.frombuffer(self._ids, np.int32)[top:]
            blank[count:] = blank[~np.isin(blank, blocks)]
        self.count -= count

    def give(self, blocks: Blocks) -> None:
        top = self._size - self.count
        self.count += len(blocks)
        self._ids[self._size - self.count : top] = blocks
