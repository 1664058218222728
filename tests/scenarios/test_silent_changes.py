"""Three faults that TensorRT-LLM's manager had."""

import random

from kvstate import ReuseScope
from kvstate.policies.lru import LeastRecentlyUsed
from tests.helpers import span
from tests.scenarios.world import World


class Ancestors(LeastRecentlyUsed):
    """Names the highest idle ancestor, as a priority order that ignores the tree can."""

    def victim(self):
        run = super().victim()
        while run.parent.blocks and not run.parent.holders:
            run = run.parent
        return run


def test_descendants_of_an_evicted_ancestor_are_announced_as_removed():
    world, rng = World(24, policy=lambda group, size: Ancestors()), random.Random(0)
    for _ in range(300):
        world.run([token for _ in range(5) for token in [rng.randrange(3)] * 4])
        assert len(world.router.live) <= 24
    assert max(len(e.blocks) for e in world.events if e.kind == "SubtreeReleased") > 5
    world.cache.close()
    world.sync()
    assert sorted(world.removed) == sorted(world.stored)


def test_a_leaf_taken_over_by_partial_reuse_is_announced_as_removed():
    world = World(2, partial_reuse=True)  # no room for a copy
    world.run(span(1, 8))
    sequence = world.cache.admit([*span(1, 6), 50, 51])
    world.sync()
    assert (sequence.num_reused_tokens, world.removed) == (6, [world.stored[1]])
    assert world.read(sequence, 6) == span(1, 6)


def test_clearing_a_tree_with_a_childless_root_returns():
    world = World(8)
    world.run(span(1, 4), ReuseScope(salt="gone"))
    world.cache.release_subtree(span(1, 4), ReuseScope(salt="gone"))
    world.cache.admit(span(1, 4), ReuseScope(salt="nothing stored yet"))
    assert (world.cache.clear(), world.cache.clear()) == (0, 0)
    world.run(span(1, 4))
    assert world.lookup(span(1, 5)) == 4
