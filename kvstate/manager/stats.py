"""Counters for dashboards. Only admitted requests count towards the hit rate."""

from bisect import bisect_left
from dataclasses import dataclass, field

from kvstate.state.group import Group
from kvstate.state.tree import DEVICE, HOST

AGE_BOUNDS = (0.1, 1.0, 10.0, 60.0, 300.0, 1800.0, 3600.0, 21600.0, float("inf"))  # seconds


@dataclass(slots=True)
class Counters:
    requests: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    refusals: int = 0
    offloaded_blocks: int = 0
    onboarded_blocks: int = 0
    evicted_blocks: int = 0  # those that left the cache for lack of room, from either tier
    eviction_age_sum: float = 0.0  # seconds idle, added up over evicted blocks
    eviction_ages: dict[float, int] = field(default_factory=lambda: dict.fromkeys(AGE_BOUNDS, 0))

    def count_request(self, num_tokens: int, num_reused: int) -> None:
        self.requests += 1
        self.prompt_tokens += num_tokens
        self.reused_tokens += num_reused

    def count_eviction(self, num_blocks: int, age: float) -> None:
        self.evicted_blocks += num_blocks
        self.eviction_age_sum += num_blocks * age
        self.eviction_ages[AGE_BOUNDS[bisect_left(AGE_BOUNDS, age)]] += num_blocks


@dataclass(frozen=True, slots=True)
class GroupStats:
    """One group's blocks by phase. The first four add up to its device pool."""

    blank: int
    private: int
    active: int
    idle: int
    host_blank: int
    host_idle: int

    @classmethod
    def of(cls, group: Group) -> "GroupStats":
        blank, cached = group.blanks[DEVICE].count, group.tree.num_cached[DEVICE]
        idle = group.tree.num_idle
        private = group.layout.num_blocks - blank - cached
        return cls(
            blank,
            private,
            cached - idle[DEVICE],
            idle[DEVICE],
            group.blanks[HOST].count,
            idle[HOST],
        )


@dataclass(slots=True, kw_only=True)
class CacheStats(Counters):
    """`eviction_ages` counts blocks by age, under the upper bound of their bucket in seconds."""

    groups: tuple[GroupStats, ...]
    events: int
    sink_backlog: int  # events that the slowest sink has taken but not yet dealt with
    log_lost_events: int  # those that fell into a gap, as when the disk was full
    plugin_failures: int

    @property
    def hit_rate(self) -> float:
        return self.reused_tokens / self.prompt_tokens if self.prompt_tokens else 0.0
