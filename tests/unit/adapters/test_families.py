"""Every family of causal language model in transformers is served rightly, or is refused.

Each is shrunk from its default config. Every length at which a model may change its behaviour is
brought below the length of the prompts, and weights are large, so that one wrong key shows.
"""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvstate import CacheConfig
from kvstate.adapters.transformers import PagedModel, UnsupportedModel
from tests.unit.adapters.models import FAMILIES, HYBRIDS, LATENT_AND_SHARED, random_tokens

VOCABULARY, LAYERS, THRESHOLD, MOST_PARAMETERS = 96, 4, 10, 30_000_000
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    128: "max_position_embeddings n_positions max_target_positions",
    64: "hidden_size d_model n_embd n_embed embedding_size word_embed_proj_dim emb_dim",
    32: "intermediate_size intermediate_size_mlp moe_intermediate_size ffn_dim ffn_hidden_size "
    "shared_expert_intermediate_size shared_intermediate_size dense_intermediate_size dff "
    "decoder_ffn_dim encoder_ffn_dim expert_ffn_hidden_size prefix_dense_intermediate_size",
    16: "head_dim kv_channels kv_lora_rank q_lora_rank hidden_size_per_layer_input",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth",
    THRESHOLD: "sliding_window window_size local_attention attention_window_size floor_scale",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], 4)
SMALL |= dict.fromkeys(["decoder_attention_heads", "encoder_attention_heads"], 4)
SMALL |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
SMALL |= {"moe_num_experts": 4, "num_experts_per_tok": 2, "moe_k": 2, "moe_topk": 2}
SMALL |= {"num_experts_per_token": 2, "num_expert_group": 1}
SMALL |= {"rotary_dim": 8, "qk_rope_head_dim": 16, "n_shared_experts": 1, "index_num_heads": 2}
SMALL |= {"n_group": 1, "topk_group": 1, "initializer_range": 0.2, "init_std": 0.2}
SMALL |= dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"], 8)
SMALL |= dict.fromkeys(["mamba_d_state", "ssm_state_size", "mamba_n_heads", "mamba_num_heads"], 8)
SMALL |= dict.fromkeys(["mamba_d_head", "mamba_head_dim", "mamba_chunk_size", "chunk_size"], 16)
SMALL |= {"mamba_d_ssm": 128, "num_kv_shared_layers": 2, "qk_nope_head_dim": 16, "v_head_dim": 16}
# Defaults that have only one kind of layer, or that do not shrink with the rest.
MIXED = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zamba2": {"hybrid_layer_ids": [1, 3], "attention_hidden_size": 128, "mamba_headdim": 16},
}
TESTED = FAMILIES | HYBRIDS | LATENT_AND_SHARED
NEEDED = {"head_dim", "n_routed_experts", "n_shared_experts", "num_experts_per_tok"}  # even if None
# Settings that are off by default, and that real checkpoints turn on.
VARIANTS = {
    "default": {},
    "windowed": {"sliding_window": THRESHOLD, "use_sliding_window": True, "max_window_layers": 2},
    "scaled": {},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "short_mscale": 1.0, "long_mscale": 1.3}


def shrunk(config, variant):
    """The keywords that make a small config of the same kind."""
    settings = {}
    depth = getattr(config, "num_hidden_layers", None)
    stated = config.to_dict()
    for name, value in stated.items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            settings[name] = value | shrunk(part, variant)
        elif name in VARIANTS[variant]:
            settings[name] = VARIANTS[variant][name]
        elif name in SMALL and (isinstance(value, int | float) or name in NEEDED):
            settings[name] = SMALL[name]
        elif name == "num_key_value_heads":
            settings[name] = 4 if value in (None, stated.get("num_attention_heads")) else 2
        elif name.endswith("token_id") and value is not None:
            settings[name] = 0 if name == "pad_token_id" else VOCABULARY - 1
        elif name == "per_layer_config":
            settings[name] = None
        elif name == "is_decoder":
            settings[name] = True
        elif name == "rope_parameters" and value:
            settings[name] = shrunk_rope(value, variant)
        elif (
            name == "layer_types" and variant == "windowed" and "use_sliding_window" in vars(config)
        ):
            settings[name] = None
        elif isinstance(value, list) and len(value) == depth:  # keep each kind of layer
            kinds = [kind for at, kind in enumerate(value) if kind not in value[:at]]
            settings[name] = (kinds * LAYERS)[:LAYERS]
    return settings


def shrunk_rope(rope, variant):
    if "rope_type" not in rope:
        return {kind: each and shrunk_rope(each, variant) for kind, each in rope.items()}
    rope = rope | (YARN if variant == "scaled" else {})
    if rope["rope_type"] != "default":
        rope["original_max_position_embeddings"] = 3 * THRESHOLD
    return rope


def small_model(family, variant):
    default = AutoConfig.for_model(family)
    settings = shrunk(default, variant)
    if variant != "default" and settings == shrunk(default, "default"):
        return None
    config = AutoConfig.for_model(family, **settings | MIXED.get(family, {}))
    with torch.device("meta"):
        if (size := AutoModelForCausalLM.from_config(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    # Only eager attention applies score caps.
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()


@torch.no_grad()
def plain_logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_family_matches_plain_logits_after_reuse_or_is_refused(family, variant):
    opening = random_tokens(27, vocabulary=VOCABULARY - 1)
    prompts = [opening + random_tokens(25, 1), random_tokens(5, 2), opening[:13] + [0, 1] * 12]
    try:
        if model := small_model(family, variant):
            plain_logits(model, prompts[0])
    except Exception as error:
        if family in FAMILIES:
            raise
        pytest.skip(f"{family} cannot be built small: {error!r:.150}")
    if model is None:
        pytest.skip("the family has no such setting")
    try:
        paged = PagedModel(model, CacheConfig(num_blocks=64, tokens_per_block=4), chunk_tokens=19)
    except UnsupportedModel as refusal:
        if family in TESTED and variant == "default":
            raise
        pytest.xfail(str(refusal))
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True}
    paged.generate([opening], max_new_tokens=1, **options)
    completions = paged.generate(prompts, max_new_tokens=4, **options)
    assert completions[0].num_reused_tokens >= len(opening)
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = plain_logits(model, prompt + completion.tokens[:-1])[-4:]
        assert (completion.logits - expected).norm() <= 1e-3 * expected.norm()
