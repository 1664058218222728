"""Batched block copies, within a device and between tiers.

One command can use a block twice: an offload frees a device block that an onboarding then fills,
or two offloads aim at one host block. So its copies are cut into waves. No copy in a wave touches
a block that another one writes, which makes each wave safe as one batched operation.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.model.events import Copied, Event, Moved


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


def waves_of(events: Iterable[Event]) -> list[Wave]:
    """The events' copies, in as few waves as keep their order. Each wave is of one group."""
    waves: list[Wave] = []
    latest: dict[int, Wave] = {}
    sources: Sequence[int]
    targets: Sequence[int]
    for event in events:
        if type(event) is Copied:
            sources, targets = [event.source], [event.target]
        elif type(event) is Moved:
            sources, targets = event.blocks, event.targets
        else:
            continue
        wave = latest.get(event.group)
        if wave is None or not wave.admits(sources, targets):
            wave = latest[event.group] = Wave(event.group)
            waves.append(wave)
        wave.add(sources, targets)
    return waves


def stretches(
    sources: NDArray[np.int64], targets: NDArray[np.int64], boundary: int
) -> Iterator[tuple[int, int, int]]:
    """Source, target and length of each stretch that is consecutive on both sides.

    No stretch crosses `boundary`, the first id of the host tier.
    """
    begins = np.ones(len(sources), np.bool_)
    begins[1:] = (sources[1:] != sources[:-1] + 1) | (targets[1:] != targets[:-1] + 1)
    starts = (begins | (sources == boundary) | (targets == boundary)).nonzero()[0]
    lengths = np.diff(starts, append=len(sources))
    return zip(sources[starts].tolist(), targets[starts].tolist(), lengths.tolist(), strict=True)


class CopyStream:
    """Runs copies on a side stream under CUDA, and at once on other devices."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._done: torch.cuda.Event | None = None  # of copies that nothing waits for yet

    @property
    def is_asynchronous(self) -> bool:
        return self._stream is not None

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Copies in here start after the work that the current stream has been given so far."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield
        self._done = self._stream.record_event()

    def wait(self) -> None:
        """Make the current stream's later work start after the copies. The host goes on."""
        if self._done is not None:
            torch.cuda.current_stream(self._device).wait_event(self._done)
            self._done = None

    def finish(self) -> None:
        """Block until the copies have ended, so that the host may read its tier."""
        if self._stream is not None:
            self._stream.synchronize()
