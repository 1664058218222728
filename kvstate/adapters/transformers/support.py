"""What a model's attention looks like, or why its KV cannot live in a pool."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from kvstate.adapters.transformers.attention import LayerCall, PackedModel
from kvstate.errors import InvalidArgument
from kvstate.gpu import KVShape, attention_windows

_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


class UnsupportedModel(InvalidArgument):
    """The model keeps state other than keys and values, or its attention cannot be replaced."""


def refusal(model: object, reason: str) -> UnsupportedModel:
    return UnsupportedModel(f"{type(model).__name__} is not supported: {reason}")


@contextmanager
def trial(model: PreTrainedModel) -> Iterator[None]:
    """A forward pass without dropout, whose failure means that the model is not supported."""
    training = [module for module in model.modules() if module.training]
    model.eval()  # type: ignore[no-untyped-call]
    try:
        yield
    except (UnsupportedModel, torch.OutOfMemoryError):
        raise
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        raise refusal(model, f"its attention cannot be replaced ({error!s:.200})") from error
    finally:
        for module in training:
            module.training = True


def examine(model: PreTrainedModel) -> KVShape:
    """Read the model's config, and see on two tokens that its layers do as it says."""
    _check_kind(model)
    try:
        shape = KVShape.from_transformers(model.config, dtype=model.dtype)
    except InvalidArgument as error:
        raise refusal(model, str(error)) from None
    if shape.kv_layout == "MLA":
        raise refusal(model, "transformers does not hand its latent KV to attention")
    calls: list[LayerCall] = []

    def record(call: LayerCall) -> Tensor:
        calls.append(call)
        return call.queries.new_zeros(*call.queries.shape[:2], call.values.shape[2])

    indices = torch.arange(2, device=model.device)
    with trial(model):
        PackedModel(model)(indices, indices, indices, record)
    if [call.layer for call in calls] != list(range(shape.num_layers)):
        raise refusal(model, "not every layer attends once through transformers' interface")
    windows = attention_windows(model.config)
    for call, group in zip(calls, shape.layer_groups, strict=True):
        if not call.is_causal or not getattr(model.config, "is_causal", True):
            raise refusal(model, "its attention is not causal")
        if call.mask is not None or call.options.get("position_bias") is not None:
            raise refusal(model, "it adds a mask or a bias of its own to attention")
        if {call.keys.shape[1:], call.values.shape[1:]} != {(shape.num_kv_heads, shape.head_dim)}:
            raise refusal(model, f"the KV of layer {call.layer} is not shaped as its config says")
        if (window := call.options.get("sliding_window") or None) != windows[group]:
            raise refusal(
                model,
                f"layer {call.layer} has the window {window} where its config says "
                f"{windows[group]}; if the model ignores sliding_window, remove it from the config",
            )
        if call.keys.device != model.device:
            raise refusal(model, "its layers are on several devices")
    return shape


def _check_kind(model: Any) -> None:
    if not isinstance(model, PreTrainedModel) or not isinstance(model, GenerationMixin):
        raise refusal(
            model,
            "it is not a causal language model from AutoModelForCausalLM; "
            "if it wraps one, as PEFT and torch.compile do, give the model inside",
        )
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        raise refusal(model, "it is an encoder-decoder model")
    if getattr(model, "_is_stateful", False):
        raise refusal(model, "it has recurrent state, which is not keys and values")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") in _LENGTH_DEPENDENT_ROPE:
            raise refusal(
                model,
                f"with {parameters['rope_type']} rope scaling a token's keys depend on the length "
                "of its prompt, so prompts cannot share them",
            )
