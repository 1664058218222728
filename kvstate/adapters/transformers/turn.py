"""One turn: as many of a call's prompts as the pool can see through to their end.

transformers' own `generate` chooses the tokens, so every rule about them is its own. It runs on a
stand-in for the model, with no cache, and so shows each row in full at every step. Each row
continues a row of the step before; that is all that is needed to fork and prune sequences. Equal
rows share one sequence, so a prompt is computed once however many beams it has.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from kvstate.adapters.transformers.completions import (
    Completion,
    RecordedStops,
    left_padded,
    read_completions,
)
from kvstate.adapters.transformers.options import FIXED_SETTINGS, Options
from kvstate.adapters.transformers.prompts import Prompt
from kvstate.adapters.transformers.runner import Runner
from kvstate.arguments import check_scope
from kvstate.errors import OutOfBlocks, QuotaExceeded
from kvstate.manager.handles import SequenceHandle
from kvstate.planning.capacity import Budget
from kvstate.stores import PrefixStore

_Row = tuple[int, ...]  # the number of its prompt in the turn, then its new tokens


class Turn:
    def __init__(self, runner: Runner, options: Options, width: int, first_prompt: int) -> None:
        self._runner, self._cache, self._options = runner, runner.cache, options
        self._width, self._first_prompt = width, first_prompt
        self._prompts: list[Prompt] = []
        self._num_reused: list[int] = []
        self._sequences: list[SequenceHandle] = []
        self._rows: dict[_Row, int] = {}  # to the index of its sequence
        self._prompt_logits: list[Tensor] = []
        self._stops = RecordedStops()
        self._stores, self._saves = cast(tuple[PrefixStore, ...], runner.cache._stores), False
        self._ended: list[SequenceHandle] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for sequence in self._sequences:
            if not sequence.is_released:
                self._cache.release(sequence)
        if error is None:
            self._save([*self._ended, *self._sequences])

    def admit(self, prompts: Sequence[Prompt], budget: Budget, store: bool) -> int:
        """Admit and prefill prompts until one does not fit, and return how many did."""
        chunk, self._saves = self._runner.chunk_tokens, store
        for prompt in prompts:
            if store and self._gains_by_waiting(prompt):
                self._prefill()
            for place in self._stores:
                if self._cache.can_admit(
                    prompt.tokens, prompt.scope, chunk_tokens=chunk, reserve=budget
                ):
                    place.prefetch(prompt.tokens, prompt.scope).finish()
            try:
                sequence = self._cache.admit(
                    prompt.tokens,
                    prompt.scope,
                    retention=prompt.retention,
                    request_id=prompt.request_id,
                    chunk_tokens=chunk,
                    reserve=budget,
                    store=store,
                    boundaries=prompt.boundaries,
                )
            except (OutOfBlocks, QuotaExceeded):
                if not self._prompts:
                    raise
                break
            self._sequences.append(sequence)
            self._rows[len(self._prompts),] = len(self._prompts)
            self._prompts.append(prompt)
            self._num_reused.append(sequence.num_reused_tokens)
            waiting = self._sequences[len(self._prompt_logits) :]
            if sum(each.num_tokens - each.num_committed_tokens for each in waiting) >= chunk:
                self._prefill()
        self._prefill()
        return len(self._prompts)

    def generate(self, *, skip_ended: bool) -> Any:
        """transformers' output. Padding goes on the left, so each row ends with its last token."""
        width, pad = self._width, self._options.pad_token or 0
        tokens = left_padded([each.padding + each.tokens for each in self._prompts], width, pad)
        mask = left_padded([[1] * len(each.tokens) for each in self._prompts], width, 0)
        arguments = dict(self._options.arguments)
        if (allowed := arguments.get("prefix_allowed_tokens_fn")) is not None:
            first = self._first_prompt
            arguments["prefix_allowed_tokens_fn"] = lambda index, row: allowed(first + index, row)
        device = self._runner.model.device
        return self._stand_in(skip_ended and not self._options.is_beam_search).generate(
            tokens.to(device), attention_mask=mask.to(device), **arguments
        )

    def completions(self, output: Any) -> list[Completion]:
        return read_completions(
            output,
            self._stops,
            width=self._width,
            first_prompt=self._first_prompt,
            num_reused=self._num_reused,
        )

    def _save(self, sequences: Sequence[SequenceHandle]) -> None:
        for place in self._stores if self._saves else ():
            for sequence in sequences:
                place.save(sequence)

    def _gains_by_waiting(self, prompt: Prompt) -> bool:
        """Whether a prompt that is admitted but not computed has a block more to share."""
        tokens, scope = prompt.tokens, check_scope(prompt.scope)
        waiting = self._prompts[len(self._prompt_logits) :]
        rivals = [other.tokens for other in waiting if check_scope(other.scope) == scope]
        if not rivals:
            return False
        length = self._cache.match(tokens, scope) + self._cache.config.tokens_per_block
        return length <= len(tokens) and any(other[:length] == tokens[:length] for other in rivals)

    def _prefill(self) -> None:
        """Compute the waiting prompts in one pass. Only the last can be longer than a chunk."""
        waiting = self._sequences[len(self._prompt_logits) :]
        if not waiting:
            return
        self._prompt_logits.extend(self._runner.prefill(waiting))
        last, prompt, chunk = waiting[-1], self._prompts[-1].tokens, self._runner.chunk_tokens
        for start in range(last.num_tokens, len(prompt), chunk):
            self._cache.extend(last, prompt[start : start + chunk])
            self._prompt_logits[-1] = self._runner.prefill([last])[0]
        self._save(waiting)  # now, so that other workers need not wait for the last token

    def _step(self, input_ids: Tensor, ended: Collection[int]) -> CausalLMOutput:
        """The next token's logits for each of transformers' rows."""
        per_prompt = self._options.rows_per_prompt
        # On an accelerator, transformers may take one step past the end and then discard it.
        if input_ids.shape[1] == self._width or len(ended) == len(input_ids):
            logits = torch.stack(self._prompt_logits).repeat_interleave(per_prompt, dim=0)
            return CausalLMOutput(logits=logits[:, None])
        rows = [
            None if index in ended else (index // per_prompt, *tokens)
            for index, tokens in enumerate(input_ids[:, self._width :].tolist())
        ]
        live = [row for row in dict.fromkeys(rows) if row is not None]
        parents = [self._rows[row[:-1]] for row in live]
        if parents != list(range(len(self._sequences))):
            before, self._sequences = self._sequences, self._cache.reorder(self._sequences, parents)
            if self._stores and not self._options.is_beam_search:
                self._ended += [sequence for sequence in before if sequence.is_released]
        self._rows = {row: index for index, row in enumerate(live)}
        self._cache.append(self._sequences, [row[-1] for row in live])
        logits = self._runner.prefill(self._sequences)
        # An ended row is given padding whatever its logits are, so any will do.
        return CausalLMOutput(logits=logits[[self._rows[row] if row else 0 for row in rows], None])

    def _stand_in(self, skip_ended: bool) -> Any:
        """A shallow copy of the model, whose forward pass is `_step`."""
        model: Any = self._runner.model
        ended = self._stops.lengths if skip_ended else {}

        def fixed_config(*arguments: Any, **options: Any) -> Any:
            config, others = model._prepare_generation_config(*arguments, **options)
            vars(config).update(FIXED_SETTINGS)
            return config, others

        def watched_criteria(*arguments: Any, **options: Any) -> RecordedStops:
            self._stops.extend(model._get_stopping_criteria(*arguments, **options))
            return self._stops

        stand_in = copy.copy(model)
        vars(stand_in).update(
            forward=lambda input_ids, attention_mask=None, **_: self._step(input_ids, ended),
            prepare_inputs_for_generation=lambda input_ids, **kwargs: {"input_ids": input_ids},
            _prepare_generation_config=fixed_config,
            _get_stopping_criteria=watched_criteria,
            _compiled_call_impl=None,
            _forward_hooks={},  # they run with the model itself
            _forward_pre_hooks={},
        )
        return stand_in
