"""Which models are taken, and the forward pass over sequences that the caller manages."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from kvstate import (
    AttentionGroup,
    CacheConfig,
    ConfigError,
    InvalidArgument,
    InvalidSequence,
    InvalidTokens,
    replay,
)
from kvstate.adapters.transformers import PagedModel, UnsupportedModel
from tests.unit.adapters.models import (
    VOCABULARY,
    WINDOW,
    build,
    plain_tokens,
    random_tokens,
    shared,
    tokens_of,
)

CONFIG = CacheConfig(num_blocks=64, tokens_per_block=4)
SMALL = {"intermediate_size": 32, "num_key_value_heads": 4}


def assert_plain_logits(paged, sequence, found):
    expected = paged.model(torch.tensor([sequence.tokens])).logits[0, -len(found) :]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shared_length", [3, WINDOW, 4 * WINDOW, 4 * WINDOW + 3])
def test_gemma_3_matches_plain_logits_with_reuse_past_its_window(shared_length):
    paged = PagedModel(shared("gemma3_text"), CONFIG)
    cache, first = paged.cache, random_tokens(5 * WINDOW)
    assert [group.window for group in cache.config.groups] == [None, WINDOW]
    paged.generate([first], max_new_tokens=1)
    sequence = cache.admit([*first[:shared_length], 0, *random_tokens(2 * WINDOW, seed=1)])
    assert sequence.num_reused_tokens == shared_length
    for token in random_tokens(2 * WINDOW, seed=2):
        assert_plain_logits(paged, sequence, paged.forward([sequence], all_logits=True))
        cache.commit(sequence)
        assert (sequence.block_table(1) >= 0).sum() <= 3
        cache.append([sequence], [token])


@pytest.mark.parametrize(
    ("family", "floats_per_token"), [("deepseek_v3", 2 * (12 + 4)), ("gemma3n_text", 3 * 2 * 2 * 8)]
)
def test_a_latent_or_shared_kv_is_cached_once_and_reused(family, floats_per_token):
    paged = PagedModel(shared(family), CONFIG)
    assert paged.pool.shape.bytes_per_token == 4 * floats_per_token
    first = random_tokens(30)
    paged.generate([first], max_new_tokens=1)
    sequence = paged.cache.admit([*first[:22], 0, *random_tokens(9, seed=1)])
    assert sequence.num_reused_tokens == 22
    assert_plain_logits(paged, sequence, paged.forward([sequence], all_logits=True))
    prompts, options = [first, first[:9], [3]], {"max_new_tokens": 5, "num_beams": 2}
    found = tokens_of(paged.generate(prompts, **options))
    assert found == plain_tokens(paged.model, prompts, **options)


class WithLowRankTerm(torch.nn.Module):
    """Like PEFT's layers, it shows the weight of its base, which is not all that it applies."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight

    def forward(self, inputs):
        return self.base(inputs) + inputs[..., :1]


def test_an_adapter_on_the_latents_projection_is_applied():
    model = build("deepseek_v3")
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj = WithLowRankTerm(layer.self_attn.kv_b_proj)
    paged = PagedModel(model.eval(), CONFIG)
    sequence = paged.cache.admit(random_tokens(9))
    assert_plain_logits(paged, sequence, paged.forward([sequence], all_logits=True))


def test_gemma_3_with_a_vision_tower_serves_text():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=shared("gemma3_text").config.to_dict(),
        vision_config={**vision, "num_attention_heads": 2, "image_size": 32},
        mm_tokens_per_image=4,
        initializer_range=0.3,
    )
    paged = PagedModel(AutoModelForCausalLM.from_config(config).eval(), CONFIG)
    prompt = random_tokens(20)
    (completion,) = paged.generate([prompt], max_new_tokens=9, num_beams=2)
    assert [completion.tokens] == plain_tokens(paged.model, [prompt], max_new_tokens=9, num_beams=2)
    sequence = paged.cache.admit([*prompt, 1, 2])
    assert_plain_logits(paged, sequence, paged.forward([sequence]))


def test_attention_sinks_are_applied():
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8}
    paged = PagedModel(build("gpt_oss", sliding_window=WINDOW, **experts, **SMALL), CONFIG)
    sequence = paged.cache.admit(random_tokens(20))
    assert_plain_logits(paged, sequence, paged.forward([sequence], all_logits=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_its_kv_in_half_precision(dtype):
    paged = PagedModel(build("llama", initializer_range=0.1).to(dtype), CONFIG)
    prompt = random_tokens(20)
    paged.generate([prompt[:15]], max_new_tokens=1)
    found = paged.forward([paged.cache.admit(prompt)])[0]
    assert paged.pool.dtype == dtype
    expected = paged.model(torch.tensor([prompt])).logits[0, -1]
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


def test_uncommitted_tokens_can_be_computed_one_by_one():
    paged = PagedModel(shared("gemma3_text"), CONFIG)
    sequence = paged.cache.admit(random_tokens(9))
    paged.forward(iter([sequence]))
    for token in random_tokens(9, seed=1):
        paged.cache.extend(sequence, [token])
        found = paged.forward([sequence], num_tokens=1, all_logits=True)
        assert len(found) == 1
        assert_plain_logits(paged, sequence, found)
    assert paged.cache.num_cached_blocks == 0


def test_forward_refuses_what_it_cannot_compute():
    paged = PagedModel(build("llama"), CONFIG)
    cache = paged.cache
    fresh, done, gone, unknown = map(cache.admit, ([1, 2], [3], [4], [VOCABULARY]))
    paged.forward([done])
    cache.commit(done)
    cache.release(gone)
    foreign = PagedModel(paged.model, CONFIG).cache.admit([1])
    for sequences, options, error, message in [
        ([], {}, InvalidArgument, "uncommitted token"),
        ([fresh, done], {}, InvalidArgument, "uncommitted token"),
        ([fresh], {"num_tokens": 3}, InvalidArgument, "from 1 to 2"),
        ([gone], {}, InvalidSequence, "released"),
        ([foreign], {}, InvalidSequence, "another manager"),
        ([fresh, fresh], {}, InvalidSequence, "twice"),
        (fresh, {}, InvalidSequence, "list of sequences"),
        ([unknown], {}, InvalidTokens, "vocabulary"),
    ]:
        with pytest.raises(error, match=message):
            paged.forward(sequences, **options)
    paged.model.train()
    with pytest.raises(InvalidArgument, match=r"model\.eval"):
        paged.forward([fresh])


def test_the_model_stays_a_plain_model_and_serves_two_caches():
    model, prompts = build("gpt2"), [random_tokens(12), [3]]
    before = plain_tokens(model, prompts, max_new_tokens=6, num_beams=2)
    settings = (model.config.to_dict(), model.generation_config.to_dict(), set(vars(model)))
    for paged in (PagedModel(model, CONFIG), PagedModel(model)):
        assert tokens_of(paged.generate(prompts, max_new_tokens=6, num_beams=2)) == before
        assert plain_tokens(model, prompts, max_new_tokens=6, num_beams=2) == before
    assert (model.config.to_dict(), model.generation_config.to_dict(), set(vars(model))) == settings
    assert model.config._attn_implementation == "sdpa"


def test_wrapping_leaves_training_mode_and_the_random_state_alone():
    model = build("gpt2").train()
    state = torch.get_rng_state()
    PagedModel(model, CONFIG)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)


def test_the_log_of_a_beam_search_rebuilds_the_tree(tmp_path):
    with PagedModel(shared("gemma3_text"), CONFIG, log=tmp_path / "log") as paged:
        paged.generate([random_tokens(21)], max_new_tokens=9, num_beams=3)
        live = paged.cache.snapshot()
    assert replay(tmp_path / "log", until=live.last_event).snapshot() == live


def test_groups_must_be_the_models():
    config = CacheConfig(num_blocks=8, groups=(AttentionGroup(window=WINDOW + 1),))
    with pytest.raises(ConfigError, match=r"windows \[None, 6\], not \[7\]"):
        PagedModel(shared("gemma3_text"), config)
    with pytest.raises(ConfigError, match="must be a CacheConfig"):
        PagedModel(shared("llama"), 64)


def position_blind():
    model = build("gpt2")
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    return model


def token_mixing():
    model = build("llama")
    model.model.norm.register_forward_hook(lambda _, args, states: states.cumsum(1))
    return model


def with_attention_argument():
    model = build("llama")
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"indices": torch.zeros(1)}), with_kwargs=True
    )
    return model


def llama4():
    """Its layers without rope scale queries from position 8,191 on."""
    unchunked = {"attention_chunk_size": None, "layer_types": ["full_attention"] * 2}
    sizes = {"intermediate_size_mlp": 8, "num_local_experts": 2, "head_dim": 8, **SMALL}
    return build(
        "llama4_text", no_rope_layer_interval=2, **unchunked, initializer_range=0.02, **sizes
    )


def phimoe(long_mscale):
    rope = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    rope |= {"rope_theta": 1e4, "short_mscale": 1.0, "long_mscale": long_mscale}
    return build("phimoe", rope_parameters=rope, num_local_experts=2, **SMALL)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_effect_of_length_is_refused_however_late_it_begins(dtype):
    with pytest.raises(UnsupportedModel, match="positions from the length of its own cache"):
        PagedModel(llama4().to(dtype), CONFIG)
    with pytest.raises(UnsupportedModel, match="depend on the length of its prompt"):
        PagedModel(phimoe(1.05).to(dtype), CONFIG)
    assert PagedModel(phimoe(1.0).to(dtype), CONFIG).pool.dtype == dtype


T5 = {"vocab_size": VOCABULARY, "d_model": 8, "d_ff": 8, "num_layers": 1}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
REFUSED = {
    "MambaForCausalLM .* only recurrent": lambda: build("mamba"),
    "RwkvForCausalLM .* unknown kind": lambda: build("rwkv"),
    "BloomForCausalLM .* interface": lambda: build("bloom"),
    "BertLMHeadModel .* not causal": lambda: build("bert", intermediate_size=8),
    "LlamaForCausalLM .* dynamic rope": lambda: build("llama", rope_parameters=DYNAMIC),
    "LlamaForCausalLM .* sliding_window": lambda: build("llama", sliding_window=4),
    "GPT2LMHeadModel .* its own cache": position_blind,
    "LlamaForCausalLM .* logits change": token_mixing,
    "LlamaForCausalLM .* takes indices": with_attention_argument,
    "T5ForConditionalGeneration .* encoder-decoder": lambda: AutoModelForSeq2SeqLM.from_config(
        AutoConfig.for_model("t5", **T5)
    ),
    "LlamaModel .* AutoModelForCausalLM": lambda: AutoModel.from_config(shared("llama").config),
    "Sequential .* give the model inside": lambda: torch.nn.Sequential(shared("llama")),
    "str .* AutoModelForCausalLM": lambda: "gpt2",
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_unsupported_model_is_refused_by_name(message, tmp_path):
    with pytest.raises(UnsupportedModel, match=message):
        PagedModel(REFUSED[message](), CONFIG, log=tmp_path / "log")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_downloaded_model_equals_plain_transformers(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    opening = "The old lighthouse keeper climbed the stairs every evening, and every evening he"
    prompts = tokenizer([opening, f"{opening} counted the ships that", "Hello"]).input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    paged = PagedModel(model, CONFIG)
    for options in ({}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True}):
        torch.manual_seed(0)
        expected = plain_tokens(model, prompts, max_new_tokens=12, **options)
        torch.manual_seed(0)
        completions = paged.generate(prompts, max_new_tokens=12, **options)
        assert tokens_of(completions) == expected
    assert completions[1].num_reused_tokens == len(prompts[1]) - 1
    half = PagedModel(model.to(torch.bfloat16), CONFIG)
    assert half.pool.dtype == torch.bfloat16
