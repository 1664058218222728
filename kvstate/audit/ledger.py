"""One rank's cache as its events describe it, and the evidence that they leave.

This is not `Mirror`'s index. That predicts hits from tokens; this reads no tokens, keeps counting
across gaps, and remembers where each oddity was first seen.
"""

from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from kvstate.audit.lineage import Lineage
from kvstate.audit.results import Kind
from kvstate.audit.tier_blocks import TierBlocks
from kvstate.errors import UnreadableInput

DEVICE: Final = "device"
HOST: Final = "host"
MAX_GROUPS: Final = 256
MAX_TIERS: Final = 16


class Dialect(NamedTuple):
    """What an engine's events mean."""

    counts_copies: bool  # each physical copy of a block is stored and removed by itself
    groups_share_pool: bool
    has_lineage: bool
    unit: str  # what is numbered


class Place(NamedTuple):
    order: int  # within the file
    event: int
    batch: int | None = None
    line: int | None = None


class Subject(NamedTuple):
    """What a piece of evidence is about."""

    kind: Kind
    group: str | None = None
    tier: str | None = None


@dataclass(slots=True)
class Evidence:
    place: Place  # of the first occurrence
    detail: str
    count: int = 0


@dataclass(slots=True)
class Group:
    name: str
    is_windowed: bool = False  # so a parent may go before its children
    window: int = 0
    block_size: int = 0
    layer_group: int | None = None
    has_partial_entries: bool = False
    lineage: Lineage = field(default_factory=Lineage)
    tiers: dict[str, TierBlocks] = field(default_factory=dict)

    def clear(self) -> None:
        self.lineage.clear()
        for announced in self.tiers.values():
            announced.clear()


@dataclass(slots=True)
class Pool:
    group: str | None
    tier: str
    capacity: int | None
    parts: list[TierBlocks] = field(default_factory=list)  # one for each group that shares it
    peak: int = 0

    @property
    def num_live(self) -> int:
        return sum(announced.num_live for announced in self.parts)

    @property
    def num_certain(self) -> int:
        return sum(announced.num_certain for announced in self.parts)


class Ledger:
    """Readers set `place`, report an event's effects, and `settle` after each whole message."""

    def __init__(self, dialect: Dialect, capacity: int | None) -> None:
        self.dialect = dialect
        self.place = Place(0, 0)
        self.groups: dict[str, Group] = {}
        self.pools: dict[tuple[str | None, str], Pool] = {}
        self.evidence: dict[Subject, Evidence] = {}
        self.is_complete = True  # every event since the cache was last empty has been seen
        self.num_clears = 0
        self.overruled: set[int] = set()  # stated capacities that the user's replaced
        self.states_estimates = False  # so exceeding a stated capacity proves nothing
        self._capacity = capacity
        self._overfull: dict[Subject, tuple[Pool, Place]] = {}  # within the current message

    def group(self, name: str) -> Group:
        if name not in self.groups:
            require_room(self.groups, MAX_GROUPS, "groups in one rank")
            self.groups[name] = Group(name)
        return self.groups[name]

    def note(self, subject: Subject, count: int = 1, detail: str = "") -> None:
        if count:
            self.evidence.setdefault(subject, Evidence(self.place, detail)).count += count

    def state_capacity(self, group: Group, tier: str, num_blocks: int) -> None:
        if tier == DEVICE and self._capacity not in (None, num_blocks):
            self.overruled.add(num_blocks)
        elif num_blocks or tier in group.tiers:
            self._blocks_on(group, tier)
            self._pool(group, tier).capacity = num_blocks

    def store(
        self,
        group: Group,
        tier: str,
        blocks: list[int],
        parent: int | None,
        *,
        doubted: bool = False,
    ) -> None:
        """`doubted` blocks may have no slot of their own, so they prove nothing."""
        announced = self._blocks_on(group, tier)
        repeated = announced.repeated_stores
        announced.store(blocks, counts_copies=self.dialect.counts_copies, doubted=doubted)
        if not self.dialect.counts_copies:
            self.note(
                Subject("repeated_stores", group.name, tier), announced.repeated_stores - repeated
            )
        if self.dialect.has_lineage and group.lineage.add(
            blocks, parent, is_complete=self.is_complete
        ):
            self.note(
                Subject("orphans", group.name), detail="stored under a parent that is not live"
            )
        self._watch(self._pool(group, tier))

    def remove(self, group: Group, blocks_by_tier: dict[str, list[int]]) -> None:
        gone: list[int] = []
        for tier, blocks in blocks_by_tier.items():
            announced = self._blocks_on(group, tier)
            unknown = announced.unknown_removals
            gone += announced.remove(blocks)
            if self.is_complete:
                subject = Subject("unknown_removals", group.name, tier)
                self.note(subject, announced.unknown_removals - unknown)
        if self.dialect.has_lineage:
            if len(tiers := group.tiers.values()) > 1:
                gone = [b for b in dict.fromkeys(gone) if not any(b in s for s in tiers)]
            num_orphaned = group.lineage.remove(gone)
            self.note(
                Subject("orphans", group.name), num_orphaned, "left behind by a removed parent"
            )

    def clear(self) -> None:
        for group in self.groups.values():
            group.clear()
        self.is_complete = True

    def restart(self) -> None:
        """A new process, whose pool may be of another size."""
        self.clear()
        for pool in self.pools.values():
            pool.capacity = self._capacity if pool.tier == DEVICE else None

    def lose_track(self) -> None:
        """Anything may have happened unseen."""
        for group in self.groups.values():
            group.lineage.lose_track()
            for announced in group.tiers.values():
                announced.lose_track()
        self.is_complete = False

    def settle(self) -> None:
        """Routers take a message whole, so only an excess that outlasts it counts."""
        for subject, (pool, place) in self._overfull.items():
            count = pool.num_certain if subject.kind == "leak" else pool.num_live
            if pool.capacity is not None and count > pool.capacity:
                detail = f"{count:,} blocks are live in a pool of {pool.capacity:,}"
                evidence = self.evidence.setdefault(subject, Evidence(place, detail))
                evidence.count = max(evidence.count, count - pool.capacity)
        self._overfull.clear()

    def _watch(self, pool: Pool) -> None:
        num_live = pool.num_live
        pool.peak = max(pool.peak, num_live)
        if pool.capacity is not None and num_live > pool.capacity:
            is_given = pool.tier == DEVICE and self._capacity is not None
            is_proven = pool.num_certain > pool.capacity and (is_given or not self.states_estimates)
            kind: Kind = "leak" if is_proven else "over_capacity"
            self._overfull.setdefault(Subject(kind, pool.group, pool.tier), (pool, self.place))

    def _blocks_on(self, group: Group, tier: str) -> TierBlocks:
        if tier not in group.tiers:
            require_room(group.tiers, MAX_TIERS, "tiers in one group")
            group.tiers[tier] = TierBlocks()
            self._pool(group, tier).parts.append(group.tiers[tier])
        return group.tiers[tier]

    def _pool(self, group: Group, tier: str) -> Pool:
        key = (None if self.dialect.groups_share_pool else group.name, tier)
        if key not in self.pools:
            self.pools[key] = Pool(*key, self._capacity if tier == DEVICE else None)
        return self.pools[key]


class BadRecord(UnreadableInput):
    """A cause that still lacks its place in the file."""


def require_room(present: Sized, limit: int, what: str) -> None:
    if len(present) >= limit:
        raise BadRecord(f"more than {limit:,} {what}, which is the limit")
