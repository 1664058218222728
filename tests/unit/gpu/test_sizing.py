import pytest
import torch
from transformers import AutoConfig

from kvstate import ConfigError, InvalidArgument
from kvstate.gpu import KVShape, attention_windows, free_memory
from kvstate.gpu.memory import allocate


@pytest.mark.parametrize(
    ("family", "layers", "heads", "dim", "windows"),
    [
        ("gpt2", 12, 12, 64, (None,)),
        ("llama", 32, 32, 128, (None,)),
        ("mistral", 32, 8, 128, (4096,)),
        ("qwen2", 32, 32, 128, (None,)),
        ("falcon", 32, 1, 64, (None,)),
        ("gpt_neo", 24, 16, 128, (None, 256)),
        ("gemma3", 26, 4, 256, (None, 4096)),
        ("deepseek_v3", 61, 1, 576, (None,)),
    ],
)
def test_shapes_of_transformers_models(family, layers, heads, dim, windows):
    config = AutoConfig.for_model(family)
    shape = KVShape.from_transformers(config)
    assert (shape.num_layers, shape.num_kv_heads, shape.head_dim) == (layers, heads, dim)
    assert shape.kv_layout == ("MLA" if family == "deepseek_v3" else "NHD")
    assert attention_windows(config) == windows


def test_layers_are_grouped_by_window_and_the_dtype_is_the_models():
    config = AutoConfig.for_model("gemma2", num_hidden_layers=4, dtype="bfloat16")
    shape = KVShape.from_transformers(config)
    assert (shape.layer_groups, shape.dtype) == ((1, 0, 1, 0), torch.bfloat16)
    narrow = KVShape.from_transformers(config, torch.float8_e4m3fn)
    assert narrow.bytes_per_token == shape.bytes_per_token // 2 == 4 * 2 * 4 * 256


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("mamba", "recurrent"),
        ("rwkv", "recurrent"),
        ("minimax", "recurrent layers of an unknown kind"),
        ("llama4_text", "chunked"),
        ("t5", "cross-attention"),
    ],
)
def test_models_whose_state_is_not_paged_kv_are_refused_by_name(family, cause):
    with pytest.raises(ConfigError, match=f"{family} model.*{cause}"):
        KVShape.from_transformers(AutoConfig.for_model(family))


def test_a_hybrid_model_has_a_shape_but_is_not_described_by_windows():
    config = AutoConfig.for_model("qwen3_next")
    assert KVShape.from_transformers(config).num_layers == 12
    with pytest.raises(ConfigError, match="use cache_groups"):
        attention_windows(config)


@pytest.mark.parametrize(("limit", "free"), [("max", 4096 * 1024), ("9000", 9000 - 7000 + 300)])
def test_free_memory_respects_a_containers_limit(tmp_path, monkeypatch, limit, free):
    for name, text in {
        "meminfo": "MemTotal: 9999 kB\nMemAvailable:    4096 kB\n",
        "memory.max": limit,
        "memory.current": "7000\n",
        "memory.stat": "anon 5\nactive_file 100\ninactive_file 200\n",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("kvstate.gpu.memory._MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr("kvstate.gpu.memory._CGROUP", tmp_path)
    assert free_memory() == free
    with pytest.raises(InvalidArgument, match="size the pool in bytes"):
        free_memory("meta")


def test_a_pinned_tier_is_refused_if_it_does_not_fit_once_rounded_up(monkeypatch):
    zeros, cpu = torch.zeros, torch.device("cpu")
    monkeypatch.setattr(torch, "zeros", lambda size, pin_memory, **options: zeros(size, **options))
    monkeypatch.setattr("kvstate.gpu.memory._free_on_host", lambda: 2000)
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    allocate([1024], cpu, pinned=True)
    with pytest.raises(ConfigError, match=r"1,025 bytes on cpu \(2,048 once .* 2,000 are free"):
        allocate([1025], cpu, pinned=True)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "pinned_max_round_threshold_mb:1")
    allocate([1025], cpu, pinned=True)
