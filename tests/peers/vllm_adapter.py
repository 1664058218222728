"""vLLM's KVCacheManager behind the kit's adapter, called as its scheduler calls it."""

import itertools

import torch
from msgspec import msgpack
from vllm.distributed.kv_events import KVEventBatch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.request import Request

from kvstate.testing import Adapter

register_all_kvcache_specs(None)
init_none_hash(sha256)
SAMPLING = SamplingParams(max_tokens=1024)


class Vllm(Adapter):
    supports_salts = True
    caches_on_admit = True  # the scheduler caches blocks in the step that will compute them

    def __init__(self, num_blocks, tokens_per_block):
        spec = specs.FullAttentionSpec(
            block_size=tokens_per_block, num_kv_heads=1, head_size=1, dtype=torch.float16
        )
        self.manager = KVCacheManager(
            specs.KVCacheConfig(
                num_blocks=num_blocks + 1,  # block 0 is reserved
                kv_cache_tensors=[],
                kv_cache_groups=[specs.KVCacheGroupSpec(["layer"], spec)],
            ),
            max_model_len=1 << 16,
            scheduler_block_size=tokens_per_block,
            hash_block_size=tokens_per_block,
            enable_kv_cache_events=True,
        )
        self.hasher = get_request_block_hasher(tokens_per_block, sha256)
        self.names = map(str, itertools.count())

    def request(self, tokens, salt):
        name = next(self.names)
        return Request(name, tokens, SAMPLING, None, cache_salt=salt, block_hasher=self.hasher)

    def allocate(self, request, *amounts):
        delay = not self.caches_on_admit
        return self.manager.allocate_slots(request, *amounts, delay_cache_blocks=delay) is not None

    def admit(self, tokens, salt):
        request = self.request(tokens, salt)
        self.manager.new_step_starts()
        blocks, hit, _ = self.manager.get_computed_blocks(request)
        return (request, hit) if self.allocate(request, len(tokens) - hit, hit, blocks) else None

    def commit(self, request):
        request.num_computed_tokens = request.num_tokens
        if not self.caches_on_admit:
            self.manager.cache_blocks(request, request.num_tokens)

    def release(self, request):
        self.manager.free(request)

    def match(self, tokens, salt):
        return self.manager.get_computed_blocks(self.request(tokens, salt))[1]

    def drain(self):
        return msgpack.encode(KVEventBatch(ts=0.0, events=self.manager.take_events()))

    def block_ids(self, request):
        return self.manager.get_block_ids(request.request_id)[0]

    def append(self, request, token):
        request.append_output_token_ids(token)
        self.manager.new_step_starts()
        return self.allocate(request, 1)

    def clear(self):
        assert self.manager.reset_prefix_cache()

    def num_available_blocks(self):
        return self.manager.block_pool.get_num_free_blocks()


class DelayedVllm(Vllm):
    """As when KV arrives from a connector: blocks are cached only once it is there."""

    caches_on_admit = False
