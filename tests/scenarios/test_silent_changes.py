"""Three faults that TensorRT-LLM's manager had."""

import random

from kvstate import ReuseScope
from tests.helpers import kinds, span
from tests.scenarios.world import World


def test_descendants_of_an_evicted_ancestor_are_announced_as_removed():
    world, rng = World(24, interior=True), random.Random(0)
    for _ in range(100):
        world.run([token for _ in range(5) for token in [rng.randrange(3)] * 4])
        assert len(world.router.live) <= 24
    assert max(len(e.blocks) for e in world.history if e.kind == "SubtreeReleased") > 5
    world.step("close")
    assert sorted(world.removed) == sorted(world.stored)


def test_a_leaf_taken_over_by_partial_reuse_is_announced_as_removed():
    world = World(2, partial_reuse=True)  # no room for a copy
    world.run(span(1, 8))
    sequence = world.admit([*span(1, 6), 50, 51])
    assert (sequence.num_reused_tokens, world.removed) == (6, [world.stored[1]])


def test_clearing_a_tree_with_a_childless_root_returns():
    world = World(8)
    world.run(span(1, 4), ReuseScope(salt="gone"))
    world.step("release_subtree", prefix=span(1, 4), scope=ReuseScope(salt="gone"))
    world.admit(span(1, 4), ReuseScope(salt="nothing stored yet"))
    for _ in range(2):
        world.step("clear")
        assert "SubtreeReleased" not in kinds(world.events)
    world.run(span(1, 4))
    assert world.lookup(span(1, 5)) == 4
