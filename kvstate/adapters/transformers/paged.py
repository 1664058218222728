"""`PagedModel`: a transformers model, a pool and its manager."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Self, cast, overload

from torch import Tensor
from transformers import PreTrainedModel

from kvstate.adapters.transformers.completions import Completion, whole_sequences
from kvstate.adapters.transformers.groups import with_groups
from kvstate.adapters.transformers.options import resolve_options
from kvstate.adapters.transformers.prompts import Prompt, read_prompts, with_boundaries, with_terms
from kvstate.adapters.transformers.runner import Runner
from kvstate.adapters.transformers.support import checked_layers
from kvstate.adapters.transformers.trial import must_step_singly
from kvstate.adapters.transformers.turn import Turn
from kvstate.adapters.transformers.weights import WeightsName
from kvstate.arguments import Tokens, check_sequences
from kvstate.config import CacheConfig
from kvstate.errors import InvalidArgument, InvalidTokens, RequestTooLarge
from kvstate.gpu import BlockPool
from kvstate.log import LogConfig
from kvstate.manager.handles import SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.model import ReuseScope
from kvstate.model.terms import check_count
from kvstate.planning.capacity import Budget
from kvstate.planning.retention import Retention
from kvstate.stores import PrefixStore
from kvstate.stores.backends import Place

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
        store: Place | None = None,
        revision: str | None = None,
    ) -> None:
        """It makes a pool on the model's device, or raises `UnsupportedModel`.

        A config without `groups` gets one for each kind of layer.
        `generate` computes a long prompt `chunk_tokens` at a time. With a `store`, which is a
        folder or a URL, it loads and saves prefixes there. They are kept under a digest of the
        weights, or under `revision` if that is given.
        """
        chunk_tokens = check_count("chunk_tokens", chunk_tokens, 1)
        layers = checked_layers(model)
        config = with_groups(config, model)
        steps_singly = must_step_singly(model, layers)
        self._runner = Runner(model, layers, config, log, chunk_tokens, steps_singly)
        self._weights = WeightsName(model)
        if store is not None:
            name = self._weights if revision is None else revision
            try:
                PrefixStore(self.cache, store, model=name)
            except BaseException:
                self.close()
                raise

    @property
    def model(self) -> PreTrainedModel:
        return self._runner.model

    @property
    def cache(self) -> KVCacheManager:
        return self._runner.cache

    @property
    def pool(self) -> BlockPool:
        return self._runner.pool

    @property
    def store(self) -> PrefixStore | None:
        """`generate` uses every open store of the cache. This is the first."""
        return cast(PrefixStore | None, next(iter(self.cache._stores), None))

    def forward(
        self,
        sequences: Sequence[SequenceHandle],
        *,
        num_tokens: int | None = None,
        all_logits: bool = False,
    ) -> Tensor:
        """Write the KV of the sequences' uncommitted tokens. Commits nothing.

        With `num_tokens`, only the last so many of each are computed. Returns a row of logits for
        each sequence's last token, or with `all_logits` for each token computed. A recurrent
        state takes each token once, so only draft tokens can be computed again.
        """
        listed = check_sequences(sequences)
        self._refuse_new_weights()
        return self._runner.forward(listed, num_tokens=num_tokens, all_logits=all_logits)

    def prefill(self, sequences: Sequence[SequenceHandle]) -> Tensor:
        """Compute and commit the sequences' uncommitted tokens, and return the last ones' logits.

        With recurrent layers it stops at each sequence's `checkpoints`, so those states are cached.
        """
        self._refuse_new_weights()
        return self._runner.prefill(check_sequences(sequences))

    @overload
    def generate(
        self,
        prompts: Iterable[Tokens],
        *,
        attention_mask: Any = None,
        scope: ReuseScope | Iterable[ReuseScope | None] | None = None,
        retention: Retention | Iterable[Retention | None] | None = None,
        request_ids: Iterable[str | int | None] | None = None,
        store: bool = True,
        boundaries: Iterable[Iterable[int]] | None = None,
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
        scope: ReuseScope | Iterable[ReuseScope | None] | None = None,
        retention: Retention | Iterable[Retention | None] | None = None,
        request_ids: Iterable[str | int | None] | None = None,
        store: bool = True,
        boundaries: Iterable[Iterable[int]] | None = None,
        **options: Any,
    ) -> Any:
        """Continue prompts, with the options of transformers' `generate`.

        Given `prompts`, it returns `num_return_sequences` completions for each, in order. Given
        `input_ids`, it returns what transformers does. Prompts that do not fit the pool together
        are served in turns. `boundaries` lists for each prompt the positions, not counting padding,
        at which later prompts may part from it. `scope` and `retention` are one for all prompts,
        or a list with one for each, as `request_ids` is.
        """
        is_drop_in = input_ids is not None
        if is_drop_in and prompts is not None:
            raise InvalidArgument("generate takes prompts or input_ids, not both")
        resolved = resolve_options(self.model, options)
        rows = input_ids if is_drop_in else prompts
        batch = with_boundaries(
            read_prompts(rows, attention_mask, resolved, self._runner), boundaries
        )
        batch = with_terms(batch, scope, retention, request_ids)
        if not batch:
            if is_drop_in:
                raise InvalidTokens("input_ids has no rows")
            return []
        width = max(len(prompt.given) for prompt in batch)
        # The last token is never fed back, so it takes no slot.
        budget = Budget(resolved.max_new_tokens(width) - 1, resolved.rows_per_prompt)
        self._refuse_new_weights()
        self._refuse_if_too_large(batch, budget)
        wants_dict = is_drop_in and resolved.config.return_dict_in_generate
        completions: list[Completion] = []
        new_tokens: list[Tensor] = []
        served = 0
        while served < len(batch):
            with Turn(self._runner, resolved, width, served) as turn:
                served += turn.admit(batch[served:], budget, store)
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
        """Close the cache, its log and its store. The model stays usable by itself."""
        self.cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse_new_weights(self) -> None:
        """Saved under the old weights' name, their KV would mislead other workers and runs."""
        if self.store and not self.store._may_have_new_weights and self._weights.is_stale:
            raise InvalidArgument(
                "the model's weights have changed since the store named them; "
                "call cache.clear(), or load the weights before making the PagedModel"
            )

    def _refuse_if_too_large(self, batch: list[Prompt], budget: Budget) -> None:
        """Before any work. What a window group needs depends on the hit, so `admit` judges that."""
        if self.cache.layout.arena:  # the groups compete, and `admit` names the smallest budget
            prompt = max(batch, key=lambda each: len(each.tokens))
            longest, scope, chunk = prompt.tokens, prompt.scope, self._runner.chunk_tokens
            if not self.cache.can_admit(longest, scope, chunk_tokens=chunk, reserve=budget):
                # This raises, unless a pin has expired since.
                sequence = self.cache.admit(longest, scope, chunk_tokens=chunk, reserve=budget)
                self.cache.release(sequence)
            return
        for length in {len(prompt.tokens) for prompt in batch}:
            needs = self.cache.blocks_needed(
                length, max_new_tokens=budget.max_new_tokens, beam_width=budget.beam_width
            )
            for index, group in enumerate(self.cache.layout.groups):
                if group.window is None and needs[index] > group.num_blocks:
                    raise RequestTooLarge(needs[index], group.num_blocks, index)
