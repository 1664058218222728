"""`PagedModel`: a transformers model, a pool and its manager."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Self, overload

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvstate.adapters.transformers.completions import Completion, whole_sequences
from kvstate.adapters.transformers.options import resolve_options
from kvstate.adapters.transformers.prompts import Prompt, read_prompts
from kvstate.adapters.transformers.runner import Runner
from kvstate.adapters.transformers.support import checked_shape, differs, refusal, trial_pass
from kvstate.adapters.transformers.turn import Turn
from kvstate.arguments import Tokens, check_sequences
from kvstate.config import AttentionGroup, CacheConfig
from kvstate.errors import ConfigError, InvalidArgument, InvalidTokens, RequestTooLarge
from kvstate.gpu import BlockPool, KVShape, attention_windows
from kvstate.log import LogConfig
from kvstate.manager.handles import SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.model import ReuseScope
from kvstate.model.terms import check_count
from kvstate.planning.capacity import Budget

_DEFAULT_CONFIG = CacheConfig(num_blocks=1024)


class PagedModel:
    """Runs a causal language model with its KV in a pool, so that prompts reuse earlier work.

    The model is changed only during a forward pass. One thread uses the two at a time.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        config: CacheConfig = _DEFAULT_CONFIG,
        *,
        log: str | os.PathLike[str] | LogConfig | None = None,
        chunk_tokens: int = 2048,
    ) -> None:
        """Make a pool on the model's device, or raise `UnsupportedModel`.

        A config without `groups` gets one for each kind of layer, of `num_blocks` each.
        `generate` computes a long prompt `chunk_tokens` at a time.
        """
        chunk_tokens = check_count("chunk_tokens", chunk_tokens, 1)
        shape = checked_shape(model)
        config = _with_groups(config, model)
        _compare_with_plain(model, shape)
        self._runner = Runner(model, shape, config, log, chunk_tokens)

    @property
    def model(self) -> PreTrainedModel:
        return self._runner.model

    @property
    def cache(self) -> KVCacheManager:
        return self._runner.cache

    @property
    def pool(self) -> BlockPool:
        return self._runner.pool

    def forward(
        self,
        sequences: Sequence[SequenceHandle],
        *,
        num_tokens: int | None = None,
        all_logits: bool = False,
    ) -> Tensor:
        """Write the KV of the sequences' uncommitted tokens, in one pass. Commits nothing.

        With `num_tokens`, only the last so many of each are computed. Returns a row of logits for
        each sequence's last token, or with `all_logits` for each token computed.
        """
        listed = check_sequences(sequences)
        return self._runner.forward(listed, num_tokens=num_tokens, all_logits=all_logits)

    @overload
    def generate(
        self,
        prompts: Iterable[Tokens],
        *,
        attention_mask: Any = None,
        scope: ReuseScope | None = None,
        store: bool = True,
        **options: Any,
    ) -> list[Completion]: ...

    @overload
    def generate(self, *, input_ids: Any, **options: Any) -> Any: ...

    def generate(
        self,
        prompts: Iterable[Tokens] | None = None,
        *,
        input_ids: Any = None,
        attention_mask: Any = None,
        scope: ReuseScope | None = None,
        store: bool = True,
        **options: Any,
    ) -> Any:
        """Continue prompts, with the options of transformers' `generate`.

        Given `prompts`, it returns `num_return_sequences` completions for each, in order. Given
        `input_ids`, it returns what transformers does. Prompts that do not fit the pool together
        are served in turns.
        """
        is_drop_in = input_ids is not None
        if is_drop_in and prompts is not None:
            raise InvalidArgument("generate takes prompts or input_ids, not both")
        resolved = resolve_options(self.model, options)
        rows = input_ids if is_drop_in else prompts
        batch = read_prompts(rows, attention_mask, resolved, self._runner)
        if not batch:
            if is_drop_in:
                raise InvalidTokens("input_ids has no rows")
            return []
        width = max(len(prompt.given) for prompt in batch)
        # The last token is never fed back, so it takes no slot.
        budget = Budget(resolved.max_new_tokens(width) - 1, resolved.rows_per_prompt)
        self._refuse_if_too_large(batch, budget)
        wants_dict = is_drop_in and resolved.config.return_dict_in_generate
        completions: list[Completion] = []
        new_tokens: list[Tensor] = []
        served = 0
        while served < len(batch):
            with Turn(self._runner, resolved, width, served) as turn:
                served += turn.admit(batch[served:], scope, budget, store)
                if served < len(batch) and (wants_dict or options.get("streamer") is not None):
                    cause = "return_dict_in_generate" if wants_dict else "a streamer"
                    raise InvalidArgument(f"{cause} needs a batch that fits the pool at once")
                # With no token to end on, transformers goes on writing rows that have stopped.
                output = turn.generate(skip_ended=bool(resolved.end_tokens) or not is_drop_in)
                if is_drop_in:
                    new_tokens += output.sequences[:, width:]
                else:
                    completions += turn.completions(output)
        if not is_drop_in:
            return completions
        device = input_ids.device if isinstance(input_ids, Tensor) else self.model.device
        output.sequences = whole_sequences(batch, new_tokens, resolved).to(device)
        return output if wants_dict else output.sequences

    def close(self) -> None:
        """Close the cache and its log. The model stays usable by itself."""
        self.cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse_if_too_large(self, batch: list[Prompt], budget: Budget) -> None:
        """Before any work. What a window group needs depends on the hit, so `admit` judges that."""
        for length in {len(prompt.tokens) for prompt in batch}:
            needs = self.cache.blocks_needed(
                length, max_new_tokens=budget.max_new_tokens, beam_width=budget.beam_width
            )
            for index, group in enumerate(self.cache.layout.groups):
                if group.window is None and needs[index] > group.num_blocks:
                    raise RequestTooLarge(needs[index], group.num_blocks, index)


def _with_groups(config: CacheConfig, model: PreTrainedModel) -> CacheConfig:
    if not isinstance(config, CacheConfig):
        raise ConfigError(f"config must be a CacheConfig, not {type(config).__name__}")
    needed, given = list(attention_windows(model.config)), [group.window for group in config.groups]
    if config.groups == (AttentionGroup(),):
        return config.model_copy(update={"groups": tuple(AttentionGroup(window=w) for w in needed)})
    if given != needed:
        raise ConfigError(f"the model needs groups with the windows {needed}, not {given}")
    return config


def _compare_with_plain(model: PreTrainedModel, shape: KVShape) -> None:
    """Catch what no config tells, such as layers that ignore positions or mix tokens themselves."""
    config = _with_groups(CacheConfig(num_blocks=4, tokens_per_block=4), model)
    runner, tokens = Runner(model, shape, config), [5, 6, 7, 8, 9, 10]
    with trial_pass(model), torch.no_grad(), runner.cache as cache:
        expected = model(input_ids=torch.tensor([tokens], device=model.device)).logits[0, -1]
        other, sequence = cache.admit([4, 3]), cache.admit(tokens[:-1])
        runner.forward([other, sequence])
        cache.commit(sequence)
        cache.extend(sequence, tokens[-1:])
        found = runner.forward([sequence])[0]
    if differs(found, expected, 0.005 if model.dtype.itemsize >= 4 else 0.1):
        raise refusal(model, "its logits change when its KV comes from a pool")
