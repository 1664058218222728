"""What an audit reports. The field names are the keys of `kvstate audit --json`."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Format: TypeAlias = Literal["kvstate", "tensorrt-llm", "vllm-sglang"]
Kind: TypeAlias = Literal[
    "leak",
    "broken_rule",
    "over_capacity",
    "orphans",
    "repeated_stores",
    "unknown_removals",
    "unknown_events",
    "gap",
    "late_start",
    "restart",
    "out_of_order",
]
KnownFault: TypeAlias = Literal["silent descendants", "silent leaf takeover", "dropped events"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """All occurrences of one thing in one part of the cache. The place is that of the first."""

    level: Literal["proof", "hint"]
    kind: Kind
    event: int  # the engine's own number; for vLLM and SGLang, counted through the file from 0
    batch: int | None  # the message's sequence number, for vLLM and SGLang
    line: int | None
    topic: str
    rank: int
    group: str | None  # None: not confined to one
    tier: str | None
    count: int
    fits: KnownFault | None
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class TierUse:
    """One tier of one group. A move counts as a store on one tier and a removal on the other."""

    group: str
    tier: str
    live: int
    peak: int
    stored: int
    removed: int
    cleared: int  # by a clear or a restart
    stored_per_removed: float | None
    growth: float | None  # live blocks gained per block stored, over the latter half or more
    orphans: int | None  # live at the end below a block that is not; None in kvstate's log
    repeated_stores: int
    unknown_removals: int


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolUse:
    """The blocks that share one capacity."""

    group: str | None  # None: all groups together
    tier: str
    capacity: int | None
    live: int
    peak: int


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamSummary:
    """One rank of one worker."""

    topic: str
    rank: int
    events: int
    starts_mid_stream: bool
    gaps: int
    missing: int  # events; for vLLM and SGLang, batches
    restarts: int
    clears: int
    repeated_messages: int  # exact copies of earlier ones, which are skipped
    pools: tuple[PoolUse, ...]
    tiers: tuple[TierUse, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Audit:
    """What an audit found."""

    format: Format
    events: int
    live_blocks: int  # announced and not removed at the end, over all ranks, groups and tiers
    findings: tuple[Finding, ...]  # proofs first, then in the order of the file
    streams: tuple[StreamSummary, ...]
    warnings: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether no fault is proven. Hints do not count."""
        return self.first_bad_event is None

    @property
    def first_bad_event(self) -> int | None:
        """The number of the event that proves the first fault."""
        return next((f.event for f in self.findings if f.level == "proof"), None)
