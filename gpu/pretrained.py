"""What a model's layers keep, read from its transformers config without importing transformers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvstate.model.terms import ConfigError, check_count

# Settings that mean layers which a pool cannot serve.
_NOT_PAGED = {
    "is_encoder_decoder": "cross-attention",
    "cross_attention_layers": "cross-attention",
    "attention_chunk_size": "chunked attention",
}
# Settings that mean recurrent layers, in a config that does not list its layers' types.
_UNLISTED_STATE = ("state_size", "mamba_d_state", "lru_width", "attention_hidden_size")
_SLIDING = {"sliding_attention", "local", "hybrid_sliding"}
_ATTENDING = {"full_attention", "global", "hybrid", *_SLIDING}
_RECURRENT = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_STATELESS = {"mlp", "moe"}


class KVLayer(NamedTuple):
    window: int | None
    num_kv_heads: int
    head_dim: int
    kv_layout: str


class StateTensor(NamedTuple):
    layer: int
    is_convolution: bool  # its last inputs; otherwise the layer's matrix
    shape: tuple[int, ...]
    dtype: torch.dtype


class ModelLayers(NamedTuple):
    dtype: torch.dtype
    kv: list[KVLayer]  # the layers that keep KV, which are the pool's
    reads: list[int]  # for each layer that attends, its index in `kv`; the first with it writes
    state: list[StateTensor]

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(sorted({layer.window for layer in self.kv}, key=lambda window: window or 0))


def attention_windows(config: object) -> tuple[int | None, ...]:
    """The window of each attention group of a transformers model; None is full attention."""
    layers = read_layers(config)
    if layers.state:
        raise _refusal(config, "windows do not describe its recurrent layers; use cache_groups")
    return layers.windows


def read_config(config: object, dtype: torch.dtype | None) -> dict[str, Any]:
    """The fields of the model's `KVShape`."""
    layers = read_layers(config, dtype)
    if len({layer[1:] for layer in layers.kv}) > 1:
        raise _refusal(config, "its layers differ in the number or size of their KV heads")
    return {
        "num_layers": len(layers.kv),
        "num_kv_heads": layers.kv[0].num_kv_heads,
        "head_dim": layers.kv[0].head_dim,
        "dtype": layers.dtype,
        "kv_layout": layers.kv[0].kv_layout,
        "layer_groups": [layers.windows.index(layer.window) for layer in layers.kv],
    }


def read_layers(
    config: object, dtype: torch.dtype | None = None, default: torch.dtype = torch.float32
) -> ModelLayers:
    """`default` is the dtype of a model for which neither the caller nor the config states one."""
    decoder = _decoder_of(config)
    stated = dtype or getattr(decoder, "dtype", None) or getattr(config, "dtype", None)
    layers = ModelLayers(checked_dtype(stated or default), [], [], [])
    kinds = _layer_kinds(decoder)
    by_layer = getattr(decoder, "per_layer_config", None) or [decoder] * len(kinds)
    latest: dict[str, int] = {}  # a layer without KV reads that of the last one of its kind
    for index, (kind, layer) in enumerate(zip(kinds, by_layer)):
        if kind in _RECURRENT:
            layers.state.extend(_state_tensors(layer, index, layers.dtype))
        if kind not in _ATTENDING:
            continue
        if kind not in latest or not _shares_kv(decoder, index, len(kinds)):
            window = getattr(layer, "sliding_window", None) or getattr(layer, "window_size", None)
            latest[kind] = len(layers.kv)
            layers.kv.append(KVLayer(window if kind in _SLIDING else None, *_heads(layer)))
        layers.reads.append(latest[kind])
    return layers


def _decoder_of(config: object) -> Any:
    if not hasattr(config, "get_text_config"):
        raise ConfigError(f"expected a transformers config, not {type(config).__name__}")
    decoder = config.get_text_config(decoder=True)
    for part in (config, decoder):
        for setting, kind in _NOT_PAGED.items():
            if getattr(part, setting, None):
                raise _refusal(config, f"it has {kind} layers")
    return decoder


def checked_dtype(stated: Any) -> torch.dtype:
    dtype = getattr(torch, stated, stated) if isinstance(stated, str) else stated
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ConfigError(f"dtype must be one of torch's floating-point types, not {stated!r:.60}")
    return dtype


def _layer_kinds(decoder: Any) -> list[str]:
    kinds = getattr(decoder, "layer_types", None) or getattr(decoder, "attention_layers", None)
    if not kinds:
        if any(getattr(decoder, setting, None) for setting in _UNLISTED_STATE):
            raise _refusal(decoder, "it has recurrent layers of an unknown kind")
        kind = "sliding_attention" if getattr(decoder, "sliding_window", None) else "full_attention"
        return [kind] * _setting(decoder, "num_hidden_layers")
    if others := set(kinds) - _ATTENDING - _RECURRENT - _STATELESS:
        raise _refusal(decoder, f"it has {' and '.join(sorted(others))} layers")
    if _ATTENDING.isdisjoint(kinds):
        raise _refusal(decoder, "it has only recurrent layers, and a cache needs one that attends")
    return list(kinds)


def _shares_kv(decoder: Any, index: int, num_layers: int) -> bool:
    if modes := getattr(decoder, "kv_sharing_modes", None):
        return bool(modes[index] == "reuse")
    return index >= num_layers - (getattr(decoder, "num_kv_shared_layers", None) or 0)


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


# A recurrent layer's convolution, as its kernel's length and its channels, and its matrix's shape.
_Mixer = tuple[int, int, tuple[int, ...]]


def _delta_net(kernel: int, key_heads: int, key_dim: int, heads: int, dim: int) -> _Mixer:
    return kernel, 2 * key_heads * key_dim + heads * dim, (heads, key_dim, dim)


def _kimi_delta(kernel: int, heads: int, dim: int) -> _Mixer:
    return _delta_net(kernel, heads, dim, heads, dim)


def _mamba2(kernel: int, heads: int, dim: int, groups: int, size: int) -> _Mixer:
    return kernel, heads * dim + 2 * groups * size, (heads, dim, size)


def _mamba(kernel: int, expansion: int, width: int, size: int) -> _Mixer:
    return kernel, expansion * width, (expansion * width, size)


def _convolution(kernel: int, width: int) -> _Mixer:
    return kernel, width, ()


# The settings that are each function's arguments. The first set that a config has tells its kind.
_MIXERS: dict[str, Callable[..., _Mixer]] = {
    "linear_conv_kernel_dim linear_num_key_heads linear_key_head_dim "
    "linear_num_value_heads linear_value_head_dim": _delta_net,
    "linear_conv_kernel_dim linear_num_heads linear_head_dim": _kimi_delta,
    "mamba_d_conv mamba_n_heads mamba_d_head mamba_n_groups mamba_d_state": _mamba2,
    "mamba_d_conv n_mamba_heads mamba_headdim mamba_ngroups mamba_d_state": _mamba2,
    "conv_kernel mamba_num_heads mamba_head_dim n_groups ssm_state_size": _mamba2,
    "mamba_d_conv mamba_expand hidden_size mamba_d_state": _mamba,
    "conv_L_cache hidden_size": _convolution,
}


def _state_tensors(layer: Any, index: int, dtype: torch.dtype) -> list[StateTensor]:
    """A convolution needs one input fewer than its kernel's length."""
    names = next((key for key in _MIXERS if all(hasattr(layer, n) for n in key.split())), None)
    if names is None:
        raise _refusal(layer, "it has recurrent layers of an unknown kind")
    if dtype.itemsize == 1:
        raise _refusal(layer, f"recurrent state cannot be {dtype}; give it as kv_dtype")
    kernel, channels, matrix = _MIXERS[names](*(_setting(layer, name) for name in names.split()))
    tensors = [StateTensor(index, True, (channels, max(1, kernel - 1)), dtype)]
    if matrix:
        stated = getattr(layer, "mamba_ssm_dtype", 0) or getattr(layer, "mamba_ssm_cache_dtype", 0)
        wide = checked_dtype(torch.float32 if stated in (0, None, "auto") else stated)
        tensors.append(StateTensor(index, False, matrix, torch.promote_types(wide, dtype)))
    return tensors


def _setting(config: Any, name: str) -> int:
    value = getattr(config, name, None)
    if value is None:
        raise _refusal(config, f"its config has no {name}")
    return check_count(name, value, 1)


def _refusal(config: object, cause: str) -> ConfigError:
    name = getattr(config, "model_type", None) or type(config).__name__
    return ConfigError(f"the KV of a {name} model cannot be paged: {cause}")
