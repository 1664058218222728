"""vLLM's `KVCacheManager` with its default hash, called as its scheduler calls it."""

import time
from itertools import count

import msgspec
import torch
from vllm import envs
from vllm.distributed.kv_events import KVEventBatch
from vllm.sampling_params import SamplingParams
from vllm.utils import hashing
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.request import Request, RequestStatus

from tests.benchmarks.workloads import BLOCK

register_all_kvcache_specs(None)
envs.enable_envs_cache()  # as its engine does; otherwise each event reads the environment


class Engine:
    def __init__(self, pool_tokens, *, events=False):
        sha256 = hashing.get_hash_fn_by_name("sha256")
        kv_cache_utils.init_none_hash(sha256)
        self.block_hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
        attention = interface.FullAttentionSpec(
            block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float16
        )
        with_null_block = pool_tokens // BLOCK + 1
        groups = [interface.KVCacheGroupSpec(["attention"], attention)]
        self.manager = KVCacheManager(
            interface.KVCacheConfig(with_null_block, kv_cache_tensors=[], kv_cache_groups=groups),
            max_model_len=1 << 18,
            scheduler_block_size=BLOCK,
            hash_block_size=BLOCK,
            enable_kv_cache_events=events,
        )
        self.params, self.numbers = SamplingParams(max_tokens=1024), count()
        self.encode = msgspec.msgpack.Encoder().encode

    def prepare(self, prompt):
        """vLLM makes the request, and so hashes its blocks, on its input thread."""
        name = str(next(self.numbers))
        return Request(name, prompt.tolist(), self.params, None, block_hasher=self.block_hasher)

    def begin(self, request):
        manager, length = self.manager, request.num_tokens
        manager.new_step_starts()
        blocks, hit, _ = manager.get_computed_blocks(request)
        if manager.allocate_slots(request, length - hit, hit, blocks) is None:
            raise MemoryError("the pool is too small for this prompt")
        self.table = manager.get_block_ids(request.request_id)
        request.status, request.num_computed_tokens = RequestStatus.RUNNING, length
        return request

    def end(self, request):
        self.manager.free(request)

    def publish(self):
        events = self.manager.take_events()
        return events and self.encode(KVEventBatch(ts=time.time(), events=events))
