"""`cache.stats()` for Prometheus. Needs the `prometheus` extra."""

from importlib.util import find_spec

if find_spec("prometheus_client") is None:
    raise ImportError("kvstate.metrics needs prometheus-client: pip install 'kvstate[prometheus]'")

from kvstate.metrics.collector import CacheCollector

__all__ = ["CacheCollector"]
