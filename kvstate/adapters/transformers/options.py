"""What a call to `generate` asks for, by transformers' own rules of precedence."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from kvstate.errors import InvalidArgument
from kvstate.model.terms import check_count

_CALLBACKS = frozenset(
    {"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer"}
)
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_UNSUPPORTED = ("token_healing", "output_attentions", "output_hidden_states")
_OURS = {
    "use_cache": False,
    "cache_implementation": None,
    "prefill_chunk_size": None,
    "return_dict_in_generate": True,
}


@dataclass(frozen=True, slots=True)
class Options:
    arguments: dict[str, Any]  # for transformers' `generate`
    max_new_tokens: int
    rows_per_prompt: int
    is_beam_search: bool
    pad_token: int


def resolve(model: Any, given: dict[str, Any], width: int) -> Options:
    """Check the arguments of a call whose longest prompt has `width` tokens."""
    callbacks = {name: value for name, value in given.items() if name in _CALLBACKS}
    settings = {name: value for name, value in given.items() if name not in _CALLBACKS}
    base = settings.pop("generation_config", None)
    if base is not None and not isinstance(base, GenerationConfig):
        raise InvalidArgument(f"generation_config must be a GenerationConfig, not {base!r:.60}")
    for name in ("max_new_tokens", "max_length", "num_beams", "num_return_sequences"):
        if settings.get(name) is not None:
            settings[name] = check_count(name, settings[name], 1)
    if base is None:
        settings |= _OURS
    else:
        base = copy.deepcopy(base)
        vars(base).update(_OURS)
        settings = {name: value for name, value in settings.items() if name not in _OURS}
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
    return Options(
        {"generation_config": base, **callbacks, **settings},
        _max_new_tokens(model, config, width, has_max_length=any(lengths)),
        max(config.num_beams, config.num_return_sequences),
        config.num_beams > 1,
        _pad_token(config),
    )


def _refuse_unsupported(config: Any, unknown: dict[str, Any]) -> None:
    refused = {*unknown, *(name for name in _UNSUPPORTED if getattr(config, name, None))}
    if config.guidance_scale not in (None, 1):
        refused.add("guidance_scale")
    if (mode := config.get_generation_mode().value) not in _MODES:
        refused.add(mode.replace("_", " "))
    if refused:
        raise InvalidArgument(
            f"generate does not take {', '.join(sorted(refused))}; it takes unpadded prompts and "
            "transformers' options for greedy search, sampling and beam search"
        )


def _max_new_tokens(model: Any, config: Any, width: int, *, has_max_length: bool) -> int:
    if config.max_new_tokens is not None:
        return int(config.max_new_tokens)
    limit = int(config.max_length)
    if not has_max_length:  # the default counts new tokens, as far as the model has positions
        limit = min(width + limit, getattr(model.config, "max_position_embeddings", 0) or 1 << 31)
    if limit <= width:
        raise InvalidArgument(
            f"a prompt of {width} tokens leaves no room within max_length={limit}; "
            "give max_new_tokens"
        )
    return limit - width


def _pad_token(config: Any) -> int:
    """What a tokenizer would pad with. The model never sees it, but logits processors do."""
    given = [ids for ids in (config.pad_token_id, config.eos_token_id) if ids is not None]
    candidates = (int(token) for ids in given for token in torch.as_tensor(ids).flatten())
    return next((token for token in candidates if token >= 0), 0)
