"""Batched block copies, within a device and between tiers.

One command can use a block twice: an offload frees a device block that an onboarding then fills,
or two offloads aim at one host block. So its copies are cut into waves. No copy in a wave touches
a block that another one writes, which makes each wave safe as one batched operation.
Groups are independent until a chunk changes hands, which its new owner's copies must wait for.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from kvstate.model.events import Checkpointed, Copied, Event, Granted, Moved, Relocated
from kvstate.model.terms import Blocks, block_list


class Wave:
    """Copies within one group or, if it has no sources, blocks to wipe."""

    __slots__ = ("_num_noted", "_read", "_written", "group", "sources", "targets")

    def __init__(self, group: int) -> None:
        self.group = group
        self.sources, self.targets = block_list(), block_list()
        self._read: set[int] = set()
        self._written: set[int] = set()
        self._num_noted = 0  # copies enter the sets only when another asks to join them

    def admits(self, sources: Blocks, targets: Blocks) -> bool:
        if not self.sources:
            return False
        read, written = self._read, self._written
        read.update(self.sources[self._num_noted :])
        written.update(self.targets[self._num_noted :])
        self._num_noted = len(self.targets)
        return (
            written.isdisjoint(sources) and written.isdisjoint(targets) and read.isdisjoint(targets)
        )


def waves_of(events: Iterable[Event], wipes: Mapping[int, Blocks]) -> list[Wave]:
    """The events' copies, in as few waves as keep their order.

    `wipes` has, by the number of the event that allocates them, the blocks to fill with zeros.
    """
    waves: list[Wave] = []
    latest: dict[int, Wave] = {}
    for event in events:
        if type(event) is Copied or (type(event) is Checkpointed and event.source != event.target):
            sources, targets = block_list([event.source]), block_list([event.target])
        elif type(event) is Moved or type(event) is Relocated:
            sources, targets = event.blocks, event.targets
        elif wipes and event.number in wipes:
            sources, targets = None, wipes[event.number]
        else:
            if type(event) is Granted:
                latest.pop(event.group, None)
            continue
        wave = latest.get(event.group)
        if wave is None or not (wave.admits(sources, targets) if sources else not wave.sources):
            wave = latest[event.group] = Wave(event.group)
            waves.append(wave)
        if sources:
            wave.sources += sources
        wave.targets += targets
    return waves


def stretches(
    sources: NDArray[np.int64], targets: NDArray[np.int64], boundary: int, longest: int | None
) -> NDArray[np.int64]:
    """A row of source, target and length for each stretch that is consecutive on both sides.

    No stretch crosses `boundary`, the first id of the host tier, or has over `longest` blocks.
    """
    begins = np.ones(len(sources) + 1, np.bool_)
    begins[1:-1] = (sources[1:] != sources[:-1] + 1) | (targets[1:] != targets[:-1] + 1)
    begins[:-1] |= (sources == boundary) | (targets == boundary)
    if longest is not None:
        begins[::longest] = True
    edges = begins.nonzero()[0]
    starts = edges[:-1]
    return np.array((sources.take(starts), targets.take(starts), edges[1:] - starts)).T
