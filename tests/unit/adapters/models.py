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

_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
_DELTA_NET = {
    **_GROUPED,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 6,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 5,
}
_MAMBA = {"intermediate_size": 48, "num_key_value_heads": 2, "mamba_d_state": 6}
_MAMBA2 = {**_MAMBA, "mamba_n_heads": 8, "mamba_d_head": 8, "mamba_chunk_size": 8}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 16}
HYBRIDS = {
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT,
    "nemotron_h": {
        **_GROUPED,
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "full_attention", "mlp", "linear_attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 6,
        "chunk_size": 8,
    },
    "granitemoehybrid": {
        **_MAMBA2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 2,
        "shared_intermediate_size": 16,
    },
    "lfm2": {"intermediate_size": 48, "num_key_value_heads": 2, "full_attn_idxs": [1]},
    "falcon_h1": {**_MAMBA2, "mamba_d_ssm": 64, "head_dim": 8},
    "jamba": {**_MAMBA, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
}
LATENT_AND_SHARED = {
    "deepseek_v3": {
        "intermediate_size": 48,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "kv_lora_rank": 12,
        "q_lora_rank": 10,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 6,
        "v_head_dim": 5,
    },
    "gemma3n_text": {
        **_GROUPED,
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 3,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"] * 2,
        "activation_sparsity_pattern": [0.0] * 6,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 4,
        "laurel_rank": 4,
        "initializer_range": 0.1,
    },
}


def build(family, seed=0, **changes):
    settings = _COMMON | (FAMILIES | HYBRIDS | LATENT_AND_SHARED).get(family, {}) | changes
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
