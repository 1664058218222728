"""Every field of a manager, and whether the state key reads it. A test keeps the lists complete."""

from kvstate import CacheConfig
from kvstate.model import GroupLayout, Layout, ModelState, ReuseScope
from kvstate.state.counters import Counters
from kvstate.state.group import Group
from kvstate.state.recurrent import StateGroup

READ = {
    "Arena": "free num_chunks owners",
    "BlankStack": "count",
    "BlockSpace": "blanks policies",
    "Counts": "committed length next_slots store_at",
    "DecodeBatch": "members num_ended",
    "Group": "listers num_in_use tables tree twins",
    "GuardedPolicy": "_queue",
    "KVCacheManager": "_last_batch _roster _state _waiting",
    "LeastRecentlyUsed": "_queue",
    "Ledger": "reservations",
    "LiveState": "arenas groups has_deadlines ledger rivals spaces tenants",
    "Progress": (
        "awaited checkpoints counts head num_loaded num_reused num_scheduled prompt prompt_length "
        "sequence tail"
    ),
    "Prompt": "max_reuse media tokens",
    "Reservation": "members terms",
    "ReservationView": "claims decode_claims firm",
    "Roster": "by_id",
    "Run": (
        "blocks children device_children duration end holders idle_since last_used media offered "
        "passed priority start tier tokens writer"
    ),
    "RunQueue": "_entries",
    "SequenceState": "expires_at family is_warm_up kind retention scope storing",
    "Table": "blocks first num_stored",
    "Tree": "deadlines num_cached num_idle roots",
}
LEFT_OUT = {
    "the same in every state of a world, between two commands": {
        "Anchors": "_groups",
        "Arena": "chunk_bytes first per_chunk tier",
        "BlockSpace": "_first_host_id groups has_host has_states num_ids observer",
        "Counts": "recurrent",
        "FullAttention": "size",
        "Group": "index is_sparse kind size",
        "GuardedPolicy": "_failed _on_failure",
        "Journal": (
            "_batch _is_closed _open _publishing clock config failures model pool sinks "
            "state stopped"
        ),
        "KVCacheManager": "_journal _log _max_tokens _restored_pins _stores",
        "LiveState": "attention has_checkpoints layout moving_groups observers recurrent size",
        "Progress": "shift size",
        "Recurrent": "size",
        "Roster": "_shift _size",
        "Run": "sorted_keys tag view",
        "SlidingWindow": "_num_behind size",
        "Table": "bridge",
        "Tree": "_sorts_keys block_bytes evicts_interior group",
    },
    "an index of, or another way to, something that is read": {
        "Anchors": "_each_entry entries num_chunks",
        "Arena": "num_owned",
        "BlockSpace": "capacity trees",
        "Counts": "any_unnamed unnamed",
        "DecodeBatch": "_counts _handles _rows _tails",
        "Group": "_blanks space",
        "GuardedPolicy": "_policy",
        "Journal": "line",
        "Ledger": "claims pin_deadlines pins",
        "LiveState": "_group_effects anchors firm policies sequences tallies",
        "Pin": "_progress",
        "Progress": "handle media_starts",
        "Prompt": "key_media keys length num_keys reusable scope",
        "Roster": "counts",
        "Run": "group key parent scope",
        "RunQueue": "_entry_of",
        "SequenceHandle": "_progress",
        "SequenceState": "reservation tables",
        "Tree": "_run_ids _unlinker policies run_id_of runs",
        "Unlinker": "_runs",
        "FirmBlocks": "_ledger _spaces holders totals",
    },
    "a name, a time, or the supply of names": {
        "BlankStack": "_ids _size",
        "Journal": "_num_commands asker now",
        "LiveState": "last_event",
        "Progress": "row",
        "ReservationView": "id",
        "Roster": "_free_rows _last_id num_ended",
        "Run": "id",
        "RunQueue": "_next_ticket",
        "SequenceState": "id request",
        "Tree": "_free_ids",
    },
    "reported, and never decided on": {
        "Group": "_counters",
        "Journal": "refusals",
        "LiveState": "counters",
        "SequenceState": "counted",
    },
}
_OPAQUE = (CacheConfig, Counters, GroupLayout, Layout, ModelState, ReuseScope)
_OWNERS: dict[type, type] = {StateGroup: Group}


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
                found.add(f"{_OWNERS.get(type(value), type(value)).__name__}.{name}")
                stack.append(getattr(value, name, None))
    return found
