"""An event-sourced manager for the paged KV cache of an LLM inference engine."""

from kvstate.config import AttentionGroup, CacheConfig, RecurrentGroup
from kvstate.errors import (
    CacheClosed,
    ConcurrentUse,
    ConfigError,
    InvalidArgument,
    InvalidSequence,
    InvalidTokens,
    KVStateError,
    OutOfBlocks,
    PinBudgetExceeded,
    PluginError,
    QuotaExceeded,
    RequestTooLarge,
    ResizeBlocked,
    UnreadableInput,
)
from kvstate.log import LogConfig, replay
from kvstate.manager.expecting import Expectation
from kvstate.manager.handles import Hold, Pin, SequenceHandle
from kvstate.manager.manager import KVCacheManager
from kvstate.manager.warmup import WarmupPlan
from kvstate.model import InvariantViolation, Media, ReuseScope, Snapshot
from kvstate.planning.capacity import Budget
from kvstate.planning.hits import Lookup
from kvstate.planning.retention import PriorityRange, Retention
from kvstate.router import RouterFeed
from kvstate.state.policy import EvictionPolicy

__all__ = [
    "AttentionGroup",
    "Budget",
    "CacheClosed",
    "CacheConfig",
    "ConcurrentUse",
    "ConfigError",
    "EvictionPolicy",
    "Expectation",
    "Hold",
    "InvalidArgument",
    "InvalidSequence",
    "InvalidTokens",
    "InvariantViolation",
    "KVCacheManager",
    "KVStateError",
    "LogConfig",
    "Lookup",
    "Media",
    "OutOfBlocks",
    "Pin",
    "PinBudgetExceeded",
    "PluginError",
    "PriorityRange",
    "QuotaExceeded",
    "RecurrentGroup",
    "RequestTooLarge",
    "ResizeBlocked",
    "Retention",
    "ReuseScope",
    "RouterFeed",
    "SequenceHandle",
    "Snapshot",
    "UnreadableInput",
    "WarmupPlan",
    "replay",
]
