"""Batch metadata in preallocated device buffers.

The tables follow the cache's events in a copy on the host. Each step sends the words that changed
in one packet and scatters them on the device, so nothing is read back and no address moves.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate.gpu.arguments import Indices, check_device, host_indices
from kvstate.gpu.tables.batch import Batch, Buffers, HostArrays, Step
from kvstate.gpu.tables.device_buffer import ArraySpec, DeviceBuffer
from kvstate.gpu.tables.ragged import RaggedArrays
from kvstate.gpu.tables.rows import BatchMember, BlockTableRows
from kvstate.gpu.tables.states import states_of
from kvstate.model.events import Event
from kvstate.model.terms import MAX_COUNT, InvalidArgument, Layout, check_count


class Cache(Protocol):
    """What the tables ask of a manager."""

    @property
    def layout(self) -> Layout: ...
    @property
    def pool(self) -> object: ...
    def subscribe(self, sink: Callable[[Sequence[Event]], object]) -> None: ...
    def unsubscribe(self, sink: Callable[[Sequence[Event]], object]) -> None: ...
    def can_append(self, sequences: Sequence[Any], num_tokens: int = 1) -> bool: ...


class _DecodeViews(NamedTuple):
    """Cut to a batch's rows, and flat if there is one group: numpy is then at its fastest."""

    row_starts: NDArray[np.int64]
    positions: NDArray[np.int64]
    slot_mapping: NDArray[np.int64]
    seq_lens: NDArray[np.int32]


class BatchTables:
    def __init__(
        self,
        cache: Cache,
        *,
        max_sequences: int,
        max_tokens: int | None = None,
        max_length: int | None = None,
        ragged: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        """Tables for steps of up to `max_sequences` sequences and `max_tokens` new tokens.

        `max_length` bounds one sequence. Both default to the tokens that the pool holds, and
        `device` to the pool's. With `ragged`, FlashInfer's arrays are kept as well.
        """
        if not (hasattr(cache, "subscribe") and hasattr(cache, "layout")):
            raise InvalidArgument(f"expected a KVCacheManager, not {type(cache).__name__}")
        layout = cache.layout
        self._size = size = layout.tokens_per_block
        self._block, self._one = np.array(size), np.array(1)  # numpy converts an int at each use
        held = min(
            max(group.num_blocks for group in layout.groups if not group.state) * size, MAX_COUNT
        )
        self.max_sequences = rows = check_count("max_sequences", max_sequences, 1)
        self.max_tokens = held if max_tokens is None else check_count("max_tokens", max_tokens, 1)
        self.max_length = held if max_length is None else check_count("max_length", max_length, 1)
        self.device = check_device(device or getattr(cache.pool, "device", "cpu"))
        groups, self._width = len(layout.groups), -(-self.max_length // size)
        self.ragged = ragged
        self._recurrent = layout.recurrent
        self._windows = {i: group.window for i, group in enumerate(layout.groups) if group.window}
        if groups * rows * self._width + 2 * (1 + groups) * self.max_tokens > MAX_COUNT // 2:
            raise InvalidArgument(
                "the tables would take over 4 GiB; lower max_length, max_sequences or max_tokens"
            )
        with torch.inference_mode(False):
            self._allocate(layout)
        self._row_starts = self._rows.row_starts
        self._ends = np.zeros(0, np.int64)
        self._num_tokens = 0
        self._steps_left = 0  # of decoding within `max_length`; 0 after any other kind of step
        self._views = self._decode_views(0)
        self._state_slots = b""  # the recurrent group's row of the last step's slots
        self._header = (-1, -1), np.zeros(0, np.int64)
        self._cache = cache
        cache.subscribe(self._rows)

    def update(
        self,
        sequences: Sequence[BatchMember],
        *,
        starts: Indices | None = None,
        ends: Indices | None = None,
    ) -> Batch:
        """Describe the step that computes each sequence's uncommitted tokens.

        `starts` and `ends` choose another range for each sequence. Committed tokens may be computed
        again, as for their logits. They keep their KV, and the step is refused if a window has let
        go of blocks that they attend to, or if the cache has a recurrent group.
        """
        members = self._members(sequences)
        newcomers = self._newcomers(members)
        count = len(members)
        last = np.fromiter([member.num_tokens for member in members], np.int64, count)
        if ends is not None:
            last = _bounds("ends", ends, last)
        committed = np.fromiter([m.num_committed_tokens for m in members], np.int64, count)
        first = _bounds("starts", committed if starts is None else starts, last)
        write_starts = first.copy()
        for row in (first < np.minimum(committed, last)).nonzero()[0].tolist():
            member, start = members[row], first.item(row)
            self._check_rewind(member, start)
            write_starts[row] = min(max(start, self._rows.num_read_only(member)), last[row])
        batch = self._update(Step(members, first, write_starts, last), newcomers)
        self._rows.note_computed(last.tolist(), (write_starts >= committed).tolist())
        return batch

    def decode(self, sequences: Sequence[BatchMember], slots: NDArray[np.int64]) -> Batch:
        """Describe the step after `slots = cache.append(...)` or `cache.grow(...)`.

        This is faster than `update` while the batch stays the same and grows by one token a step.
        """
        members = sequences if type(sequences) is list else self._members(sequences)
        rows, count = self._rows, len(members)
        if self._steps_left and rows.is_current and members == rows.members:
            views, positions = self._views, self._ends
            expected = self._slots(views.row_starts, positions)
            if (
                type(slots) is np.ndarray
                and expected.tobytes() + self._state_slots == slots.tobytes()  # one token each
                and not (self._state_slots and rows.has_lost_blocks)
                and (not self._windows or self._holds_windows(positions))
            ):
                self._steps_left -= 1
                views.positions[:], views.slot_mapping[:] = positions, expected
                views.seq_lens[:] = ends = positions + self._one
                return self._send(Step(rows.members, positions, positions, ends), count)
        members = list(members)
        newcomers = self._newcomers(members)
        ends = np.fromiter([member.num_tokens for member in members], np.int64, count)
        starts = ends - self._num_new_tokens(members, slots)
        if self._windows or self._recurrent is not None:
            for member, start in zip(members, starts.tolist()):
                if start < member.num_committed_tokens:
                    self._check_rewind(member, start)
        batch = self._update(Step(members, starts, starts, ends), newcomers)
        rows.note_computed([MAX_COUNT] * count, [True] * count)  # the short way above notes nothing
        return batch

    def close(self) -> None:
        """Stop following the cache. Closing the cache does this too."""
        self._cache.unsubscribe(self._rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _allocate(self, layout: Layout) -> None:
        groups, rows, tokens = len(layout.groups), self.max_sequences, self.max_tokens
        narrow = [
            (rows + 1,),
            (rows,),
            (rows + 1,),
            (groups - (self._recurrent is not None), rows, self._width),
            (rows + 1,),
            (rows,),
            (rows,),
        ]
        specs = [ArraySpec((tokens,), torch.int64), ArraySpec((groups, tokens), torch.int64)]
        specs += [ArraySpec(shape, torch.int32) for shape in narrow]
        self._buffer = DeviceBuffer(specs, self.device)
        fields = self._buffer.fields
        self._positions, self._slot_mapping, self._query_starts, self._seq_lens = fields[:4]
        self._key_starts, table, self._indptr, self._last_page_len, self._states = fields[4:]
        self._slot_mapping.host[...] = self._states.host[...] = -1
        self._rows = BlockTableRows(layout, table, self._buffer.host)
        self._buffer.send_all()
        self._buffers = Buffers(*(field.device for field in fields[:6]))
        if self._recurrent is not None:
            self._buffers = self._buffers._replace(states=self._states.device)
        planned = self._query_starts, self._seq_lens, self._indptr, self._last_page_len
        self._on_host = HostArrays(*(torch.from_numpy(field.host) for field in planned))
        self._key_ends = self._key_starts.host[1:]
        self._ragged = None
        if self.ragged:
            self._ragged = RaggedArrays(table, self._indptr, self._last_page_len, self._size)
            self._buffers = self._buffers._replace(
                indptr=self._indptr.device,
                last_page_len=self._last_page_len.device,
                indices=self._ragged.indices,
            )

    def _decode_views(self, count: int) -> _DecodeViews:
        groups = 0 if len(self._row_starts) == 1 else slice(len(self._row_starts))
        return _DecodeViews(
            self._row_starts[groups, :count],
            self._positions.host[:count],
            self._slot_mapping.host[groups, :count],
            self._seq_lens.host[:count],
        )

    def _members(self, sequences: Sequence[BatchMember]) -> list[BatchMember]:
        if not isinstance(sequences, Iterable):
            raise InvalidArgument(f"expected a list of sequences, not {sequences!r:.60}")
        return list(sequences)

    def _newcomers(self, members: list[BatchMember]) -> list[BatchMember] | None:
        """The members without a row, once all are checked. None if the batch is unchanged."""
        rows = self._rows
        if rows.is_current and members == rows.members:
            return None
        if rows.is_closed:
            raise InvalidArgument("the tables or their cache were closed; make new ones")
        _check_limit(len(members), "sequences", "max_sequences", self.max_sequences)
        try:
            newcomers = rows.newcomers(members)
        except TypeError:  # something unhashable, which the manager names below
            newcomers = members
        self._cache.can_append(newcomers, 0)  # refuses the released and the foreign
        if len(set(members)) != len(members):
            raise InvalidArgument("a sequence is listed twice; list each once")
        return newcomers

    def _num_new_tokens(self, members: list[BatchMember], slots: NDArray[np.int64]) -> int:
        """For each member: one, or as many as `grow` was asked for."""
        groups, size = len(self._slot_mapping.host), self._size
        if isinstance(slots, np.ndarray) and slots.size == groups * len(members):
            return 1
        if isinstance(slots, np.ndarray) and members and not slots.size % (groups * len(members)):
            count = slots.size // (groups * len(members))
            for member, given in zip(members, slots.reshape(groups, len(members), count)[0]):
                positions = np.arange(max(0, member.num_tokens - count), member.num_tokens)
                own = member.block_table(0)[positions // size].astype(np.int64) * size
                if not np.array_equal(own + positions % size, given):
                    break
            else:
                return count
        raise InvalidArgument(
            f"slots must be what append returned for the {len(members)} sequences, or what grow did"
        )

    def _check_rewind(self, member: BatchMember, start: int) -> None:
        """A window's blocks go from the head, so the first that the token reads decides."""
        if self._recurrent is not None:
            raise InvalidArgument(
                f"sequence {member.id} cannot compute token {start} again: its recurrent state is "
                f"that after {member.num_committed_tokens} tokens; start there, or cap the hit "
                "with max_reuse"
            )
        for group, window in self._windows.items():
            if member.block_table(group)[max(0, start - window + 1) // self._size] < 0:
                raise InvalidArgument(
                    f"sequence {member.id} cannot compute token {start} again: it no longer holds "
                    f"the blocks of that token's window in group {group}; start at its "
                    f"{member.num_committed_tokens} committed tokens, or admit it under a new salt"
                )

    def _holds_windows(self, positions: NDArray[np.int64]) -> bool:
        """The same question for all rows. The answer is no only after an early commit."""
        for group, window in self._windows.items():
            columns = np.maximum(positions - (window - 1), 0) // self._size
            blocks = self._rows.table.take(self._row_starts[group, : len(columns)] + columns)
            if (blocks == self._rows.zero_blocks[group]).any():
                return False
        return True

    def _update(self, step: Step, newcomers: list[BatchMember] | None) -> Batch:
        members, starts, write_starts, ends = step
        count, query_lens = len(members), ends - starts
        query_ends = query_lens.cumsum()
        total = int(query_ends[-1]) if count else 0
        _check_limit(total, "new tokens", "max_tokens", self.max_tokens)
        longest = int(ends.max(initial=0))
        _check_limit(longest, "tokens in a sequence", "max_length", self.max_length)
        if newcomers is not None:
            self._rows.seat(members, newcomers)
        positions = np.arange(total) + (ends - query_ends).repeat(query_lens)
        slots = self._slots(self._row_starts[:, :count].repeat(query_lens, axis=1), positions)
        slots[slots >= self._rows.zero_blocks[:, None].astype(np.int64) * self._size] = -1
        if write_starts is not starts:
            slots[:, positions < write_starts.repeat(query_lens)] = -1
        self._positions.host[:total], self._slot_mapping.host[: len(slots), :total] = (
            positions,
            slots,
        )
        self._positions.host[total : self._num_tokens] = 0
        self._slot_mapping.host[:, total : self._num_tokens] = -1
        self._query_starts.host[1 : count + 1] = query_ends
        self._query_starts.host[count + 1 :] = total
        self._seq_lens.host[:count], self._seq_lens.host[count:] = ends, 0
        if count != len(self._ends):
            self._views = self._decode_views(count)
        self._steps_left = self.max_length - longest if total == count and query_lens.all() else 0
        if self._recurrent is not None:
            self._put_states(*states_of(step, self._recurrent))
        return self._send(step._replace(sequences=self._rows.members), total)

    def _put_states(self, before: NDArray[np.int64], written: NDArray[np.int64]) -> None:
        self._states.host[: len(before)], self._states.host[len(before) :] = before, -1
        self._slot_mapping.host[-1, : len(written)] = written
        self._rows.states = np.concatenate((before, written))
        self._state_slots = written.tobytes()
        if not np.array_equal(before, written):  # after drafts, the next step starts elsewhere
            self._steps_left = 0

    def _slots(self, row_starts: NDArray[Any], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        columns = positions // self._block
        slots: NDArray[np.int64] = self._rows.table.take(row_starts + columns).astype(np.int64)
        slots -= columns
        slots *= self._block
        slots += positions
        return slots

    def _send(self, step: Step, total: int) -> Batch:
        """The host's arrays are the step's, but for those that follow from `seq_lens`."""
        ends, count, ragged = step.ends, len(step.ends), self._ragged
        np.add.accumulate(self._seq_lens.host, out=self._key_ends, dtype=np.int32)
        if ragged:
            ragged.count_pages(self._seq_lens.host)
        changes = self._rows.take_changes()
        header = self._header_words(max(count, len(self._ends)), max(total, self._num_tokens))
        self._buffer.send(np.concatenate((header, changes)))
        if ragged:
            ragged.pack(count, len(changes) > 0)
        ends.setflags(write=False)  # the next step starts from them
        self._ends, self._num_tokens = ends, total
        return Batch(self._buffers, self._on_host, step, count, total, self._is_latest)

    def _is_latest(self, ends: NDArray[np.int64]) -> bool:
        return ends is self._ends and self._rows.is_current and not self._rows.has_lost_blocks

    def _header_words(self, num_rows: int, num_tokens: int) -> NDArray[np.int64]:
        """All that a step rewrites beside the block table, with the padding it leaves behind."""
        if self._header[0] != (num_rows, num_tokens):
            parts = [
                self._positions.words(num_tokens),
                self._slot_mapping.words(num_tokens),
                self._query_starts.words(self.max_sequences + 1),
                self._seq_lens.words(num_rows),
                self._key_starts.words(self.max_sequences + 1),
            ]
            if self._recurrent is not None:
                parts.append(self._states.words(num_rows))
            if self.ragged:
                parts.append(self._indptr.words(self.max_sequences + 1))
                parts.append(self._last_page_len.words(num_rows))
            self._header = (num_rows, num_tokens), np.concatenate(parts)
        return self._header[1]


def _bounds(name: str, given: Indices, limits: NDArray[np.int64]) -> NDArray[np.int64]:
    values = host_indices(name, given, 0, MAX_COUNT + 1)
    if len(values) != len(limits):
        raise InvalidArgument(f"{name} has {len(values)} entries for {len(limits)} sequences")
    if (past := values > limits).any():
        row = past.argmax()
        raise InvalidArgument(
            f"{name}[{row}] is {values[row]}, past that sequence's end at {limits[row]}"
        )
    return values


def _check_limit(count: int, what: str, setting: str, limit: int) -> None:
    if count > limit:
        raise InvalidArgument(
            f"the step has {count:,} {what}, but the tables were made with {setting}={limit}"
        )
