"""Small random models, and what plain transformers makes of them."""

from functools import cache

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 48
WINDOW = 6

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,  # large, so that one wrong key changes the output
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_ALTERNATING = {
    **_GROUPED,
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "query_pre_attn_scalar": 5,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "gpt2": {"n_positions": 96, "scale_attn_by_inverse_layer_idx": True},
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": WINDOW},
    "gemma3_text": _ALTERNATING,
    "gemma2": {**_ALTERNATING, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "qwen3": _GROUPED,
    "gpt_neox": {"intermediate_size": 48},
}


def build(family, seed=0, **changes):
    settings = _COMMON | FAMILIES.get(family, {}) | changes
    attention = settings.pop("attn_implementation", None)
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


shared = cache(build)


def random_tokens(length, seed=0, vocabulary=VOCABULARY):
    return np.random.default_rng(seed).integers(1, vocabulary, length).tolist()


def plain_output(model, prompts, *, pad=0, **options):
    """What `generate` returns for the prompts, padded on the left."""
    width = max(map(len, prompts))
    tokens = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    return model.generate(tokens, attention_mask=mask, **options)


def plain_tokens(model, prompts, **options):
    """The new tokens of each row, up to and with its first end-of-sequence token."""
    ends = options.get("eos_token_id", model.generation_config.eos_token_id)
    ends = ends if isinstance(ends, list) else [ends]
    rows = plain_output(model, prompts, **options)[:, max(map(len, prompts)) :].tolist()
    return [next((row[: i + 1] for i, t in enumerate(row) if t in ends), row) for row in rows]


def tokens_of(completions):
    return [completion.tokens for completion in completions]


def holds_nothing(paged):
    return paged.cache.num_available_blocks == sum(g.num_blocks for g in paged.cache.layout.groups)
