"""Checks on what callers pass to the pool and the tables."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.gpu.copies import to_device
from kvstate.model.terms import InvalidArgument, Layout

Indices: TypeAlias = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor


class HasLayout(Protocol):
    @property
    def layout(self) -> Layout: ...


def layout_of(source: Layout | HasLayout) -> Layout:
    layout = getattr(source, "layout", source)
    if not isinstance(layout, Layout):
        raise InvalidArgument(f"expected a CacheConfig or a Layout, not {type(source).__name__}")
    return layout


def check_device(device: torch.device | str) -> torch.device:
    """The device with its index filled in, if this machine has it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise InvalidArgument(f"the device {device!r} cannot be used: {cause:.200}") from error


def host_indices(name: str, values: Indices, least: int, end: int) -> NDArray[np.int64]:
    """A flat run of integers within `[least, end)`."""
    try:
        found = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgument(f"{name} must be one flat run of integers on the CPU") from error
    if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
        raise InvalidArgument(
            f"{name} must be one flat run of integers, not {found.dtype} of shape {found.shape}"
        )
    if found.size:
        low, high = found[found.argmin()], found[found.argmax()]
        if low < least or high >= end:
            raise InvalidArgument(
                f"{name} must lie from {least} to {end - 1}, but one is "
                f"{low if low < least else high}"
            )
    return found.astype(np.int64)


def is_on_host(values: Indices) -> bool:
    return not isinstance(values, torch.Tensor) or values.is_cpu


def device_indices(name: str, values: Indices, end: int, device: torch.device) -> torch.Tensor:
    """Integers from -1 to `end - 1`. On an accelerator, checking their range would stall it."""
    if is_on_host(values):
        return to_device(host_indices(name, values, -1, end), device)
    assert isinstance(values, torch.Tensor)
    if values.ndim != 1 or values.dtype not in (torch.int32, torch.int64):
        raise InvalidArgument(
            f"{name} must be one flat run of int32 or int64, "
            f"not {values.dtype} of shape {tuple(values.shape)}"
        )
    return values.to(device)


def sketch(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return type(value).__name__
