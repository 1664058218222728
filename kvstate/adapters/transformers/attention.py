"""Replacing a model's attention for the length of one forward pass.

transformers looks attention up by the name in the model's config and hands it the pass's keyword
arguments. It builds no mask for a name that it does not know, and no cache with `use_cache=False`.
The tokens of all sequences are packed into one row, and their positions are given.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

_NAME = "kvstate"


class LayerCall(NamedTuple):
    """What one layer asks of attention. Tensors are `[tokens, heads, dim]`."""

    layer: int
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    options: dict[str, Any]


Attend = Callable[[LayerCall], Tensor]


class PackedModel:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        self._picks_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    @torch.no_grad()
    def __call__(self, tokens: Tensor, positions: Tensor, wanted: Tensor, attend: Attend) -> Tensor:
        """The logits of the tokens at the indices `wanted`."""
        options = {"logits_to_keep": wanted} if self._picks_logits else {}
        usual = self._config._attn_implementation
        self._config._attn_implementation = _NAME
        try:
            logits: Tensor = self._model(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                return_dict=True,
                kvstate_attend=attend,
                **options,
            ).logits[0]
        finally:
            self._config._attn_implementation = usual
        return logits if self._picks_logits else logits[wanted]


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None = None,
    *,
    kvstate_attend: Attend,
    **options: Any,
) -> tuple[Tensor, None]:
    call = LayerCall(
        module.layer_idx,
        queries[0].transpose(0, 1),
        keys[0].transpose(0, 1),
        values[0].transpose(0, 1),
        attention_mask,
        options,
    )
    return kvstate_attend(call)[None], None


AttentionInterface.register(_NAME, _attention)
