"""FlashInfer's form of the block tables: every row's blocks in use, end to end.

One new block shifts all of `indices` that lies behind it. So it is never sent, but made anew from
the table where that lives.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.gpu.tables.device_buffer import MirroredArray


class RaggedArrays:
    def __init__(
        self, table: MirroredArray, indptr: MirroredArray, last_page_len: MirroredArray, size: int
    ) -> None:
        self.indices = table.device.flatten(1).clone()
        kind = _JoinedRows if self.indices.is_cpu else _GatheredRows
        self._rows = kind(table, indptr, self.indices)
        self._page_ends, self._last_page_len = indptr.host[1:], last_page_len.host
        self._size, self._one = np.array(size, np.int32), np.array(1, np.int32)
        self._pages = np.zeros_like(self._last_page_len)
        self._resized = np.zeros(0, np.intp)

    def count_pages(self, seq_lens: NDArray[np.int32]) -> None:
        """Fill in the host's `indptr` and `last_page_len`, padding included."""
        whole = (seq_lens - self._one) // self._size
        np.minimum(seq_lens - whole * self._size, seq_lens, out=self._last_page_len)
        before, self._pages = self._pages, whole + self._one
        self._resized = (self._pages != before).nonzero()[0]
        np.add.accumulate(self._pages, out=self._page_ends, dtype=np.int32)

    def pack(self, num_rows: int, has_new_entries: bool) -> None:
        """Once the device has the step's table and `indptr`."""
        if has_new_entries or len(self._resized):
            self._rows.pack(num_rows, self._pages, self._resized)


class _GatheredRows:
    """On an accelerator: a few kernels, and nothing sent or read back."""

    def __init__(self, table: MirroredArray, indptr: MirroredArray, indices: torch.Tensor) -> None:
        self._table, self._indptr, self._indices = table.device, indptr, indices
        self._counting = torch.arange(indices.shape[1], dtype=torch.int32, device=indices.device)

    def pack(self, num_rows: int, _pages: NDArray[np.int32], _resized: NDArray[np.intp]) -> None:
        if total := int(self._indptr.host[num_rows]):
            indptr = self._indptr.device[: num_rows + 1]
            shifts = self._counting[:: self._table.shape[2]][:num_rows] - indptr[:-1]
            sources = shifts.repeat_interleave(indptr.diff(), output_size=total)
            sources += self._counting[:total]
            for table, target in zip(self._table, self._indices, strict=True):
                torch.index_select(table.view(-1), 0, sources, out=target[:total])


class _JoinedRows:
    """On the CPU, where a `memcpy` for each row is ten times as fast as a gather of each entry."""

    def __init__(self, table: MirroredArray, _indptr: MirroredArray, indices: torch.Tensor) -> None:
        self._rows = [[row.data for row in group] for group in table.host]
        self._in_use = [[row[:0] for row in group] for group in self._rows]  # views, so never stale
        self._targets = [group.view(np.uint8).data for group in indices.numpy()]

    def pack(self, num_rows: int, pages: NDArray[np.int32], resized: NDArray[np.intp]) -> None:
        sizes = list(zip(resized.tolist(), pages.take(resized).tolist()))
        for rows, in_use, target in zip(self._rows, self._in_use, self._targets):
            for row, count in sizes:
                in_use[row] = rows[row][:count]
            joined = b"".join(in_use if num_rows == len(in_use) else in_use[:num_rows])
            target[: len(joined)] = joined
