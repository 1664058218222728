"""The order of stream calls, against a stand-in for `torch.cuda`. tests/cuda has the real thing."""

from contextlib import contextmanager

import pytest
import torch

from kvstate.gpu.copies import CopyStream
from tests.unit.gpu.support import compute, make_cache, run

COPIES = ["side waits for current", "enter side", "leave side", "side records"]
WAIT = "current waits for side's event"


@pytest.fixture
def calls(monkeypatch):
    calls = []

    class Stream:
        def __init__(self, name):
            self.name = name

        def wait_stream(self, other):
            calls.append(f"{self.name} waits for {other.name}")

        def record_event(self):
            calls.append(f"{self.name} records")
            return f"{self.name}'s event"

        def wait_event(self, event):
            calls.append(f"{self.name} waits for {event}")

        def synchronize(self):
            calls.append(f"host waits for {self.name}")

    @contextmanager
    def on_stream(stream):
        calls.append(f"enter {stream.name}")
        yield
        calls.append(f"leave {stream.name}")

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream("side"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream("current"))
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr("kvstate.gpu.pool.CopyStream", lambda _: CopyStream(torch.device("cuda")))
    return calls


@pytest.mark.parametrize("overlap_copies", [False, True])
def test_an_offload_is_ordered_after_earlier_work_and_before_the_next_write(calls, overlap_copies):
    cache = make_cache(2, host_blocks=2, pool_options={"overlap_copies": overlap_copies})
    run(cache, [1] * 8)
    assert calls == []
    sequence = cache.admit([2] * 8)
    assert calls == (COPIES if overlap_copies else [*COPIES, WAIT])
    compute(cache, sequence)
    cache.pool.read_blocks([2])
    assert calls == [*COPIES, WAIT, "host waits for side"]
