import socket
import sys
import threading

import psutil
import pytest
import zmq
from msgspec import msgpack

from kvstate import CacheClosed, ConfigError, InvalidArgument, PluginError
from kvstate.router import RouterPublisher
from kvstate.router.publish.batches import MAX_BATCHES_AT_ONCE, MAX_FILLERS, NumberedBatches
from kvstate.router.publish.endpoints import MAX_REPLAYS, QUEUED_BATCHES
from kvstate.router.publish.numbering import Numbering
from kvstate.router.wire.sockets import check_endpoint, is_local
from specs.driver.mirror import StrictRouter, full_blocks
from specs.workload import Workload
from tests.helpers import make_cache, run, span
from tests.unit.router.peers import ANY_PORT, address, answer, ask, events_of, forked, wait_until


def publish(cache, endpoint=ANY_PORT, **options):
    options = {"replay_endpoint": ANY_PORT, "heartbeat_seconds": None, **options}
    return RouterPublisher(cache, endpoint, **options)


def read_all(router, payloads):
    for payload in payloads:
        if events_of(payload):
            router.read(payload)
    return router


def receive_until(subscriber, last):
    """The numbered payloads from the first clear up to number `last`."""
    batches = []
    while not batches or batches[-1][0] < last:
        _, number, payload = subscriber.recv_multipart()
        if batches or {"type": "AllBlocksCleared"} in events_of(payload):
            batches.append((int.from_bytes(number), payload))
    assert [n for n, _ in batches] == span(batches[0][0], batches[-1][0])
    return [payload for _, payload in batches]


def serve(cache, publisher, numbers, length=9):
    for number in numbers:
        run(cache, [number] * length)
        publisher.flush()


@pytest.mark.parametrize("seed", range(12))
def test_a_subscriber_that_joins_midway_holds_the_cached_full_blocks(peers, seed):
    workload = Workload(seed, light=True)
    with workload.driver.cache as cache:
        publisher = publish(cache, max_backlog_bytes=2000 if seed % 3 == 0 else None)
        workload.run(20)
        subscriber = peers.subscriber(publisher)
        workload.run(40)
        router = read_all(StrictRouter(), receive_until(subscriber, publisher.flush()))
        assert router.blocks() == full_blocks(cache.snapshot())


def test_a_message_has_topic_number_and_batch(cache, peers):
    publisher = publish(cache, topic="kv@pod@model", shape="array", rank=2)
    assert publisher.endpoint.startswith("tcp://127.0.0.1:")
    assert publisher.flush() == 0
    topic, number, payload = peers.subscriber(publisher).recv_multipart()
    assert (topic, number) == (b"kv@pod@model", (1).to_bytes(8))
    assert msgpack.decode(payload)[1:] == [[["AllBlocksCleared"]], 2]


def test_an_idle_cache_is_announced_to_each_newcomer(cache, peers):
    run(cache, span(1, 9))
    publisher = publish(cache)
    for _ in range(2):
        router = read_all(StrictRouter(), peers.subscriber(publisher).recv_multipart()[2:])
        assert (router.num_clears, router.blocks()) == (1, full_blocks(cache.snapshot()))


def test_an_idle_publisher_sends_numbered_empty_batches(cache, peers):
    subscriber = peers.subscriber(publish(cache, heartbeat_seconds=0.01, resync_on_join=False))
    messages = [subscriber.recv_multipart() for _ in range(4)][1:]
    numbers = [int.from_bytes(number) for _, number, _ in messages]
    assert numbers == span(numbers[0], numbers[0] + 2)
    assert [events_of(payload) for *_, payload in messages] == [[]] * 3


def test_a_replay_repeats_the_kept_batches(cache, peers):
    publisher = publish(cache, topic="t")
    subscriber, dealer = (
        peers.subscriber(publisher),
        peers.socket(zmq.DEALER, publisher.replay_endpoint),
    )
    serve(cache, publisher, range(6))
    last = publisher.flush()
    live = receive_until(subscriber, last)
    for junk in ([b""], [b"", b"short"], [b"", bytes(8), b"more"]):
        dealer.send_multipart(junk)
    for first in (last - 2, last + 1, 2**64 - 1):
        ask(dealer, first)
    assert answer(dealer, b"t") == list(enumerate(live[-3:], last - 2))
    assert answer(dealer, b"t") == answer(dealer, b"t") == []


@pytest.mark.parametrize("replay_bytes", [0, 1000, 1 << 20])
def test_any_replay_leads_to_the_contents_with_no_number_missing(cache, peers, replay_bytes):
    publisher = publish(cache, replay_bytes=replay_bytes)
    subscriber, dealer = (
        peers.subscriber(publisher),
        peers.socket(zmq.DEALER, publisher.replay_endpoint),
    )
    serve(cache, publisher, range(12))
    last = publisher.flush()
    live = receive_until(subscriber, last)
    for first in range(last + 1):
        ask(dealer, first)
        batches = answer(dealer)
        assert [number for number, _ in batches] == span(first, last)
        router = read_all(StrictRouter(), live[: max(0, len(live) - len(batches))])
        assert read_all(router, [payload for _, payload in batches]).blocks() == full_blocks(
            cache.snapshot()
        )
    assert publisher.flush() == last  # the other subscribers were not disturbed


def test_whoever_resumes_within_a_made_up_answer_is_cleared_again(cache, peers):
    publisher = publish(cache, replay_bytes=1500)
    dealer = peers.socket(zmq.DEALER, publisher.replay_endpoint)
    serve(cache, publisher, range(12))
    for first in (0, publisher.flush() - 1):
        ask(dealer, first)
        router = read_all(StrictRouter(), [payload for _, payload in answer(dealer)])
        assert (router.num_clears, router.blocks()) == (1, full_blocks(cache.snapshot()))


def test_a_long_replay_arrives_whole_and_a_vast_gap_is_jumped(cache, peers):
    run(cache, span(1, 9))
    publisher = publish(cache, first_sequence=2 * MAX_FILLERS)
    last, dealer = publisher.flush(), peers.socket(zmq.DEALER, publisher.replay_endpoint, rcvhwm=1)
    ask(dealer, last - 5000)
    ask(dealer, 0)
    assert [number for number, _ in answer(dealer)] == span(last - 5000, last)
    [(number, payload)] = answer(dealer)
    assert (number, read_all(StrictRouter(), [payload]).blocks()) == (
        last,
        full_blocks(cache.snapshot()),
    )


def test_many_routers_that_ask_at_once_all_get_a_whole_answer(cache, peers):
    publisher = publish(cache, first_sequence=1200)
    dealers = [peers.socket(zmq.DEALER, publisher.replay_endpoint) for _ in range(MAX_REPLAYS + 3)]
    for dealer in dealers:
        ask(dealer, 0)
    assert {len(answer(dealer)) for dealer in dealers} == {1201}


def test_a_peer_that_reads_no_answers_gives_way(cache, peers, monkeypatch):
    monkeypatch.setattr("kvstate.router.publish.endpoints.STUCK_SECONDS", 0.05)
    publisher = publish(cache, first_sequence=MAX_FILLERS, topic="t" * 1000)
    stuck = peers.socket(zmq.DEALER, publisher.replay_endpoint, rcvhwm=1, rcvbuf=4096)
    for _ in range(MAX_REPLAYS):
        ask(stuck, 0)
    wait_until(lambda: publisher.stats().replays == MAX_REPLAYS)
    dealer = peers.socket(zmq.DEALER, publisher.replay_endpoint)
    ask(dealer, MAX_FILLERS)
    assert len(answer(dealer, b"t" * 1000)) == 1


def test_large_contents_fit_a_subscribers_queue(peers, monkeypatch):
    monkeypatch.setattr("kvstate.router.publish.batches.BATCH_BYTES", 1)
    with make_cache(400, verify=False) as cache:
        for number in range(400):
            run(cache, [number] * 4)
        publisher = publish(cache)
        dealer = peers.socket(zmq.DEALER, publisher.replay_endpoint)
        assert 1 < publisher.flush() < MAX_BATCHES_AT_ONCE
        ask(dealer, 0)
        assert len(read_all(StrictRouter(), [payload for _, payload in answer(dealer)]).live) == 400


def test_stalled_peers_neither_block_the_cache_nor_grow_it(peers):
    with make_cache(64, tokens_per_block=256, verify=False) as cache:
        publisher = publish(cache, replay_bytes=1 << 20)
        stalled = peers.subscriber(publisher, rcvhwm=1, rcvbuf=4096)
        dealer = peers.socket(zmq.DEALER, publisher.replay_endpoint, rcvhwm=1, rcvbuf=4096)
        sizes = []
        for _ in range(3):
            for _ in range(10):
                ask(dealer, 0)
            serve(cache, publisher, range(QUEUED_BATCHES + 100), 16_000)  # 28 MB of events
            sizes.append(psutil.Process().memory_info().rss)
        assert sizes[-1] - sizes[0] < 20e6
        assert events_of(stalled.recv_multipart()[2])


def test_a_publisher_that_falls_behind_starts_over(cache, peers, monkeypatch):
    gate, follow = threading.Event(), NumberedBatches.follow
    monkeypatch.setattr(
        NumberedBatches, "follow", lambda *arguments: gate.wait() and follow(*arguments)
    )
    publisher = publish(cache, max_backlog_bytes=10_000)
    subscriber, backlogs = peers.subscriber(publisher), []
    for number in range(100):
        run(cache, [number] * 9)
        backlogs.append(cache.stats().sink_backlog)
    gate.set()
    assert 0 < max(backlogs) < 40
    assert publisher.stats().overflows
    router = read_all(StrictRouter(), receive_until(subscriber, publisher.flush()))
    assert router.blocks() == full_blocks(cache.snapshot())


@pytest.mark.parametrize("closing", ["cache", "publisher"])
def test_closing_leaves_subscribers_empty_and_no_thread(cache, peers, closing):
    publisher = publish(cache)
    subscriber = peers.subscriber(publisher)
    run(cache, span(1, 9))
    (cache if closing == "cache" else publisher).close()
    publisher.close()
    payloads = receive_until(subscriber, publisher.flush())
    assert "BlockStored" in [event["type"] for payload in payloads for event in events_of(payload)]
    assert read_all(StrictRouter(), payloads).live == {}
    assert "kvstate-publisher" not in [thread.name for thread in threading.enumerate()]


def test_numbers_start_at_zero_and_go_on_after_a_restart(cache, tmp_path, state_home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    endpoint = "ipc://events"
    with publish(cache, endpoint) as first:
        assert first.flush() == 0
        serve(cache, first, range(3))
    with publish(cache, endpoint) as second:
        assert second.flush() == first.flush() + 1
    with publish(cache, endpoint, topic="another") as other:
        assert other.flush() == 0
    assert len(list(state_home.glob("kvstate/*.seq"))) == 2


def test_the_file_is_always_ahead_of_the_numbers_in_use(tmp_path):
    numbering = Numbering(tmp_path / "live")
    for count in (1, 9_999, 1, 15_000):
        last = [numbering.take() for _ in range(count)][-1]
        (tmp_path / "crashed").write_bytes((tmp_path / "live").read_bytes())
        survivor = Numbering(tmp_path / "crashed")
        assert survivor.take() > last
        survivor.close()
    numbering.close()


def test_a_forked_child_leaves_the_file_and_the_sockets_alone(cache, peers, tmp_path):
    path = tmp_path / "numbers"
    publisher = publish(cache, sequence_file=path)
    subscriber, promised = peers.subscriber(publisher), path.read_bytes()

    def child():
        run(cache, span(21, 29))
        with pytest.raises(PluginError, match="forked"):
            publisher.flush()
        cache.close()

    with forked(child):
        assert path.read_bytes() == promised
        run(cache, span(1, 9))
        router = read_all(StrictRouter(), receive_until(subscriber, publisher.flush()))
        assert router.blocks() == full_blocks(cache.snapshot())
        publisher.close()
        assert publish(cache, sequence_file=path).flush() > publisher.flush()  # it holds no lock


def test_an_interval_too_long_for_a_float_means_never(cache):
    assert publish(cache, heartbeat_seconds=10**400, resync_seconds=10**400).flush() == 0


def test_a_sequence_file_is_never_shared_and_never_another_file(cache, tmp_path):
    (tmp_path / "notes").write_text("mine")
    publish(cache, sequence_file=tmp_path / "taken")
    for name, cause in [("notes", "something else"), ("taken", "another publisher"), ("", "direc")]:
        with pytest.raises(ConfigError, match=cause):
            publish(cache, sequence_file=tmp_path / name)
    assert (tmp_path / "notes").read_text() == "mine"


def test_an_ipc_endpoint_never_takes_a_files_place(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ConfigError, match="would delete"):
        publish(cache, "ipc://notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_an_ipc_path_is_taken_from_a_dead_publisher_only(cache, peers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind("events")
    first = publish(cache, "ipc://events")
    with pytest.raises(ConfigError, match="ipc://events: Address already in use"):
        publish(cache, "ipc://events", topic="another")
    assert peers.subscriber(first).recv_multipart()[0] == b""


def test_it_can_connect_to_a_router_that_binds(cache, peers):
    subscriber = peers.socket(zmq.SUB)
    subscriber.subscribe(b"kv@")
    run(cache, span(1, 9))
    publish(cache, address(subscriber), bind=False, topic="kv@pod@model")
    router = read_all(StrictRouter(), subscriber.recv_multipart()[2:])
    assert router.blocks() == full_blocks(cache.snapshot())


def test_endpoints_are_local_by_default_and_spread_by_rank():
    assert is_local(RouterPublisher.__init__.__defaults__[0])
    assert check_endpoint("e", "tcp://localhost:5557", bind=True, rank=2) == "tcp://127.0.0.1:5559"
    assert check_endpoint("e", "tcp://127.0.0.1:0", bind=True, rank=2) == ANY_PORT
    assert check_endpoint("e", "ipc://events", bind=True, rank=2) == "ipc://events_dp2"


def test_a_busy_port_is_named_and_nothing_is_left_open(cache):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        before = psutil.Process().num_fds()
        with pytest.raises(ConfigError, match=f"cannot bind {endpoint}: Address"):
            publish(cache, replay_endpoint=endpoint)
        assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize(
    "options",
    [
        {"endpoint": "5557"},
        {"endpoint": "tcp://127.0.0.1:65535", "rank": 1},
        {"endpoint": ANY_PORT, "bind": False},
        {"replay_endpoint": 5558},
        {"topic": b"bytes"},
        {"heartbeat_seconds": 0},
        {"resync_seconds": float("nan")},
        {"replay_bytes": -1},
        {"first_sequence": -1},
        {"first_sequence": 0, "sequence_file": "both"},
    ],
)
def test_a_bad_option_is_named(cache, options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        publish(cache, **options)


def test_it_needs_an_open_cache_and_pyzmq(cache, monkeypatch):
    cache.close()
    with pytest.raises(CacheClosed):
        publish(cache)
    monkeypatch.setitem(sys.modules, "zmq", None)
    with pytest.raises(ConfigError, match=r"kvstate\[zmq\]"):
        publish(cache)


def test_a_failure_on_its_thread_is_noticed_and_spares_the_cache(monkeypatch):
    monkeypatch.setattr(NumberedBatches, "follow", lambda *_: 1 / 0)
    cache = make_cache()
    publisher = publish(cache)
    run(cache, span(1, 9))
    with pytest.raises(PluginError, match="ZeroDivisionError"):
        publisher.flush()
    run(cache, span(1, 9))
    assert (cache.match(span(1, 9)), cache.stats().plugin_failures) == (8, 1)
    with pytest.raises(PluginError):
        cache.close()


def test_periodic_resyncs_need_no_subscriber(cache):
    publisher = publish(cache, resync_seconds=0.01)
    wait_until(lambda: publisher.stats().resyncs > 2)
    assert publisher.stats().joins == 0
