import gc

import pytest

from kvstate.io.atomic import replacing
from kvstate.io.queue import BoundedQueue
from kvstate.model import Allocated, Tier
from kvstate.model.terms import block_list


@pytest.mark.parametrize("name", ["file", "[a]*" + "é" * 120])
def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, name):
    (path := tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:  # noqa: PT012
        draft.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    with replacing(path, durable=True) as draft:
        draft.write_text("new")
        assert draft.parent.stat().st_mode & 0o077 == 0
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)
    assert list(tmp_path.iterdir()) == [path]


def test_a_killed_writers_draft_is_removed_and_a_running_ones_is_not(tmp_path):
    (killed := tmp_path / ".file.abc.kvpartial").mkdir()
    (killed / "draft").touch()
    with replacing(tmp_path / "file") as slow:
        slow.write_text("slow")
        with replacing(tmp_path / "file") as quick:
            quick.write_text("quick")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


def test_an_item_takes_room_until_its_consumer_is_done():
    queue = BoundedQueue(max_bytes=10)
    assert [queue.put(item, 4) for item in "abc"] == [4, 8, 12]
    assert (queue.take(5), len(queue)) == (["a", "b"], 1)
    assert not queue.wait_for_room(0)
    queue.done()
    assert (queue.wait_for_room(0), queue.num_bytes) == (True, 4)
    queue.replace_all("all")
    assert queue.put("d", 3) == 3
    assert [queue.take(), queue.take(), queue.take()] == [["all"], ["d"], []]


def test_what_the_collector_tracks_does_not_grow_with_a_backlog():
    def command(number):
        return [Allocated(number, 0.0, "a", 1, "grow", 0, Tier.DEVICE, 0, block_list([number]))]

    queue = BoundedQueue(max_bytes=1)
    gc.collect()
    before = len(gc.get_objects())
    for number in range(20_000):
        queue.put(command(number), 1)
    gc.collect()
    assert len(gc.get_objects()) - before < 10_000
    assert list(map(list, queue.take(20_000))) == list(map(command, range(20_000)))
