"""Copies that do not stall the host: the stream that moves blocks, and uploads of indices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from kvstate.model.terms import InvalidArgument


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


def to_device(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Send an array without waiting for the device."""
    if is_capturing(device):
        raise InvalidArgument("a CUDA graph cannot capture indices on the CPU; use the batch's")
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # torch keeps it from reuse until its copy has ended
    return tensor.to(device, non_blocking=True)


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device is being recorded into a CUDA graph."""
    return (
        device.type == "cuda"
        and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        and torch.cuda.is_current_stream_capturing()
    )


def capturing_graph() -> object | None:
    """The graph that is being captured, where torch can tell."""
    try:
        return torch.cuda.CUDAGraph.get_currently_capturing_graph()
    except (AttributeError, RuntimeError):  # an older torch, or a capture that it did not begin
        return None
