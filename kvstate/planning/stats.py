"""Figures for dashboards. Only admitted requests count towards the hit rate."""

from dataclasses import asdict, dataclass
from typing import Self

from kvstate.state import LiveState
from kvstate.state.counters import Counters
from kvstate.state.group import Group
from kvstate.state.tree import DEVICE, HOST


@dataclass(frozen=True, slots=True)
class GroupStats:
    """One group's blocks by phase. Over the groups of a space, the first four add up to its pool.

    So where groups share their ids, the blank blocks are listed under the first. In an arena
    they add up to the chunks that the group owns.
    """

    blank: int
    private: int
    active: int
    idle: int
    host_blank: int
    host_idle: int

    @classmethod
    def of(cls, group: Group) -> Self:
        is_first = group.index == group.space.groups[0]
        blank = [blanks.count * is_first for blanks in group.space.blanks]
        cached, idle = group.tree.num_cached[DEVICE], group.tree.num_idle
        private, active = group.num_in_use[DEVICE] - cached, cached - idle[DEVICE]
        return cls(blank[DEVICE], private, active, idle[DEVICE], blank[HOST], idle[HOST])


@dataclass(slots=True, kw_only=True)
class CacheStats(Counters):
    """`eviction_ages` counts blocks by age, under the upper bound of their bucket in seconds."""

    groups: tuple[GroupStats, ...]
    events: int
    memory_bytes: int | None = None  # of an arena, as is the part that no group has taken
    unassigned_bytes: int | None = None
    # The rest concern the running process, and are in no log.
    refusals: int = 0
    sink_backlog: int = 0  # events that the slowest sink has taken but not yet dealt with
    log_lost_events: int = 0  # those that fell into a gap, as when the disk was full
    plugin_failures: int = 0

    @classmethod
    def of(cls, state: LiveState) -> Self:
        groups = tuple(map(GroupStats.of, state.groups))
        stats = cls(**asdict(state.counters), groups=groups, events=state.last_event + 1)
        for arena in state.arenas[:1]:
            stats.memory_bytes = arena.num_chunks * arena.chunk_bytes
            stats.unassigned_bytes = arena.free.count * arena.chunk_bytes
        return stats

    @property
    def hit_rate(self) -> float:
        return self.reused_tokens / self.prompt_tokens if self.prompt_tokens else 0.0
