import subprocess
import sys
import threading
import urllib.request

import pytest
from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.parser import text_string_to_metric_families

from kvstate import CacheConfig, InvalidArgument, KVCacheManager, OutOfBlocks, ReuseScope
from kvstate.metrics import CacheCollector
from tests.story import STABLE, tell


def registry_of(caches):
    registry = CollectorRegistry()
    registry.register(CacheCollector(caches))
    return registry


def serve(cache, tokens):
    sequence = cache.admit(tokens)
    cache.commit(sequence)
    cache.release(sequence)


def value(registry, name, **labels):
    return registry.get_sample_value(f"kvstate_{name}", {"cache": "default", **labels})


def test_retries_do_not_inflate_the_hit_rate():
    cache = KVCacheManager(CacheConfig(num_blocks=4, tokens_per_block=2))
    registry = registry_of(cache)
    serve(cache, [1, 2, 3, 4])
    blocker = cache.admit([7, 8, 9])
    for _ in range(5):
        with pytest.raises(OutOfBlocks):
            cache.admit([1, 2, 3, 4, 5])
    cache.release(blocker)
    cache.admit([1, 2, 3, 4, 5])
    names = ["requests", "prompt_tokens", "reused_tokens", "refusals"]
    assert [value(registry, f"{name}_total") for name in names] == [3, 12, 4, 5]


def test_shared_ids_are_counted_once_and_reserved_ones_never():
    cache = KVCacheManager(STABLE)
    for _ in tell(cache):
        (blocks,) = (f for f in CacheCollector(cache).collect() if f.name == "kvstate_blocks")
        for tier, size in (("device", 24), ("host", 4)):
            assert sum(s.value for s in blocks.samples if s.labels["tier"] == tier) == size


def test_blocks_by_tier_and_phase():
    cache = KVCacheManager(CacheConfig(num_blocks=6, host_blocks=5, tokens_per_block=1))
    serve(cache, [1, 2, 3, 4, 5, 6])
    cache.commit(cache.admit([7, 8, 9, 10]), 1)
    registry = registry_of(cache)
    expected = {
        ("device", "blank"): 0,
        ("device", "private"): 3,
        ("device", "active"): 1,
        ("device", "idle"): 2,
        ("host", "blank"): 1,
        ("host", "idle"): 4,
    }
    for (tier, phase), count in expected.items():
        assert value(registry, "blocks", group="0", tier=tier, phase=phase) == count
    assert value(registry, "offloaded_blocks_total") == 4


def test_a_budget_shows_with_its_free_part_and_the_hits_that_lacked_a_state():
    groups = [{"bytes_per_token": 4}, {"shapes": [(16,)], "dtypes": "float32"}]  # 64 bytes each
    cache = KVCacheManager(CacheConfig(memory_bytes=64 * 20, groups=groups))
    serve(cache, range(40))
    cache.admit(range(11))
    cache.resize(64 * 10)
    names = ["memory_bytes", "unassigned_bytes", "stateless_tokens_total"]
    assert [value(registry_of(cache), name) for name in names] == [64 * 10, 64 * 4, 10]
    assert value(registry_of(KVCacheManager(STABLE)), "memory_bytes") is None


def test_eviction_ages_are_a_cumulative_histogram():
    now = 0.0
    cache = KVCacheManager(CacheConfig(num_blocks=2, tokens_per_block=1), clock=lambda: now)
    for now, first in [(0.0, 0), (5.0, 10), (105.0, 20)]:  # noqa: B007 (the clock reads it)
        serve(cache, [first, first + 1])
    registry = registry_of(cache)
    bounds = ["1.0", "10.0", "60.0", "300.0", "+Inf"]
    counts = [value(registry, "eviction_age_seconds_bucket", le=bound) for bound in bounds]
    assert counts == [0, 2, 2, 4, 4]
    assert value(registry, "eviction_age_seconds_sum") == 210
    assert value(registry, "evicted_blocks_total") == 4


def test_a_lagging_sink_shows():
    class Slow:
        backlog = 0

        def __call__(self, events):
            self.backlog += len(events)

    cache = KVCacheManager(CacheConfig(num_blocks=2))
    cache.subscribe(Slow())
    cache.admit([1])
    assert value(registry_of(cache), "sink_backlog_events") == 2


def test_several_caches_are_scraped_over_http_also_once_closed():
    caches = {name: KVCacheManager(CacheConfig(num_blocks=2)) for name in ["draft", 'a "b"\n']}
    serve(caches["draft"], [1])
    caches["draft"].close()
    server, thread = start_http_server(0, addr="127.0.0.1", registry=registry_of(caches))
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{server.server_port}/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
    (requests,) = (family for family in families if family.name == "kvstate_requests")
    assert {s.labels["cache"]: s.value for s in requests.samples} == {"draft": 1, 'a "b"\n': 0}


def test_scrapes_from_another_thread_never_fail_or_go_backwards():
    cache = KVCacheManager(CacheConfig(num_blocks=32, host_blocks=8, tokens_per_block=2))
    registry, stop = registry_of(cache), threading.Event()

    def run():
        number = 0
        while not stop.is_set() or number < 100:
            serve(cache, [number % 7, number, 1, 2, 3])
            number += 1

    thread, usual = threading.Thread(target=run), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        scrapes = [generate_latest(registry).decode() for _ in range(50)]
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(usual)
    samples = [
        sample
        for scrape in scrapes
        for family in text_string_to_metric_families(scrape)
        for sample in family.samples
    ]
    assert min(sample.value for sample in samples) >= 0
    events = [sample.value for sample in samples if sample.name == "kvstate_events_total"]
    assert events == sorted(events)
    assert value(registry, "requests_total") >= 100


@pytest.mark.parametrize("caches", [None, CacheConfig(num_blocks=1), {"a": 1}, {1: None}])
def test_only_caches_are_taken(caches):
    with pytest.raises(InvalidArgument):
        CacheCollector(caches)


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules['prometheus_client'] = None; import kvstate.metrics"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'kvstate[prometheus]'" in run.stderr


def test_a_tenant_is_named_only_by_its_label():
    cache = KVCacheManager(CacheConfig(num_blocks=8, tokens_per_block=2))
    cache.set_quota("s3cret", floor_tokens=4, label="chat")
    cache.set_quota("s3cret too", floor_tokens=2)
    cache.admit([1, 2, 3], ReuseScope(salt="s3cret"))
    registry = registry_of(cache)
    names = ["tenant_prompt_tokens_total", "tenant_held_tokens", "tenant_max_held_tokens"]
    assert [value(registry, name, tenant="chat") for name in names] == [3, 4, None]
    assert b"s3cret" not in generate_latest(registry)
