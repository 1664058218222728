"""`PagedModel`: a transformers model, a pool and its manager."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvstate.adapters.transformers.completions import Completion
from kvstate.adapters.transformers.options import resolve
from kvstate.adapters.transformers.runner import Runner
from kvstate.adapters.transformers.support import examine, refusal, trial
from kvstate.adapters.transformers.turn import Turn
from kvstate.config import AttentionGroup, CacheConfig
from kvstate.errors import ConfigError, InvalidArgument, InvalidTokens, RequestTooLarge
from kvstate.gpu import BlockPool, KVShape, attention_windows
from kvstate.manager.arguments import Tokens, check_sequences, pack_prompt
from kvstate.manager.capacity import Budget
from kvstate.manager.manager import KVCacheManager
from kvstate.manager.sequence import SequenceHandle
from kvstate.model import ReuseScope, unpack_tokens
from kvstate.model.terms import check_count

if TYPE_CHECKING:
    from kvstate.log import LogConfig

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
        log: "str | os.PathLike[str] | LogConfig | None" = None,
        chunk_tokens: int = 2048,
    ) -> None:
        """Make a pool on the model's device, or raise `UnsupportedModel`.

        A config without `groups` gets one for each kind of layer, of `num_blocks` each.
        `generate` computes a long prompt `chunk_tokens` at a time.
        """
        chunk_tokens = check_count("chunk_tokens", chunk_tokens, 1)
        shape = examine(model)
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

    def generate(
        self,
        prompts: Iterable[Tokens],
        *,
        scope: ReuseScope | None = None,
        store: bool = True,
        **options: Any,
    ) -> list[Completion]:
        """Continue unpadded prompts, with the options of transformers' `generate`.

        Returns `num_return_sequences` completions for each prompt, in order. Prompts that do not
        fit the pool together are served in turns.
        """
        batch = self._checked_prompts(prompts)
        if not batch:
            return []
        width = max(map(len, batch))
        resolved = resolve(self.model, options, width)
        # The last token is never fed back, so it takes no slot.
        budget = Budget(resolved.max_new_tokens - 1, resolved.rows_per_prompt)
        self._refuse_if_too_large(batch, budget)
        completions: list[Completion] = []
        served = 0
        while served < len(batch):
            with Turn(self._runner, resolved, width, served) as turn:
                served += turn.admit(batch[served:], scope, budget, store)
                if served < len(batch) and options.get("streamer") is not None:
                    raise InvalidArgument("a streamer needs a batch that fits the pool at once")
                completions += turn.generate()
        return completions

    def close(self) -> None:
        """Close the cache and its log. The model stays usable by itself."""
        self.cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked_prompts(self, prompts: Iterable[Tokens]) -> list[list[int]]:
        if isinstance(prompts, Tensor):
            prompts = prompts.cpu()
        if not isinstance(prompts, Iterable):
            raise InvalidTokens(f"prompts must be a list of token lists, not {prompts!r:.60}")
        batch = []
        for index, prompt in enumerate(prompts):
            try:
                on_host = prompt.cpu() if isinstance(prompt, Tensor) else prompt
                tokens = unpack_tokens(pack_prompt(on_host, self.cache.config.max_tokens))
                self._runner.check_tokens(tokens, len(tokens))
            except InvalidTokens as error:
                raise InvalidTokens(f"prompt {index} of the list of prompts: {error}") from None
            batch.append(tokens)
        return batch

    def _refuse_if_too_large(self, batch: list[list[int]], budget: Budget) -> None:
        """Before any work. What a window group needs depends on the hit, so `admit` judges that."""
        for length in set(map(len, batch)):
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
    with trial(model), torch.no_grad(), runner.cache as cache:
        expected = model(input_ids=torch.tensor([tokens], device=model.device)).logits[0, -1]
        other, sequence = cache.admit([4, 3]), cache.admit(tokens[:-1])
        runner.forward([other, sequence])
        cache.commit(sequence)
        cache.extend(sequence, tokens[-1:])
        found = runner.forward([sequence])[0]
    finite = expected.isfinite()
    tolerance = 0.005 if model.dtype.itemsize >= 4 else 0.1
    if not (found - expected)[finite].float().norm() <= tolerance * expected[finite].float().norm():
        raise refusal(model, "its logits change when its KV comes from a pool")
