"""Every field of a manager, and whether the state key reads it. A test keeps the lists complete."""

from kvstate import CacheConfig
from kvstate.manager.stats import Counters
from kvstate.model import GroupLayout, Layout, ModelState, ReuseScope

READ = {
    "BlankStack": "count",
    "Core": "groups has_deadlines next_slots reservations running",
    "DecodeBatch": "members",
    "Group": "blanks extra_holders tables tree",
    "GuardedPolicy": "_queue",
    "Holder": "kind scope storing",
    "KVCacheManager": "_core",
    "LeastRecentlyUsed": "_queue",
    "NextSlots": "_last_batch _slots",
    "Pin": "expires_at",
    "Reservation": "claims decode_claims num_firm",
    "Run": (
        "blocks children device_children duration end holders idle_since last_used media offered "
        "priority start tier tokens"
    ),
    "RunQueue": "_heap _run_of",
    "Running": "head holder media num_committed prompt_length reservation retention row tail",
    "Table": "blocks first num_stored",
    "Tree": "deadlines num_cached num_idle policies roots",
}
LEFT_OUT = {
    "the same in every state of a world, between two commands": {
        "Core": "block_bytes block_size config journal learners state windowed",
        "Group": "index layout",
        "GuardedPolicy": "_failed _on_failure",
        "Journal": (
            "_batch _intact _open _publishing clock failures model pool sinks state stopped"
        ),
        "KVCacheManager": "_closed _journal _log",
        "LiveState": "groups layout",
        "NextSlots": "_last_safe_length _size",
        "Run": "sorted_keys tag view",
        "Running": "finished tokens_per_block",
        "Tree": "_index block_bytes windowed",
    },
    "an index of, or another way to, something that is read": {
        "Core": "next_pin_deadline pins",
        "DecodeBatch": "handles rows tails",
        "GuardedPolicy": "_policy",
        "Holder": "tables",
        "LiveState": "holders",
        "NextSlots": "_handle_at _running_of",
        "Pin": "_running",
        "Reservation": "members",
        "Run": "key parent scope",
        "RunQueue": "_ticket_of",
        "Running": "media_starts",
        "SequenceHandle": "_running",
        "Tree": "_run_id_of _run_ids _runs",
    },
    "a name, a time, or the supply of names": {
        "BlankStack": "_ids",
        "Core": "_next_sequence",
        "Holder": "request",
        "Journal": "_num_commands now",
        "LiveState": "last_event",
        "NextSlots": "_free_rows",
        "Run": "id",
        "RunQueue": "_next_ticket",
        "Running": "family id",
        "Tree": "_free_ids",
    },
    "reported, and never decided on": {
        "Core": "counters",
        "Running": "num_reused",
    },
}
_OPAQUE = (CacheConfig, Counters, Layout, GroupLayout, ReuseScope, ModelState)


def fields_within(root: object) -> set[str]:
    """`Class.field` for every object of kvstate's that the root leads to."""
    found, seen, stack = set(), set(), [root]
    while stack:
        value = stack.pop()
        if id(value) in seen or isinstance(value, _OPAQUE):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            stack += [*value, *value.values()]
        elif isinstance(value, (list, tuple, set)):
            stack += value
        elif type(value).__module__.startswith("kvstate.") and not isinstance(value, int):
            slots = [
                name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())
            ]
            for name in (*slots, *getattr(value, "__dict__", ())):
                found.add(f"{type(value).__name__}.{name}")
                stack.append(getattr(value, name))
    return found
