"""A short history that, told to all three of these caches, has every kind of event.

Those of a store are told apart, since they need a pool.
"""

from kvstate import AttentionGroup, Budget, CacheConfig, Media, RecurrentGroup, ReuseScope
from tests.helpers import keep, run, span, start

_GROUPS = [AttentionGroup(), AttentionGroup(window=4)]
SWAPPING = CacheConfig(num_blocks=12, host_blocks=2, tokens_per_block=4, groups=_GROUPS)
STABLE = CacheConfig(  # as under vLLM
    num_blocks=25,
    host_blocks=4,
    tokens_per_block=4,
    groups=_GROUPS,
    stable_tables=True,
    shared_blocks=True,
    reserved_blocks=1,
    whole_media=True,
)
HYBRID = CacheConfig(  # in chunks of 128 bytes
    memory_bytes=12 * 128,
    max_memory_bytes=16 * 128,
    host_bytes=4 * 128,
    tokens_per_block=4,
    groups=[
        AttentionGroup(bytes_per_token=16),
        AttentionGroup(window=4, bytes_per_token=16),
        RecurrentGroup(shapes=[(8, 4)], dtypes="float32"),
    ],
)
WITH_A_STORE = CacheConfig(num_blocks=5, tokens_per_block=4)
PROMPT = span(1, 13)


def tell(cache):
    """Pauses between its steps."""
    return _tell_of_attention(cache) if cache.layout.recurrent is None else _tell_of_states(cache)


def tell_of_a_store(cache):
    """The cache needs a pool."""
    from specs.driver.outside import DictStore, InlineStore

    objects = {}
    with InlineStore(cache, DictStore(objects), model="m", deadline=1000) as store:
        run(cache, PROMPT, request_id="saved")
        store.save(PROMPT)
        cache.release_subtree(PROMPT[:1])
        objects[list(objects)[-2]] = b"torn"
        store.prefetch(PROMPT).finish()
        cache.clear()


def _tell_of_attention(cache):
    first, twin = (cache.admit(PROMPT[:9], request_id=name) for name in ("first", "twin"))
    for sequence in (first, twin):
        cache.commit(sequence)
        yield
    cache.release(first)
    cache.extend(twin, [10])
    cache.commit(twin)
    cache.release(twin)
    yield
    pin = cache.pin(PROMPT[:8], name="system", duration=3600)
    chunked = start(cache, PROMPT + span(20, 23), chunk_tokens=4, max_reuse=0, request_id="chunked")
    leader = cache.admit(PROMPT, reserve=Budget(4), retention=keep(80, 3600), request_id="leader")
    cache.schedule(leader)
    yield
    follower = cache.admit([*PROMPT[:12], 50], request_id="follower")
    yield
    cache.commit_all([leader, follower])
    for sequence in (follower, cache.fork(leader), leader, chunked):
        cache.release(sequence)
    cache.unpin(pin)
    yield
    late = start(cache, span(30, 42), chunk_tokens=4, request_id="late")
    run(cache, span(30, 42), counted=False, request_id="resumed")
    cache.skip_ahead(late)
    yield
    cache.release(late)
    unlucky = cache.admit(span(60, 68), request_id="unlucky")
    cache.schedule(unlucky)
    cache.retract(unlucky)
    cache.release(unlucky)
    yield
    media, scope = [Media(2, 6, b"image")], ReuseScope("adapter", "salt")
    loaded = start(cache, span(70, 86), scope, media=media, loaded_tokens=16, request_id="loaded")
    yield
    cache.extend(loaded, span(87, 89))
    cache.commit(loaded)
    cache.release_scopes(salt="salt")
    cache.release(loaded)
    run(cache, span(100, 147), request_id="flood")
    yield
    run(cache, PROMPT, request_id="again")
    yield


def _tell_of_states(cache):
    cache.set_quota("salt", floor_tokens=4, max_held_tokens=400, label="tenant")
    running = cache.admit(PROMPT[:9], boundaries=[4], request_id="first")
    for stop in (*running.checkpoints, 9):
        cache.commit(running, stop)
        yield
    cache.extend(running, PROMPT[9:12], draft=True)
    cache.truncate(running, 11)
    cache.commit(running)
    beam = cache.fork(running)
    cache.append([running, beam], [12, 50])
    yield
    cache.commit_all([running, beam])
    cache.release(beam)
    run(cache, span(100, 111), request_id="flood")
    last = start(cache, span(60, 62), request_id="last")
    cache.release(running)
    yield
    cache.resize(HYBRID.memory_bytes // 3)
    yield
    cache.resize(HYBRID.max_memory_bytes)
    cache.release(last)
    run(cache, PROMPT, request_id="again")
    yield
