"""One layer's view of its group's blocks, addressed by token.

In memory, token slots are evenly spaced within a block but not from one block to the next. So a
slot is translated to a row of a view that is evenly spaced throughout and also covers the other
layers' memory. Rows are the same for all layers of a group, and a step works them out once.
"""

import torch

from kvstate.gpu.arguments import sketch
from kvstate.gpu.shape import FP8, KVShape
from kvstate.model.terms import InvalidArgument


class Layer:
    def __init__(
        self, shape: KVShape, group: int, whole: torch.Tensor, scales: tuple[float, float]
    ) -> None:
        """`whole` is `[blocks, parts, tokens, heads, dim]`, with the spare blocks."""
        self.group = group
        self.whole = whole
        self._shape = shape
        self._scales = scales
        self._is_fp8 = shape.dtype in FP8
        self._num_blocks, _, self._size, *self._token_shape = whole.shape
        row = whole.stride(2) if self._size > 1 else shape.head_dim
        self._rows_per_block, self._rows_per_part = whole.stride(0) // row, whole.stride(1) // row
        last_row = (self._num_blocks - 1) * self._rows_per_block + self._size
        self._parts = [
            whole.as_strided(
                (last_row + (shape.num_parts - 1 - part) * self._rows_per_part, *self._token_shape),
                (row, whole.stride(3), 1),
                whole[:, part].storage_offset(),
            )
            for part in range(shape.num_parts)
        ]

    def rows_of(self, blocks: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return blocks.long() * self._rows_per_block + offsets

    def rows_of_slots(self, slots: torch.Tensor) -> torch.Tensor:
        """Slot -1 lands in the last spare block."""
        return self.rows_of(slots // self._size % self._num_blocks, slots % self._size)

    def with_values(self, rows: torch.Tensor) -> torch.Tensor:
        """The keys' rows, and then their values'."""
        rows = rows.flatten()
        return torch.cat((rows, rows + self._rows_per_part)) if len(self._parts) > 1 else rows

    def write(self, rows: torch.Tensor, keys: torch.Tensor, values: torch.Tensor | None) -> None:
        if (values is None) != (len(self._parts) == 1):
            wanted = "keys and values" if values is None else "the latent alone, with no values"
            raise InvalidArgument(f"a pool in {self._shape.kv_layout} layout takes {wanted}")
        expected = (rows.shape[0], *self._token_shape)
        keys = self._encode(keys, expected, 0)
        if values is not None:
            self._parts[1].index_copy_(0, rows, self._encode(values, expected, 1))
        self._parts[0].index_copy_(0, rows, keys)

    def read(self, rows: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """`[rows, heads, dim]` as stored, for the rows that `with_values` gave."""
        return torch.index_select(self._parts[0], 0, rows, out=out)

    def decode(self, stored: torch.Tensor, part: int) -> torch.Tensor:
        if not self._is_fp8:
            return stored
        scale = self._scales[min(part, len(self._parts) - 1)]
        return stored.view(self._shape.dtype).float().mul_(scale)

    def _encode(self, given: torch.Tensor, expected: tuple[int, ...], part: int) -> torch.Tensor:
        if not (
            isinstance(given, torch.Tensor)
            and given.shape == expected
            and given.dtype.is_floating_point
        ):
            raise InvalidArgument(
                f"for {expected[0]} slots, keys and values must be floating-point tensors of shape "
                f"{expected}, not {sketch(given)}"
            )
        dtype, device = self._shape.dtype, self.whole.device
        if given.requires_grad:
            given = given.detach()
        if self._is_fp8:
            largest = torch.finfo(dtype).max  # past it, the cast would give NaN or infinity
            scaled = given.to(device, torch.float32) / self._scales[part]
            return scaled.clamp_(-largest, largest).to(dtype).view(torch.uint8)
        return given if given.dtype == dtype and given.device == device else given.to(device, dtype)
