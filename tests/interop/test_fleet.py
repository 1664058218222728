"""Four workers behind Dynamo's overlap scores, against the same four in turn."""

from contextlib import ExitStack, closing

from kvstate.router import RouterPublisher
from tests.interop.harness import (
    ANY_PORT,
    BLOCK,
    Dynamo,
    load_workload,
    make_cache,
    serve,
)

NUM_WORKERS = 4
LOAD_WEIGHT = 0.05  # without it, the worker that first gets a common prefix gets every request


def round_robin(requests, pool_tokens):
    caches = [make_cache(pool_tokens) for _ in range(NUM_WORKERS)]
    return sum(serve(caches[r.number % NUM_WORKERS], r.prompt()) for r in requests)


def by_overlap(requests, pool_tokens):
    """Returns the tokens reused, and each worker's computed tokens."""
    reused, computed = 0, [0] * NUM_WORKERS
    with ExitStack() as stack:
        router = stack.enter_context(closing(Dynamo()))
        caches = [stack.enter_context(make_cache(pool_tokens)) for _ in range(NUM_WORKERS)]
        for worker, cache in enumerate(caches):
            publisher = RouterPublisher(cache, ANY_PORT, replay_endpoint=ANY_PORT)
            router.follow(publisher.endpoint, publisher.replay_endpoint, worker=worker)
            router.catch_up(cache, worker)
        for request in requests:
            prompt = request.prompt()
            overlaps = [BLOCK * score["device_blocks"] for score in router.scores(prompt)]
            chosen = min(range(NUM_WORKERS), key=lambda w: LOAD_WEIGHT * computed[w] - overlaps[w])
            hit = serve(caches[chosen], prompt)
            assert overlaps[chosen] - BLOCK <= hit < overlaps[chosen] + BLOCK
            reused += hit
            computed[chosen] += len(prompt) - hit
            router.catch_up(caches[chosen], chosen)
    return reused, computed


def test_routing_by_overlap_beats_round_robin(capsys):
    name, requests, pool_tokens = load_workload()
    total = sum(request.input_length for request in requests)
    blind = round_robin(requests, pool_tokens)
    routed, computed = by_overlap(requests, pool_tokens)
    with capsys.disabled():
        print(
            f"\n{name}, {len(requests)} requests, {NUM_WORKERS} workers of {pool_tokens} tokens: "
            f"hit rate {routed / total:.2%} by overlap, {blind / total:.2%} by round robin; "
            f"the busiest worker computes {max(computed) / sum(computed):.1%}"
        )
    assert routed > 1.1 * blind
    assert max(computed) < 0.4 * sum(computed)
