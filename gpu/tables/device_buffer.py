"""A device buffer that never moves, and is kept equal to a host one by sending what changed."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.gpu.copies import to_device
from kvstate.gpu.memory import allocate


class MirroredArray(NamedTuple):
    """One array of the buffer."""

    host: NDArray[Any]
    device: torch.Tensor
    offset: int  # in 32-bit words

    def words(self, count: int) -> NDArray[np.int64]:
        """Where the first `count` entries of each row lie in the buffer."""
        per_entry, row_length = self.host.itemsize // 4, self.host.shape[-1]
        rows = np.arange(0, self.host.size, row_length) * per_entry + self.offset
        return (rows[:, None] + np.arange(count * per_entry)).ravel()


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype  # int32 or int64


class DeviceBuffer:
    def __init__(self, specs: list[ArraySpec], device: torch.device) -> None:
        """List the int64 arrays first, so that they are aligned."""
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in specs]
        (on_host,) = allocate([sum(sizes)], torch.device("cpu"))
        (on_device,) = allocate([sum(sizes)], device)
        self.host: NDArray[np.int32] = on_host.view(torch.int32).numpy()
        self._device = on_device.view(torch.int32)
        self._in_memory = self._device.numpy() if on_device.is_cpu else None
        self.fields: list[MirroredArray] = []
        start = 0
        for size, (shape, dtype) in zip(sizes, specs, strict=True):
            host, twin = (
                whole[start : start + size].view(dtype).view(shape)
                for whole in (on_host, on_device)
            )
            self.fields.append(MirroredArray(host.numpy(), twin, start // 4))
            start += size

    def send_all(self) -> None:
        self._device.copy_(torch.from_numpy(self.host))

    def send(self, words: NDArray[np.int64]) -> None:
        """Bring these words up to date: one copy to the device, and one scatter there."""
        if self._in_memory is not None:  # numpy is done before torch would have begun
            self._in_memory[words] = self.host.take(words)
        else:
            self._device.scatter_(0, *upload(words, self.host.take(words), self._device.device))


def upload(
    words: NDArray[np.int64], values: NDArray[np.int32], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both arrays on the device, sent as one packet."""
    packet = to_device(np.concatenate((words.view(np.int32), values)), device)
    return packet[: 2 * len(words)].view(torch.int64), packet[2 * len(words) :]
