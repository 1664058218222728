"""The test kit on vLLM's real manager. It runs on a CPU and opens no socket."""

import os

import pytest

from kvstate.testing import ManagerFault, check_manager

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_LOGGING_LEVEL="ERROR")
pytest.importorskip("vllm", reason="vLLM is not installed; see docs/guides/test-kit.md")

from vllm.distributed.kv_events import BlockRemoved
from vllm.v1.core.block_pool import BlockPool

from tests.peers.vllm_adapter import DelayedVllm, Vllm


@pytest.mark.parametrize("adapter", [Vllm, DelayedVllm])
def test_vllm_passes_as_shipped(adapter):
    coverage = check_manager(adapter)
    print(coverage)
    assert min(coverage.hits, coverage.refusals, coverage.removed_blocks) >= 100


def test_suppressed_removals_give_a_short_example(monkeypatch):
    take_events = BlockPool.take_events

    def without_removals(pool):
        return [event for event in take_events(pool) if not isinstance(event, BlockRemoved)]

    monkeypatch.setattr(BlockPool, "take_events", without_removals)
    with pytest.raises(ManagerFault) as caught:
        check_manager(Vllm)
    print(caught.value)
    assert caught.value.check in ("leak", "drift")
    assert len(caught.value.script.splitlines()) <= 4
