"""Seeded workloads. Each yields its units of work as calls, for somebody else to time.

An engine is made as `Engine(pool_tokens, events=..., **options)` and has:

    prepare(int32 array) -> the prompt as its scheduler gets it (not timed)
    begin(prompt) -> request       match, allocate and produce the block table
    end(request)                   cache what is left, and free
    start_decoding(requests); step(one token for each request)
    publish()                      take the router events and encode them
"""

import gc
import os
from functools import partial
from itertools import islice

import msgspec
import numpy as np

from kvstate.files import Source, read_records

BLOCK = 16
POOL_TOKENS = 3_000_000
NUM_REQUESTS = 2_000
NUM_STEPS = 512
BATCH = 256
VOCABULARY = 128_000


def random_prompts(count, length, seed):
    rng = np.random.default_rng(seed)
    return (rng.integers(VOCABULARY, size=length, dtype=np.int32) for _ in range(count))


def trace_prompts(path):
    """A Mooncake trace. Each id's 512 tokens count up from a start, and in steps, of its own."""
    decoder = msgspec.json.Decoder()
    with Source(path) as source:
        for record in read_records(source):
            request = record.decode(decoder)
            steps, starts = np.divmod(np.array(request["hash_ids"])[:, None], VOCABULARY)
            tokens = (starts + (steps + 1) * np.arange(512)) % VOCABULARY
            yield tokens.ravel()[: request["input_length"]].astype(np.int32)


def conversations(count=NUM_REQUESTS):
    """The first requests of the trace in KVSTATE_TRACE, or else chats of a like size."""
    if path := os.environ.get("KVSTATE_TRACE"):
        yield from islice(trace_prompts(path), count)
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


def prefill(engine, prompts):
    """A unit is one request, from admission to release."""

    def serve(tokens):
        engine.end(engine.begin(tokens))
        engine.publish()

    return (partial(serve, engine.prepare(prompt)) for prompt in prompts)


def decode(engine):
    """A unit is one step of a full batch. The last one also finishes the requests."""
    requests = [engine.begin(engine.prepare(p)) for p in random_prompts(BATCH, 1024, seed=5)]
    engine.start_decoding(requests)
    engine.publish()

    def step(sampled, finished):
        engine.step(sampled)
        for request in finished:
            engine.end(request)
        engine.publish()

    for number, sampled in enumerate(random_prompts(NUM_STEPS, BATCH, seed=6), 1):
        yield partial(step, sampled.tolist(), requests if number == NUM_STEPS else ())


WORKLOADS = {
    "prefill": lambda engine: prefill(engine, conversations()),
    "decode": decode,
    "hot prefix": lambda engine: prefill(engine, under_one_prefix()),
}


def num_units(workload):
    if workload == "prefill":
        return sum(1 for _ in conversations())  # a trace may be short
    return NUM_STEPS if workload == "decode" else NUM_REQUESTS


def play(units):
    for unit in units:
        unit()


def fill(engine, pool_tokens):
    play(prefill(engine, random_prompts(pool_tokens // 4096 + 1, 4096, seed=4)))
    return engine


def settle():
    """Engines freeze the heap once they have started."""
    gc.collect()
    gc.freeze()
