"""The collector's metrics, as a scrape describes them, and the records that `stats()` returns."""

from kvstate import CacheConfig, KVCacheManager
from kvstate.metrics import CacheCollector
from specs.reference import source
from specs.reference.markdown import code, names, table

_RECORDS = "kvstate.planning.stats"


def parts() -> dict[str, str]:
    with KVCacheManager(CacheConfig(num_blocks=1)) as cache:
        cache.set_quota("salt", max_held_tokens=16, label="tenant")  # or its metrics have no labels
        families = list(CacheCollector(cache).collect())
    rows = [
        (
            code(family.name + "_total" * (family.type == "counter")),
            family.type,
            names(label for sample in family.samples[:1] for label in sample.labels
                  if label not in ("cache", "le")),
            family.documentation,
        )
        for family in families
    ]  # fmt: skip
    return {"metrics": table(("Metric", "Type", "Labels", "Meaning"), rows)} | {
        name: _record(name, {family.name for family in families}, prefix)
        for name, prefix in [
            ("CacheStats", "kvstate_"),
            ("GroupStats", ""),
            ("TenantStats", "kvstate_tenant_"),
        ]
    }


def _record(name: str, metrics: set[str], prefix: str) -> str:
    """Only the fields that are not simply a metric under the same name."""
    fields = [
        each for each in source.members(source.find(f"{_RECORDS}.{name}")) if each.is_attribute
    ]
    rows = [(code(f.name), source.meaning(f)) for f in fields if prefix + f.name not in metrics]
    return table(("Field", "Meaning"), rows)
