"""kvstate, by default doing the work that the peers do: whole blocks, LRU and no checking."""

from kvstate import CacheConfig, KVCacheManager, RouterFeed
from tests.benchmarks.workloads import BATCH, BLOCK


class Engine:
    def __init__(self, pool_tokens, *, events=False, log=None, lists=False, tables=False, **config):
        config = {"partial_reuse": False, "verify": False, **config}
        config = CacheConfig(num_blocks=pool_tokens // BLOCK, tokens_per_block=BLOCK, **config)
        self.cache = KVCacheManager(config, log=log)
        self.feed = RouterFeed(self.cache) if events else None
        self.lists, self.tables = lists, None
        if tables:
            from kvstate.gpu import BatchTables

            limits = {"max_sequences": BATCH, "max_tokens": BATCH, "max_length": 1 << 18}
            self.tables = BatchTables(self.cache, **limits)  # as wide as SGLang's slot table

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
        if self.tables:
            self.tables.update(sequences)

    def step(self, sampled):
        slots = self.cache.append(self.batch, sampled)
        if self.tables:
            self.tables.decode(self.batch, slots)
        self.cache.commit_all(self.batch)

    def publish(self):
        return self.feed and self.feed.drain()


class ReshufflingEngine(Engine):
    """Never passes the same batch twice in a row, as under continuous batching."""

    def step(self, sampled):
        self.batch.append(self.batch.pop(0))
        super().step(sampled)
