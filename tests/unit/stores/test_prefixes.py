"""What a store gives back, and to whom."""

import shutil
from pathlib import Path

import pytest
import torch

from kvstate import (
    CacheClosed,
    CacheConfig,
    ConfigError,
    InvalidArgument,
    KVCacheManager,
    Media,
    ReuseScope,
)
from kvstate.stores import PrefixStore
from kvstate.transfer import Prefix
from tests.helpers import num_held, record
from tests.unit.gpu.support import compute, make_cache, run
from tests.unit.stores.support import (
    PATIENT,
    PROMPT,
    GatedStore,
    attach,
    failures,
    objects,
    publish,
    restart,
    serve,
)

SCOPE, MEDIA = ReuseScope("adapter", "tenant"), (Media(6, 11, b"image"),)
FIXTURE = Path(__file__).parents[2] / "fixtures" / "store-format-1"
WINDOWS = [(None,), (None, 6), (5,)]


@pytest.mark.parametrize("windows", WINDOWS)
@pytest.mark.parametrize("partial_reuse", [True, False])
def test_a_new_cache_hits_what_the_old_one_would(tmp_path, windows, partial_reuse):
    settings = {"windows": windows, "partial_reuse": partial_reuse}
    publish(tmp_path, PROMPT, scope=SCOPE, media=MEDIA, **settings)
    longer, same, aligned, forked = [*PROMPT, 7], PROMPT, PROMPT[:24], [*PROMPT[:22], 99]
    hits = [
        restart(tmp_path, prompt, SCOPE, MEDIA, pool_options={"kv_layout": "HND"}, **settings)
        for prompt in (longer, same, aligned, forked)
    ]
    assert hits == ([30, 29, 23, 20] if partial_reuse else [28, 28, 20, 20])


@pytest.mark.parametrize("windows", WINDOWS)
@pytest.mark.parametrize("known", [3, 8, 18, 29])
def test_only_what_memory_lacks_is_loaded(tmp_path, windows, known):
    publish(tmp_path, PROMPT, windows=windows)
    cache, store = attach(tmp_path, windows=windows)
    run(cache, PROMPT[:known])
    assert store.prefetch([*PROMPT, 7]).finish() == 30 - known
    assert (num_held(cache), cache.stats().requests) == (0, 1)
    assert (run(cache, [*PROMPT, 7]), cache.stats().store_loaded_tokens) == (30, 30 - known)
    assert store.prefetch([*PROMPT, 7]).finish() == 0


def test_a_hit_needs_every_group(tmp_path):
    publish(tmp_path, PROMPT, windows=(None, 6))
    # Used from tail to head, with each position's window block before its full one.
    objects(tmp_path)[4].unlink()  # the window's block that ends at 24
    assert restart(tmp_path, [*PROMPT, 7], windows=(None, 6)) == 20


def test_blocks_on_the_host_are_saved_and_an_earlier_owners_kv_is_not(tmp_path):
    cache, store = attach(tmp_path, 8, host_blocks=16)
    run(cache, PROMPT)
    run(cache, range(100, 132))
    assert cache.lookup([*PROMPT, 7]).num_host_tokens == 30
    assert store.save(PROMPT[:29]) == 29
    cache.close()
    tail = torch.frombuffer(bytearray(objects(tmp_path)[0].read_bytes()[68:]), dtype=torch.float32)
    assert tail.view(3, 2, 4, 6).any(3).any(0).any(0).tolist() == [True, False, False, False]
    assert restart(tmp_path, [*PROMPT, 7]) == 29


def test_only_written_kv_that_may_be_cached_is_saved(tmp_path):
    cache, store = attach(tmp_path)
    secret, scheduled = cache.admit(PROMPT, store=False), cache.admit(range(50, 60))
    compute(cache, secret)
    cache.commit(secret)
    cache.schedule(scheduled)
    assert (store.save(secret), store.save(scheduled), store.flush()) == (0, 0, True)
    assert not objects(tmp_path)


def test_a_shared_head_is_copied_and_written_once(tmp_path):
    cache, store = attach(tmp_path)
    for prompt in (PROMPT, [*PROMPT[:16], *range(50, 58)], PROMPT):
        run(cache, prompt)
        store.save(prompt)
    assert store.flush()
    assert cache.stats().store_saved_blocks == len(objects(tmp_path)) == 8 + 2


def test_a_prefixs_media_are_taken_as_admit_takes_them(tmp_path):
    cache, store = attach(tmp_path)
    run(cache, PROMPT, media=MEDIA)
    assert [store.save(Prefix(PROMPT, None, media)) for media in (iter(MEDIA), None)] == [30, 4]
    with pytest.raises(InvalidArgument, match="Media"):
        store.save(Prefix(PROMPT, None, 3))


def test_large_blocks_keep_their_tails_in_steps(tmp_path):
    publish(tmp_path, list(range(107)), tokens_per_block=64)
    assert restart(tmp_path, list(range(120)), tokens_per_block=64) == 104


@pytest.mark.parametrize(
    "change",
    [
        {"model": "m@2"},
        {"scope": ReuseScope("other", "tenant")},
        {"scope": ReuseScope("adapter", None)},
        {"scope": ReuseScope("tenant", "adapter")},
        {"pool_options": {"dtype": torch.float16}},
        {"pool_options": {"num_kv_heads": 3, "head_dim": 2}},  # as many bytes
        {"pool_options": {"num_layers": 2}},
        {"windows": (40,)},
        {"tokens_per_block": 8},
    ],
    ids=str,
)
def test_whatever_decides_the_kv_is_in_the_key(tmp_path, change):
    publish(tmp_path, PROMPT, scope=SCOPE, pool_options={"dtype": torch.float32})
    assert restart(tmp_path, PROMPT, **{"scope": SCOPE} | change) == 0
    assert restart(tmp_path, PROMPT, SCOPE) == 29  # so nothing was taken for damage


@pytest.mark.parametrize("media", [(), (Media(6, 11, b"other"),), (Media(6, 12, b"image"),)])
def test_other_media_end_the_hit(tmp_path, media):
    publish(tmp_path, PROMPT, media=MEDIA)
    assert restart(tmp_path, PROMPT, media=media) == 4


SCOPES = [ReuseScope("a", "x"), ReuseScope("a", "y"), ReuseScope("b", "x"), None]
DROPS = {
    "adapter": (lambda cache: cache.release_scopes(lora="a"), [0, 0, 29, 29]),
    "salt": (lambda cache: cache.release_scopes(salt="x"), [0, 29, 0, 29]),
    "scope": (lambda cache: cache.release_subtree([], SCOPES[0]), [0, 29, 29, 29]),
    "clear": (KVCacheManager.clear, [0, 0, 0, 0]),
}


@pytest.mark.parametrize(("drop", "hits"), DROPS.values(), ids=DROPS)
def test_a_drop_ends_hits_for_every_worker(tmp_path, drop, hits):
    for scope in SCOPES:
        publish(tmp_path, PROMPT, scope=scope)
    cache, _ = attach(tmp_path)  # which has none of it in memory
    drop(cache)
    assert [restart(tmp_path, PROMPT, scope) for scope in SCOPES] == hits
    publish(tmp_path, PROMPT[:8], scope=SCOPES[0])
    assert restart(tmp_path, PROMPT, SCOPES[0]) == 8


@pytest.mark.parametrize("hangs_in", ["markers", "put"])
def test_a_save_that_a_drop_overtakes_is_never_found(tmp_path, hangs_in):
    publish(tmp_path, PROMPT[:4], scope=SCOPE)
    cache, store = attach(gated := GatedStore(tmp_path, hangs_in))
    run(cache, PROMPT, SCOPE)
    store.save(Prefix(PROMPT, SCOPE))
    gated.reached.wait()
    cache.release_scopes(lora="adapter")
    gated.open.set()
    cache.close()
    assert restart(tmp_path, PROMPT, SCOPE) == 0


def test_a_prefetch_that_a_drop_overtakes_brings_nothing(tmp_path):
    publish(tmp_path, PROMPT, scope=SCOPE)
    cache, store = attach(tmp_path)
    fetch = store.prefetch(PROMPT, SCOPE)
    while not fetch.poll():
        pass
    cache.release_scopes(salt="tenant")
    assert (fetch.finish(), cache.num_cached_blocks) == (0, 0)


def test_a_drop_that_the_store_misses_still_holds_and_is_made_up_for(tmp_path):
    publish(tmp_path, PROMPT, scope=SCOPE)
    cache, gated = make_cache(), GatedStore(tmp_path, "delete")
    store = PrefixStore(cache, gated, model="m@1", deadline=0.02)
    cache.release_scopes(lora="adapter")
    assert failures(cache) == {"deadline": 1}
    assert (store.prefetch(PROMPT, SCOPE).finish(), store.flush(0.01)) == (0, False)
    gated.open.set()
    assert store.flush()
    assert restart(tmp_path, PROMPT, SCOPE) == 0


def test_a_drop_just_after_new_weights_holds_for_them(tmp_path):
    publish(tmp_path, PROMPT, scope=SCOPE, model="m@2")
    cache, names = make_cache(), ["m@1"]
    store = PrefixStore(cache, tmp_path, model=lambda: names[-1], deadline=PATIENT)
    cache.clear()
    names.append("m@2")
    cache.release_scopes(salt="tenant")
    assert serve(cache, store, PROMPT, SCOPE) == 0


def test_a_lost_marker_brings_no_dropped_kv_back(tmp_path):
    publish(tmp_path, PROMPT, scope=SCOPE)
    attach(tmp_path)[0].release_scopes(lora="adapter")
    publish(tmp_path, PROMPT[:4], scope=SCOPE)
    for marker in objects(tmp_path, markers=True):
        marker.unlink()
    assert restart(tmp_path, PROMPT, SCOPE) == 0


def test_a_full_pool_or_a_lost_head_is_a_counted_miss(tmp_path):
    publish(tmp_path, PROMPT)
    cache, store = attach(tmp_path, 10)
    run(cache, PROMPT[:12])
    first, second = store.prefetch(PROMPT), store.prefetch(PROMPT)
    crowd = cache.admit(range(100, 140))
    assert first.finish() == 0
    cache.release(crowd)
    assert (second.finish(), failures(cache)) == (0, {"no_room": 2})
    assert serve(cache, store, PROMPT) == 29


def test_events_tell_what_the_store_did(tmp_path):
    cache, store = attach(tmp_path, 8)
    events = record(cache)
    run(cache, PROMPT)
    store.save(PROMPT)
    store.flush()
    run(cache, range(100, 132))
    objects(tmp_path)[2].unlink()
    assert serve(cache, store, PROMPT) == 20
    told = [e for e in events if e.reason in ("save", "load")]
    assert [(e.kind, e.first_token, len(e.tokens) // 4) for e in told] == [
        ("Saved", 0, 30),
        ("Forgotten", 20, 24),
        ("Loaded", 0, 20),
    ]
    store.save(PROMPT)
    cache.close()
    assert restart(tmp_path, PROMPT) == 29


def test_objects_of_format_1_are_still_found(tmp_path):
    """Written by `publish(FIXTURE, PROMPT[:14], scope=SCOPE, media=MEDIA, windows=(None, 6))`."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    assert restart(tmp_path, PROMPT, SCOPE, MEDIA, windows=(None, 6)) == 14


def test_mistakes_are_refused(tmp_path):
    cache, store = attach(tmp_path)
    (tmp_path / "file").touch()
    for place, cause in [
        (tmp_path / "file", "not a folder"),
        ("ftp://127.0.0.1/x", "begins with valkey://"),
        ("", "a folder's path or a URL"),
        (None, "a folder's path or a URL"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            PrefixStore(cache, place, model="m")
    with pytest.raises(InvalidArgument, match="no KV"):
        PrefixStore(KVCacheManager(CacheConfig(num_blocks=4)), tmp_path, model="m")
    with pytest.raises(InvalidArgument, match="deadline must be"):
        store.prefetch(PROMPT, deadline=-1)
    fetch = store.prefetch(PROMPT)
    cache.close()
    assert (fetch.poll(), fetch.finish()) == (True, 0)
    with pytest.raises(CacheClosed, match="the store is closed"):
        store.save(PROMPT)
