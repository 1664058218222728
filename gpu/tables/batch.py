"""One step's metadata, as attention kernels take it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.gpu.tables.rows import BatchMember
from kvstate.model.terms import InvalidArgument, check_count


class Buffers(NamedTuple):
    """The device arrays at their full size. What a step does not use is padding."""

    positions: torch.Tensor
    slot_mapping: torch.Tensor
    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    key_starts: torch.Tensor
    block_table: torch.Tensor
    indptr: torch.Tensor | None = None
    last_page_len: torch.Tensor | None = None
    indices: torch.Tensor | None = None
    states: torch.Tensor | None = None


class HostArrays(NamedTuple):
    """A batch's arrays of the same names on the CPU, where FlashInfer's `plan` reads them."""

    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    indptr: torch.Tensor
    last_page_len: torch.Tensor


class Step(NamedTuple):
    """On the host: each sequence computes its tokens `[start, end)`."""

    sequences: list[BatchMember]
    starts: NDArray[np.int64]
    write_starts: NDArray[np.int64]  # the tokens before these keep the KV that they have
    ends: NDArray[np.int64]


class Batch:
    """One step's tensors for attention kernels, as `BatchTables` returns them.

    They are views of buffers whose addresses never change, and are valid until the next update.
    """

    def __init__(
        self,
        buffers: Buffers,
        on_host: HostArrays,
        step: Step,
        num_sequences: int,
        num_tokens: int,
        is_latest: Callable[[NDArray[np.int64]], bool],
    ) -> None:
        self.sequences, self.starts, self.write_starts, self.ends = self._step = step
        self.num_sequences = num_sequences  # the number of sequences, with padding
        self.num_tokens = num_tokens
        self._buffers = buffers
        self._on_host = on_host
        self._is_latest = is_latest
        self._plans: dict[object, Any] = {}  # what `paged_attention` shares between layers

    @property
    def is_valid(self) -> bool:
        """False once the tables are updated again, or one of its sequences has given up a block."""
        return self._is_latest(self.ends)

    @property
    def positions(self) -> torch.Tensor:
        """int64 `[tokens]`: each new token's index in its sequence; 0 for padding."""
        return self._buffers.positions[: self.num_tokens]

    @property
    def slot_mapping(self) -> torch.Tensor:
        """int64 `[groups, tokens]`: where each token's KV goes; -1 for padding and cached KV.

        A recurrent group's row has the state that each token writes.
        """
        return self._buffers.slot_mapping[:, : self.num_tokens]

    @property
    def query_starts(self) -> torch.Tensor:
        """int32 `[sequences + 1]`: where each sequence's new tokens begin in the packed step."""
        return self._buffers.query_starts[: self.num_sequences + 1]

    @property
    def seq_lens(self) -> torch.Tensor:
        """int32 `[sequences]`: the lengths with this step's tokens; 0 for padding."""
        return self._buffers.seq_lens[: self.num_sequences]

    @property
    def key_starts(self) -> torch.Tensor:
        """int32 `[sequences + 1]`: the running total of `seq_lens`, from 0."""
        return self._buffers.key_starts[: self.num_sequences + 1]

    @property
    def block_table(self) -> torch.Tensor:
        """int32 `[attention groups, sequences, width]`; the block of zeros where none is held."""
        return self._buffers.block_table[:, : self.num_sequences]

    @property
    def states(self) -> torch.Tensor:
        """int32 `[sequences]`: the recurrent state that each starts from; -1 for padding."""
        if self._buffers.states is None:
            raise InvalidArgument("a batch has states only if its cache has a RecurrentGroup")
        return self._buffers.states[: self.num_sequences]

    @property
    def indptr(self) -> torch.Tensor:
        """int32 `[sequences + 1]`: where each sequence's blocks begin in `indices`."""
        return _ragged(self._buffers.indptr)[: self.num_sequences + 1]

    @property
    def indices(self) -> torch.Tensor:
        """int32 `[groups, capacity]`: all sequences' blocks end to end, up to `indptr[-1]`."""
        return _ragged(self._buffers.indices)

    @property
    def last_page_len(self) -> torch.Tensor:
        """int32 `[sequences]`: the tokens in each last block, from 1 to a block's size."""
        return _ragged(self._buffers.last_page_len)[: self.num_sequences]

    @property
    def max_query_len(self) -> int:
        return int((self.ends - self.starts).max(initial=0))

    @property
    def max_seq_len(self) -> int:
        return int(self.ends.max(initial=0))

    def host_arrays(self) -> HostArrays:
        """Return CPU copies of `query_starts`, `seq_lens`, `indptr` and `last_page_len`.

        They are what the tables sent to the device, so nothing is read back from it.
        """
        _ragged(self._buffers.indptr)
        check_batch(self)
        rows = self.num_sequences
        counts = rows + 1, rows, rows + 1, rows
        return HostArrays(*(array[:count].clone() for array, count in zip(self._on_host, counts)))

    def padded(self, num_sequences: int, num_tokens: int | None = None) -> "Batch":
        """Return the same step padded to a larger size, as a CUDA graph needs.

        By default, each added row has one padding token.
        """
        most_rows, most_tokens = len(self._buffers.seq_lens), len(self._buffers.positions)
        num_sequences = check_count("num_sequences", num_sequences, self.num_sequences, most_rows)
        if num_tokens is None:
            num_tokens = self.num_tokens + num_sequences - self.num_sequences
        num_tokens = check_count("num_tokens", num_tokens, self.num_tokens, most_tokens)
        batch = Batch(
            self._buffers, self._on_host, self._step, num_sequences, num_tokens, self._is_latest
        )
        batch._plans = self._plans
        return batch


def check_batch(batch: Batch) -> None:
    if not isinstance(batch, Batch) or not batch.is_valid:
        raise InvalidArgument(
            "the batch must be that of the tables' last update, with none of its sequences "
            "released or given other blocks since; update the tables after the step's last command"
        )


def _ragged(buffer: torch.Tensor | None) -> torch.Tensor:
    if buffer is None:
        raise InvalidArgument("FlashInfer's arrays are kept only by BatchTables(..., ragged=True)")
    return buffer
