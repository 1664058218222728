"""The live state's containers keep their contents, and their size, however long they are used."""

import gc
from array import array
from sys import getsizeof

import pytest

from kvstate.state.queue import RunQueue
from kvstate.state.space import BlankStack
from tests.helpers import make_cache, run


def test_a_queue_keeps_no_entry_of_a_run_that_has_left():
    queue = RunQueue()
    queue.add("cold", 5000)
    queue.add("as cold, but later", 5000)
    for rank in range(1000):
        queue.add("hot", rank)
        queue.discard("hot")
    assert len(queue._entries) == len(queue) == 2
    assert queue.first()[::2] == (5000, "cold")


def test_the_collector_has_little_to_visit_and_a_dropped_cache_is_freed():
    def count(kind):
        return sum(type(each) is kind for each in gc.get_objects())

    gc.collect()
    arrays, dicts = count(array), count(dict)
    cache = make_cache(4000, verify=False)
    for first in range(1000):
        run(cache, [first // 10] * 4 + [first] * 4)
    assert count(dict) - dicts < 100
    del cache
    gc.collect()
    assert count(array) - arrays < 100


@pytest.mark.parametrize("host_blocks", [0, 8000])
def test_what_the_collector_tracks_does_not_grow_with_the_tree(host_blocks):
    cache = make_cache(8100 - host_blocks, host_blocks=host_blocks, verify=False)
    gc.collect()
    gc.disable()  # a pass would stop tracking the tuples
    try:
        before = len(gc.get_objects())
        for first in range(8000):
            run(cache, [first] * 4)
        assert len(cache._state.groups[0].tree.runs) == 8000
        assert len(gc.get_objects()) - before < 4000
    finally:
        gc.enable()


def test_blank_blocks_return_to_the_place_that_they_left():
    blanks = BlankStack(range(4))
    size = getsizeof(blanks._ids)
    for _ in range(100):
        taken = blanks.peek(2)
        blanks.take(taken)
        blanks.give(taken)
    assert (sorted(blanks.peek(4)), getsizeof(blanks._ids)) == ([0, 1, 2, 3], size)
