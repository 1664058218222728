"""SGLang's prefix trees at their best on a CPU.

Its slot kernels need a GPU and otherwise fall back to slow torch code, so prefill takes whole pages
straight from its allocator instead.
"""

import sys
import time
from array import array
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import count
from types import SimpleNamespace
from unittest.mock import MagicMock

import msgspec
import torch

from tests.benchmarks.workloads import BATCH, BLOCK


def srt(name):
    return import_module(f"sglang.srt.{name}")


# Its image configs import torchvision, which cannot load beside a CPU torch and is never called.
# transformers must have looked for torchvision before the stand-in appears.
import_module("sglang")
for module in ("", ".transforms", ".transforms.functional"):
    spec = ModuleSpec(f"torchvision{module}", None)
    sys.modules[spec.name] = MagicMock(__path__=[], __spec__=spec)

scheduling, common = srt("managers.schedule_batch"), srt("mem_cache.common")
alloc_for_decode = srt("mem_cache.allocation").alloc_for_decode
KVEventBatch = srt("disaggregation.kv_events").KVEventBatch
srt("runtime_context").get_context().override_server_args(
    attention_backend="torch_native"
).install()


def make_tree(kind, params):
    if kind == "radix":
        return srt("mem_cache.radix_cache").RadixCache(params)
    params.tree_core_backend = "rust"
    params.tree_components = (srt("mem_cache.unified_cache.components").ComponentType.FULL,)
    tree = srt("mem_cache.unified_radix_cache").UnifiedRadixCache(params)
    if "Rust" not in type(tree.tree_core).__name__:
        raise RuntimeError("SGLang's Rust tree did not load")
    return tree


class Engine:
    def __init__(self, pool_tokens, *, events=False, tree="rust"):
        self.slots_of = srt("mem_cache.memory_pool").ReqToTokenPool(BATCH, 1 << 18, "cpu", False)
        self.pages = srt("mem_cache.allocator.paged").PagedTokenToKVPoolAllocator(
            pool_tokens, BLOCK, torch.float16, "cpu", kvcache=None, need_sort=False
        )
        params = srt("mem_cache.cache_init_params").CacheInitParams(
            False, self.slots_of, self.pages, BLOCK, enable_kv_cache_events=events
        )
        self.tree = make_tree(tree, params)
        self.params = srt("sampling.sampling_params").SamplingParams(max_new_tokens=1024)
        self.numbers, self.encode = count(), msgspec.msgpack.Encoder().encode

    def prepare(self, prompt):
        return array("q", prompt.astype("i8").tobytes())

    def begin(self, tokens):
        tree, length = self.tree, len(tokens)
        request = scheduling.Req(str(next(self.numbers)), "", tokens, self.params)
        request.init_next_round_input(tree)
        request.lock, hit = tree.lock(request.last_node), request.prefix_len
        in_whole_pages = length - hit + (hit - length) % BLOCK
        common.evict_from_tree_cache(tree, in_whole_pages)
        row = self.slots_of.alloc([request])[0]
        if hit:
            self.slots_of.write((row, slice(hit)), tree.prefix_device_indices(request))
        fresh = self.pages.alloc(in_whole_pages)
        self.slots_of.write((row, slice(hit, length)), fresh[: length - hit])
        request.extend_end = request.kv.kv_allocated_len = request.kv.kv_committed_len = length
        return request

    def end(self, request):
        request.finished_reason = scheduling.FINISH_LENGTH(len(request.output_ids))
        common.release_kv_cache(request, self.tree, checkpoint=True)

    def start_decoding(self, requests):
        for request in requests:
            common.checkpoint_kv_cache(request, self.tree)
        batch = self.batch = scheduling.ScheduleBatch(
            reqs=requests,
            device="cpu",
            tree_cache=self.tree,
            req_to_token_pool=self.slots_of,
            token_to_kv_pool_allocator=self.pages,
            model_config=SimpleNamespace(is_encoder_decoder=False),
        )
        rows = torch.tensor([request.kv.req_pool_idx for request in requests])
        batch.req_pool_indices = batch.req_pool_indices_cpu = rows
        batch.seq_lens = batch.seq_lens_cpu = torch.tensor([r.extend_end for r in requests])

    def step(self, sampled):
        for request, token in zip(self.batch.reqs, sampled):
            request.output_ids.append(token)
        alloc_for_decode(self.batch, token_per_req=1)
        self.batch.seq_lens = self.batch.seq_lens_cpu = self.batch.seq_lens + 1

    def publish(self):
        events = self.tree.take_events()
        return events and self.encode(KVEventBatch(ts=time.time(), events=events))
