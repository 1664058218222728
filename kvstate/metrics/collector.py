"""A Prometheus collector. It reads counters when it is scraped, so serving pays nothing for it."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvstate.errors import InvalidArgument
from kvstate.manager.manager import KVCacheManager
from kvstate.model.terms import check_name
from kvstate.planning.stats import CacheStats

_COUNTERS = {
    "requests": "Requests admitted. A refused attempt is not one.",
    "prompt_tokens": "Prompt tokens of admitted requests.",
    "reused_tokens": "Prompt tokens of admitted requests that hit, at admission or by skip_ahead.",
    "stateless_tokens": "Prompt tokens whose KV matched, but had no recurrent state.",
    "refusals": "Calls refused for lack of blocks.",
    "evicted_blocks": "Blocks that left the cache for lack of room.",
    "offloaded_blocks": "Blocks moved to the host.",
    "onboarded_blocks": "Blocks moved back to the device.",
    "store_saved_blocks": "Blocks saved to a store, or found there by a save.",
    "store_loaded_tokens": "Tokens that loads from a store added to hits.",
    "store_lost_blocks": "Blocks that were known to be in a store, and then found missing.",
    "events": "Events applied.",
    "log_lost_events": "Events that fell into a gap of the log.",
    "plugin_failures": "Sinks and policies that failed and were dropped.",
}
_TENANT_COUNTERS = {
    "requests": "The tenant's admitted requests.",
    "prompt_tokens": "Prompt tokens of the tenant's admitted requests.",
    "reused_tokens": "Prompt tokens of the tenant's admitted requests that hit.",
    "evicted_blocks": "The tenant's blocks that left the cache for lack of room.",
    "refusals": "Calls refused by the tenant's limit.",
}
_TENANT_GAUGES = {
    "cached_tokens": "Tokens that the tenant has cached on the device.",
    "held_tokens": "Tokens whose blocks the tenant's sequences and pins hold.",
    "floor_tokens": "The tenant's floor.",
    "max_held_tokens": "The tenant's limit, if it has one.",
}
_GAUGES = {
    "memory_bytes": "The present budget on the device, if the cache has memory_bytes.",
    "unassigned_bytes": "The part of the budget that no group has taken: free, but not blank.",
}
_BLOCKS = {  # a field of `GroupStats`: its tier and phase
    "blank": ("device", "blank"),
    "private": ("device", "private"),
    "active": ("device", "active"),
    "idle": ("device", "idle"),
    "host_blank": ("host", "blank"),
    "host_idle": ("host", "idle"),
}


class CacheCollector(Collector):
    """Exports one cache, or several by name, which becomes their `cache` label."""

    def __init__(self, caches: KVCacheManager | Mapping[str, KVCacheManager]) -> None:
        self._caches = dict(caches) if isinstance(caches, Mapping) else {"default": caches}
        for name, cache in self._caches.items():
            check_name("a cache's name", name)
            if not isinstance(cache, KVCacheManager):
                raise InvalidArgument(f"expected a KVCacheManager, not {type(cache).__name__}")

    def describe(self) -> Iterator[Metric]:
        return _families({})

    def collect(self) -> Iterator[Metric]:
        return _families({name: cache.stats() for name, cache in self._caches.items()})


def _families(stats_by_cache: Mapping[str, CacheStats]) -> Iterator[Metric]:
    for field, meaning in _COUNTERS.items():
        counter = CounterMetricFamily(f"kvstate_{field}", meaning, labels=["cache"])
        for cache, stats in stats_by_cache.items():
            counter.add_metric([cache], getattr(stats, field))
        yield counter
    for field, meaning in _GAUGES.items():
        gauge = GaugeMetricFamily(f"kvstate_{field}", meaning, labels=["cache"])
        for cache, stats in stats_by_cache.items():
            if (size := getattr(stats, field)) is not None:
                gauge.add_metric([cache], size)
        yield gauge
    blocks = GaugeMetricFamily(
        "kvstate_blocks", "Blocks in each phase.", labels=["cache", "group", "tier", "phase"]
    )
    backlog = GaugeMetricFamily(
        "kvstate_sink_backlog_events", "Events that the slowest sink has queued.", labels=["cache"]
    )
    ages = HistogramMetricFamily(
        "kvstate_eviction_age_seconds", "How long evicted blocks had been idle.", labels=["cache"]
    )
    failures = CounterMetricFamily(
        "kvstate_store_failures", "Saves, loads and drops that failed.", labels=["cache", "cause"]
    )
    for cache, stats in stats_by_cache.items():
        for cause, count in stats.store_failures.items():
            failures.add_metric([cache, cause], count)
        for index, group in enumerate(stats.groups):
            for field, place in _BLOCKS.items():
                # A scrape can fall between two of a command's updates, and some are differences.
                blocks.add_metric([cache, str(index), *place], max(0, getattr(group, field)))
        backlog.add_metric([cache], stats.sink_backlog)
        bounds = map(floatToGoString, stats.eviction_ages)
        buckets = list(zip(bounds, accumulate(stats.eviction_ages.values()), strict=True))
        ages.add_metric([cache], buckets, stats.eviction_age_sum)
    yield from (blocks, backlog, ages, failures)
    waiting = GaugeMetricFamily(
        "kvstate_waiting_requests", "Requests announced and not yet admitted.", labels=["cache"]
    )
    for cache, stats in stats_by_cache.items():
        waiting.add_metric([cache], stats.waiting_requests)
    yield waiting
    yield from _tenant_families(stats_by_cache)


def _tenant_families(stats_by_cache: Mapping[str, CacheStats]) -> Iterator[Metric]:
    """Salts are secrets, so a tenant without a label is left out."""
    for field, meaning in (_TENANT_COUNTERS | _TENANT_GAUGES).items():
        kind = CounterMetricFamily if field in _TENANT_COUNTERS else GaugeMetricFamily
        family = kind(f"kvstate_tenant_{field}", meaning, labels=["cache", "tenant"])
        for cache, stats in stats_by_cache.items():
            for tenant in stats.tenants.values():
                if tenant.label is not None and (value := getattr(tenant, field)) is not None:
                    family.add_metric([cache, tenant.label], value)
        yield family
