"""Shorthand for the driver, so that a scenario reads as calls on handles.

The driver checks every call, which includes reading all KV back and comparing a router's mirror.
"""

from kvstate import CacheConfig
from specs.driver import Driver
from specs.driver.mirror import Mirror
from specs.driver.serving import UNSCOPED
from tests.helpers import num_held, record


class World(Driver):
    """Blocks of 4 tokens and whole-block reuse, unless told otherwise."""

    def __init__(self, num_blocks, *, interior=False, **settings):
        settings = {"tokens_per_block": 4, "partial_reuse": False, **settings}
        super().__init__(CacheConfig(num_blocks=num_blocks, **settings), interior=interior)
        self.history = record(self.cache)
        (self._mirror,) = (observer for observer in self.observers if isinstance(observer, Mirror))
        self.router = self._mirror.router
        self.lookup = self.cache.match

    held = property(lambda self: num_held(self.cache))
    available = property(lambda self: self.cache.num_available_blocks)
    stored = property(lambda self: self._hashes("BlockStored"))
    removed = property(lambda self: self._hashes("BlockRemoved"))

    def on(self, handle, command, **arguments):
        index = [shadow.handle for shadow in self.sequences].index(handle)
        self.step(command, sequence=index, **arguments)
        return handle

    def admit(self, tokens, scope=UNSCOPED, media=(), **options):
        self.step("admit", tokens=tokens, scope=scope, media=tuple(media), **options)
        assert not self.refused
        return self.sequences[-1].handle

    def start(self, tokens, *args, **options):
        return self.on(self.admit(tokens, *args, **options), "commit")

    def run(self, tokens, *args, **options):
        self.on(self.start(tokens, *args, **options), "release")

    def _hashes(self, kind):
        return [h for m in self._mirror.messages if m["type"] == kind for h in m["block_hashes"]]
