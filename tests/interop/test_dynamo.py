"""The publisher against Dynamo's unmodified subscriber, over loopback."""

import multiprocessing
from contextlib import closing

import numpy as np
import pytest

from kvstate import AttentionGroup, Media, ReuseScope
from kvstate.router import RouterPublisher
from tests.interop.harness import (
    ANY_PORT,
    BLOCK,
    Dynamo,
    LossyLink,
    load_workload,
    make_cache,
    run_until_killed,
    scope_of,
    serve,
    serve_all,
    wait_until,
)

NUM_REQUESTS = 2000


@pytest.fixture(scope="module")
def workload():
    return load_workload(NUM_REQUESTS)


@pytest.fixture
def router():
    with closing(Dynamo()) as service:
        yield service


@pytest.fixture
def cache(workload):
    with make_cache(workload.pool_tokens) as manager:
        yield manager


def assert_in_step(router, cache, requests):
    router.catch_up(cache)
    assert router.disagreements(cache, requests) == []
    whole = [cache.match(r.prompt(), scope_of(r)) >= r.input_length - 1 for r in requests]
    assert any(whole), "some prompts must still be cached"
    assert not all(whole), "and some evicted"


@pytest.mark.parametrize("shape", ["map", "array"])
def test_dynamo_predicts_every_hit(router, cache, workload, shape):
    publisher = RouterPublisher(cache, ANY_PORT, replay_endpoint=ANY_PORT, shape=shape)
    router.follow(publisher.endpoint, publisher.replay_endpoint)
    router.catch_up(cache)
    serve_all(cache, workload.requests, publisher)
    assert_in_step(router, cache, workload.requests)
    assert publisher.stats().resyncs == 2  # at the start and for the join, so none hid a fault


@pytest.mark.parametrize("way", ["broadcast", "replay", "both"])
def test_a_late_joiner_gets_the_contents_of_an_idle_cache(router, cache, workload, way):
    publisher = RouterPublisher(
        cache,
        ANY_PORT,
        replay_endpoint=None if way == "broadcast" else ANY_PORT,
        replay_bytes=100_000,
        resync_on_join=way != "replay",
    )
    serve_all(cache, workload.requests, publisher)
    router.follow(publisher.endpoint, publisher.replay_endpoint)
    router.settle(cache, workload.requests[-20:])
    assert_in_step(router, cache, workload.requests)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"replay_endpoint": ANY_PORT, "replay_bytes": 1 << 30}, id="replayed"),
        pytest.param({"replay_endpoint": ANY_PORT, "replay_bytes": 10_000}, id="past-the-buffer"),
        pytest.param({"resync_seconds": 2}, id="no-replay-socket"),
    ],
)
def test_dropped_messages_are_made_good(router, cache, workload, options):
    requests, lost = workload.requests, len(workload.requests) // 10
    publisher = RouterPublisher(cache, ANY_PORT, heartbeat_seconds=0.05, **options)
    with closing(LossyLink(publisher.endpoint)) as link:
        router.follow(link.endpoint, publisher.replay_endpoint)
        serve_all(cache, requests[:-lost], publisher)
        router.catch_up(cache)
        link.is_dropping = True
        serve_all(cache, requests[-lost:], publisher)
        last = publisher.flush()
        wait_until(lambda: link.last_sequence >= last)
        assert router.disagreements(cache, requests[-20:])
        link.is_dropping = False  # the cache stays idle, so only a heartbeat shows the loss
        router.settle(cache, requests[-20:])
        if "resync_seconds" in options:  # one may empty the index for a moment during the pass
            router.settle(cache, requests)
        else:
            assert_in_step(router, cache, requests)


@pytest.mark.parametrize("with_replay", [True, False])
def test_a_killed_worker_comes_back_with_only_its_new_contents(
    router, cache, workload, tmp_path, with_replay
):
    requests, half = workload.requests, len(workload.requests) // 2
    processes = multiprocessing.get_context("spawn")
    pipe, far_end = processes.Pipe()
    arguments = (far_end, workload.pool_tokens, requests[:half], tmp_path / "worker.seq")
    worker = processes.Process(target=run_until_killed, args=arguments)
    worker.start()
    far_end.close()
    try:
        endpoint, replay_endpoint = pipe.recv()
        router.follow(endpoint, replay_endpoint if with_replay else None)
        pipe.send("serve")
        last_before = pipe.recv()
        latest = requests[half - 1]
        held = latest.input_length // BLOCK
        wait_until(
            lambda: router.scores(latest.prompt(), scope_of(latest))[0]["device_blocks"] == held
        )
    finally:
        worker.kill()
        worker.join()
    publisher = RouterPublisher(
        cache, endpoint, replay_endpoint=replay_endpoint, sequence_file=tmp_path / "worker.seq"
    )
    assert publisher.flush() > last_before
    router.catch_up(cache)
    assert router.disagreements(cache, requests[:half]) == []
    serve_all(cache, requests[half:], publisher)
    assert_in_step(router, cache, requests)


def test_dynamo_ignores_a_worker_that_numbers_from_zero_again(router):
    """Why sequence numbers are kept in a file."""
    old, new = np.arange(64), np.arange(100, 164)
    with make_cache(1024) as cache:
        publisher = RouterPublisher(cache, ANY_PORT, first_sequence=1_000_000)
        router.follow(publisher.endpoint)
        serve(cache, old)
        router.catch_up(cache)
    for first, blocks in [(0, 0), (2_000_000, 4)]:
        with make_cache(1024) as cache:
            again = RouterPublisher(
                cache, publisher.endpoint, first_sequence=first, heartbeat_seconds=0.01
            )
            serve(cache, new)
            wait_until(lambda p=again: p.stats().joins)
            until = again.flush() + 20
            wait_until(lambda p=again, n=until: p.stats().last_sequence > n)
            wait_until(lambda n=blocks: router.scores(new)[0]["device_blocks"] == n)


@pytest.mark.parametrize("shape", ["map", "array"])
@pytest.mark.parametrize("late", [False, True], ids=["live", "late"])
def test_dynamo_knows_which_tier_has_each_block(router, workload, shape, late):
    requests, tokens = workload.requests[:600], workload.pool_tokens // 4
    with make_cache(tokens, host_blocks=2 * tokens // BLOCK) as cache:
        publisher = RouterPublisher(cache, ANY_PORT, replay_endpoint=ANY_PORT, shape=shape)
        if late:
            serve_all(cache, requests)
        router.follow(publisher.endpoint, publisher.replay_endpoint)
        router.catch_up(cache)
        if not late:
            serve_all(cache, requests, publisher)
            router.catch_up(cache)
        # Dynamo indexes the host on another thread, and its count includes the device.
        router.settle(cache, requests, "host_pinned_blocks")
        assert router.disagreements(cache, requests, "host_pinned_blocks") == []
        on_device, split = _device_prefixes(cache), 0
        for request in requests:
            prompt, scope = request.prompt(), scope_of(request)
            [score] = router.scores(prompt, scope)
            assert score["device_blocks"] == on_device(prompt, scope)
            split += 0 < score["device_blocks"] < score["host_pinned_blocks"]
        assert split


def _device_prefixes(cache):
    """A function that counts a prompt's leading device blocks, from the cache's snapshot."""
    children, size = {}, 4 * BLOCK
    for index, run in enumerate(cache.snapshot().runs):
        above = run.scope if run.parent is None else run.parent
        children[above, run.tokens[:size]] = (index, run)

    def count(prompt, place):
        rest, blocks = memoryview(prompt.tobytes()), 0
        while len(rest) >= size and (place, rest[:size]) in children:
            place, run = children[place, rest[:size]]
            for start in range(0, len(run.tokens), size):
                if run.tier or len(rest) < size or rest[:size] != run.tokens[start : start + size]:
                    return blocks
                rest, blocks = rest[size:], blocks + 1
        return blocks

    return count


@pytest.mark.parametrize("shape", ["map", "array"])
def test_dynamo_follows_the_full_attention_group_of_a_hybrid_model(router, shape):
    groups = [AttentionGroup(window=32, num_blocks=12), AttentionGroup()]
    prompts = [np.arange(start, start + 8 * BLOCK) for start in range(1000, 5000, 1000)]
    with make_cache(25 * BLOCK, groups=groups) as cache:
        publisher = RouterPublisher(cache, ANY_PORT, shape=shape)
        router.follow(publisher.endpoint)
        router.catch_up(cache)
        for prompt in prompts:
            serve(cache, prompt)
        router.catch_up(cache)
        assert [router.scores(prompt)[0]["device_blocks"] for prompt in prompts] == [0, 8, 8, 8]


@pytest.mark.parametrize("shape", ["map", "array"])
def test_scopes_stay_apart_when_blocks_come_one_at_a_time(router, shape):
    scopes = [ReuseScope(), ReuseScope(salt="x"), ReuseScope(lora="x"), ReuseScope("x", "x")]
    prompt = np.arange(1000, 1000 + 4 * BLOCK)
    with make_cache(1024) as cache:
        publisher = RouterPublisher(cache, ANY_PORT, shape=shape)
        router.follow(publisher.endpoint)
        router.catch_up(cache)
        for blocks, scope in enumerate(scopes, 1):
            sequence = cache.admit(prompt, scope)
            for done in range(1, blocks + 1):
                cache.commit(sequence, done * BLOCK)
        router.catch_up(cache)
        assert [router.scores(prompt, s)[0]["device_blocks"] for s in scopes] == [1, 2, 3, 4]


@pytest.mark.parametrize("shape", ["map", "array"])
def test_the_lengths_of_media_do_not_make_dynamo_drop_a_batch(router, shape):
    prompt = np.arange(1000, 1000 + 4 * BLOCK)
    with make_cache(1024) as cache:
        publisher = RouterPublisher(cache, ANY_PORT, shape=shape)
        router.follow(publisher.endpoint)
        router.catch_up(cache)
        cache.commit(cache.admit(prompt, media=[Media(2 * BLOCK + 1, 3 * BLOCK, b"image")]))
        router.catch_up(cache)
        assert router.scores(prompt[: 2 * BLOCK])[0]["device_blocks"] == 2


def test_each_rank_has_an_index_of_its_own(router):
    prompt = np.arange(1000, 1000 + 4 * BLOCK)
    with make_cache(1024) as first, make_cache(1024) as second:
        caches = [first, second]
        publishers = [RouterPublisher(c, ANY_PORT, rank=rank) for rank, c in enumerate(caches)]
        endpoints = {rank: p.endpoint for rank, p in enumerate(publishers)}
        router.follow(None, data_parallel_size=2, kv_events_endpoints=endpoints)
        for rank, cache in enumerate(caches):
            serve(cache, prompt[: (1 + 2 * rank) * BLOCK])
            router.catch_up(cache, rank)
        assert [(s["dp_rank"], s["device_blocks"]) for s in router.scores(prompt)] == [
            (0, 1),
            (1, 3),
        ]
