"""Reading a model's KV shape from its transformers config, without importing transformers."""

from typing import Any

import torch

from kvstate.model.terms import ConfigError, check_count

# Settings that mean layers with a state other than one key and one value for each token.
_NOT_PAGED = {
    "is_encoder_decoder": "cross-attention",
    "cross_attention_layers": "cross-attention",
    "state_size": "recurrent",
    "mamba_d_state": "recurrent",
    "lru_width": "recurrent",
    "attention_hidden_size": "recurrent",
    "attention_chunk_size": "chunked attention",
    "num_kv_shared_layers": "KV-sharing",
}
_DENSE, _SLIDING = {"full_attention", "global"}, {"sliding_attention", "local"}


def attention_windows(config: object) -> tuple[int | None, ...]:
    """The window of each attention group of a transformers model; None is full attention."""
    return _group_windows(_layer_windows(_decoder_of(config)))


def read_config(config: object, dtype: torch.dtype | None) -> dict[str, Any]:
    """The fields of the model's `KVShape`."""
    decoder = _decoder_of(config)
    by_layer = _layer_windows(decoder)
    windows = _group_windows(by_layer)
    heads = {_heads(layer) for layer in getattr(decoder, "per_layer_config", None) or [decoder]}
    if len(heads) > 1:
        raise _refusal(decoder, "its layers differ in the number or size of their KV heads")
    num_kv_heads, head_dim, kv_layout = heads.pop()
    stated = dtype or getattr(decoder, "dtype", None) or getattr(config, "dtype", None)
    return {
        "num_layers": len(by_layer),
        "num_kv_heads": num_kv_heads,
        "head_dim": head_dim,
        "dtype": getattr(torch, stated, stated)
        if isinstance(stated, str)
        else stated or torch.float32,
        "kv_layout": kv_layout,
        "layer_groups": [windows.index(window) for window in by_layer],
    }


def _decoder_of(config: object) -> Any:
    if not hasattr(config, "get_text_config"):
        raise ConfigError(f"expected a transformers config, not {type(config).__name__}")
    decoder = config.get_text_config(decoder=True)
    for part in (config, decoder):
        for setting, kind in _NOT_PAGED.items():
            if getattr(part, setting, None):
                raise _refusal(config, f"it has {kind} layers")
    return decoder


def _layer_windows(decoder: Any) -> list[int | None]:
    kinds = getattr(decoder, "layer_types", None) or getattr(decoder, "attention_layers", None)
    window = getattr(decoder, "sliding_window", None)
    if not kinds:
        return [window or None] * _setting(decoder, "num_hidden_layers")
    if others := set(kinds) - _DENSE - _SLIDING:
        raise _refusal(decoder, f"it has {' and '.join(sorted(others))} layers")
    window = window or getattr(decoder, "window_size", None)
    return [window if kind in _SLIDING else None for kind in kinds]


def _group_windows(by_layer: list[int | None]) -> tuple[int | None, ...]:
    return tuple(sorted(set(by_layer), key=lambda window: window or 0))


def _heads(layer: Any) -> tuple[int, int, str]:
    if getattr(layer, "kv_lora_rank", None):
        return 1, layer.kv_lora_rank + _setting(layer, "qk_rope_head_dim"), "MLA"
    num_heads = _setting(layer, "num_attention_heads")
    head_dim = getattr(layer, "head_dim", None) or _setting(layer, "hidden_size") // num_heads
    if getattr(layer, "v_head_dim", None) not in (None, head_dim):
        raise _refusal(layer, "its keys and values differ in size")
    stated = getattr(layer, "num_key_value_heads", None) or getattr(layer, "num_kv_heads", None)
    if getattr(layer, "multi_query", False) and not getattr(layer, "new_decoder_architecture", 0):
        stated = 1
    return stated or num_heads, head_dim, "NHD"


def _setting(config: Any, name: str) -> int:
    value = getattr(config, name, None)
    if value is None:
        raise _refusal(config, f"its config has no {name}")
    return check_count(name, value, 1)


def _refusal(config: object, cause: str) -> ConfigError:
    name = getattr(config, "model_type", None) or type(config).__name__
    return ConfigError(f"the KV of a {name} model cannot be paged: {cause}")
