"""What a model's attention looks like, or why its KV cannot live in a pool.

A pass packs pieces of several prompts into one row, and its KV then serves other prompts. So what a
model does to a token may depend only on that token, its position, the result of attention and the
recurrent state that its config describes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from kvstate.adapters.transformers.attention import LayerCall, PackedModel
from kvstate.adapters.transformers.pass_cache import PassCache
from kvstate.errors import InvalidArgument
from kvstate.gpu import KVShape
from kvstate.gpu.pretrained import KVLayer, ModelLayers, read_layers

_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
# The arguments of attention that are applied, or that leave its result alone.
_KNOWN_OPTIONS = frozenset(
    {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "position_ids", "logits_to_keep"}
)
_FAR_POSITION = 1 << 20


class UnsupportedModel(InvalidArgument):
    """The model keeps state that a pool cannot hold, or its attention cannot be replaced."""


def refusal(model: object, reason: str) -> UnsupportedModel:
    return UnsupportedModel(f"{type(model).__name__} is not supported: {reason}")


@contextmanager
def trial_pass(model: PreTrainedModel) -> Iterator[None]:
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


def checked_layers(model: PreTrainedModel) -> ModelLayers:
    """Read the model's config, and see on two tokens that its layers do as it says."""
    _check_kind(model)
    try:
        KVShape.from_transformers(model.config, model.dtype)
    except InvalidArgument as error:
        raise refusal(model, str(error)) from None
    layers = read_layers(model.config, model.dtype)
    cache = PassCache.if_needed(model, layers)
    calls, kept, first_token = _probe(model, cache)
    if len(calls) != len(layers.reads):
        raise refusal(model, "not every layer attends once through transformers' interface")
    for index, (call, source) in enumerate(zip(calls, layers.reads, strict=True)):
        _check_call(model, call, index, layers.kv[source])
        layer, own, written = layers.kv[source], kept[index], kept[layers.reads.index(source)]
        expected = [(layer.num_kv_heads, layer.head_dim)] * (1 if layer.kv_layout == "MLA" else 2)
        if [part.shape[1:] for part in own] != expected or not all(map(torch.equal, own, written)):
            raise refusal(model, f"the KV of attention layer {index} is not as its config says")
    if cache is not None and not cache.has_just_the_state():
        raise refusal(model, "its recurrent state is not shaped as its config says")
    _check_lengths_do_not_matter(model, layers, first_token)
    return layers


def _check_call(model: PreTrainedModel, call: LayerCall, index: int, layer: KVLayer) -> None:
    if not call.is_causal or not getattr(model.config, "is_causal", True):
        raise refusal(model, "its attention is not causal")
    if call.mask is not None or call.options.get("position_bias") is not None:
        raise refusal(model, "it adds a mask or a bias of its own to attention")
    for name, value in call.options.items():
        if name not in _KNOWN_OPTIONS and not isinstance(value, bool | None):
            raise refusal(model, f"its attention takes {name}, which paged attention does not")
    if (window := call.options.get("sliding_window") or None) != layer.window:
        raise refusal(
            model,
            f"attention layer {index} has the window {window} where its config says "
            f"{layer.window}; if the model ignores sliding_window, remove it from the config",
        )
    if call.keys.device != model.device:
        raise refusal(model, "its layers are on several devices")


def num_positions(model: PreTrainedModel) -> int | None:
    """How many positions the model has learned. Rope has no limit."""
    config = model.config.get_text_config(decoder=True)
    is_learned = getattr(config, "rope_parameters", None) is None
    return getattr(config, "max_position_embeddings", None) if is_learned else None


def differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    finite = expected.isfinite()
    gap = (found - expected)[finite].float().norm()
    return not gap <= tolerance * expected[finite].float().norm()


def _probe(
    model: PreTrainedModel, cache: PassCache | None, next_position: int = 2
) -> tuple[list[LayerCall], list[list[Tensor]], list[Tensor]]:
    """Run two tokens, with no attention between them.

    Returns the layers' calls, what a pool would keep of each, and the queries, keys, values and
    logits of the first token.
    """
    calls: list[LayerCall] = []
    kept: list[list[Tensor]] = []

    def record(call: LayerCall) -> Tensor:
        calls.append(call)
        latent = None if cache is None else cache.take_latent()
        kept.append([call.keys, call.values] if latent is None else [latent])
        heads_per_value = call.queries.shape[1] // call.values.shape[1]
        return call.values.repeat_interleave(heads_per_value, dim=1)

    tokens, positions = torch.tensor([[[5, 6]], [[1, next_position]]], device=model.device)
    with trial_pass(model):
        logits = PackedModel(model)(tokens, positions, tokens.new_tensor([0]), record, cache)[0]
    parts = (part for call in calls for part in (call.queries, call.keys, call.values))
    return calls, kept, [part[0] for part in (*parts, logits)]


def _check_lengths_do_not_matter(
    model: PreTrainedModel, layers: ModelLayers, expected: list[Tensor]
) -> None:
    """Such effects can begin thousands of tokens in, so the probe claims lengths that it lacks."""
    far = (num_positions(model) or _FAR_POSITION) - 2
    tolerance = max(1e-4, 2 * torch.finfo(model.dtype).eps)

    def changes(cache: PassCache | None, next_position: int = 2) -> bool:
        found = _probe(model, cache, next_position)[2]
        return any(differs(*pair, tolerance) for pair in zip(found, expected))

    if changes(PassCache.if_needed(model, layers), far + 1):
        raise refusal(
            model, "a token's keys depend on the length of its prompt, so prompts cannot share them"
        )
    if changes(PassCache(model, layers, claimed_length=far)):
        raise refusal(model, "it takes positions from the length of its own cache")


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
    if getattr(model, "_is_stateful", False) and not getattr(config, "layer_types", None):
        raise refusal(model, "it has recurrent state of an unknown kind")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") in _LENGTH_DEPENDENT_ROPE:
            raise refusal(
                model,
                f"with {parameters['rope_type']} rope scaling a token's keys depend on the length "
                "of its prompt, so prompts cannot share them",
            )
