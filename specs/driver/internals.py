"""The one check that reads the manager's private state: no public call can show a leaked index."""

from kvstate import KVCacheManager


def indexes(cache: KVCacheManager) -> list[object]:
    """The containers that must be empty when nothing is held or cached."""
    state, ledger = cache._state, cache._state.ledger
    found: list[object] = [cache._roster.by_id, ledger.reservations, ledger.pins, *ledger.claims]
    for group in state.groups:
        tree = group.tree
        found += [tree.roots, tree.runs, tree.deadlines, group.listers, group.twins]
    return [*found, ledger.pin_deadlines]
