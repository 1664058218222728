"""Batched block copies, within a device and between tiers.

One command can use a block twice: an offload frees a device block that an onboarding then fills,
or two offloads aim at one host block. So its copies are cut into waves. No copy in a wave touches
a block that another one writes, which makes each wave safe as one batched operation.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.gpu.arguments import is_capturing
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


class CopyStream:
    """Runs copies on a side stream under CUDA, and at once on other devices.

    A stream that has waited for the copies uses the pool, so later copies wait for it in turn.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._done: torch.cuda.Event | None = None  # the end of the latest copies
        self._waited_for: dict[torch.cuda.Stream, torch.cuda.Event | None] = {}

    @property
    def is_asynchronous(self) -> bool:
        return self._stream is not None

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Copies in here start after the work given so far to the streams that use the pool."""
        if self._stream is None:
            yield
            return
        for stream in {torch.cuda.current_stream(self._device), *self._waited_for}:
            self._stream.wait_stream(stream)
        with torch.cuda.stream(self._stream):
            yield
        self._done = self._stream.record_event()

    def wait(self) -> None:
        """Make the current stream's later work start after the copies. The host goes on."""
        # A graph may not wait for an event from outside it; the stream that replays it must.
        if self._stream is None or is_capturing(self._device):
            return
        stream, done = torch.cuda.current_stream(self._device), self._done
        if done is not None and self._waited_for.get(stream) is not done:
            stream.wait_event(done)
        self._waited_for[stream] = done

    def finish(self) -> None:
        """Block until the copies and the pool's users have ended, so that the host may read."""
        if self._stream is not None:
            for stream in (self._stream, *self._waited_for):
                stream.synchronize()
