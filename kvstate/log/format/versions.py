"""Every format of the log, as frozen rows. The structs may grow; a released format never changes.

A format only adds to the one before it: new structs, and new fields at the end of old ones. Logs
are written in the newest format. To change what is stored, add an entry to `FORMATS`:

    9: Format(
        rows={ev.Renamed: f"{_EVENT} name"},
        added={ev.Admitted: {"urgent": False, "length": lambda old: len(old["tokens"]) // 4}},
    ),
"""

from collections.abc import Mapping
from typing import NamedTuple

from kvstate.model import events as ev
from kvstate.model.quotas import Quota
from kvstate.model.snapshot import (
    ChunksView,
    DuplicateView,
    ReservationView,
    RunView,
    SequenceView,
    Snapshot,
)
from kvstate.model.terms import (
    ArenaLayout,
    GroupLayout,
    Layout,
    Media,
    RetentionStep,
    ReuseScope,
    StatePart,
)


class Format(NamedTuple):
    rows: Mapping[type, str]
    """Each new struct's fields, in order. A new kind of event takes the next code."""

    added: Mapping[type, Mapping[str, object]]
    """New fields of older structs, each with the value that an older log gets.

    In place of a value, a function may work it out from the fields before it.
    """


_EVENT = "number time request sequence reason group tier"
_STORE_EVENT = f"{_EVENT} scope tokens media first_token remote"

FORMATS = {
    1: Format(
        rows={
            ev.Created: f"{_EVENT} layout",
            ev.Admitted: f"{_EVENT} scope tokens media num_reused_tokens storing",
            ev.Forked: f"{_EVENT} parent",
            ev.Reused: f"{_EVENT} start blocks",
            ev.Allocated: f"{_EVENT} start blocks",
            ev.Copied: f"{_EVENT} start source target num_tokens",
            ev.Stored: (
                f"{_EVENT} start blocks parent scope tokens media priority duration replaced"
            ),
            ev.Deduplicated: f"{_EVENT} start blocks cached tokens media",
            ev.Released: f"{_EVENT} start blocks freed",
            ev.Finished: _EVENT,
            ev.Detached: _EVENT,
            ev.LeafFreed: f"{_EVENT} blocks",
            ev.Evicted: f"{_EVENT} blocks",
            ev.SubtreeReleased: f"{_EVENT} blocks freed",
            ev.Moved: f"{_EVENT} start blocks targets scope tokens media",
            ev.Reprioritized: f"{_EVENT} blocks priority duration",
            ReuseScope: "lora salt",
            Media: "start end digest",
            GroupLayout: "num_blocks host_blocks window",
            Layout: "tokens_per_block groups partial_reuse",
            RunView: "group scope parent start tokens media blocks tier priority duration",
            SequenceView: "id request kind scope storing tables",
            Snapshot: "last_event layout runs sequences",
        },
        added={},
    ),
    2: Format(
        rows={
            ev.Reserved: f"{_EVENT} firm claims decode_claims",
            ev.Advanced: f"{_EVENT} start blocks cached tokens media",
            ev.Promoted: f"{_EVENT} blocks cached",
            ev.Bridged: f"{_EVENT} scope tokens media",
            ev.Written: f"{_EVENT} blocks",
            ev.Rematched: f"{_EVENT} scope tokens media num_skipped_tokens",
            RetentionStep: "start priority duration",
            ReservationView: "id firm claims decode_claims",
            DuplicateView: "group block twin",
        },
        added={
            ev.Admitted: {
                "counted": True,
                "retention": (),
                "duration": None,
                "max_reuse": None,
                "num_loaded_tokens": 0,
            },
            ev.Stored: {"written": True},
            Layout: {
                "shared_blocks": False,
                "reserved_blocks": 0,
                "whole_media": False,
                "kv_lookahead": 0,
            },
            RunView: {"written": True},
            SequenceView: {
                "counted": True,
                "retention": (),
                "expires_at": None,
                "reservation": None,
            },
            Snapshot: {"reservations": (), "duplicates": ()},
        },
    ),
    3: Format(
        rows={
            ev.Granted: f"{_EVENT} chunks",
            ev.Surrendered: f"{_EVENT} chunks",
            ev.Relocated: f"{_EVENT} blocks targets",
            ev.Resized: f"{_EVENT} num_chunks",
            ev.Checkpointed: f"{_EVENT} source target scope tokens media priority duration",
            ev.Saved: _STORE_EVENT,
            ev.Loaded: _STORE_EVENT,
            ev.StoreFailed: f"{_STORE_EVENT} cause",
            ev.Forgotten: f"{_STORE_EVENT} extent",
            ArenaLayout: "chunk_bytes num_chunks max_chunks host_chunks moves_running",
            StatePart: "shape dtype offset",
            ChunksView: "num_chunks owned",
            ev.QuotaSet: f"{_EVENT} quota",
            Quota: "salt floor_tokens max_held_tokens lapse_after label",
        },
        added={
            ev.Admitted: {
                "num_matched_tokens": 0,
                "boundaries": (),
                "expected_after": None,
                "rank": 0,
            },
            GroupLayout: {"block_bytes": 0, "per_chunk": 0, "state": ()},
            Layout: {"arena": None, "sparse_windows": False},
            Snapshot: {"chunks": None, "quotas": ()},
        },
    ),
}

FORMAT = max(FORMATS)
KINDS: tuple[type[ev.Event], ...] = tuple(  # by code
    kind for version in FORMATS.values() for kind in version.rows if issubclass(kind, ev.Event)
)


def history_of(kind: type) -> tuple[list[str], dict[str, object]]:
    """The struct's first row, and the fields that it gained since, with an older log's values."""
    first: list[str] = []
    added: dict[str, object] = {}
    for version in FORMATS.values():
        added |= version.added.get(kind, {})
        first += version.rows.get(kind, "").split()
    return first, added
