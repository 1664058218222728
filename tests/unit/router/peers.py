"""Plain ZMQ peers on loopback, and captures of real engines."""

import base64
import json
import os
import time
from contextlib import contextmanager
from multiprocessing import Pipe, get_context
from pathlib import Path

import pytest
import zmq
from msgspec import msgpack

ANY_PORT = "tcp://127.0.0.1:*"
PATIENCE_SECONDS = 30


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.002)


@contextmanager
def forked(work):
    """A child process does the work, and then stays alive for the length of the block."""
    ours, theirs = Pipe()

    def run():
        work()
        theirs.send("done")
        theirs.recv()

    child = get_context("fork").Process(target=run, daemon=True)
    child.start()
    theirs.close()
    try:
        assert ours.poll(PATIENCE_SECONDS)
        assert ours.recv() == "done"
        yield
    finally:
        child.kill()
        child.join()


def stored(hashes, parent, tokens, **more):
    fields = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens}
    return {"type": "BlockStored", **fields, "block_size": 4, **more}


def removed(hashes, **more):
    return {"type": "BlockRemoved", "block_hashes": hashes, **more}


def batch(*events):
    return msgpack.encode([1.0, events, 0])


def events_of(payload):
    return [] if payload is None else msgpack.decode(payload)[1]


CLEARED = {"type": "AllBlocksCleared"}


class Peers:
    """Makes sockets, and closes them all."""

    def __init__(self):
        self._context, self._sockets = zmq.Context(), []

    def socket(self, kind, endpoint=None, **options):
        """Connected to `endpoint`, or else bound to a free port."""
        socket = self._context.socket(kind)
        self._sockets.append(socket)
        socket.rcvtimeo = PATIENCE_SECONDS * 1000
        for name, value in options.items():
            setattr(socket, name, value)
        socket.bind(ANY_PORT) if endpoint is None else socket.connect(endpoint)
        return socket

    def subscriber(self, publisher, **options):
        """Returns once the publisher has heard of it."""
        joins = publisher.stats().joins
        socket = self.socket(zmq.SUB, publisher.endpoint, **options)
        socket.subscribe(b"")
        wait_until(lambda: publisher.stats().joins > joins)
        return socket

    def close(self):
        self._context.destroy(linger=0)


def address(socket):
    return socket.last_endpoint.decode()


def send(socket, number, payload, topic=b""):
    socket.send_multipart([topic, number.to_bytes(8), payload])


def ask(dealer, first):
    dealer.send_multipart([b"", first.to_bytes(8)])


def answer(dealer, topic=b""):
    """The numbered payloads of one replay."""
    batches = []
    while (frames := dealer.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
        assert frames[:2] == [b"", topic]
        batches.append((int.from_bytes(frames[2]), frames[3]))
    return batches


def real_capture(name):
    """A real engine's numbered payloads, and what the engine itself held at the end."""
    folder = os.environ.get("KVSTATE_CAPTURES")
    if not folder:
        pytest.skip("set KVSTATE_CAPTURES to a folder of sample captures")
    lines = map(json.loads, Path(folder, name).read_text().splitlines())
    expected = json.loads(Path(folder, "expected.json").read_text())
    messages = [(line["seq"], base64.b64decode(line["payload_b64"])) for line in lines]
    return messages, expected.get(name, expected["vllm-0.33.0-basic.jsonl"])
