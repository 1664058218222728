"""What a call to `generate` asks for, by transformers' own rules of precedence."""

import inspect
from dataclasses import dataclass
from typing import Any, Final

import torch
from transformers import GenerationConfig

from kvstate.errors import InvalidArgument
from kvstate.model.terms import check_count

# The pool stands in for transformers' cache, and results are read from the full output.
FIXED_SETTINGS: Final = {
    "use_cache": False,
    "cache_implementation": None,
    "prefill_chunk_size": None,
    "return_dict_in_generate": True,
}
_CALLBACKS = frozenset(
    {"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer"}
)
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_UNSUPPORTED = ("token_healing", "output_attentions", "output_hidden_states")


@dataclass(frozen=True, slots=True)
class Options:
    arguments: dict[str, Any]  # for transformers' `generate`
    config: Any  # the generation config that they come to
    default_length_cap: int | None  # the model's positions, if nothing sets a `max_length`

    @property
    def rows_per_prompt(self) -> int:
        return int(max(self.config.num_beams, self.config.num_return_sequences))

    @property
    def is_beam_search(self) -> bool:
        return bool(self.config.num_beams > 1)

    @property
    def end_tokens(self) -> list[int]:
        return _listed(self.config.eos_token_id)

    @property
    def pad_token(self) -> int | None:
        """What a tokenizer would pad with. The model never sees it, but logits processors do."""
        candidates = *_listed(self.config.pad_token_id), *self.end_tokens
        return next((token for token in candidates if token >= 0), None)

    @property
    def fill_token(self) -> int:
        """What transformers puts after a row's end. Its beam search takes 0 for no padding."""
        pad = _listed(self.config.pad_token_id)
        if not self.is_beam_search:
            return (*pad, *self.end_tokens, 0)[0]
        return (*filter(None, pad), *self.end_tokens)[0] if self.end_tokens else -1

    def max_new_tokens(self, width: int) -> int:
        """After prompts that are padded to `width` tokens."""
        if self.config.max_new_tokens is not None:
            return int(self.config.max_new_tokens)
        limit = int(self.config.max_length)
        if self.default_length_cap is not None:  # the default counts new tokens
            limit = min(width + limit, self.default_length_cap)
        if limit <= width:
            raise InvalidArgument(
                f"a prompt of {width} tokens leaves no room within max_length={limit}; "
                "give max_new_tokens"
            )
        return limit - width


def resolve_options(model: Any, given: dict[str, Any]) -> Options:
    """Refuse each argument that would change what plain transformers gives, but not what we do."""
    if "generate" in vars(model):
        raise InvalidArgument("the model has a custom generate, which would bypass the pool")
    callbacks = {name: value for name, value in given.items() if name in _CALLBACKS}
    settings = {name: value for name, value in given.items() if name not in _CALLBACKS}
    base = settings.pop("generation_config", None)
    if base is not None and not isinstance(base, GenerationConfig):
        raise InvalidArgument(f"generation_config must be a GenerationConfig, not {base!r:.60}")
    if "token_type_ids" not in inspect.signature(model.forward).parameters:
        settings.pop("token_type_ids", None)  # some tokenizers give them for any model
    for name in ("max_new_tokens", "max_length", "num_beams", "num_return_sequences"):
        if settings.get(name) is not None:
            settings[name] = check_count(name, settings[name], 1)
    try:
        config, unknown = model._prepare_generation_config(base, **settings)
    except (ValueError, TypeError) as error:
        raise InvalidArgument(f"bad generation options: {error}") from None
    _refuse_unsupported(config, unknown)
    lengths = (
        settings.get("max_length"),
        base and base.max_length,
        model.generation_config.max_length,
    )
    positions = getattr(model.config, "max_position_embeddings", 0) or 1 << 31
    settings = {name: value for name, value in settings.items() if name not in FIXED_SETTINGS}
    arguments = {"generation_config": base, **callbacks, **settings}
    return Options(arguments, config, None if any(lengths) else positions)


def _refuse_unsupported(config: Any, unknown: dict[str, Any]) -> None:
    refused = {*unknown, *(name for name in _UNSUPPORTED if getattr(config, name, None))}
    if config.guidance_scale not in (None, 1):
        refused.add("guidance_scale")
    if config.cache_implementation == "quantized":
        refused.add("a quantized cache")
    if (mode := config.get_generation_mode().value) not in _MODES:
        refused.add(mode.replace("_", " "))
    if refused:
        raise InvalidArgument(
            f"generate does not take {', '.join(sorted(refused))}; it takes tokens, their mask and "
            "transformers' options for greedy search, sampling and beam search"
        )


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()
