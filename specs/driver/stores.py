"""Where the fake engine keeps its labels."""

from collections.abc import Sequence
from typing import Protocol

from kvstate.model import Copied, Event, Layout, Moved
from kvstate.model.events import blocks_freed

GARBAGE = -1


class Store(Protocol):
    def write(self, group: int, slots: Sequence[int], labels: Sequence[int]) -> None: ...

    def read(self, group: int, blocks: Sequence[int]) -> list[int]:
        """Every slot of these blocks, in order."""


class ListStore:
    """Both tiers in plain lists. A block that turns blank is wiped, so stale luck cannot pass."""

    def __init__(self, layout: Layout) -> None:
        self.size = size = layout.tokens_per_block
        self.slots = [[GARBAGE] * (g.num_blocks + g.host_blocks) * size for g in layout.groups]
        if layout.shared_blocks:  # one memory, in which each group's labels are offset by its index
            self.slots = self.slots[:1] * len(self.slots)

    def apply(self, event: Event) -> None:
        size, slots = self.size, self.slots[event.group]
        if isinstance(event, Copied):
            source, target, count = event.source * size, event.target * size, event.num_tokens
            slots[target : target + count] = slots[source : source + count]
        elif isinstance(event, Moved):
            for old, new in zip(event.blocks, event.targets, strict=True):
                slots[new * size : (new + 1) * size] = slots[old * size : (old + 1) * size]
        for block in blocks_freed(event):
            slots[block * size : (block + 1) * size] = [GARBAGE] * size

    def write(self, group: int, slots: Sequence[int], labels: Sequence[int]) -> None:
        for slot, label in zip(slots, labels, strict=True):
            self.slots[group][slot] = label + group

    def read(self, group: int, blocks: Sequence[int]) -> list[int]:
        size, slots = self.size, self.slots[group]
        return [found - group for b in blocks for found in slots[b * size : (b + 1) * size]]
