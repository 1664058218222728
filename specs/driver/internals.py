"""The one check that reads the manager's private state: no public call can show a leaked index."""

from kvstate import KVCacheManager


def indexes(cache: KVCacheManager) -> list[object]:
    """The containers that must be empty when nothing is held or cached."""
    core = cache._core
    found: list[object] = [core.running, core.reservations]
    for group in core.groups:
        found += [group.tree.roots, group.tree._runs, group.tree.deadlines, group.extra_holders]
    return found
