"""How logs, metrics and routers learn of a store."""

import json

import pytest
from msgspec import msgpack
from prometheus_client import CollectorRegistry

from kvstate import CacheConfig, KVCacheManager, LogConfig, Media, ReuseScope, RouterFeed
from kvstate.metrics import CacheCollector
from kvstate.router import Mirror
from kvstate.stores import FolderStore, PrefixStore
from kvstate.transfer import Prefix
from tests.unit.gpu.support import make_pool, run
from tests.unit.stores.support import PATIENT, PROMPT, attach, objects, publish, serve

SCOPE, CONFIG = ReuseScope("adapter", "tenant"), CacheConfig(num_blocks=8, tokens_per_block=4)


@pytest.mark.parametrize("redact", [False, True])
def test_why_tells_what_the_store_did(tmp_path, run_cli, redact):
    publish(tmp_path, PROMPT, scope=SCOPE)
    objects(tmp_path)[3].write_bytes(b"torn")
    log = tmp_path / "run.kvlog"
    with KVCacheManager(CONFIG, make_pool(CONFIG), LogConfig(path=log, redact=redact)) as cache:
        store = PrefixStore(cache, tmp_path, model="m@1", deadline=PATIENT, max_queue_bytes=4000)

        def request(name, prompt, scope=SCOPE):
            store.prefetch(prompt, scope).finish()
            assert run_cli("holders", log)[0] == 0  # so the index stops while news is waiting
            run(cache, prompt, scope, request_id=name)

        request("damaged", PROMPT)
        request("unsaved", range(50, 82), None)
        assert (store.save(range(50, 82)), store.flush()) == (12, False)
        request("other", range(100, 132), None)
        objects(tmp_path)[-3].unlink()
        request("again", range(50, 82), None)
        cache.release_scopes(salt="tenant")
        request("dropped", PROMPT)

    def notes(name):
        answer = json.loads(run_cli("why", log, name, "--json")[1])
        return [(note["what"], note["start"], note["fault"]) for note in answer["store_notes"]]

    assert notes("damaged") == [("load", 16, "damaged"), ("loaded", 0, None)]
    assert notes("other") == []
    assert notes("again") == [("save", 12, "queue_full"), ("lost", 8, None), ("loaded", 0, None)]
    assert notes("dropped") == [("dropped", 0, None)]
    text = run_cli("why", log, "damaged")[1]
    assert "tokens 0-15 came from the store" in text
    assert "did not load from token 16 on: an object was damaged" in text
    assert "tokens 0-11" in run_cli("events", log, "--kind", "Saved")[1]
    for command in (["verify"], ["audit"], ["summary"], ["report", "-o", tmp_path / "page.html"]):
        assert run_cli(*command, log)[0] == 0
    assert (b"tenant" in log.read_bytes()) != redact


def test_prometheus_counts_saves_loads_and_failures(tmp_path):
    publish(tmp_path, PROMPT)
    objects(tmp_path)[3].write_bytes(b"torn")
    cache, store = attach(tmp_path)
    serve(cache, store, PROMPT)
    store.save(PROMPT)
    store.flush()
    registry = CollectorRegistry()
    registry.register(CacheCollector(cache))

    def total(name, **labels):
        return registry.get_sample_value(
            f"kvstate_store_{name}_total", {"cache": "default", **labels}
        )

    assert [total("loaded_tokens"), total("saved_blocks"), total("lost_blocks")] == [16, 4, 0]
    assert [total("failures", cause=cause) for cause in ("damaged", "full")] == [1, 0]


@pytest.mark.parametrize("shape", ["map", "array"])
@pytest.mark.parametrize("windows", [(None,), (None, 6)])
def test_routers_learn_what_the_store_has(tmp_path, shape, windows):
    cache, store = attach(FolderStore(tmp_path, shared=True), 8, windows=windows)
    feed, mirror, told = RouterFeed(cache, shape=shape), Mirror(), []
    mirror.add("worker")
    media = [Media(6, 11, b"image")]

    def overlap():
        store.flush()
        run(cache, range(100, 132))  # so the device has none of it
        batch = feed.drain()
        told.extend(msgpack.decode(batch)[1])
        mirror.apply("worker", batch)
        assert not mirror.out_of_step
        return mirror.overlap([*PROMPT, 7], SCOPE, media=media)["worker"].num_tokens

    for prompt in (PROMPT[:12], PROMPT):
        run(cache, prompt, SCOPE, media=media)
        store.save(Prefix(prompt, SCOPE, media))
    assert overlap() == 28
    objects(tmp_path)[len(windows)].unlink()  # a block that ends at 28
    assert serve(cache, store, PROMPT, SCOPE, media) == overlap() == 24
    feed.close()
    feed = RouterFeed(cache, shape=shape)
    assert overlap() == 0
    assert serve(cache, store, PROMPT, SCOPE, media) == overlap() == 24
    cache.release_scopes(lora="adapter")
    assert overlap() == 0
    if shape == "map":
        places = {(event.get("medium"), event.get("locality")) for event in told}
        assert places == {(None, None), ("GPU", None), ("STORAGE", "REMOTE")}
