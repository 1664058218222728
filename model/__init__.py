"""The state model: events, the block life cycle, named invariants and the reference model."""

from .events import (
    EVENT_TYPES,
    Admitted,
    Allocated,
    Copied,
    Created,
    Deduplicated,
    Detached,
    Event,
    Evicted,
    Finished,
    Forked,
    LeafFreed,
    Moved,
    Released,
    Reprioritized,
    Reused,
    Stored,
    SubtreeReleased,
)
from .invariants import check_state
from .lifecycle import Phase
from .reference import expected_hit, fold, step
from .rules import InvariantViolation, Rule
from .snapshot import RunView, SequenceView, Snapshot
from .state import ModelState
from .terms import NO_BLOCK, GroupLayout, Layout, Media, ReuseScope, Tier, unpack_tokens

__all__ = [
    "EVENT_TYPES",
    "NO_BLOCK",
    "Admitted",
    "Allocated",
    "Copied",
    "Created",
    "Deduplicated",
    "Detached",
    "Event",
    "Evicted",
    "Finished",
    "Forked",
    "GroupLayout",
    "InvariantViolation",
    "Layout",
    "LeafFreed",
    "Media",
    "ModelState",
    "Moved",
    "Phase",
    "Released",
    "Reprioritized",
    "ReuseScope",
    "Reused",
    "Rule",
    "RunView",
    "SequenceView",
    "Snapshot",
    "Stored",
    "SubtreeReleased",
    "Tier",
    "check_state",
    "expected_hit",
    "fold",
    "step",
    "unpack_tokens",
]
