"""kvstate, by default doing the work that the peers do: whole blocks, LRU and no checking."""

from kvstate import CacheConfig, KVCacheManager, RouterFeed
from tests.benchmarks.workloads import BLOCK


class Engine:
    def __init__(self, pool_tokens, *, events=False, log=None, lists=False, **config):
        config = {"partial_reuse": False, "verify": False, **config}
        config = CacheConfig(num_blocks=pool_tokens // BLOCK, tokens_per_block=BLOCK, **config)
        self.cache = KVCacheManager(config, log=log)
        self.feed = RouterFeed(self.cache) if events else None
        self.lists = lists

    def prepare(self, prompt):
        return prompt.tolist() if self.lists else prompt

    def begin(self, tokens):
        sequence = self.cache.admit(tokens)
        self.table = sequence.block_ids
        return sequence

    def end(self, sequence):
        self.cache.commit(sequence)
        self.cache.release(sequence)

    def start_decoding(self, sequences):
        self.batch = sequences
        self.cache.commit_all(sequences)

    def step(self, sampled):
        self.cache.append(self.batch, sampled)

    def publish(self):
        return self.feed and self.feed.drain()


class CommittingEngine(Engine):
    def step(self, sampled):
        super().step(sampled)
        self.cache.commit_all(self.batch)


class ReshufflingEngine(Engine):
    """Never passes the same batch twice in a row, as under continuous batching."""

    def step(self, sampled):
        self.batch.append(self.batch.pop(0))
        super().step(sampled)
