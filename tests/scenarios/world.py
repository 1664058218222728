"""A cache with a real pool and a router's mirror, checked against each other after every step."""

import torch
from msgspec import msgpack

from kvstate import CacheConfig, KVCacheManager, RouterFeed
from kvstate.gpu import BlockPool
from specs.driver.mirror import StrictRouter, full_blocks
from tests.helpers import num_held, record


class World:
    """Blocks of 4 tokens and whole-block reuse, unless told otherwise. A slot's KV is its token."""

    def __init__(self, num_blocks, *, policy=None, **settings):
        settings = {"tokens_per_block": 4, "partial_reuse": False, **settings}
        config = CacheConfig(num_blocks=num_blocks, **settings)
        layers = range(len(config.groups))
        self.pool = BlockPool(
            config, num_layers=len(layers), num_kv_heads=1, head_dim=1, layer_groups=list(layers)
        )
        self.cache = KVCacheManager(config, self.pool, policy=policy)
        self.events = record(self.cache)
        self.feed = RouterFeed(self.cache)
        self.router = StrictRouter()
        self.stored, self.removed = [], []

    @property
    def held(self):
        return num_held(self.cache)

    @property
    def available(self):
        return self.cache.num_available_blocks

    def sync(self):
        batch = self.feed.drain()
        for event in msgpack.decode(batch)[1] if batch else ():
            hashes = self.stored if event["type"] == "BlockStored" else self.removed
            hashes += event.get("block_hashes", ())
        self.router.read(batch)
        assert self.router.blocks() == full_blocks(self.cache.snapshot())
        assert self.held + self.available == sum(g.num_blocks for g in self.cache.layout.groups)

    def write(self, sequence):
        values = torch.tensor(sequence.tokens[sequence.num_committed_tokens :]).float()[
            :, None, None
        ]
        for group in range(len(self.cache.layout.groups)):
            self.pool.write(group, sequence.slots(group=group), values, values)

    def read(self, sequence, num_tokens):
        return self.pool.gather(0, sequence.block_table(), num_tokens)[0].flatten().tolist()

    def compute(self, sequence, num_tokens=None):
        self.write(sequence)
        self.cache.commit(sequence, num_tokens)
        self.sync()
        return sequence

    def start(self, tokens, *args, **options):
        return self.compute(self.cache.admit(tokens, *args, **options))

    def run(self, tokens, *args, **options):
        self.cache.release(self.start(tokens, *args, **options))
        self.sync()

    def lookup(self, tokens, *args, **options):
        self.sync()
        return self.cache.match(tokens, *args, **options)
