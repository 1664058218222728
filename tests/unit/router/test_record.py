import base64
import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import nullcontext

import pytest
import zmq

from kvstate.router import RouterPublisher
from specs.driver.mirror import StrictRouter, full_blocks
from tests.helpers import run, span
from tests.unit.router.peers import ANY_PORT, address, batch, send, wait_until


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def silent_endpoint():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize("by_replay", [False, True])
def test_a_capture_begins_with_the_contents(cache, run_cli, tmp_path, monkeypatch, by_replay):
    monkeypatch.chdir(tmp_path)
    run(cache, span(1, 9))
    publisher = RouterPublisher(
        cache, ANY_PORT, replay_endpoint=ANY_PORT, topic="kv@a@b", resync_on_join=not by_replay
    )
    options = ["--replay", publisher.replay_endpoint] * by_replay
    status, out, _ = run_cli("record", publisher.endpoint, "--batches", 1, "--json", *options)
    path, router = tmp_path / json.loads(out)["file"], StrictRouter()
    [line] = lines_of(path)
    router.read(base64.b64decode(line.pop("payload_b64")))
    assert (status, line) == (0, {"topic": "kv@a@b", "seq": 0 if by_replay else 1})
    assert router.blocks() == full_blocks(cache.snapshot())
    assert path.stat().st_mode & 0o077 == 0


def test_payloads_are_kept_untouched_and_gaps_and_restarts_are_told(peers, run_cli, tmp_path):
    live, sent = peers.socket(zmq.XPUB), [(5, batch()), (8, b"\xff not msgpack"), (0, batch())]

    def speak():
        live.recv()
        live.send(b"one frame")
        for number, payload in sent:
            send(live, number, payload)

    speaker = threading.Thread(target=speak)
    speaker.start()
    status, out, err = run_cli("record", address(live), "-o", tmp_path / "c", "--batches", 3)
    speaker.join()
    kept = [(n["seq"], base64.b64decode(n["payload_b64"])) for n in lines_of(tmp_path / "c")]
    assert (status, kept) == (0, sent)
    assert "gaps: 1, restarts: 1" in out
    assert "batches 6 to 7 were missed" in err
    assert "1 messages were not in the protocol's framing" in err


@pytest.mark.parametrize(("patience", "status"), [(0, 0), (1000, 2)], ids=["gives up", "waits"])
def test_a_replay_socket_that_does_not_answer_is_named(
    cache, peers, run_cli, tmp_path, monkeypatch, patience, status
):
    monkeypatch.setattr("kvstate.router.follow.subscription.REPLAY_TIMEOUT_SECONDS", patience)
    publisher = RouterPublisher(cache, ANY_PORT, first_sequence=7, resync_on_join=False)
    publisher.flush()
    mute = peers.socket(zmq.ROUTER)
    # In place of Ctrl-C, once the request has arrived.
    signals = nullcontext(lambda: bool(patience and mute.poll(0)))
    monkeypatch.setattr("kvstate.cli.commands.record._stop_signals", lambda: signals)
    options = ["--replay", address(mute), "--batches", 1, "-o", tmp_path / "c"]
    found, _, err = run_cli("record", publisher.endpoint, *options)
    assert found == status
    assert f"no replay socket answered at {address(mute)}" in err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_cleanly(cache, tmp_path, stop):
    publisher, path = RouterPublisher(cache, ANY_PORT, heartbeat_seconds=0.01), tmp_path / "c"
    command = [sys.executable, "-m", "kvstate", "record", publisher.endpoint, "-o", path, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            wait_until(lambda: path.exists() and path.stat().st_size)
        finally:
            process.send_signal(stop)
        result = json.loads(process.stdout.read())
    assert (process.returncode, result["batches"]) == (0, len(lines_of(path)))


def test_it_never_overwrites(run_cli, tmp_path, silent_endpoint):
    (tmp_path / "c").write_text("mine")
    status, _, err = run_cli("record", silent_endpoint, "-o", tmp_path / "c", "--seconds", 1)
    assert (status, (tmp_path / "c").read_text()) == (2, "mine")
    assert "never overwritten" in err


def test_a_mistake_is_named_and_leaves_no_file(run_cli, tmp_path, silent_endpoint):
    for arguments, cause in [
        ([silent_endpoint, "--seconds", 0.05], "no ZMQ publisher answered"),
        ([silent_endpoint, "--seconds", 0], "--seconds"),
        ([silent_endpoint, "--replay", "5558"], "tcp://HOST:PORT"),
        (["5557"], "tcp://HOST:PORT"),
        ([ANY_PORT], "for binding"),
    ]:
        status, out, err = run_cli("record", *arguments, "-o", tmp_path / "c")
        assert (status, out, (tmp_path / "c").exists()) == (2, "", False)
        assert cause in err
