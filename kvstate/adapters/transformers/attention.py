"""Replacing a model's attention for the length of one forward pass.

transformers looks attention up by the name in the model's config. It builds no mask for a name that
it does not know, and no cache with `use_cache=False`. The tokens of all sequences are packed into
one row, and their positions are given. A model with recurrent layers gets a row for each sequence.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, Cache, PreTrainedModel

_NAME = "kvstate"


class LayerCall(NamedTuple):
    """What one layer asks of attention. Tensors are `[tokens, heads, dim]`."""

    module: Any
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    is_causal: bool
    options: dict[str, Any]


Attend = Callable[[LayerCall], Tensor]
# Not a keyword of the forward pass, since some models do not hand those on to attention.
_attend: ContextVar[Attend] = ContextVar("kvstate_attend")


class PackedModel:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        parameters = inspect.signature(model.forward).parameters
        self._picks_logits = "logits_to_keep" in parameters
        self._cache_keyword = "cache" if "cache" in parameters else "past_key_values"

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        wanted: Tensor,
        attend: Attend,
        cache: Cache | None = None,
    ) -> Tensor:
        """Tokens and positions are `[rows, length]`. Returns each row's logits at `wanted`."""
        options: dict[str, Any] = {"logits_to_keep": wanted} if self._picks_logits else {}
        if cache is not None:
            options[self._cache_keyword] = cache
        usual = self._config._attn_implementation
        outer = _attend.set(attend)
        try:
            self._config._attn_implementation = _NAME
            with torch.inference_mode():
                logits: Tensor = self._model(
                    input_ids=tokens,
                    position_ids=positions,
                    use_cache=False,
                    return_dict=True,
                    **options,
                ).logits
        finally:
            self._config._attn_implementation = usual
            _attend.reset(outer)
        # A copy in either case, since callers may not change a tensor made in inference mode.
        return logits.clone() if self._picks_logits else logits[:, wanted]


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    call = LayerCall(
        module,
        queries.transpose(1, 2).flatten(0, 1),
        keys.transpose(1, 2).flatten(0, 1),
        values.transpose(1, 2).flatten(0, 1),
        attention_mask,
        getattr(module, "is_causal", True) if is_causal is None else is_causal,
        options,
    )
    return torch.unflatten(_attend.get()(call), 0, (len(queries), -1)), None


def attend_to_latent(
    call: LayerCall, latent: Tensor, attend: Callable[[Tensor, Tensor, float], Tensor]
) -> Tensor:
    """Latent attention without expanding the past: the projection moves to queries and outputs.

    `attend` takes the queries, the latent and the scale, and uses the latent as keys and values.
    """
    projection, (_, heads, dim) = call.module.kv_b_proj, call.values.shape
    rank = call.module.kv_lora_rank
    if type(projection) is torch.nn.Linear:
        weight = projection.weight
    else:  # such as a layer with LoRA, or a quantized one
        weight = projection(torch.eye(rank, dtype=latent.dtype, device=latent.device)).T
    to_keys, to_values = torch.unflatten(weight, 0, (heads, -1)).tensor_split([-dim], dim=1)
    plain, rotary = call.queries.tensor_split([to_keys.shape[1]], dim=2)
    queries = torch.cat([torch.einsum("thd,hdr->thr", plain, to_keys), rotary], dim=2)
    scale = call.options.get("scaling") or call.queries.shape[2] ** -0.5
    return torch.einsum("thr,hdr->thd", attend(queries, latent, scale)[..., :rank], to_values)


AttentionInterface.register(_NAME, _attention)
