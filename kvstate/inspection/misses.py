"""Why tokens were not reused: the causes, and how each is worded."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from kvstate.inspection.excerpts import Excerpt
from kvstate.inspection.scopes import scope_text
from kvstate.model import ReuseScope


class Cause(StrEnum):
    """Why a token was not reused. Each such token has exactly one cause."""

    NEVER_SEEN = "never_seen"
    DIFFERS = "differs"
    OTHER_SCOPE = "other_scope"
    NOT_COMMITTED = "not_committed"
    NOT_STORED = "not_stored"
    EVICTED = "evicted"
    WINDOW = "window"
    DROPPED = "dropped"
    TAKEN_OVER = "taken_over"
    PARTIAL_BLOCK = "partial_block"
    LAST_TOKEN = "last_token"
    UNKNOWN = "unknown"
    MAX_REUSE = "max_reuse"
    PARTIAL_MEDIA = "partial_media"
    RETRACTED = "retracted"
    NO_STATE = "no_state"
    STATE_EVICTED = "state_evicted"


FOR_ROOM = (Cause.EVICTED, Cause.WINDOW, Cause.STATE_EVICTED)
# No cache would have served these.
UNAVOIDABLE = (Cause.NEVER_SEEN, Cause.DIFFERS, Cause.LAST_TOKEN, Cause.MAX_REUSE)

MEANINGS = {
    Cause.NEVER_SEEN: "never seen before",
    Cause.DIFFERS: "at or after a short change to an earlier prompt",
    Cause.OTHER_SCOPE: "seen only under another adapter or salt",
    Cause.NOT_COMMITTED: "not yet committed by a running request",
    Cause.NOT_STORED: "seen, but never stored",
    Cause.EVICTED: "evicted for lack of room",
    Cause.WINDOW: "fell behind a window and was evicted",
    Cause.DROPPED: "dropped on request",
    Cause.TAKEN_OVER: "its block was taken over for partial reuse",
    Cause.PARTIAL_BLOCK: "part of a block that can be reused only whole",
    Cause.LAST_TOKEN: "the last token is always computed",
    Cause.UNKNOWN: "left the cache during a gap in the log",
    Cause.MAX_REUSE: "past the limit that the request set with max_reuse",
    Cause.PARTIAL_MEDIA: "part of a media item that can be reused only whole",
    Cause.RETRACTED: "scheduled for a step that did not run",
    Cause.NO_STATE: "its KV matched, but no recurrent state was saved after it",
    Cause.STATE_EVICTED: "its KV matched, but the recurrent state after it was evicted",
}
_SENTENCES = {
    Cause.DIFFERS: "differs at token {differs_at:,} from {who} (event {event})",
    Cause.OTHER_SCOPE: "seen only under other scopes, first {scope} by {who} (event {event})",
    Cause.NOT_COMMITTED: "not yet committed by {who} (admitted at event {event})",
    Cause.NOT_STORED: "{who} (event {event}) had it and did not store it",
    Cause.EVICTED: "evicted at event {event}{cost}",
    Cause.WINDOW: "fell behind the window of group {group}; evicted at event {event}{cost}",
    Cause.DROPPED: "dropped at event {event}",
    Cause.TAKEN_OVER: "its block was taken over at event {event} by {who}",
    Cause.UNKNOWN: "left the cache in the gap that ends with event {event}",
    Cause.RETRACTED: "scheduled by {who}, and retracted at event {event}",
    Cause.NO_STATE: "its KV matched, but the recurrent state after it left at event {event}{cost}",
    Cause.STATE_EVICTED: (
        "its KV matched, but the recurrent state after it was evicted at event {event}{cost}"
    ),
}


class Miss(Struct, frozen=True):
    """Why the tokens `[start, end)` of a prompt were not reused.

    `event` and `request` say where the cause lies. For `evicted`, they are the eviction and the
    request that needed the room. For `differs`, they name the earlier prompt.
    """

    start: int
    end: int
    cause: Cause
    event: int | None = None
    request: str | None = None
    group: int | None = None  # the group that lost the blocks
    idle_seconds: float | None = None  # how long they had been idle by then
    scope: ReuseScope | None = None  # for `other_scope`, the scope that had these tokens
    differs_at: int | None = None  # the first token that is not the other prompt's

    @property
    def num_tokens(self) -> int:
        return self.end - self.start

    def __str__(self) -> str:
        return self.sentence(self.request, scope_text(self.scope) if self.scope else None)

    def sentence(self, request: str | None, scope: str | None) -> str:
        """With these in place of the names of its request and its scope."""
        if self.cause is Cause.LAST_TOKEN and self.num_tokens > 1:
            return "their KV depends on tokens that are yet to come"
        if self.event is None or self.cause not in _SENTENCES:
            return MEANINGS[self.cause]
        cost = "" if request is None else f", for request {request}"
        if self.idle_seconds is not None:
            cost += f", after {duration_text(self.idle_seconds)} idle"
        return _SENTENCES[self.cause].format(
            differs_at=self.start if self.differs_at is None else self.differs_at,
            event=self.event,
            group=self.group,
            who=_who(request),
            scope=f"[{scope}]",
            cost=cost,
        )


_STORE_SENTENCES = {
    "loaded": "tokens {span} came from the store",
    "lost": "the store had lost the block of token {start:,}",
    "dropped": "the store's prefixes of this scope were dropped",
    "load": "the store did not load from token {start:,} on: {fault}",
    "save": "the store did not save from token {start:,} on: {fault}",
}
STORE_FAULTS = {
    "damaged": "an object was damaged",
    "deadline": "the deadline passed",
    "error": "it could not be reached, or refused",
    "full": "it was full",
    "paused": "it was left alone after repeated failures",
    "queue_full": "too many bytes were waiting in host memory",
    "no_room": "the pool had no room",
}


class StoreNote(Struct, frozen=True):
    """What a store did that bears on a prompt's hit. `load` and `save` name what failed."""

    event: int
    what: str  # loaded, lost, dropped, load or save
    start: int
    end: int
    fault: str | None = None

    def __str__(self) -> str:
        facts = {
            "span": f"{self.start}-{self.end - 1}",
            "fault": STORE_FAULTS.get(self.fault or ""),
        }
        return (
            f"{_STORE_SENTENCES[self.what].format(start=self.start, **facts)} (event {self.event})"
        )


class Divergence(Struct, frozen=True):
    """The prompt leaves that of an earlier request at token `at`."""

    at: int
    request: str | None
    event: int
    num_matching_tokens: int | None  # missed ones that agree with it again; None if redacted
    text: Excerpt | None = None  # given a tokenizer

    def __str__(self) -> str:
        return self.sentence(self.request)

    def sentence(self, request: str | None) -> str:
        start = f"it leaves {_who(request)} (event {self.event}) at token {self.at:,}"
        if self.num_matching_tokens:
            return f"{start}; {self.num_matching_tokens:,} later tokens would have matched"
        return start if self.num_matching_tokens is None else f"{start}, and does not rejoin it"


class Explanation(Struct, frozen=True):
    """Why a prompt reused what it did, as `Inspector.why` returns it.

    In order, the `misses` cover every token after the hit, except those that were `skipped`.
    """

    request: str | None  # None for a prompt given now
    event: int
    scope: ReuseScope
    num_tokens: int
    num_reused_tokens: int
    misses: tuple[Miss, ...]
    admissions: tuple[int, ...] = ()  # every event that admitted a request of this name
    counted: bool = True  # whether it is part of the hit rate
    num_loaded_tokens: int = 0  # the `loaded_tokens` that `admit` was given
    skipped: tuple[tuple[int, int], ...] = ()  # the (start, end) that each `skip_ahead` reused
    store_notes: tuple[StoreNote, ...] = ()  # the loads, saves and faults that bear on it
    divergence: Divergence | None = None  # where it parts from an earlier prompt


def _who(request: str | None) -> str:
    return "a cached prompt" if request is None else f"request {request}"


def among(causes: Iterable[Cause]) -> str:
    """A condition in SQL."""
    return f"cause IN ({', '.join(repr(cause.value) for cause in causes)})"


def bytes_text(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count} B"


def duration_text(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s" if abs(seconds) >= 1 or not seconds else f"{seconds * 1000:.3g} ms"
