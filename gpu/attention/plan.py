"""What a step's layers share in `paged_attention`: where their KV goes, and what each reads.

Nothing is read back from the device. A decode step is one padded piece whose shapes depend on no
device value, so a CUDA graph can capture it; any other step has a piece for each sequence.
"""

from math import inf
from typing import NamedTuple
from weakref import ref

import torch
from torch import is_inference_mode_enabled

from kvstate.gpu.copies import capturing_graph, is_capturing
from kvstate.gpu.pool import BlockPool
from kvstate.gpu.pool.layer import LayerView
from kvstate.gpu.tables.batch import Batch
from kvstate.model.terms import InvalidArgument, Layout

_CALL_IN_TOKENS = 128  # a separate call costs about as much as attending to so many padded tokens


class Piece(NamedTuple):
    """One call of attention: several sequences with a query each, or one with any number."""

    queries: slice | None  # None: all
    rows: torch.Tensor
    buffer: torch.Tensor  # takes the rows, for each layer in turn
    keys: torch.Tensor  # views of the buffer: [sequences, heads, tokens, dim]
    values: torch.Tensor
    mask: torch.Tensor | None


class Plan(NamedTuple):
    written: torch.Tensor  # the rows of the step's own tokens
    pieces: list[Piece]
    num_unanswered: int  # padding after the last piece


def shared_plan(pool: BlockPool, layer: LayerView, batch: Batch, query: torch.Tensor) -> Plan:
    """One plan serves all of a group's layers in a step.

    A graph records the making of its own, since one from outside it would be stale in a replay.
    """
    shape = batch.num_sequences, batch.num_tokens
    key: tuple[object, ...] = pool, layer.group, shape, query.dtype, is_inference_mode_enabled()
    if captured := is_capturing(query.device):
        if (graph := capturing_graph()) is None:
            return _plan_step(pool.layout, layer, batch, query)
        key += (ref(graph),)
    plan: Plan | None
    plan, served = batch._plans.get(key, (None, ()))
    if plan is None or (captured and layer in served):  # the graph may have been reset since
        plan, served = batch._plans[key] = _plan_step(pool.layout, layer, batch, query), set()
    served.add(layer)
    return plan


def _plan_step(layout: Layout, layer: LayerView, batch: Batch, query: torch.Tensor) -> Plan:
    written = layer.rows_to_write(batch.slot_mapping[layer.group])
    if longest := _padded_length(layout, layer.group, batch, query):
        return Plan(written, [_decode_piece(layout, layer, batch, query, longest)], 0)
    if is_capturing(query.device):  # a replay would keep this step's lengths
        raise InvalidArgument("a CUDA graph can capture paged_attention only with one token a row")
    window, size = layout.groups[layer.group].window, layout.tokens_per_block
    spans = [
        (row, 0 if window is None else max(0, start - window + 1), start, end)
        for row, (start, end) in enumerate(zip(batch.starts.tolist(), batch.ends.tolist()))
        if start < end
    ]
    room = layer.new_buffer(max((end - first for _, first, _, end in spans), default=0))
    table, offsets = batch.block_table[layer.group], torch.arange(size, device=query.device)
    pieces, done = [], 0
    for row, first, start, end in spans:
        rows = layer.rows_of(table[row, first // size : -(-end // size), None], offsets)
        rows = rows.view(1, -1)[:, first % size : first % size + end - first]
        queries = None if end - start == len(query) else slice(done, done + end - start)
        pieces.append(_piece(layer, queries, rows, room, None))
        done += end - start
    return Plan(written, pieces, len(query) - done)


def _padded_length(layout: Layout, group: int, batch: Batch, query: torch.Tensor) -> int:
    """How many tokens each row of a decode piece reads; 0 if separate pieces are better."""
    count, window = batch.num_sequences, layout.groups[group].window
    if count != batch.num_tokens or not count or (batch.ends - batch.starts != 1).any():
        return 0
    if is_capturing(query.device):  # a replay may have any lengths
        widest = batch.block_table.shape[2] * layout.tokens_per_block
        return min(widest, window or widest)
    visible = batch.ends.clip(max=window) if window else batch.ends
    longest = int(visible.max(initial=1))
    waste = count * longest - int(visible.sum())
    return longest if waste < (count - 1) * _CALL_IN_TOKENS else 0


def _decode_piece(
    layout: Layout, layer: LayerView, batch: Batch, query: torch.Tensor, longest: int
) -> Piece:
    size = layout.tokens_per_block
    lengths = batch.seq_lens.clamp(min=1)[:, None]  # padding sees one slot of the block of zeros
    positions = (lengths - longest).clamp(min=0) + torch.arange(longest, device=query.device)
    hidden = positions >= lengths
    # A block's unwritten slots hold an earlier owner's KV, and no mask hides a NaN there.
    positions = positions.minimum(lengths - 1)
    blocks = batch.block_table[layer.group].gather(1, positions // size)
    rows = layer.rows_of(blocks, positions % size)
    mask = query.new_zeros(hidden.shape).masked_fill_(hidden, -inf)[:, None, None]
    return _piece(layer, None, rows, layer.new_buffer(rows.numel()), mask)


def _piece(
    layer: LayerView,
    queries: slice | None,
    rows: torch.Tensor,
    room: torch.Tensor,
    mask: torch.Tensor | None,
) -> Piece:
    """`rows` is `[sequences, tokens]`."""
    flat = layer.rows_to_read(rows)
    buffer = room[: len(flat)]
    parts = buffer.view(-1, *rows.shape, *layer.whole.shape[3:]).transpose(2, 3)
    return Piece(queries, flat, buffer, parts[0], parts[-1], mask)
