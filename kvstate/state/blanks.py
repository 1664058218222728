"""The blank blocks of one tier."""

from array import array

import numpy as np

from kvstate.model.terms import Blocks


class BlankCount:
    """Enough for a state that only follows events, since they name the blocks that they take."""

    __slots__ = ("count",)

    def __init__(self, first_id: int, size: int) -> None:
        self.count = size

    def peek(self, num_blocks: int) -> Blocks:
        raise TypeError("a state that only follows events cannot choose blocks")

    def take(self, num_blocks: int) -> None:
        self.count -= num_blocks

    def give(self, blocks: Blocks) -> None:
        self.count += len(blocks)


class BlankStack(BlankCount):
    """The blank ids, at the end of one array. Events take the ones that `peek` showed."""

    __slots__ = ("_ids",)

    def __init__(self, first_id: int, size: int) -> None:
        super().__init__(first_id, size)
        self._ids = array("i", np.arange(first_id, first_id + size, dtype=np.int32).tobytes())

    def peek(self, num_blocks: int) -> Blocks:
        top = len(self._ids) - self.count
        return self._ids[top : top + num_blocks]

    def give(self, blocks: Blocks) -> None:
        top = len(self._ids) - self.count
        self._ids[top - len(blocks) : top] = blocks
        self.count += len(blocks)
