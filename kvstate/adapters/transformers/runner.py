"""A model's forward pass over running sequences, with their KV in the pool."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvstate.adapters.transformers.attention import LayerCall, PackedModel
from kvstate.adapters.transformers.support import num_positions
from kvstate.config import CacheConfig
from kvstate.errors import InvalidArgument, InvalidTokens
from kvstate.gpu import Batch, BatchTables, BlockPool, KVShape, paged_attention
from kvstate.log import LogConfig
from kvstate.manager.handles import SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.model.terms import check_count


class Runner:
    def __init__(
        self,
        model: PreTrainedModel,
        shape: KVShape,
        config: CacheConfig,
        log: str | os.PathLike[str] | LogConfig | None = None,
        chunk_tokens: int = 2048,
    ) -> None:
        self.model = model
        self.chunk_tokens = chunk_tokens
        self._packed = PackedModel(model)
        self._vocabulary: int = model.config.get_text_config(decoder=True).vocab_size
        self._max_length = num_positions(model)
        self.pool = BlockPool.from_shape(config, shape, device=model.device)
        self.cache = KVCacheManager(config, self.pool, log)
        self._tables: BatchTables | None = None

    def check_tokens(self, tokens: Sequence[int], length: int) -> None:
        """Refuse the last tokens of a sequence of `length` if the model cannot embed them."""
        if (largest := max(tokens)) >= self._vocabulary:
            raise InvalidTokens(
                f"token id {largest} is outside the model's vocabulary of {self._vocabulary}"
            )
        if self._max_length is not None and length > self._max_length:
            raise InvalidTokens(
                f"{length} tokens are more than the model's {self._max_length} positions"
            )

    def forward(
        self,
        sequences: Sequence[SequenceHandle],
        *,
        num_tokens: int | None = None,
        all_logits: bool = False,
    ) -> Tensor:
        counts = self._counts(sequences, num_tokens)
        tokens: list[int] = []
        for sequence, count in zip(sequences, counts, strict=True):
            self.check_tokens(new := sequence.tokens[-count:], sequence.num_tokens)
            tokens += new
        pool, batch = self.pool, self._batch(sequences, counts)

        def attend(call: LayerCall) -> Tensor:
            return paged_attention(
                pool,
                call.layer,
                call.queries,
                batch,
                keys=call.keys,
                values=call.values,
                scale=call.options.get("scaling"),
                softcap=call.options.get("softcap"),
                sinks=call.options.get("s_aux"),
            )

        packed = torch.tensor(tokens, device=pool.device)
        if all_logits:
            wanted = torch.arange(len(tokens), device=pool.device)
        else:
            wanted = batch.query_starts[1:].long() - 1
        return self._packed(packed, batch.positions.clone(), wanted, attend)

    def _batch(self, sequences: Sequence[SequenceHandle], counts: list[int]) -> Batch:
        """The step's metadata, in tables that are made anew whenever a step outgrows them."""
        ends = np.array([sequence.num_tokens for sequence in sequences])
        needs = {"max_sequences": len(ends), "max_tokens": sum(counts), "max_length": ends.max()}
        tables = self._tables
        if tables is None or any(need > getattr(tables, limit) for limit, need in needs.items()):
            rows, tokens, length = (
                max(2 * int(need), getattr(tables, limit, 0)) for limit, need in needs.items()
            )
            self._tables = BatchTables(
                self.cache, max_sequences=rows, max_tokens=tokens, max_length=length
            )
            if tables is not None:
                tables.close()
            tables = self._tables
        return tables.update(sequences, starts=ends - counts)

    def _counts(self, sequences: Sequence[SequenceHandle], num_tokens: int | None) -> list[int]:
        """How many tokens of each sequence to compute."""
        self.cache.can_append(sequences, 0)  # refuses released, foreign and repeated sequences
        if self.model.training:
            raise InvalidArgument("dropout would be cached in training mode; call model.eval()")
        counts = [each.num_tokens - each.num_committed_tokens for each in sequences]
        if not counts or not min(counts):
            raise InvalidArgument("forward needs sequences that each have an uncommitted token")
        if num_tokens is None:
            return counts
        return [check_count("num_tokens", num_tokens, 1, min(counts))] * len(counts)
