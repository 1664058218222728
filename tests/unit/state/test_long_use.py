"""The live state's containers keep their contents, and their size, however long they are used."""

from sys import getsizeof

from kvstate.state.queue import RunQueue
from kvstate.state.space import BlankStack


def test_a_queue_sheds_its_stale_entries_and_keeps_the_others():
    queue = RunQueue()
    queue.add("cold", 5000)
    queue.add("as cold, but later", 5000)
    for rank in range(1000):
        queue.add("hot", rank)
        queue.discard("hot")
    assert len(queue._heap) < 100
    assert queue.first() == (5000, "cold")


def test_blank_blocks_return_to_the_place_that_they_left():
    blanks = BlankStack(range(4))
    size = getsizeof(blanks._ids)
    for _ in range(100):
        taken = blanks.peek(2)
        blanks.take(taken)
        blanks.give(taken)
    assert (sorted(blanks.peek(4)), getsizeof(blanks._ids)) == ([0, 1, 2, 3], size)
