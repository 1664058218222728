"""Warming up, and the arrays that FlashAttention and FlashInfer take for a step."""

import torch

from kvstate import CacheConfig, KVCacheManager, WarmupPlan
from kvstate.gpu import BatchTables, BlockPool, paged_attention

config = CacheConfig(num_blocks=12, tokens_per_block=4)
pool = BlockPool(config, num_layers=1, num_kv_heads=2, head_dim=8)
cache = KVCacheManager(config, pool)
tables = BatchTables(cache, max_sequences=4, max_length=24, ragged=True)


def forward(batch):
    """Stands for a model of one layer."""
    queries, keys, values = torch.randn(3, batch.num_tokens, 2, 8)
    pool.write(0, batch.slot_mapping[0], keys, values)
    return paged_attention(pool, 0, queries, batch)


# An engine captures a CUDA graph here for each size. The buffers never move, so it stays valid.
with WarmupPlan(cache, batch_sizes=[4, 2, 1], max_length=24) as plan:
    for dummies in plan:
        last_tokens = [sequence.num_tokens - 1 for sequence in dummies.sequences]
        captured = tables.update(dummies.sequences, starts=last_tokens)
        forward(captured)
        print("warmed up with lengths", dummies.lengths)
assert (cache.num_available_blocks, cache.num_cached_blocks) == (12, 0)

first = cache.admit(range(10))
forward(tables.update([first]))
cache.commit(first)

# One step decodes a token of the first request and prefills a second, which shares two blocks.
cache.append([first], [10])
second = cache.admit([*range(8), 50, 51, 52, 53])
batch = tables.update([first, second])
forward(batch)
print("positions:", batch.positions.tolist())
print("slot_mapping:", batch.slot_mapping[0].tolist())
print("FlashAttention")
print("  block_table:", batch.block_table[0].tolist())
print("  cu_seqlens_q:", batch.query_starts.tolist())
print("  cu_seqlens_k, for version 2:", batch.key_starts.tolist())
print("  seqused_k, for later versions:", batch.seq_lens.tolist())
print("FlashInfer")
host = batch.host_arrays()  # its `plan` reads these on the CPU
print("  indptr:", host.indptr.tolist())
print("  indices:", batch.indices[0, : host.indptr[-1]].tolist())
print("  last_page_len:", host.last_page_len.tolist())
assert batch.positions.tolist() == [10, 8, 9, 10, 11]
assert batch.block_table[0, 0, :2].tolist() == batch.block_table[0, 1, :2].tolist()
assert batch.last_page_len.tolist() == [3, 4]
cache.commit_all([first, second])

# A decode step, padded to the graph of size 4. Padding has slot -1, which is no request's.
slots = cache.append([first, second], [11, 54])
batch = tables.decode([first, second], slots).padded(4)
forward(batch)
print("padded slots:", batch.slot_mapping[0].tolist())
assert batch.slot_mapping[0].tolist() == [*slots, -1, -1]
assert batch.block_table.data_ptr() == captured.block_table.data_ptr()
cache.close()
