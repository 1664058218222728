"""vLLM's real scheduler with no model, on kvstate or on its own cache manager."""

import copy
import functools
import tempfile

import torch
import vllm
from transformers import LlamaConfig
from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    LoRAConfig,
    ModelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler as SyncScheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvstate.adapters.vllm import Scheduler

IS_0_33 = vllm.__version__.startswith("0.33.")
STOCK = None  # in place of kvstate's options
_ENCODER_TOKENS = 1000


@functools.cache
def _base_config():
    with tempfile.TemporaryDirectory() as folder:
        shape = LlamaConfig(architectures=["LlamaForCausalLM"], max_position_embeddings=1 << 18)
        shape.save_pretrained(folder)
        model = ModelConfig(folder, skip_tokenizer_init=True, dtype="float16", enforce_eager=True)
    config = VllmConfig(
        model_config=model,
        cache_config=CacheConfig(block_size=16),
        scheduler_config=SchedulerConfig(max_model_len=2048, is_encoder_decoder=False),
    )
    if IS_0_33:
        managers.register_all_kvcache_specs(config)
    init_none_hash(sha256)
    return config


def make_config(*, drafter=None, num_drafts=2, max_model_len=2048, caching=True, **scheduling):
    """Set after vLLM's checks, which would want a GPU or a drafter's weights."""
    config = copy.copy(_base_config())
    for part in ("model", "cache", "scheduler", "parallel", "observability"):
        setattr(config, f"{part}_config", copy.copy(getattr(config, f"{part}_config")))
    config.model_config.max_model_len = max_model_len
    config.cache_config.enable_prefix_caching = caching
    config.lora_config = LoRAConfig(max_loras=2)
    defaults = {"async_scheduling": False, "max_num_seqs": 16, "max_num_batched_tokens": 2048}
    for name, value in (defaults | {"max_num_scheduled_tokens": None} | scheduling).items():
        assert hasattr(config.scheduler_config, name), name
        setattr(config.scheduler_config, name, value)
    if drafter is not None:
        config.speculative_config = SpeculativeConfig(
            method="ngram",
            num_speculative_tokens=num_drafts,
            prompt_lookup_max=2,
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
        )
        config.speculative_config.method = drafter
        if not IS_0_33:
            config.num_hash_lookahead_tokens = int(drafter == "eagle")
    return config


def layers(block_size, window=None, *, dtype=torch.float16):
    """A group of attention layers."""
    shape = {"block_size": block_size, "num_kv_heads": 1, "head_size": 1, "dtype": dtype}
    slides = {} if window is None else {"sliding_window": window}
    if IS_0_33:
        spec = specs.SlidingWindowSpec if slides else specs.FullAttentionSpec
        return specs.KVCacheGroupSpec(["layer"], spec(**shape, **slides))
    manager = managers.SlidingWindowManager if slides else managers.FullAttentionManager
    layer = manager.layer_config(specs.AttentionSpec(**shape), **slides)
    return specs.KVCacheGroup.from_layers({"layer": layer})


def recurrent_layers(block_size):
    spec = specs.MambaSpec(block_size=block_size, shapes=((1, 1),), dtypes=(torch.float32,))
    if IS_0_33:
        return specs.KVCacheGroupSpec(["layer"], spec)
    return specs.KVCacheGroup.from_layers({"layer": managers.MambaManager.layer_config(spec)})


def make_scheduler(config, options, *, num_blocks=64, block_size=16, groups=None):
    config.cache_config.num_gpu_blocks, config.cache_config.block_size = num_blocks, block_size
    config.additional_config = {"kvstate": options}
    stock = AsyncScheduler if config.scheduler_config.async_scheduling else SyncScheduler
    groups = [layers(block_size)] if groups is None else groups
    scheduler = (stock if options is STOCK else Scheduler)(
        vllm_config=config,
        kv_cache_config=specs.KVCacheConfig(num_blocks, [], groups),
        structured_output_manager=StructuredOutputManager(config),
        block_size=block_size,
        **{"log_stats" if IS_0_33 else "collect_stats": True},
    )
    scheduler.use_v2_model_runner = True  # as on a GPU
    scheduler.max_num_encoder_input_tokens = _ENCODER_TOKENS
    scheduler.encoder_cache_manager = EncoderCacheManager(_ENCODER_TOKENS)
    return scheduler


def make_request(scheduler, name, tokens, *, max_tokens=1, images=(), sampling=None, **fields):
    """As the engine would make it: with hashes only if the scheduler has asked for them."""
    config, hasher = scheduler.vllm_config, None
    if config.cache_config.enable_prefix_caching or scheduler.connector is not None:
        lookahead = scheduler.num_hash_lookahead_tokens
        hasher = get_request_block_hasher(scheduler.block_size, sha256, lookahead)
    features = [
        MultiModalFeatureSpec(
            data=MultiModalKwargsItem.dummy(),
            modality="image",
            identifier=identifier,
            mm_position=PlaceholderRange(offset=start, length=end - start),
        )
        for start, end, identifier in images
    ]
    params = sampling_params(max_tokens) if sampling is None else sampling
    return Request(name, tokens, params, None, block_hasher=hasher, mm_features=features, **fields)


@functools.cache
def sampling_params(max_tokens):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True)


def make_output(sampled, connector_output=None):
    """A step's output, from each request's sampled tokens."""
    names = list(sampled)
    rows = {"req_id_to_index": {name: row for row, name in enumerate(names)}} if IS_0_33 else {}
    return ModelRunnerOutput(
        req_ids=names,
        sampled_token_ids=list(sampled.values()),
        kv_connector_output=connector_output,
        **rows,
    )
