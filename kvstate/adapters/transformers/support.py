"""What a model's attention looks like, or why its KV cannot live in a pool.

A pass packs pieces of several prompts into one row, and its KV then serves other prompts. So what a
model does to a token may depend only on that token, its position and the result of attention.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PreTrainedModel

from kvstate.adapters.transformers.attention import LayerCall, PackedModel
from kvstate.errors import InvalidArgument
from kvstate.gpu import KVShape, attention_windows

_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
# The arguments of attention that are applied, or that leave its result alone.
_KNOWN_OPTIONS = frozenset(
    {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "position_ids", "logits_to_keep"}
)
_FAR_POSITION = 1 << 20


class UnsupportedModel(InvalidArgument):
    """The model keeps state other than keys and values, or its attention cannot be replaced."""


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


def checked_shape(model: PreTrainedModel) -> KVShape:
    """Read the model's config, and see on two tokens that its layers do as it says."""
    _check_kind(model)
    try:
        shape = KVShape.from_transformers(model.config, dtype=model.dtype)
    except InvalidArgument as error:
        raise refusal(model, str(error)) from None
    if shape.kv_layout == "MLA":
        raise refusal(model, "transformers does not hand its latent KV to attention")
    calls, first_token = _probe(model)
    if [call.layer for call in calls] != list(range(shape.num_layers)):
        raise refusal(model, "not every layer attends once through transformers' interface")
    windows = attention_windows(model.config)
    for call, group in zip(calls, shape.layer_groups, strict=True):
        if not call.is_causal or not getattr(model.config, "is_causal", True):
            raise refusal(model, "its attention is not causal")
        if call.mask is not None or call.options.get("position_bias") is not None:
            raise refusal(model, "it adds a mask or a bias of its own to attention")
        for name, value in call.options.items():
            if name not in _KNOWN_OPTIONS and not isinstance(value, bool | None):
                raise refusal(model, f"its attention takes {name}, which paged attention does not")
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
    _check_lengths_do_not_matter(model, first_token)
    return shape


def num_positions(model: PreTrainedModel) -> int | None:
    """How many positions the model has learned. Rope has no limit."""
    config = model.config.get_text_config(decoder=True)
    is_learned = getattr(config, "rope_parameters", None) is None
    return getattr(config, "max_position_embeddings", None) if is_learned else None


def differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    finite = expected.isfinite()
    gap = (found - expected)[finite].float().norm()
    return not gap <= tolerance * expected[finite].float().norm()


class _CacheOfLength(DynamicCache):
    """A cache that claims a length and keeps nothing."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return keys, values


def _probe(
    model: PreTrainedModel, *, next_position: int = 2, past: _CacheOfLength | None = None
) -> tuple[list[LayerCall], list[Tensor]]:
    """Run two tokens, with no attention between them.

    Returns the layers' calls, and the queries, keys, values and logits of the first token.
    """
    calls: list[LayerCall] = []

    def record(call: LayerCall) -> Tensor:
        calls.append(call)
        heads_per_value = call.queries.shape[1] // call.values.shape[1]
        return call.values.repeat_interleave(heads_per_value, dim=1)

    tokens, positions = torch.tensor([[5, 6], [1, next_position]], device=model.device)
    with trial_pass(model):
        logits = PackedModel(model)(tokens, positions, tokens.new_tensor([0]), record, past)
    parts = (part for call in calls for part in (call.queries, call.keys, call.values))
    return calls, [part[0] for part in (*parts, logits)]


def _check_lengths_do_not_matter(model: PreTrainedModel, expected: list[Tensor]) -> None:
    """Such effects can begin thousands of tokens in, so the probe claims lengths that it lacks."""
    far = (num_positions(model) or _FAR_POSITION) - 2
    tolerance = max(1e-4, 2 * torch.finfo(model.dtype).eps)

    def changes(**claim: Any) -> bool:
        return any(differs(*pair, tolerance) for pair in zip(_probe(model, **claim)[1], expected))

    if changes(next_position=far + 1):
        raise refusal(
            model, "a token's keys depend on the length of its prompt, so prompts cannot share them"
        )
    if changes(past=_CacheOfLength(far)):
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
