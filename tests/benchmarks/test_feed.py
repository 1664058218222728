"""Each of the feed's shortcuts for short runs, on and off, at the size that it is meant for."""

import numpy as np
import pytest

from kvstate.router.publish import projection
from kvstate.router.wire import encoding, hashes
from tests.helpers import make_cache, record, run

SHORTCUTS = {  # the limit, the value that does away with it, and the tokens in a block
    "removals": (projection, "_FEW_REMOVALS", 0, 16),
    "hashes": (hashes, "_FEW_BLOCKS", 0, 16),
    "hashes of long blocks": (hashes, "_FEW_TOKENS", 1 << 30, 512),
    "tokens": (encoding, "_FEW_TOKEN_BYTES", 0, 16),
}


@pytest.mark.parametrize("is_on", [True, False], ids=["on", "off"])
@pytest.mark.parametrize("name", SHORTCUTS)
def test_announcing_one_block_at_a_time(benchmark, monkeypatch, name, is_on):
    module, limit, off, size = SHORTCUTS[name]
    cache = make_cache(10, tokens_per_block=size, verify=False)
    events = record(cache)
    for number in range(100):
        run(cache, np.full(size, number))
    if not is_on:
        monkeypatch.setattr(module, limit, off)
    feed = projection.Projection(cache.layout, encoding.EventEncoder(cache.layout, "map", 0))
    benchmark.group = name
    assert len(benchmark(lambda: feed.apply(events) or feed.take())) == 100 + 90
