"""Seeded workloads, and the loops that time an engine on them, in the process's CPU time.

An engine is made as `Engine(pool_tokens, events=..., **options)` and has:

    prepare(int32 array) -> tokens in its own container (not timed)
    begin(tokens) -> request       match, allocate and produce the block table
    end(request)                   cache what is left, and free
    start_decoding(requests); step(one token for each request)
    publish()                      take the router events and encode them
"""

import gc
import os
from itertools import islice
from time import process_time

import numpy as np

from kvstate.files import Source
from kvstate.simulate.trace import read_trace

BLOCK = 16
POOL_TOKENS = 3_000_000
NUM_REQUESTS = 2_000
BATCH = 256
VOCABULARY = 128_000


def random_prompts(count, length, seed):
    rng = np.random.default_rng(seed)
    return (rng.integers(VOCABULARY, size=length, dtype=np.int32) for _ in range(count))


def conversations(count=NUM_REQUESTS):
    """The first requests of the trace in KVSTATE_TRACE, or else chats of a like size."""
    if path := os.environ.get("KVSTATE_TRACE"):
        with Source(path) as source:
            for request in islice(read_trace(source), count):
                yield request.prompt() % VOCABULARY
        return
    rng = np.random.default_rng(0)
    system, chats = next(random_prompts(1, 512, seed=1)), []
    for _ in range(count):
        goes_on = chats and rng.random() < 0.3
        history = chats.pop(rng.integers(len(chats))) if goes_on else system
        length = int(min(rng.lognormal(6.5 if goes_on else 9, 1), 100_000)) + 1
        chats.append(np.concatenate([history, rng.integers(VOCABULARY, size=length, dtype="i4")]))
        del chats[:-400]
        yield chats[-1]


def under_one_prefix(count=NUM_REQUESTS, *, prefix_length=4096, own_length=64, seed=3):
    prefix = next(random_prompts(1, prefix_length, seed=2))
    return (np.concatenate([prefix, own]) for own in random_prompts(count, own_length, seed))


def serve(engine, prompt):
    """One request from admission to release; returns its microseconds."""
    tokens = engine.prepare(prompt)
    start = process_time()
    engine.end(engine.begin(tokens))
    engine.publish()
    return (process_time() - start) * 1e6


def fill(engine, pool_tokens):
    for prompt in random_prompts(pool_tokens // 4096 + 1, 4096, seed=4):
        serve(engine, prompt)
    return engine


def settle():
    """Engines freeze the heap once they have started."""
    gc.collect()
    gc.freeze()


def prefill(engine, prompts):
    return np.array([serve(engine, prompt) for prompt in prompts])


def decode(engine, steps=512):
    """Microseconds for each step of a full batch. Finishing is spread over the steps."""
    requests = [engine.begin(engine.prepare(p)) for p in random_prompts(BATCH, 1024, seed=5)]
    engine.start_decoding(requests)
    engine.publish()
    times = []
    for sampled in map(np.ndarray.tolist, random_prompts(steps, BATCH, seed=6)):
        start = process_time()
        engine.step(sampled)
        engine.publish()
        times.append(process_time() - start)
    start = process_time()
    for request in requests:
        engine.end(request)
    engine.publish()
    return (np.array(times) + (process_time() - start) / steps) * 1e6


WORKLOADS = {
    "prefill": lambda engine: prefill(engine, conversations()),
    "decode": decode,
    "hot prefix": lambda engine: prefill(engine, under_one_prefix()),
}
