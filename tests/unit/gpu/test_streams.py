"""The order of stream calls, against a stand-in for `torch.cuda`. tests/cuda has the real thing."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from kvstate.gpu.copies import CopyStream
from tests.unit.gpu.support import compute, make_cache, run


class Stream:
    def __init__(self, name):
        self.name, self.waited_for, self.num_events = name, [], 0

    def wait_stream(self, other):
        self.waited_for.append(other.name)

    def record_event(self):
        self.num_events += 1
        return f"copies {self.num_events}"

    def wait_event(self, event):
        self.waited_for.append(event)

    def synchronize(self):
        self.waited_for.append("synchronized")


@pytest.fixture
def cuda(monkeypatch):
    cuda = SimpleNamespace(side=Stream("side"), current=Stream("scheduler"), capturing=False)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: cuda.side)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: cuda.current)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: cuda.capturing)
    monkeypatch.setattr("kvstate.gpu.pool.CopyStream", lambda _: CopyStream(torch.device("cuda")))
    return cuda


@pytest.mark.parametrize("overlap_copies", [False, True])
def test_an_offload_is_ordered_after_earlier_work_and_before_the_next_write(cuda, overlap_copies):
    cache = make_cache(2, host_blocks=2, pool_options={"overlap_copies": overlap_copies})
    run(cache, [1] * 8)
    cuda.side.waited_for, cuda.current.waited_for = [], []
    sequence = cache.admit([2] * 8)
    assert cuda.side.waited_for == ["scheduler"]
    assert cuda.current.waited_for == ([] if overlap_copies else ["copies 2"])
    compute(cache, sequence)
    assert cuda.current.waited_for == ["copies 2"]
    cache.pool.read_blocks([2])
    assert cuda.side.waited_for[-1] == cuda.current.waited_for[-1] == "synchronized"


@pytest.mark.parametrize("overlap_copies", [False, True])
def test_each_stream_waits_for_the_copies_once_and_later_copies_wait_for_it(cuda, overlap_copies):
    cache = make_cache(2, host_blocks=2, pool_options={"overlap_copies": overlap_copies})
    scheduler, forward = cuda.current, Stream("forward")
    run(cache, [1] * 8)
    for cuda.current in (scheduler, forward, forward, scheduler):
        cache.pool.wait_for_copies()
    assert scheduler.waited_for == forward.waited_for == ["copies 1"]
    cuda.side.waited_for = []
    cache.admit([2] * 8)
    assert sorted(cuda.side.waited_for) == ["forward", "scheduler"]


def test_a_graph_waits_for_no_copy_and_its_replay_does(cuda):
    cache = make_cache(2, pool_options={"overlap_copies": True})
    cache.admit([1])
    for cuda.capturing, expected in [(True, []), (False, ["copies 1"])]:
        cache.pool.wait_for_copies()
        assert cuda.current.waited_for == expected
