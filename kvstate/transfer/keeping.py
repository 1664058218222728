"""The pins and priorities of saved prefixes."""

import logging
from typing import Any

import numpy as np

from kvstate.diagnostics import report
from kvstate.errors import InvalidArgument, OutOfBlocks, PinBudgetExceeded, QuotaExceeded
from kvstate.manager.manager import KVCacheManager
from kvstate.model.terms import DEFAULT_PRIORITY
from kvstate.planning.retention import PriorityRange, Retention
from kvstate.transfer.cached import locate
from kvstate.transfer.format import Entry, Keeping, SavedPin


def with_pins(cache: KVCacheManager, entries: list[Entry]) -> list[Entry]:
    """The entries, after one for each pin that they cover. Its blocks are theirs."""
    group = cache.layout.recurrent or 0
    saved = np.concatenate([np.zeros(0, np.int32), *(entry.tables[group] for entry in entries)])
    pins, now = [(pin, locate(cache, pin)) for pin in cache.pins], cache._journal.clock()
    is_covered = np.isin([entry.tables[group][-1] for _, entry in pins], saved)
    kept = []
    for (pin, entry), covered in zip(pins, is_covered):
        left = None if pin.expires_at is None else max(0.0, float(pin.expires_at - now))
        if covered:
            kept.append(entry._replace(keeping=Keeping(SavedPin(pin.name, left))))
    return [_with_priorities(cache, entry) for entry in (*kept, *entries)]


def _with_priorities(cache: KVCacheManager, entry: Entry) -> Entry:
    size, tree, table = cache.layout.tokens_per_block, cache._state.groups[0].tree, entry.tables[0]
    ranges, index = [], 0
    while index < len(table):
        run = tree.run_of(int(table[index])) if table[index] >= 0 else None
        if run is not None and run.priority != DEFAULT_PRIORITY:
            ranges.append((index * size, run.end * size, run.priority, run.duration))
        index = index + 1 if run is None else run.end
    return entry._replace(keeping=Keeping(entry.keeping.pin, tuple(ranges)))


def retention_of(entry: Entry) -> Retention | None:
    ranges = [PriorityRange(*fields) for fields in entry.keeping.priorities]
    return Retention(ranges=ranges) if ranges else None


def restore_pin(cache: KVCacheManager, entry: Entry, saved: SavedPin) -> None:
    """A pin whose name is taken, or that does not fit, is left out with a warning."""
    restored, cache._restored_pins = cache._restored_pins, set()  # they yield only to the caller
    try:
        options: dict[str, Any] = {"name": saved.name, "duration": saved.seconds}
        restored.add(cache.pin(entry.tokens, entry.scope, media=entry.media, **options))
    except (InvalidArgument, OutOfBlocks, PinBudgetExceeded, QuotaExceeded) as error:
        report(logging.WARNING, "a saved pin was not restored", pin=saved.name, cause=str(error))
    finally:
        cache._restored_pins = restored
