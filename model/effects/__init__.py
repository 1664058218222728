"""Each event's precondition and effect. A function checks all before it changes anything.

The docstrings are the spec: the table of events in `specs/` is generated from them.
"""

from collections.abc import Callable
from typing import Any

from .. import events as ev
from ..state import ModelState
from . import memory, outside, removal, sequences, storing, tenants

EFFECTS: dict[type[ev.Event], Callable[[ModelState, Any], None]] = {
    ev.Created: sequences.created,
    ev.Admitted: sequences.admitted,
    ev.Forked: sequences.forked,
    ev.Reused: sequences.reused,
    ev.Allocated: sequences.allocated,
    ev.Copied: sequences.copied,
    ev.Stored: storing.stored,
    ev.Deduplicated: storing.deduplicated,
    ev.Released: sequences.released,
    ev.Finished: sequences.finished,
    ev.Detached: sequences.detached,
    ev.LeafFreed: removal.leaf_freed,
    ev.Evicted: removal.evicted,
    ev.SubtreeReleased: removal.subtree_released,
    ev.Moved: removal.moved,
    ev.Reprioritized: storing.reprioritized,
    ev.Reserved: sequences.reserved,
    ev.Advanced: storing.advanced,
    ev.Promoted: storing.promoted,
    ev.Bridged: storing.bridged,
    ev.Written: storing.written,
    ev.Rematched: sequences.rematched,
    ev.Granted: memory.granted,
    ev.Surrendered: memory.surrendered,
    ev.Relocated: memory.relocated,
    ev.Resized: memory.resized,
    ev.Checkpointed: storing.checkpointed,
    ev.Saved: outside.saved,
    ev.Loaded: outside.loaded,
    ev.StoreFailed: outside.store_failed,
    ev.Forgotten: outside.forgotten,
    ev.QuotaSet: tenants.quota_set,
}
