"""The errors that calls raise. Each says what happened and what to do; none changes the cache."""

from collections.abc import Mapping
from typing import TypeAlias

from kvstate.model.terms import ConfigError, InvalidArgument, KVStateError

__all__ = [
    "CacheClosed",
    "ConcurrentUse",
    "ConfigError",
    "InvalidArgument",
    "InvalidSequence",
    "InvalidTokens",
    "KVStateError",
    "OutOfBlocks",
    "PinBudgetExceeded",
    "PluginError",
    "QuotaExceeded",
    "RequestTooLarge",
    "ResizeBlocked",
    "UnreadableInput",
]


class InvalidTokens(InvalidArgument):
    """Tokens are negative, too large, not integers, nested or too many."""


class InvalidSequence(InvalidArgument):
    """The sequence was released, or belongs to another manager."""


class UnreadableInput(KVStateError, ValueError):
    """A log, trace, capture or saved prefix cannot be read. The message says where and why."""


class CacheClosed(KVStateError, RuntimeError):
    """The manager is closed, or has stopped after a fault or an interrupted command."""


class ConcurrentUse(KVStateError, RuntimeError):
    """Another thread was in a command. This call changed nothing, and the cache is unharmed."""


class PluginError(KVStateError, RuntimeError):
    """A sink or an eviction policy failed, and the cache went on without it. `close` raises it."""


class PinBudgetExceeded(KVStateError):
    """Pins would hold more of the pool than `CacheConfig.pin_budget` allows."""


class QuotaExceeded(KVStateError):
    """A tenant would hold more than its limit. Releasing other tenants' sequences does not help.

    `needed`, `held` and `limit` are in tokens, counted in whole blocks. `label` and `salt` say
    whose limit it is, but no message shows the salt.
    """

    salt: str | None = None

    def __init__(self, needed: int, held: int, limit: int, label: str | None = None) -> None:
        super().__init__(needed, held, limit, label)
        self.needed = needed
        self.held = held
        self.limit = limit
        self.label = label

    def __str__(self) -> str:
        tenant = "the tenant" if self.label is None else f"tenant {self.label!r}"
        remedy = "release one of its sequences or pins" if self.held else "shorten the request"
        return (
            f"{tenant} needs blocks for {self.needed:,} tokens beside the {self.held:,} that it "
            f"holds, and its limit is {self.limit:,}; {remedy}, or raise max_held_tokens"
        )


class OutOfBlocks(KVStateError):
    """The pool is too full for now.

    The call `needed` more blocks of one `group` than are `available`. `holders` maps those who have
    the rest to their numbers of blocks.
    """

    def __init__(
        self, needed: int, available: int, group: int = 0, holders: Mapping[str, int] | None = None
    ) -> None:
        super().__init__(needed, available, group, holders)
        self.needed = needed
        self.available = available
        self.group = group
        self.holders = dict(holders or {})

    def __str__(self) -> str:
        holders = ", ".join(f"{name}: {count}" for name, count in self.holders.items())
        return (
            f"group {self.group} needs {self.needed} blocks and has {self.available} available"
            f"{f' (the rest is held by {holders})' if holders else ''}; "
            "release or preempt a sequence, or try again later"
        )


Refusal: TypeAlias = OutOfBlocks | QuotaExceeded


class RequestTooLarge(OutOfBlocks):
    """The request would not fit an empty pool, so waiting does not help.

    `available` is the size of the pool. With `memory_bytes`, it is what the other groups leave,
    and `needed_bytes` is the smallest budget that would do.
    """

    needed_bytes: int | None = None

    def __str__(self) -> str:
        size = f"to memory_bytes={self.needed_bytes:,} " if self.needed_bytes else ""
        return (
            f"the request can never fit: it needs {self.needed} blocks of group {self.group} and "
            f"the pool has {self.available}; shorten it, use fewer beams or enlarge the pool {size}"
            "(a window group also takes a long prompt in chunks: see chunk_tokens)"
        )


class ResizeBlocked(OutOfBlocks):
    """Held blocks keep the cache from shrinking so far. `needed` and `available` are in bytes."""

    def __str__(self) -> str:
        holders = ", ".join(f"{name}: {count}" for name, count in self.holders.items())
        return (
            f"the cache cannot shrink to {self.available:,} bytes, since blocks that are held "
            f"need {self.needed:,} ({holders}); commit or release those holders, and try again"
        )
