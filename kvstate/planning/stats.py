"""Figures for dashboards. Only admitted requests count towards the hit rate."""

from dataclasses import asdict, dataclass, field
from typing import Self

from kvstate.state import LiveState
from kvstate.state.counters import Counters
from kvstate.state.group import Group
from kvstate.state.tenants import Tenant
from kvstate.state.tree import DEVICE, HOST


@dataclass(frozen=True, slots=True)
class GroupStats:
    """One group's blocks by phase. Over the groups of a space, the first four add up to its pool.

    So where groups share their ids, the blank blocks are listed under the first. In an arena
    they add up to the chunks that the group owns.
    """

    blank: int  # device blocks that hold nothing
    private: int  # device blocks that are held, and not in the tree
    active: int  # device blocks that are held, and in the tree
    idle: int  # device blocks that are in the tree, and can be evicted
    host_blank: int  # host blocks that hold nothing
    host_idle: int  # host blocks that are in the tree

    @classmethod
    def of(cls, group: Group) -> Self:
        is_first = group.index == group.space.groups[0]
        blank = [blanks.count * is_first for blanks in group.space.blanks]
        cached, idle = group.tree.num_cached[DEVICE], group.tree.num_idle
        private, active = group.num_in_use[DEVICE] - cached, cached - idle[DEVICE]
        return cls(blank[DEVICE], private, active, idle[DEVICE], blank[HOST], idle[HOST])


@dataclass(frozen=True, slots=True)
class TenantStats:
    """A tenant's quota, its device blocks now, and its counts since it first had a quota.

    The tokens are those of whole blocks, in the attention group that has the most.
    """

    label: str | None  # the quota's label
    floor_tokens: int
    max_held_tokens: int | None
    cached_tokens: int
    held_tokens: int
    requests: int
    prompt_tokens: int
    reused_tokens: int
    evicted_blocks: int
    refusals: int  # by its limit; these are in no log

    @classmethod
    def of(cls, state: LiveState, tenant: Tenant) -> Self:
        quota, count = tenant.quota, len(state.attention)
        return cls(
            quota.label, quota.floor_tokens, quota.max_held_tokens,
            max(tenant.cached[:count]) * state.size, max(tenant.held[:count]) * state.size,
            tenant.requests, tenant.prompt_tokens, tenant.reused_tokens,
            tenant.evicted_blocks, tenant.refusals,
        )  # fmt: skip

    @property
    def hit_rate(self) -> float:
        """`reused_tokens / prompt_tokens`, or 0 before the first request."""
        return self.reused_tokens / self.prompt_tokens if self.prompt_tokens else 0.0


@dataclass(slots=True, kw_only=True)
class CacheStats(Counters):
    """A cache's counters at one moment."""

    groups: tuple[GroupStats, ...]  # each group's blocks, which are `kvstate_blocks`
    events: int
    memory_bytes: int | None = None  # of an arena, as is the part that no group has taken
    unassigned_bytes: int | None = None
    tenants: dict[str | None, TenantStats] = field(default_factory=dict, repr=False)
    """The tenants that have quotas, by salt. Salts are secrets, so printing leaves these out."""
    # The rest concern the running process, and are in no log.
    refusals: int = 0
    sink_backlog: int = 0  # events that the slowest sink has queued: `kvstate_sink_backlog_events`
    log_lost_events: int = 0  # those that fell into a gap, as when the disk was full
    plugin_failures: int = 0
    waiting_requests: int = 0  # those that `expect` has announced

    @classmethod
    def of(cls, state: LiveState) -> Self:
        groups = tuple(map(GroupStats.of, state.groups))
        stats = cls(**asdict(state.counters), groups=groups, events=state.last_event + 1)
        for arena in state.arenas[:1]:
            stats.memory_bytes = arena.num_chunks * arena.chunk_bytes
            stats.unassigned_bytes = arena.free.count * arena.chunk_bytes
        for salt, tenant in state.tenants.by_salt.copy().items() if state.tenants else ():
            stats.tenants[salt] = TenantStats.of(state, tenant)  # of a copy, for a scraping thread
        return stats

    @property
    def hit_rate(self) -> float:
        """`reused_tokens / prompt_tokens`, or 0 before the first request."""
        return self.reused_tokens / self.prompt_tokens if self.prompt_tokens else 0.0
