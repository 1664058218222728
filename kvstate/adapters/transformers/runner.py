"""A model's forward pass over running sequences, with their KV and states in the pool.

Without recurrent layers a step is one pass over one packed row. Recurrent layers mix the tokens of
a row, so each sequence then gets its own, and pieces of equal length share a pass.
"""

import os
from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvstate.adapters.transformers.attention import Attend, LayerCall, PackedModel, attend_to_latent
from kvstate.adapters.transformers.pass_cache import PassCache
from kvstate.adapters.transformers.states import Piece, RecurrentCache
from kvstate.adapters.transformers.support import num_positions
from kvstate.config import CacheConfig
from kvstate.errors import InvalidArgument, InvalidTokens
from kvstate.gpu import Batch, BatchTables, BlockPool, KVShape, paged_attention
from kvstate.gpu.pretrained import ModelLayers
from kvstate.log import LogConfig
from kvstate.manager.handles import SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.model.terms import check_count


class Runner:
    def __init__(
        self,
        model: PreTrainedModel,
        layers: ModelLayers,
        config: CacheConfig,
        log: str | os.PathLike[str] | LogConfig | None = None,
        chunk_tokens: int = 2048,
        steps_singly: bool = False,
    ) -> None:
        self.model = model
        self.chunk_tokens = chunk_tokens
        self._layers, self._steps_singly = layers, steps_singly
        self._writes = [at not in layers.reads[:index] for index, at in enumerate(layers.reads)]
        self._packed = PackedModel(model)
        self._vocabulary: int = model.config.get_text_config(decoder=True).vocab_size
        self._max_length = num_positions(model)
        shape = KVShape.from_transformers(model.config, layers.dtype)
        self.pool = BlockPool.from_shape(config, shape, device=model.device)
        self._states = RecurrentCache(config, self.pool, log) if layers.state else None
        self.cache = (
            KVCacheManager(config, self.pool, log) if self._states is None else self._states
        )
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
        starts = self._starts(sequences, num_tokens)
        return self._compute(sequences, starts, [each.num_tokens for each in sequences], all_logits)

    def prefill(self, sequences: Sequence[SequenceHandle]) -> Tensor:
        """Compute and commit the uncommitted tokens, stopping where states are to be saved."""
        starts = self._starts(sequences, None)
        while stops := self._next_stops(sequences):
            self._compute(list(stops), self._starts(list(stops), None), list(stops.values()))
            for sequence, stop in stops.items():
                self.cache.commit(sequence, stop)
            starts = self._starts(sequences, None)
        logits = self._compute(sequences, starts, [each.num_tokens for each in sequences])
        self.cache.commit_all(sequences)
        return logits

    def _next_stops(self, sequences: Sequence[SequenceHandle]) -> dict[SequenceHandle, int]:
        return {
            each: stop
            for each in (sequences if self._layers.state else ())
            for stop in reversed(each.checkpoints)
            if each.num_committed_tokens < stop < each.num_tokens
        }

    def _compute(
        self,
        sequences: Sequence[SequenceHandle],
        starts: list[int],
        ends: list[int],
        all_logits: bool = False,
    ) -> Tensor:
        tokens = {}
        for sequence, start, end in zip(sequences, starts, ends, strict=True):
            tokens[sequence] = sequence.last_tokens(sequence.num_tokens - start)[: end - start]
            self.check_tokens(tokens[sequence], sequence.num_tokens)
        if (states := self._states) is not None:
            pieces = list(map(states.pieces, sequences, starts, ends))
            return self._compute_pieces(states, pieces, all_logits)
        batch = self._batch(sequences, starts, ends)
        packed = torch.tensor(
            [[t for row in tokens.values() for t in row]], device=self.pool.device
        )
        if all_logits:
            wanted = torch.arange(packed.shape[1], device=packed.device)
        else:
            wanted = batch.query_starts[1:].long() - 1
        cache = PassCache.if_needed(self.model, self._layers)
        attend = self._attention(batch, cache)
        return self._packed(packed, batch.positions[None].clone(), wanted, attend, cache)[0]

    def _compute_pieces(
        self, states: RecurrentCache, pieces: list[list[Piece]], all_logits: bool
    ) -> Tensor:
        found: dict[SequenceHandle, list[Tensor]] = {own[0].sequence: [] for own in pieces}
        for wave in zip_longest(*pieces):
            by_length: dict[int, list[Piece]] = {}
            for piece in filter(None, wave):
                by_length.setdefault(piece.end - piece.start, []).append(piece)
            for rows in by_length.values():
                for piece, logits in zip(
                    rows, self._compute_rows(states, rows, all_logits), strict=True
                ):
                    found[piece.sequence].append(logits)
        return torch.cat(
            [part for own in found.values() for part in own[0 if all_logits else -1 :]]
        )

    def _compute_rows(self, states: RecurrentCache, rows: list[Piece], all_logits: bool) -> Tensor:
        sequences, starts, ends, sources, targets = map(list, zip(*rows, strict=True))
        length, pool = ends[0] - starts[0], self.pool
        batch = self._batch(sequences, starts, ends)
        new = [row.sequence.last_tokens(row.sequence.num_tokens - row.start) for row in rows]
        tokens = torch.tensor([each[:length] for each in new], device=pool.device)
        wanted = torch.arange(0 if all_logits else length - 1, length, device=pool.device)
        cache = PassCache(self.model, self._layers)
        if any(starts):
            cache.load(pool, sources, steps_singly=self._steps_singly)
        positions = batch.positions.view(tokens.shape).clone()
        logits = self._packed(tokens, positions, wanted, self._attention(batch, cache), cache)
        with states.advancing(rows):
            cache.save(pool, targets)
        return logits

    def _attention(self, batch: Batch, cache: PassCache | None) -> Attend:
        """For one pass. Layers are told apart by their order, since several may share a module."""
        layers = zip(self._layers.reads, self._writes, strict=True)

        def attend(call: LayerCall) -> Tensor:
            layer, writes = next(layers)

            def paged(
                queries: Tensor, keys: Tensor, scale: float | None, values: Tensor | None = None
            ) -> Tensor:
                return paged_attention(
                    self.pool,
                    layer,
                    queries,
                    batch,
                    keys=keys if writes else None,
                    values=values if writes else None,
                    scale=scale,
                    softcap=call.options.get("softcap"),
                    sinks=call.options.get("s_aux"),
                )

            if cache is not None and (latent := cache.take_latent()) is not None:
                return attend_to_latent(call, latent, paged)
            return paged(call.queries, call.keys, call.options.get("scaling"), call.values)

        return attend

    def _batch(
        self, sequences: Sequence[SequenceHandle], starts: list[int], ends: list[int]
    ) -> Batch:
        """The step's metadata, in tables that are made anew whenever a step outgrows them."""
        needs = {
            "max_sequences": len(ends),
            "max_tokens": sum(ends) - sum(starts),
            "max_length": max(each.num_tokens for each in sequences),
        }
        tables = self._tables
        if tables is None or any(need > getattr(tables, limit) for limit, need in needs.items()):
            rows, tokens, length = (
                max(2 * need, getattr(tables, limit, 0)) for limit, need in needs.items()
            )
            self._tables = BatchTables(
                self.cache, max_sequences=rows, max_tokens=tokens, max_length=length
            )
            if tables is not None:
                tables.close()
            tables = self._tables
        return tables.update(sequences, starts=starts, ends=ends)

    def _starts(self, sequences: Sequence[SequenceHandle], num_tokens: int | None) -> list[int]:
        """Each sequence's first token to compute."""
        self.cache.can_append(sequences, 0)  # refuses released, foreign and repeated sequences
        if self.model.training:
            raise InvalidArgument("dropout would be cached in training mode; call model.eval()")
        if any(each.num_unnamed_tokens for each in sequences):
            raise InvalidArgument("forward needs every token's id; call resolve first")
        counts = [each.num_tokens - each.num_committed_tokens for each in sequences]
        if not counts or not min(counts):
            raise InvalidArgument("forward needs sequences that each have an uncommitted token")
        if num_tokens is not None:
            counts = [check_count("num_tokens", num_tokens, 1, min(counts))] * len(counts)
        return [each.num_tokens - count for each, count in zip(sequences, counts, strict=True)]
