import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvstate import ConfigError
from kvstate.gpu import KVShape
from kvstate.parallel import Follower, shard_heads, shard_shape
from kvstate.transfer import WrongModel
from tests.hybrid_traffic import NEW_KINDS
from tests.unit.parallel.worker import WORLD_SIZE, HybridModel, Model, move_kv, serve, serve_hybrid


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    """What each of two gloo processes on loopback found."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.unit.parallel.worker", str(rank), folder],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
        )
        for rank in range(WORLD_SIZE)
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0] * WORLD_SIZE
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(WORLD_SIZE)]


def test_two_shards_give_the_unsharded_result(results):
    expected, kinds = serve(Model(0, 1))
    assert {"Reused", "Copied", "Moved", "Deduplicated", "Forked"} <= kinds
    torch.testing.assert_close(results[0]["served"][0], expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(results[1]["served"], results[0]["served"][0])


def test_so_they_do_with_one_budget_states_and_resizing(results):
    expected, kinds = serve_hybrid(HybridModel(0, 1))
    assert kinds >= NEW_KINDS | {"Moved", "Forked"}
    torch.testing.assert_close(results[0]["hybrid"], expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(results[1]["hybrid"], results[0]["hybrid"])
    *earlier, after_flush = results[1]["sizes"]
    assert after_flush < min(earlier)


def test_what_two_ranks_saved_serves_two_ranks_or_one(results, folder):
    alone = move_kv(Model(0, 1), folder / "plain", "loads")
    for found in (results[0]["moved", "plain"], results[0]["moved", "hybrid"], alone):
        assert [count for count, _ in found.values()] == [0, 10, 10, 10]
        for _, output in found.values():
            torch.testing.assert_close(output, found["computed"][1], atol=1e-4, rtol=1e-4)
    with pytest.raises(WrongModel, match="state_parts"):
        move_kv(HybridModel(0, 1), folder / "hybrid", "loads")


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ("first event", "expected event 1 and got 2"),
        ("last event", "it has events up to 2, and rank 0 up to 3"),
        ("step", "expected step 1 and got 2"),
    ],
)
def test_a_rank_that_misses_something_stops_for_good(results, lost, cause):
    first, again = results[1][lost]
    assert first.startswith("OutOfStep: rank 1 stops")
    assert cause in first
    assert again == first


def test_a_rank_that_cannot_join_stops_every_rank(results):
    leader, follower = results
    assert "the pool has 9 blocks" in follower["misfit"]
    assert "rank 1 could not join" in leader["misfit"]
    assert "make the leader first" in leader["late"]
    assert "rank 0 could not join" in follower["late"]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("payload", "InvalidArgument: the payload must be plain data"),
        ("saving", "InvalidArgument: the ranks' pools differ"),
        ("closed", "CacheClosed"),
        ("role", "ConfigError: rank 0 decides"),
    ],
)
def test_the_leaders_mistakes_are_refused(results, case, message):
    assert results[0][case].startswith(message)


@pytest.mark.parametrize(
    ("case", "endings"),
    [
        ("idle", ["clean", "clean"]),
        ("error between steps", ["ZeroDivisionError", "clean"]),
        ("error within a step", ["ZeroDivisionError", "RuntimeError"]),
    ],
)
def test_followers_outwait_an_idle_leader_and_end_with_a_failed_one(results, case, endings):
    assert [rank[case] for rank in results] == endings


def test_a_process_group_is_needed():
    with pytest.raises(ConfigError, match="init_process_group"):
        Follower(Model(0, 1).pool)


def test_heads_are_split_or_repeated_evenly():
    assert [shard_heads(6, rank, 2) for rank in range(2)] == [slice(0, 3), slice(3, 6)]
    assert [shard_heads(2, rank, 4).start for rank in range(4)] == [0, 0, 1, 1]
    latent = KVShape(num_layers=1, num_kv_heads=1, head_dim=576, kv_layout="MLA")
    assert shard_shape(latent, 8) == latent
    with pytest.raises(ConfigError, match="3 heads cannot be split evenly among 2 ranks"):
        shard_heads(3, 0, 2)
