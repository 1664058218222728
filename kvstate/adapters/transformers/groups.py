"""The groups that a model's cache needs, and a config that has them."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from kvstate.config import AttentionGroup, CacheConfig, RecurrentGroup
from kvstate.errors import ConfigError
from kvstate.gpu.pretrained import checked_dtype, read_layers

Groups = tuple[AttentionGroup | RecurrentGroup, ...]
_FEWEST_STATES = 8


def cache_groups(
    config: PreTrainedConfig,
    dtype: torch.dtype | None = None,
    *,
    kv_dtype: torch.dtype | None = None,
) -> Groups:
    """A model's groups with their sizes, for `CacheConfig(groups=...)`. It needs no weights.

    `dtype` is the model's: by default its config's, or bfloat16 if that states none. `kv_dtype` is
    for KV that is stored in another, such as fp8.
    """
    layers = read_layers(config, dtype, default=torch.bfloat16)
    itemsize = checked_dtype(kv_dtype or layers.dtype).itemsize
    sizes = dict.fromkeys(layers.windows, 0)
    for layer in layers.kv:
        num_parts = 1 if layer.kv_layout == "MLA" else 2
        sizes[layer.window] += num_parts * layer.num_kv_heads * layer.head_dim * itemsize
    groups = tuple(AttentionGroup(window=w, bytes_per_token=size) for w, size in sizes.items())
    if not layers.state:
        return groups
    shapes, dtypes = zip(*((tensor.shape, tensor.dtype) for tensor in layers.state), strict=True)
    return *groups, RecurrentGroup(shapes=shapes, dtypes=dtypes)


def with_groups(config: CacheConfig, model: PreTrainedModel) -> CacheConfig:
    """Add the groups that a config leaves out, and check those that it has."""
    if not isinstance(config, CacheConfig):
        raise ConfigError(f"config must be a CacheConfig, not {type(config).__name__}")
    attention, state = _by_kind(cache_groups(model.config, model.dtype))
    own_attention, own_state = _by_kind(config.groups)
    if own_attention == [AttentionGroup()]:
        own_attention = [AttentionGroup(window=group.window) for group in attention]
    needed, given = ([group.window for group in each] for each in (attention, own_attention))
    if given != needed:
        raise ConfigError(f"the model needs groups with the windows {needed}, not {given}")
    if not own_state:
        own_state = [_with_counts(group, attention, config) for group in state]
    if [group.parts for group in own_state] != [group.parts for group in state]:
        raise ConfigError(
            "the RecurrentGroup is not the model's; leave it out, or take it from "
            "cache_groups(model.config, model.dtype)"
        )
    return CacheConfig(**dict(config) | {"groups": (*own_attention, *own_state)})


def _by_kind(groups: Groups) -> tuple[list[AttentionGroup], list[RecurrentGroup]]:
    attention = [group for group in groups if isinstance(group, AttentionGroup)]
    return attention, [group for group in groups if isinstance(group, RecurrentGroup)]


def _with_counts(
    state: RecurrentGroup, attention: list[AttentionGroup], config: CacheConfig
) -> RecurrentGroup:
    """A state can outweigh hundreds of blocks, so states get as many bytes as KV, not ids."""
    if config.num_blocks is None:
        return state
    block_bytes = config.tokens_per_block * sum(group.bytes_per_token or 0 for group in attention)
    on_device, on_host = (
        min(count, max(_FEWEST_STATES, count * block_bytes // state.state_bytes))
        for count in (config.num_blocks, config.host_blocks)
    )
    return state.model_copy(update={"num_blocks": on_device, "host_blocks": on_host})
