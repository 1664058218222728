"""The cache and the KV that the stored exports and prefixes were made from."""

import torch

from kvstate import AttentionGroup, CacheConfig, KVCacheManager, Media, ReuseScope
from kvstate.gpu import BlockPool

MODEL, PROMPT = "fixture", list(range(1, 15))
SCOPE, MEDIA = ReuseScope("adapter", "sält"), (Media(5, 11, b"\xff\0image"),)


def cache_with_pool():
    """Layer 0 attends to everything, and layer 1 to a window."""
    groups = [AttentionGroup(), AttentionGroup(window=6)]
    config = CacheConfig(num_blocks=16, tokens_per_block=4, groups=groups)
    shape = {"num_layers": 2, "num_kv_heads": 1, "head_dim": 2, "layer_groups": [0, 1]}
    return KVCacheManager(config, BlockPool(config, dtype=torch.float16, **shape))


def kv_of(layer, num_tokens):
    """Keys and values in which no number occurs twice."""
    keys = torch.arange(1, 2 * num_tokens + 1, dtype=torch.float16).view(-1, 1, 2) + 100 * layer
    return keys, -keys
