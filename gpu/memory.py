"""How much memory a device has free, and allocations that say why they failed."""

import mmap
import os
import sys
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch

from kvstate.gpu.arguments import check_device
from kvstate.model.terms import ConfigError, InvalidArgument

_PAGE_BYTES = 4096
_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def free_memory(device: torch.device | str = "cpu") -> int:
    """The bytes that a new pool could take now. On the CPU, a container's limit counts."""
    device = check_device(device)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what torch keeps after this is in pieces, of no use to a pool
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "cpu" and (free := _free_on_host()) is not None:
        return free
    raise InvalidArgument(f"the free memory of {device} is not known here; size the pool in bytes")


def allocate(sizes: list[int], device: torch.device, *, pinned: bool = False) -> list[torch.Tensor]:
    """One allocation, cut into stretches of so many bytes.

    They are zeroed: kernels multiply what they mask by zero, which would not hide a NaN.
    """
    num_bytes = sum(sizes)
    refusal = f"the pool needs {num_bytes:,} bytes on {device}"
    taken = _pinned_bytes(num_bytes) if pinned else num_bytes
    if taken > num_bytes:
        refusal += f" ({taken:,} once torch has rounded up the pinned memory)"
    if device.type == "cpu":
        _require_on_host(taken, refusal)
    try:
        if device.type == "cpu" and not pinned:
            whole = _in_huge_pages(num_bytes)
        else:
            whole = torch.zeros(num_bytes, dtype=torch.uint8, device=device, pin_memory=pinned)
    except (RuntimeError, TypeError, ValueError, MemoryError) as error:
        raise ConfigError(f"{refusal} and did not get them; use fewer blocks") from error
    return [whole[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


class ElasticMemory:
    """Zeroed bytes at fixed addresses, of which the first `size` and the last `tail` are used.

    On a CPU under Linux the others take no memory. Elsewhere all are allocated from the start.
    """

    def __init__(self, size: int, most: int, tail: int, device: torch.device) -> None:
        self._most, self._tail = most, tail
        self._mapping = None
        if device.type != "cpu" or sys.platform != "linux":
            self._size = most
            (self.bytes,) = allocate([most + tail], device)
            return
        _require_on_host(size + tail, f"the pool needs {size + tail:,} bytes on {device}")
        try:  # a shared mapping, which is the default, would keep the pages that it is told to drop
            self._mapping = mmap.mmap(-1, most + tail, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise ConfigError(
                f"the pool could not reserve addresses for {most + tail:,} bytes; "
                "lower max_memory_bytes"
            ) from error
        with suppress(OSError):  # a kernel without huge pages
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)
        self._size = 0
        self.grow(size)

    @property
    def num_bytes(self) -> int:
        return self._size + self._tail

    def require_room(self, size: int) -> None:
        if (more := size - self._size) > 0:
            _require_on_host(more, f"the pool needs {more:,} more bytes on cpu")

    def grow(self, size: int) -> None:
        """The pages are touched now, so that they count as taken and no step waits for them."""
        if size > self._size:
            self.bytes[self._size : size].zero_()
            self._size = size

    def shrink(self, size: int) -> None:
        """Give back the whole pages between `size` and the tail."""
        if self._mapping is not None:
            start, end = size + -size % mmap.PAGESIZE, self._most - self._most % mmap.PAGESIZE
            if start < end:
                self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
            self._size = size


def _require_on_host(num_bytes: int, refusal: str) -> None:
    """The host would promise the memory, and then kill the process for using it."""
    if (free := _free_on_host()) is not None and num_bytes > free:
        raise ConfigError(f"{refusal}, where {free:,} are free; use fewer blocks")


def _in_huge_pages(num_bytes: int) -> torch.Tensor:
    """numpy asks Linux for them and torch does not. Scattered blocks are read faster from them."""
    memory = np.empty(num_bytes + _PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % _PAGE_BYTES
    return torch.from_numpy(memory[start : start + num_bytes]).zero_()


def _pinned_bytes(num_bytes: int) -> int:
    """Torch pins a power of two, unless its allocator's settings put a limit on that."""
    if any("pinned_max_" in os.environ.get(name, "") for name in _ALLOCATOR_SETTINGS):
        return num_bytes
    return 1 << (num_bytes - 1).bit_length()


def _free_on_host() -> int | None:
    bounds = []
    with suppress(OSError, ValueError, KeyError):
        bounds.append(_figures(_MEMINFO)["MemAvailable:"] * 1024)
    with suppress(OSError, ValueError, KeyError):  # also where the limit reads "max"
        limit = int((_CGROUP / "memory.max").read_text())
        used = int((_CGROUP / "memory.current").read_text())
        figures = _figures(_CGROUP / "memory.stat")
        bounds.append(limit - used + figures["active_file"] + figures["inactive_file"])
    if not bounds:
        with suppress(OSError, ValueError, AttributeError):
            bounds.append(os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(bounds, default=None)


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
