"""Dynamo's own subscriber and index, workers for it to follow, and the requests that they serve."""

import asyncio
import os
import threading
import time
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import zmq

from kvstate import CacheConfig, KVCacheManager, ReuseScope
from kvstate.files import Source
from kvstate.router import RouterPublisher
from kvstate.simulate.chat import chat_workload
from kvstate.simulate.trace import read_trace

os.environ.setdefault("DYN_LOG", "off")
dynamo = pytest.importorskip("dynamo._core", reason="needs Dynamo: run `make interop`")

ANY_PORT = "tcp://127.0.0.1:*"
BLOCK = 16
PATIENCE_SECONDS = 60
SCOPES = [
    ReuseScope(),
    ReuseScope(salt="tenant-a"),
    ReuseScope(salt="tenant-b"),
    ReuseScope(lora="sql"),
    ReuseScope(lora="sql", salt="tenant-a"),
]
_markers = count(1)


class Workload(NamedTuple):
    name: str
    requests: list
    pool_tokens: int


def load_workload(limit=None):
    """The conversation trace in the folder KVSTATE_TRACES, or else the built-in chats."""
    if folder := os.environ.get("KVSTATE_TRACES"):
        with Source(Path(folder, "conversation_trace.jsonl")) as source:
            return Workload(
                "conversation trace", list(islice(read_trace(source), limit)), 3_000_000
            )
    return Workload("seeded chats", chat_workload(num_chats=120)[:limit], 25_000)


def scope_of(request):
    """Requests that share more than their first piece, as one conversation's do, get one scope."""
    return SCOPES[request.keys[:2][-1] % len(SCOPES)]


def make_cache(pool_tokens, **settings):
    return KVCacheManager(CacheConfig(num_blocks=pool_tokens // BLOCK, verify=False, **settings))


def serve(cache, prompt, scope=None):
    sequence = cache.admit(prompt, scope)
    reused = sequence.num_reused_tokens
    cache.commit(sequence)
    cache.release(sequence)
    return reused


def serve_all(cache, requests, publisher=None):
    for request in requests:
        serve(cache, request.prompt(), scope_of(request))
        if publisher is not None:
            publisher.flush()  # a batch for each request, as from an engine that computes


def wait_until(condition):
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        assert waited < PATIENCE_SECONDS, "it did not happen in time"
        time.sleep(0.001 + waited / 10)


class Dynamo:
    def __init__(self):
        self._runner = asyncio.Runner()
        self._service = dynamo.SelectionService(indexer_threads=1)

    def follow(self, endpoint, replay_endpoint=None, *, worker=1, **more):
        record = {
            "worker_id": worker,
            "endpoint": "http://127.0.0.1:1",
            "block_size": BLOCK,
            "max_num_batched_tokens": 1024,
            "kv_events_endpoint": endpoint,
            "replay_endpoint": replay_endpoint,
        }
        self._call(self._service.upsert_worker, {**record, **more})

    def scores(self, tokens, scope=SCOPES[0]):
        """Dynamo's answer for each worker and rank, in their order."""
        query = {"token_ids": tokens.tolist(), "lora_name": scope.lora, "cache_salt": scope.salt}
        workers = self._call(self._service.overlap_scores, query)["workers"]
        return sorted(workers, key=lambda worker: (worker["worker_id"], worker["dp_rank"]))

    def catch_up(self, cache, place=0):
        """Return once Dynamo has applied all that the cache has done, by way of a marked block."""
        marker = np.full(BLOCK, next(_markers))
        serve(cache, marker)
        wait_until(lambda: self.scores(marker)[place]["device_blocks"] == 1)

    def disagreements(self, cache, requests, field="device_blocks"):
        """The requests for which Dynamo does not predict the whole blocks that `match` finds."""
        wrong = []
        for request in requests:
            prompt, scope = request.prompt(), scope_of(request)
            predicted = self.scores(prompt[:-1], scope)[0][field]
            if predicted != cache.match(prompt, scope) // BLOCK:
                wrong.append(request)
        return wrong

    def settle(self, cache, requests, field="device_blocks"):
        """Wait until Dynamo has been right about each of the requests."""
        doubtful = list(requests)

        def ask_again():
            doubtful[:] = self.disagreements(cache, doubtful, field)
            return not doubtful

        wait_until(ask_again)

    def close(self):
        self._service.shutdown()
        self._runner.close()

    def _call(self, method, argument):
        async def call():
            return await method(argument)

        return self._runner.run(call())


class LossyLink(threading.Thread):
    """Passes a publisher's live messages on, except while `is_dropping`."""

    def __init__(self, source):
        super().__init__(daemon=True)
        self.is_dropping = self._is_closing = False
        self.last_sequence, self.num_dropped = -1, 0
        self._context = zmq.Context()
        self._inward, self._outward = self._context.socket(zmq.SUB), self._context.socket(zmq.PUB)
        self._inward.subscribe(b"")
        self._inward.connect(source)
        self._outward.bind(ANY_PORT)
        self.endpoint = self._outward.last_endpoint.decode()
        self.start()

    def run(self):
        while not self._is_closing:
            if self._inward.poll(20):
                frames = self._inward.recv_multipart()
                if self.is_dropping:
                    self.num_dropped += 1
                else:
                    self._outward.send_multipart(frames)
                self.last_sequence = int.from_bytes(frames[1])

    def close(self):
        self._is_closing = True
        self.join()
        self._context.destroy(linger=0)


def run_until_killed(pipe, pool_tokens, requests, sequence_file):
    """A worker process: it names its endpoints, serves when told to, and never closes."""
    cache = make_cache(pool_tokens)
    publisher = RouterPublisher(
        cache, ANY_PORT, replay_endpoint=ANY_PORT, sequence_file=sequence_file
    )
    pipe.send((publisher.endpoint, publisher.replay_endpoint))
    pipe.recv()
    serve_all(cache, requests, publisher)
    pipe.send(publisher.flush())
    pipe.recv()
