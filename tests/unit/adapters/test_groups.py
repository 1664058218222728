"""The groups of real models, from their configs alone."""

import pytest
import torch
from transformers import AutoConfig

from kvstate import CacheConfig, ConfigError
from kvstate.adapters.transformers import cache_groups

KIB = 1024
GEMMA_3_27B = {"num_hidden_layers": 62, "num_key_value_heads": 16, "head_dim": 128}


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("gemma3_text", GEMMA_3_27B | {"sliding_window": 1024}, {None: 80 * KIB, 1024: 416 * KIB}),
        ("gpt_oss", {}, {None: 36 * KIB, 128: 36 * KIB}),
        ("llama", {"dtype": "float32"}, {None: 1024 * KIB}),
        ("deepseek_v3", {}, {None: 61 * 576 * 2}),
        ("gemma3n", {}, {None: 4 * 2 * KIB, 512: 16 * 2 * KIB}),  # 15 of 35 layers share
        ("gemma4", {}, {None: 5 * 8 * KIB, 512: 25 * 4 * KIB}),  # full layers have wider heads
    ],
)
def test_attention_groups_have_their_sizes(family, settings, expected):
    groups = cache_groups(AutoConfig.for_model(family, **settings))
    assert [(group.window, group.bytes_per_token) for group in groups] == list(expected.items())


def test_qwen3_next_80b():
    config = AutoConfig.for_model("qwen3_next", dtype="bfloat16")
    attention, state = groups = cache_groups(config)
    assert attention.bytes_per_token == 24 * KIB
    assert state.shapes == ((8192, 3), (32, 128, 128)) * 36
    assert state.dtypes == ("bfloat16", "float32") * 36
    assert round(state.state_bytes / KIB**2, 1) == 73.7
    assert CacheConfig(memory_bytes=24 << 30, groups=groups).layout.recurrent == 1
    narrow, same = cache_groups(config, kv_dtype=torch.float8_e4m3fn)
    assert (narrow.bytes_per_token, same) == (12 * KIB, state)
    config.mamba_ssm_dtype = "bfloat16"
    assert set(cache_groups(config)[1].dtypes) == {"bfloat16"}
    assert set(cache_groups(config, torch.float32)[1].dtypes) == {"float32"}


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("gpt2", {}, "expected a transformers config"),
        (AutoConfig.for_model("gpt2"), {"dtype": torch.int8}, "floating-point"),
        (AutoConfig.for_model("qwen3_next"), {"dtype": torch.float8_e5m2}, "give it as kv_dtype"),
        (AutoConfig.for_model("mamba2"), {}, "only recurrent layers"),
    ],
)
def test_what_has_no_groups_is_refused(config, options, message):
    with pytest.raises(ConfigError, match=message):
        cache_groups(config, **options)
