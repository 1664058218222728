"""Batched block copies, within a device and between tiers.

One command can use a block twice: an offload frees a device block that an onboarding then fills,
or two offloads aim at one host block. So its copies are cut into waves. No copy in a wave touches
a block that another one writes, which makes each wave safe as one batched operation.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvstate.model.events import Copied, Event, Moved

ZEROS = -1  # as a source: the target is wiped


@dataclass(slots=True)
class Wave:
    group: int
    sources: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    read: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)

    def admits(self, sources: Sequence[int], targets: Sequence[int]) -> bool:
        written = self.written
        return (
            written.isdisjoint(sources)
            and written.isdisjoint(targets)
            and self.read.isdisjoint(targets)
        )

    def add(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.sources += sources
        self.targets += targets
        self.read.update(sources)
        self.written.update(targets)


def waves_of(events: Iterable[Event], wipes: Mapping[int, Sequence[int]]) -> list[Wave]:
    """The events' copies, in as few waves as keep their order. Each wave is of one group.

    `wipes` has, by the number of the event that allocates them, the blocks to fill with zeros.
    """
    waves: list[Wave] = []
    latest: dict[int, Wave] = {}
    sources: Sequence[int]
    targets: Sequence[int]
    for event in events:
        if type(event) is Copied:
            sources, targets = [event.source], [event.target]
        elif type(event) is Moved:
            sources, targets = event.blocks, event.targets
        elif event.number in wipes:
            targets = wipes[event.number]
            sources = [ZEROS] * len(targets)
        else:
            continue
        wave = latest.get(event.group)
        if wave is None or not wave.admits(sources, targets):
            wave = latest[event.group] = Wave(event.group)
            waves.append(wave)
        wave.add(sources, targets)
    return waves


def stretches(
    sources: NDArray[np.int64], targets: NDArray[np.int64], boundary: int, longest: int | None
) -> Iterator[tuple[int, int, int]]:
    """Source, target and length of each stretch that is consecutive on both sides.

    No stretch crosses `boundary`, the first id of the host tier, or has over `longest` blocks.
    """
    begins = np.ones(len(sources), np.bool_)
    begins[1:] = (sources[1:] != sources[:-1] + 1) | (targets[1:] != targets[:-1] + 1)
    if longest is not None:
        begins[::longest] = True
    starts = (begins | (sources == boundary) | (targets == boundary)).nonzero()[0]
    lengths = np.diff(starts, append=len(sources))
    return zip(sources[starts].tolist(), targets[starts].tolist(), lengths.tolist(), strict=True)
