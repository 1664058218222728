import random
import resource
import socket
from itertools import permutations

import psutil
import pytest
import zmq
from msgspec import msgpack

from kvstate import AttentionGroup, ConfigError, InvalidArgument, InvalidTokens, Media, ReuseScope
from kvstate.router import Mirror, RouterFeed, RouterPublisher
from specs.driver.mirror import full_blocks
from specs.workload import Workload
from tests.helpers import make_cache, run, span
from tests.unit.router.peers import (
    ANY_PORT,
    CLEARED,
    address,
    batch,
    forked,
    real_capture,
    removed,
    send,
    stored,
    wait_until,
)

CHAIN = [batch(stored([n], n - 1 or None, span(4 * n - 3, 4 * n))) for n in range(1, 5)]


@pytest.fixture
def mirror():
    with Mirror() as follower:
        yield follower


def poll_until(mirror, condition):
    wait_until(lambda: mirror.poll(0.01) >= 0 and condition())


@pytest.mark.parametrize("shape", ["map", "array"])
def test_it_predicts_the_whole_blocks_that_match_finds(mirror, shape):
    hits = 0
    for seed in range(20):
        workload = Workload(seed, light=True)
        cache = workload.driver.cache
        feed, size = RouterFeed(cache, shape=shape), cache.config.tokens_per_block
        mirror.add("w", host_capacity=cache.config.host_blocks)
        for _ in range(50):
            workload.run(1)
            mirror.apply("w", feed.drain())
            for prompt, scope, media in workload.known:
                expected = cache.match([*prompt, 9], scope, media=media) // size * size
                hits += expected > 0
                assert mirror.overlap(prompt, scope, media=media)["w"] == (expected, True)
        assert mirror.num_blocks("w") == full_blocks(cache.snapshot()).total()
        mirror.remove("w")
    assert hits > 300


@pytest.mark.parametrize("shape", ["map", "array"])
def test_scopes_and_images_stay_apart(mirror, cache, shape):
    feed, prompt, scope = RouterFeed(cache, shape=shape), [1] * 12, ReuseScope("x", "x")
    image, other = [Media(5, 10, b"p")], [Media(5, 10, b"q")]
    run(cache, prompt, scope, media=image)
    mirror.add("w")
    mirror.apply("w", feed.drain())
    queries = [(scope, image), (scope, other), (scope, []), (scope, [Media(5, 11, b"p")])]
    queries += [(ReuseScope(lora="x"), image), (ReuseScope(salt="x"), image), (None, image)]
    found = [mirror.overlap(prompt, s, media=m)["w"].num_tokens for s, m in queries]
    assert found == [12, 4, 4, 4, 0, 0, 0]


def test_a_window_whose_earlier_tokens_were_never_seen_is_out_of_step(mirror):
    cache = make_cache(4, groups=[AttentionGroup(window=4)])
    run(cache, span(1, 16))
    run(cache, span(21, 24))
    mirror.add("w")
    mirror.apply("w", RouterFeed(cache).drain())
    assert cache.match(span(1, 17)) == 16
    assert mirror.overlap(span(1, 16))["w"] == (8, False)


@pytest.mark.parametrize("shape", ["map", "array"])
def test_a_group_that_holds_nothing_rules_out_every_hit(mirror, shape):
    cache = make_cache(groups=[AttentionGroup(), AttentionGroup(window=4, num_blocks=2)])
    run(cache, span(1, 8))
    cache.admit(span(21, 28))
    mirror.add("w")
    mirror.apply("w", RouterFeed(cache, shape=shape).drain())
    assert (cache.match(span(1, 9)), mirror.num_blocks("w")) == (0, 2)
    assert mirror.overlap(span(1, 9))["w"] == (0, True)


def test_a_new_managers_feed_replaces_the_old_ones_blocks_and_layout(mirror):
    mirror.add("w")
    old = make_cache(groups=[AttentionGroup(window=4), AttentionGroup()])
    for cache, prompt in (old, span(1, 8)), (make_cache(tokens_per_block=3), span(21, 29)):
        feed = RouterFeed(cache)
        run(cache, prompt)
        mirror.apply("w", feed.drain())
    assert [mirror.overlap(p)["w"] for p in (span(1, 8), span(21, 29))] == [(0, True), (9, True)]


@pytest.mark.parametrize(
    ("reports_hits", "after_one_removal"),
    [(None, (0, False)), (False, (4, True)), (True, (0, True))],
)
def test_a_prefix_stored_twice_is_a_copy_or_a_report(mirror, reports_hits, after_one_removal):
    mirror.add("w", capacity=1, reports_hits=reports_hits)
    found = []
    for payload in (CHAIN[0], CHAIN[0], batch(removed([1])), batch(removed([1], medium="GPU"))):
        mirror.apply("w", payload)
        found.append(mirror.overlap(span(1, 4))["w"])
    assert found == [(4, True), (4, True), after_one_removal, (0, True)]


def test_a_later_block_stored_twice_is_a_copy(mirror):
    mirror.add("w")
    for payload in (CHAIN[0], CHAIN[1], CHAIN[1], batch(removed([2]))):
        mirror.apply("w", payload)
    assert mirror.overlap(span(1, 8))["w"] == (8, True)


def test_doubts_do_not_pile_up_in_silence(mirror, monkeypatch):
    monkeypatch.setattr("kvstate.router.follow.index.MAX_DOUBTFUL_BLOCKS", 5)
    mirror.add("w", capacity=1)
    for number in range(1, 7):
        assert not mirror.out_of_step
        mirror.apply("w", batch(*[stored([number], None, [number] * 4)] * 2, removed([number])))
    assert "reports_hits" in mirror.out_of_step["w"]


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_block_offloaded_by_hash_alone_counts_in_any_order(mirror, order):
    placeholder = stored([1], None, [], block_size=0, medium="CPU")
    events = [stored([1], None, span(1, 4)), removed([1]), placeholder]
    mirror.add("w")
    mirror.apply("w", batch(*(events[index] for index in order)))
    assert mirror.overlap(span(1, 4))["w"] == (4, order.index(0) < order.index(1))


def test_host_chunks_and_device_blocks_make_up_one_prefix(mirror):
    chunk = stored([77], None, span(1, 8), block_size=8, medium="CPU")
    mirror.add("w")
    for payload in (*CHAIN, batch(chunk, removed([1, 2]))):
        mirror.apply("w", payload)
    assert [mirror.overlap(span(1, n))["w"] for n in (7, 8, 14)] == [
        (0, True),
        (8, True),
        (12, True),
    ]


def test_vllms_offloaded_blocks_may_be_one_chunk_or_belong_to_any_salt(mirror):
    keys, host = {"extra_keys": [None, None]}, stored([1, 2], None, span(1, 8), medium="CPU")
    mirror.add("w")
    mirror.apply("w", batch(stored([1, 2], None, span(1, 8), **keys), host, removed([1, 2])))
    assert [mirror.overlap(span(1, n))["w"] for n in (4, 8)] == [(4, False), (8, True)]
    mirror.apply("w", batch(CLEARED, host))
    assert not any(mirror.overlap(span(1, 8), ReuseScope(salt=s))["w"].in_step for s in (None, "x"))


def test_no_value_in_an_event_makes_it_raise(mirror):
    rng, numbers = random.Random(0), [-(2**63), -1, 0, 1, 2, 3, 4, 2**31, 2**64 - 1]
    choices = {
        "block_size": numbers,
        "group_idx": [None, *numbers],
        "num_groups": numbers,
        "kv_cache_spec_sliding_window": numbers,
        "kv_cache_spec_kind": ["mamba", "sliding_window", "new"],
        "medium": ["CPU", ""],
        "origin": ["REUSED", "NEW"],
        "block_hashes": [[], [1], [1, 1], [2, 1]],
        "parent_block_hash": [1, 2],
        "token_ids": [[], [-1] * 4, [[1, 2]], [1]],
        "lookahead_token_ids": [[], [[]], [[1]], [[2**40]]],
        "media_lengths": [[n] for n in numbers],
        "extra_keys": [[[["a", n], {}, b"x", "salt"]] * 3 for n in numbers],
    }
    for _ in range(300):
        mirror.add("w")
        for _ in range(6):
            odd = {name: rng.choice(choices[name]) for name in rng.sample(list(choices), 3)}
            events = [stored([1, 2], None, span(1, 8)) | odd, removed([rng.randint(1, 2)])]
            mirror.apply("w", batch(*events[: rng.randint(1, 2)]))
            assert 0 <= mirror.overlap(span(1, 9), media=[Media(5, 7, b"p")])["w"].num_tokens <= 9
        mirror.remove("w")


def test_a_tier_that_has_never_told_of_a_removal_is_not_trusted(mirror):
    mirror.add("w")
    mirror.apply("w", batch(stored([1, 2], None, span(1, 8), medium="STORAGE")))
    assert mirror.overlap(span(1, 8))["w"] == (8, False)
    mirror.apply("w", batch(removed([2], medium="STORAGE")))
    assert mirror.overlap(span(1, 8))["w"] == (4, True)


def test_an_entry_for_part_of_a_block_does_no_harm(mirror):
    mirror.add("w")
    for payload in (batch(stored([9], 8, [7], block_size=1)), *CHAIN, batch(removed([9]))):
        mirror.apply("w", payload)
    mirror.apply("w", batch(stored([7], 6, [18], block_size=1)))
    assert mirror.overlap(span(1, 18))["w"] == (16, True)


def test_another_ranks_batches_are_not_mixed_in(mirror):
    mirror.add("w")
    mirror.apply("w", CHAIN[0])
    mirror.apply("w", msgpack.encode([1.0, [CLEARED, stored([1, 2], None, span(1, 8))], 1]))
    assert mirror.overlap(span(1, 8))["w"] == (4, False)
    assert "ranks 0 and 1" in mirror.out_of_step["w"]


@pytest.mark.parametrize(
    ("payload", "sequence", "reason"),
    [
        (CHAIN[1], 3, "batches 1 to 2 were missed"),
        (CHAIN[2], 1, "below 2, which is not known"),
        (batch(removed([9])), 1, "never stored"),
        (batch(removed([1], medium="CPU")), 1, "never stored"),
        (batch(stored([2], 1, [[5, 6]] * 4)), 1, "tokens do not make up"),
        (batch(stored([2], 1, [2**40] * 4)), 1, "tokens do not make up"),
        (batch({"type": "New"}), 1, "not understood"),
        (b"junk", 1, "not a batch"),
    ],
)
def test_a_fault_puts_one_worker_out_of_step_until_a_clear(mirror, payload, sequence, reason):
    for name in ("faulty", "sound"):
        mirror.add(name)
        mirror.apply(name, CHAIN[0], sequence=0)
    mirror.apply("faulty", payload, sequence=sequence)
    mirror.apply("faulty", batch(), sequence=sequence + 1)
    assert list(mirror.out_of_step) == ["faulty"]
    assert reason in mirror.out_of_step["faulty"]
    assert mirror.overlap(span(1, 4)) == {"faulty": (4, False), "sound": (4, True)}
    mirror.apply("faulty", batch(CLEARED), sequence=99)
    assert (mirror.out_of_step, mirror.num_blocks("faulty")) == ({}, 0)


def test_numbers_that_start_again_mean_an_empty_cache(mirror):
    mirror.add("w")
    for sequence, payload in [*enumerate(CHAIN), (0, CHAIN[0])]:
        mirror.apply("w", payload, sequence=sequence)
    assert mirror.overlap(span(1, 16))["w"] == (4, True)


def test_it_does_not_grow_past_capacity_in_silence(mirror, caplog):
    mirror.add("w", capacity=8)
    for number in range(1, 1000):
        mirror.apply("w", batch(stored([number], None, [number] * 4)))
        assert mirror.num_blocks("w") == (number if number <= 8 else 0)
    assert "9 GPU blocks look live but it has room for 8" in mirror.out_of_step["w"]
    assert len(caplog.records) == 1
    mirror.apply("w", batch(CLEARED, stored([1], None, span(1, 4))))
    assert mirror.overlap(span(1, 4))["w"] == (4, True)


def test_it_follows_workers_through_a_late_join_and_a_restart(mirror, cache):
    with make_cache() as other:
        run(cache, span(1, 9))
        run(other, span(1, 5))
        first = RouterPublisher(cache, ANY_PORT)
        second = RouterPublisher(other, ANY_PORT, replay_endpoint=ANY_PORT, resync_on_join=False)
        mirror.add("a", first.endpoint)
        mirror.add("b", second.endpoint, replay_endpoint=second.replay_endpoint)
        assert "nothing has been heard" in mirror.out_of_step["a"]
        poll_until(mirror, lambda: not mirror.out_of_step)
        assert mirror.overlap(span(1, 9)) == {"a": (8, True), "b": (4, True)}
        cache.close()
        poll_until(mirror, lambda: mirror.out_of_step == {"a": "the connection was lost"})
        RouterPublisher(other, first.endpoint)
        poll_until(mirror, lambda: mirror.overlap(span(1, 9))["a"] == (4, True))


@pytest.fixture
def engine(mirror, peers):
    """Sockets that a test speaks through as an engine would, with the mirror subscribed."""
    live, replay = peers.socket(zmq.XPUB), peers.socket(zmq.ROUTER)
    mirror.add("w", address(live), replay_endpoint=address(replay))
    wait_until(lambda: not mirror.poll() and live.poll(0))
    return live, replay


def serve_replay(mirror, replay, topic):
    poll_until(mirror, lambda: replay.poll(0))
    peer, _, first = replay.recv_multipart()
    for number in range(int.from_bytes(first), len(CHAIN)):
        replay.send_multipart([peer, b"", *topic, number.to_bytes(8), CHAIN[number]])
    replay.send_multipart([peer, b"", *topic, b"\xff" * 8, b""])
    return int.from_bytes(first)


@pytest.mark.parametrize("topic", [[b""], []], ids=["new framing", "old framing"])
def test_a_gap_is_filled_from_the_replay_socket(mirror, engine, topic):
    live, replay = engine
    live.send_multipart([b"stray"])
    for number in (0, 2, 3):
        send(live, number, CHAIN[number])
    send(live, 4, batch(removed([4])))
    assert serve_replay(mirror, replay, topic) == 1
    poll_until(mirror, lambda: mirror.last_sequence("w") == 4)
    assert mirror.overlap(span(1, 16))["w"] == (12, True)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_restart_behind_a_lost_connection_is_told_from_a_gap(mirror, engine, peers, restarts):
    (live, replay), other = engine, batch(stored([9], None, [9] * 4))
    send(live, 0, other if restarts else CHAIN[0])
    poll_until(mirror, lambda: mirror.last_sequence("w") == 0)
    endpoint = address(live)
    live.close(linger=0)
    poll_until(mirror, lambda: mirror.out_of_step)
    live = peers.socket(zmq.XPUB)
    live.bind(endpoint)
    poll_until(mirror, lambda: live.poll(0))
    send(live, 3, CHAIN[3])
    assert [serve_replay(mirror, replay, [b""]) for _ in range(1 + restarts)][-1] == 0
    poll_until(mirror, lambda: not mirror.out_of_step)
    assert [mirror.overlap(p)["w"] for p in (span(1, 16), [9] * 4)] == [(16, True), (0, True)]


def test_a_forked_child_leaves_the_sockets_alone(mirror, engine):
    def child():
        with pytest.raises(ConfigError, match="forked"):
            mirror.poll()
        mirror.close()

    with forked(child):
        send(engine[0], 0, CHAIN[0])
        poll_until(mirror, lambda: mirror.overlap(span(1, 4))["w"] == (4, True))


def test_a_replay_that_times_out_is_asked_for_again(mirror, engine, monkeypatch):
    live, replay = engine
    with monkeypatch.context() as patch:
        patch.setattr("kvstate.router.follow.subscription.REPLAY_TIMEOUT_SECONDS", 0)
        send(live, 2, CHAIN[2])
        poll_until(mirror, lambda: "0 to 1 were missed" in mirror.out_of_step["w"])
    send(live, 3, CHAIN[3])

    def answered():
        return (replay.poll(0) and serve_replay(mirror, replay, [b""])) or not mirror.out_of_step

    poll_until(mirror, answered)
    assert mirror.overlap(span(1, 16))["w"] == (16, True)


def test_a_poll_that_leaves_batches_unread_is_not_in_step(mirror, engine, monkeypatch):
    monkeypatch.setattr("kvstate.router.follow.subscription._READS_PER_TURN", 1)
    for number, payload in enumerate(CHAIN):
        send(engine[0], number, payload)
    poll_until(mirror, lambda: mirror.last_sequence("w") == 0)
    assert mirror.overlap(span(1, 16))["w"] == (4, False)
    poll_until(mirror, lambda: mirror.overlap(span(1, 16))["w"] == (16, True))


def test_a_silent_connection_is_probed(engine):
    port = int(address(engine[0]).rpartition(":")[2])
    [link] = [c for c in psutil.Process().net_connections("tcp") if c.raddr[1:] == (port,)]
    with socket.fromfd(link.fd, link.family, link.type) as connection:
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def test_a_fleet_costs_no_threads_and_a_lack_of_files_is_named(mirror, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    process, limits = psutil.Process(), resource.getrlimit(resource.RLIMIT_NOFILE)
    threads, files = process.num_threads(), process.num_fds()
    for number in range(100):
        mirror.add(str(number), "ipc://absent")
    assert process.num_threads() - threads < 10
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(ConfigError, match="Too many open files"):
            mirror.add("last", "ipc://absent")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(mirror.out_of_step) == 100
    mirror.close()
    assert process.num_fds() <= files


@pytest.mark.parametrize(
    "name",
    [
        *(f"vllm-0.33.0-{case}" for case in ("basic", "hybrid", "duplicates", "bytes-salt-lora")),
        *("vllm-0.10.0-array", "vllm-0.23.0-array", "sglang-0.5.23-basic"),
    ],
)
def test_it_agrees_with_real_engines(mirror, name):
    messages, expected = real_capture(f"{name}.jsonl")
    mirror.add("w", capacity=expected.get("capacity"))
    for sequence, payload in messages:
        mirror.apply("w", payload, sequence=sequence)
    assert mirror.num_blocks("w") == len(expected["resident_at_end"])
    for query in expected["queries"]:
        assert mirror.overlap(query["token_ids"])["w"] == (16 * query["blocks"], True)


def test_mistakes_are_named(mirror):
    mirror.add("w")
    for call, cause in [
        (lambda: mirror.add("w"), "already"),
        (lambda: mirror.add("v", capacity=0), "capacity"),
        (lambda: mirror.add("v", reports_hits="yes"), "reports_hits"),
        (lambda: mirror.add("v", "5557"), "tcp://HOST:PORT"),
        (lambda: mirror.add("v", ANY_PORT), "for binding"),
        (lambda: mirror.apply("v", b""), "no worker 'v'"),
        (lambda: mirror.apply("w", "text"), "bytes"),
        (lambda: mirror.poll(-1), "timeout"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            call()
    with pytest.raises(InvalidTokens):
        mirror.overlap([1.5])
