"""The smallest engine: a pool, its manager, batch tables, and a loop around a model.

Run it with no arguments for a small random model, or name one on the Hugging Face Hub.
"""

import sys

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig

from kvstate import AttentionGroup, CacheConfig, KVCacheManager
from kvstate.gpu import BatchTables, BlockPool, KVShape, attention_windows, paged_attention


def attention(module, queries, keys, values, mask, *, pool, batch, scaling=None, **_):
    """Each layer writes its new KV by slot, then attends through the block tables."""
    queries, keys, values = (part[0].transpose(0, 1) for part in (queries, keys, values))
    output = paged_attention(  # or the engine's kernel, on pool.layer(module.layer_idx)
        pool, module.layer_idx, queries, batch, keys=keys, values=values, scale=scaling
    )
    return output[None], None


class Engine:
    def __init__(self, model):
        AttentionInterface.register("paged_by_kvstate", attention)
        model.set_attn_implementation("paged_by_kvstate")
        groups = [AttentionGroup(window=window) for window in attention_windows(model.config)]
        config = CacheConfig(num_blocks=64, tokens_per_block=16, groups=groups)
        shape = KVShape.from_transformers(model.config, dtype=model.dtype)
        self.model = model
        self.pool = BlockPool.from_shape(config, shape, device=model.device)
        self.cache = KVCacheManager(config, self.pool)
        self.tables = BatchTables(self.cache, max_sequences=8)

    @torch.no_grad()
    def step(self, sequences):
        """Compute all uncommitted tokens, and choose each sequence's next one."""
        batch = self.tables.update(sequences)
        tokens = [token for s in sequences for token in s.tokens[s.num_committed_tokens :]]
        logits = self.model(
            torch.tensor([tokens], device=self.model.device),
            position_ids=batch.positions[None],
            logits_to_keep=batch.query_starts[1:] - 1,
            use_cache=False,
            pool=self.pool,
            batch=batch,
        ).logits[0]
        self.cache.commit_all(sequences)  # only now may other requests reuse this KV
        return logits.argmax(-1).tolist()

    def generate(self, prompts, num_new_tokens):
        sequences = [self.cache.admit(prompt) for prompt in prompts]
        print("Reused", [sequence.num_reused_tokens for sequence in sequences], "prompt tokens")
        steps = [self.step(sequences)]
        while len(steps) < num_new_tokens:
            self.cache.append(sequences, steps[-1])
            steps.append(self.step(sequences))
        for sequence in sequences:
            self.cache.release(sequence)  # its blocks stay cached until they are needed
        return [list(tokens) for tokens in zip(*steps, strict=True)]


if __name__ == "__main__":
    torch.manual_seed(0)
    if len(sys.argv) > 1:
        model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    else:
        small = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128)
        small.update({"num_hidden_layers": 2, "initializer_range": 0.3})
        model = AutoModelForCausalLM.from_config(small).eval()

    system = list(range(10, 50))
    prompts = [[*system, 60, 61], [*system, 70], [*system, 80, 81, 82]]
    plain = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None}
    expected = [model.generate(torch.tensor([p]), **plain)[0, len(p) :].tolist() for p in prompts]

    engine = Engine(model)
    outputs = engine.generate(prompts[:1], 12) + engine.generate(prompts[1:], 12)
    assert outputs == expected
    print("The output equals plain transformers'")
