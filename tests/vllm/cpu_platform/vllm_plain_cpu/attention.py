"""Paged attention that reads only the slots it needs, from a cache of [block, head, slot, K+V]."""

from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl


class Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments):  # abstract in vLLM
        super().__init__(*arguments)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        batch = common_attn_metadata
        starts = batch.query_start_loc.tolist()
        rows = zip(starts, starts[1:], batch.seq_lens.tolist(), batch.block_table_tensor.long())
        return SimpleNamespace(rows=list(rows), images=batch.mm_req_doc_ranges or {})


class Attention(CPUAttentionBackendImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        (rows,) = torch.where(slot_mapping[: len(key)] >= 0)
        slots, size = slot_mapping[rows], kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat([key[rows], value[rows]], -1)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        if attn_metadata is None:  # a warm-up
            return output.zero_()
        assert (self.alibi_slopes, self.sinks, self.logits_soft_cap) == (None, None, 0)
        size = kv_cache.shape[2]
        for row, (start, end, length, table) in enumerate(attn_metadata.rows):
            window = self.sliding_window if self.sliding_window > 0 else length
            asking = torch.arange(length - (end - start), length)[:, None]
            read = torch.arange(max(0, length - (end - start) + 1 - window), length)
            visible = (read <= asking) & (read > asking - window)
            for first, last in attn_metadata.images.get(row, ()):  # an image sees all of itself
                visible |= (first <= read) & (read <= last) & (first <= asking) & (asking <= last)
            stored = kv_cache[table[read // size], :, read % size]
            output[start:end] = scaled_dot_product_attention(
                query[start:end].transpose(0, 1)[None],
                *stored.transpose(0, 1)[None].chunk(2, -1),
                attn_mask=visible,
                scale=self.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return output


class Backend(CPUAttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(1)]

    @classmethod
    def supports_mm_prefix(cls):
        return True

    @staticmethod
    def get_builder_cls():
        return Builder

    @staticmethod
    def get_impl_cls():
        return Attention
