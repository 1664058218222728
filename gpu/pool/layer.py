"""One layer's view of its group's blocks, addressed by token.

In memory, token slots are evenly spaced within a block but not from one block to the next. So a
slot is translated to rows of a contiguous view that also covers the other layers' memory. A row is
a token's heads or, under HND, one of them; where an arena pads the blocks, it may be a fraction of
that. Rows are the same for all layers of a group, and a step works them out once.
"""

from math import gcd

import torch

from kvstate.gpu.arguments import sketch
from kvstate.gpu.shape import FP8, KVShape
from kvstate.model.terms import InvalidArgument


class LayerView:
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
        heads, dim = self._token_shape
        stretches = heads if shape.kv_layout == "HND" else 1  # of contiguous items, in a token
        row = gcd(heads * dim // stretches, whole.stride(0))
        self._rows_per_token = heads * dim // row
        self._rows_per_stretch = self._rows_per_token // stretches
        self._rows_per_block = whole.stride(0) // row
        self._rows_per_part = self._size * self._rows_per_token
        rows = torch.arange(self._rows_per_part, device=whole.device)
        self._head_rows = rows.view(stretches, self._size, -1)[:, 0].flatten()
        count = (self._num_blocks - 1) * self._rows_per_block
        self._parts = [
            whole.as_strided(
                (count + (shape.num_parts - part) * self._rows_per_part, row),
                (row, 1),
                whole[:, part].storage_offset(),
            )
            for part in range(shape.num_parts)
        ]

    def rows_of(self, blocks: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """The first row of each token's keys."""
        return (blocks.long() * self._rows_per_block).add(offsets, alpha=self._rows_per_stretch)

    def rows_to_write(self, slots: torch.Tensor) -> torch.Tensor:
        """Slot -1 lands in the last spare block."""
        blocks = slots // self._size % self._num_blocks
        return self._with_heads(self.rows_of(blocks, slots % self._size))

    def rows_to_read(self, first_rows: torch.Tensor) -> torch.Tensor:
        """All rows of the tokens' keys, and then of their values."""
        rows = self._with_heads(first_rows.flatten())
        return torch.cat((rows, rows + self._rows_per_part)) if len(self._parts) > 1 else rows

    def write(self, rows: torch.Tensor, keys: torch.Tensor, values: torch.Tensor | None) -> None:
        if (values is None) != (len(self._parts) == 1):
            wanted = "keys and values" if values is None else "the latent alone, with no values"
            raise InvalidArgument(f"a pool in {self._shape.kv_layout} layout takes {wanted}")
        count, width = rows.shape[0], self._parts[0].shape[1]
        expected = (count // self._rows_per_token, *self._token_shape)
        keys = self._encode(keys, expected, 0)
        if values is not None:
            values = self._encode(values, expected, 1)
            self._parts[1].index_copy_(0, rows, values.reshape(count, width))
        self._parts[0].index_copy_(0, rows, keys.reshape(count, width))

    def new_buffer(self, num_tokens: int) -> torch.Tensor:
        """Room for `read` to put so many tokens' keys and values."""
        count = len(self._parts) * num_tokens * self._rows_per_token
        return self.whole.new_empty(count, self._parts[0].shape[1])

    def read(self, rows: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """As stored, and in the order `[parts, tokens, heads, dim]`."""
        return torch.index_select(self._parts[0], 0, rows, out=out)

    def decode(self, stored: torch.Tensor, part: int) -> torch.Tensor:
        if not self._is_fp8:
            return stored
        scale = self._scales[min(part, len(self._parts) - 1)]
        return stored.view(self._shape.dtype).float().mul_(scale)

    def _with_heads(self, rows: torch.Tensor) -> torch.Tensor:
        return (rows[:, None] + self._head_rows).flatten() if self._rows_per_token > 1 else rows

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
