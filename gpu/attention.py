"""Causal attention over the pool in plain torch, for the CPU and for checking kernels.

Neither route reads anything back from the device. A decode step of several sequences is one padded
call whose shapes depend on no device value, so a CUDA graph can capture it; any other step is
computed sequence by sequence.
"""

from math import inf
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from kvstate.gpu.batch import Batch
from kvstate.gpu.pool import BlockPool
from kvstate.model.terms import InvalidArgument

_MASKED_QUERIES = 512  # at a time, which bounds the mask and skips most of what it would hide
_CALL_IN_TOKENS = 128  # a separate call costs about as much as attending to so many padded tokens


class _Scoring(NamedTuple):
    scale: float
    softcap: float | None
    sinks: torch.Tensor | None


def paged_attention(
    pool: BlockPool,
    layer: int,
    query: torch.Tensor,
    batch: Batch,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend from the step's packed `[tokens, heads, dim]` queries, once its KV is written.

    Query heads may be a multiple of the KV heads, and the layer's window applies. `softcap` bounds
    the scores with tanh; `sinks` has one extra logit for each head. Padding gives zeros.
    """
    group = pool._layer(layer).group
    _check(pool, query, batch)
    scoring = _Scoring(query.shape[2] ** -0.5 if scale is None else scale, softcap, sinks)
    key = (group, query.dtype, _is_capturing(query))
    if key not in batch._plans:
        batch._plans[key] = _plan_decode(pool, group, batch, query)
    if (plan := batch._plans[key]) is not None:
        return _decode(pool, layer, query, plan, scoring)
    window, size = pool.layout.groups[group].window, pool.layout.tokens_per_block
    table, outputs, done = batch.block_table[group], [], 0
    for row, (start, end) in enumerate(
        zip(batch.starts.tolist(), batch.ends.tolist(), strict=True)
    ):
        if start < end:
            first = 0 if window is None else max(0, start - window + 1)
            keys, values = pool._select(layer, table[row, first // size : -(-end // size)])
            visible = slice(first % size, first % size + end - first)
            queries = query[done : done + end - start]
            outputs += _causal(queries, keys[visible], values[visible], window, scoring)
            done += end - start
    if done < len(query) or not outputs:
        outputs.append(torch.zeros_like(query[done:]))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _check(pool: BlockPool, query: torch.Tensor, batch: Batch) -> None:
    if not isinstance(batch, Batch) or not batch.is_valid:
        raise InvalidArgument("the batch must be the one that the tables' last update returned")
    shape = pool.shape
    if (
        not isinstance(query, torch.Tensor)
        or query.ndim != 3
        or (query.shape[0], query.shape[2]) != (batch.num_tokens, shape.head_dim)
        or query.shape[1] % shape.num_kv_heads
    ):
        raise InvalidArgument(
            f"the query must be [{batch.num_tokens} tokens, a multiple of {shape.num_kv_heads} "
            f"heads, {shape.head_dim}], not {tuple(getattr(query, 'shape', ()))}"
        )


def _causal(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    window: int | None,
    scoring: _Scoring,
) -> list[torch.Tensor]:
    """The outputs, in pieces, of one sequence whose last tokens are the queries."""
    count, earlier = len(query), len(keys) - len(query)
    query, keys, values = (
        part.to(query.dtype).transpose(0, 1)[None] for part in (query, keys, values)
    )
    if count == 1:
        return [_attend(query, keys, values, None, scoring)[:, :, 0]]
    if not earlier and (window or inf) >= count and _is_fused(scoring):
        output = scaled_dot_product_attention(
            query, keys, values, is_causal=True, scale=scoring.scale, enable_gqa=True
        )
        return [output[0].transpose(0, 1)]
    outputs = []
    for low in range(0, count, _MASKED_QUERIES):
        high = min(count, low + _MASKED_QUERIES)
        first = 0 if window is None else max(0, earlier + low - window + 1)
        seen, own = slice(first, earlier + high), earlier + low - first
        hidden = query.new_full((high - low, earlier + high - first), -inf)
        mask = hidden.triu(own + 1)
        if window is not None:
            mask += hidden.tril(own - window)
        output = _attend(query[:, :, low:high], keys[:, :, seen], values[:, :, seen], mask, scoring)
        outputs.append(output[0].transpose(0, 1))
    return outputs


class _DecodePlan(NamedTuple):
    blocks: torch.Tensor  # [sequences * width]
    unwritten: torch.Tensor  # of the gathered slots, a block's worth after each last token
    mask: torch.Tensor  # [sequences, 1, 1, width * tokens_per_block]


def _plan_decode(
    pool: BlockPool, group: int, batch: Batch, query: torch.Tensor
) -> _DecodePlan | None:
    """What all of a group's layers share. None if the step is better done sequence by sequence."""
    layout, size = pool.layout.groups[group], pool.layout.tokens_per_block
    rows, table = batch.num_sequences, batch.block_table[group]
    if rows != batch.num_tokens or not rows or (batch.ends - batch.starts != 1).any():
        return None
    visible = batch.ends.clip(max=layout.window) if layout.window else batch.ends
    if _is_capturing(query):  # a replay may have any lengths
        longest = min(table.shape[1] * size, layout.window or table.shape[1] * size)
    else:
        longest = int(visible.max(initial=1))
        if rows * longest > int(visible.sum()) + (rows - 2) * _CALL_IN_TOKENS:
            return None
    width = -(-longest // size) + 1 + bool(layout.window)
    counting = torch.arange(max(width * size, rows), device=query.device)
    lengths = batch.seq_lens.clamp(min=1)[:, None]  # padding sees one slot of the block of zeros
    oldest = (lengths - (layout.window or lengths)).clamp(min=0)
    columns, base = oldest // size + counting[:width], oldest // size * size
    blocks = table.gather(1, columns.clamp(max=table.shape[1] - 1))
    blocks = blocks.where(columns * size < lengths, layout.num_blocks)
    positions = base + counting[: width * size]
    hidden = (positions < oldest) | (positions >= lengths)
    mask = query.new_zeros(hidden.shape).masked_fill_(hidden, -inf)
    unwritten = counting[:rows, None] * (width * size) + (lengths - base) + counting[:size]
    return _DecodePlan(blocks.flatten(), unwritten.flatten(), mask[:, None, None])


def _decode(
    pool: BlockPool, layer: int, query: torch.Tensor, plan: _DecodePlan, scoring: _Scoring
) -> torch.Tensor:
    # A block's unwritten slots hold an earlier owner's KV, and no mask hides a NaN there.
    keys, values = (
        part.index_fill_(0, plan.unwritten, 0)
        .to(query.dtype)
        .view(len(query), -1, *part.shape[1:])
        .transpose(1, 2)
        for part in pool._select(layer, plan.blocks)
    )
    return _attend(query[:, :, None], keys, values, plan.mask, scoring)[:, :, 0]


def _attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scoring: _Scoring,
) -> torch.Tensor:
    """All are `[sequences, heads, tokens, dim]`, and the mask is added to the scores."""
    rows, heads, count, dim = query.shape
    if _is_fused(scoring) and count > 1:
        return scaled_dot_product_attention(
            query, keys, values, mask, scale=scoring.scale, enable_gqa=True
        )
    grouped = query.reshape(rows, keys.shape[1], -1, dim)  # heads that share KV read it once
    if _is_fused(scoring):
        output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scoring.scale)
        return output.reshape(query.shape)
    scores = (grouped @ keys.mT).view(rows, heads, count, -1) * scoring.scale
    if scoring.softcap is not None:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    if mask is not None:
        scores = scores + mask
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.view(heads, 1, 1).expand(rows, -1, count, 1)], -1)
    weights = scores.softmax(-1, torch.float32)[..., : keys.shape[2]].to(query.dtype)
    return (weights.reshape(*grouped.shape[:3], -1) @ values).view(query.shape)


def _is_fused(scoring: _Scoring) -> bool:
    return scoring.softcap is None and scoring.sinks is None


def _is_capturing(query: torch.Tensor) -> bool:
    return query.is_cuda and torch.cuda.is_current_stream_capturing()
