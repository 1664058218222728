"""Causal attention over the pool in plain torch, for the CPU and for checking kernels."""

from math import inf
from typing import NamedTuple

import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

from kvstate.gpu.attention.plan import shared_plan
from kvstate.gpu.pool import BlockPool
from kvstate.gpu.tables.batch import Batch, check_batch
from kvstate.model.terms import InvalidArgument

_MASKED_QUERIES = 512  # at a time, which bounds the mask and skips most of what it would hide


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
    keys: torch.Tensor | None = None,
    values: torch.Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend from the step's packed `[tokens, heads, dim]` queries. Padding gives zeros.

    The step's `keys` and `values` are written first, if given. Query heads may be a multiple of the
    KV heads, and the layer's window applies. `softcap` bounds the scores with tanh; `sinks` has one
    extra logit for each head.
    """
    views = pool._layer(layer)
    _check(pool, query, batch)
    plan = shared_plan(pool, views, batch, query)
    pool.wait_for_copies()
    if keys is not None:
        views.write(plan.written, keys, values)
    elif values is not None:
        raise InvalidArgument("values were given without their keys")
    scoring = _Scoring(query.shape[2] ** -0.5 if scale is None else scale, softcap, sinks)
    outputs = []
    for piece in plan.pieces:
        views.read(piece.rows, piece.buffer)
        seen = views.decode(piece.keys, 0), views.decode(piece.values, 1)
        if seen[0].dtype != query.dtype:
            seen = seen[0].to(query.dtype), seen[1].to(query.dtype)
        queries = query if piece.queries is None else query[piece.queries]
        if queries.shape[0] == piece.keys.shape[0]:
            outputs.append(_attend(queries, *seen, piece.mask, scoring))
        else:
            outputs += _causal(queries, *seen, pool.layout.groups[views.group].window, scoring)
    if plan.num_unanswered or not outputs:
        outputs.append(query.new_zeros(plan.num_unanswered, *query.shape[1:]))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _check(pool: BlockPool, query: torch.Tensor, batch: Batch) -> None:
    check_batch(batch)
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
    count, earlier = len(query), keys.shape[2] - len(query)
    query = query.transpose(0, 1)[None]
    is_plain = not earlier and (window or inf) >= count and _is_fused(scoring)
    if is_plain and _has_flash_kernel(query, keys, values):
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


def _attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scoring: _Scoring,
) -> torch.Tensor:
    """Keys and values are `[sequences, heads, tokens, dim]`. So is the query, or it has no tokens.

    The mask is added to the scores.
    """
    rows, heads, dim = query.shape[0], query.shape[1], query.shape[-1]
    count = query.shape[2] if query.ndim == 4 else 1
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


def _has_flash_kernel(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> bool:
    """Without one, torch would score all tokens against all at once, for each head."""
    return query.is_cpu or (
        query.is_cuda
        and can_use_flash_attention(SDPAParams(query, keys, values, None, 0.0, True, True))
    )


def _is_fused(scoring: _Scoring) -> bool:
    return scoring.softcap is None and scoring.sinks is None
