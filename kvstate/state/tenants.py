"""The tenants that have quotas, and how many blocks each has. Only events change either.

A cache without quotas has none of this. With them, the effects of events are wrapped in counting.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from kvstate.model import events as ev
from kvstate.model.quotas import Quota, by_salt, floor_blocks
from kvstate.model.terms import Layout
from kvstate.state.counters import FOR_LACK_OF_ROOM
from kvstate.state.group import Group
from kvstate.state.kinds import blocks_for
from kvstate.state.run import Run
from kvstate.state.search import subtree
from kvstate.state.sequence import SequenceState
from kvstate.state.tree import DEVICE

Effect: TypeAlias = Callable[[Any, Any], None]
NO_LIMIT = 1 << 60


@dataclass(slots=True, eq=False)
class Tenant:
    """The lists have device blocks by group."""

    quota: Quota
    cached: list[int]
    held: list[int]  # cached or not; a block that several sequences share counts once
    floors: list[int] = field(default_factory=list)
    limit: int = NO_LIMIT  # in blocks of each attention group
    sequences: dict[int, SequenceState] = field(default_factory=dict)
    requests: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    evicted_blocks: int = 0
    refusals: int = 0


class Tenants:
    def __init__(self, layout: Layout, groups: list[Group]) -> None:
        self.by_salt: dict[str | None, Tenant] = {}
        self.by_sequence: dict[int | None, Tenant] = {}
        self.labels: dict[str | None, Tenant] = {}
        self.floor_tokens = 0  # of all together
        self.floors = [0] * len(groups)
        # For the policy, which takes them out again: who has risen above a floor, in which group.
        self.risen: list[dict[Tenant, None]] = [{} for _ in groups]
        self._layout, self._groups = layout, groups

    def quotas(self) -> tuple[Quota, ...]:
        return by_salt(tenant.quota for tenant in self.by_salt.values())

    def set(self, quota: Quota, sequences: Iterable[SequenceState]) -> None:
        if (tenant := self.by_salt.get(quota.salt)) is None:
            own = [s for s in sequences if s.scope.salt == quota.salt and not s.is_warm_up]
            tenant = self.by_salt[quota.salt] = self._counted(quota, own)
            for sequence in own:
                self.begin(sequence)
        else:
            self._add_terms(tenant, -1)
        tenant.quota, tenant.floors = quota, floor_blocks(self._layout, quota.floor_tokens)
        most, size = quota.max_held_tokens, self._layout.tokens_per_block
        tenant.limit = NO_LIMIT if most is None else blocks_for(most, size)
        self._add_terms(tenant, 1)
        if quota.is_void:
            del self.by_salt[quota.salt]
            for number in tenant.sequences:
                del self.by_sequence[number]
            for risen in self.risen:
                risen.pop(tenant, None)

    def begin(self, sequence: SequenceState) -> None:
        if (tenant := self.by_salt.get(sequence.scope.salt)) and not sequence.is_warm_up:
            self.by_sequence[sequence.id], tenant.sequences[sequence.id] = tenant, sequence

    def can_spare(self, top: Run) -> bool:
        """Whether its tenant would keep its floor without the run and all below it."""
        tenant = self.by_salt.get(top.scope.salt)
        if tenant is None or not tenant.floors[top.group]:
            return True
        count = sum(len(run.blocks) for run in subtree([top]) if run.tier is DEVICE)
        return not count or tenant.cached[top.group] - count >= tenant.floors[top.group]

    def counting(self, effects: Mapping[type[ev.Event], Effect]) -> dict[type[ev.Event], Effect]:
        """The groups' effects, such that they keep the counts in step."""
        counters: dict[type[ev.Event], Callable[..., None]] = {
            ev.Evicted: self._count_loss,
            ev.SubtreeReleased: self._count_losses,
            ev.Moved: self._count_move,
        }
        wrapped: dict[type[ev.Event], Effect] = {
            kind: partial(counters.get(kind, self._count), effect)
            for kind, effect in effects.items()
        }
        return wrapped | {ev.Allocated: self._allocated, ev.Stored: self._stored}

    # A decode step has only these two, so they are spared the general way of counting.

    def _allocated(self, group: Group, event: ev.Allocated) -> None:
        group.allocated(event)
        if (tenant := self.by_sequence.get(event.sequence)) is not None:
            tenant.held[event.group] += len(event.blocks)

    def _stored(self, group: Group, event: ev.Stored) -> None:
        group.stored(event)
        if (tenant := self.by_sequence.get(event.sequence)) is not None:
            index = event.group
            tenant.cached[index] = cached = tenant.cached[index] + len(event.blocks)
            if cached > tenant.floors[index] > 0:
                self.risen[index][tenant] = None

    def _count(self, effect: Effect, group: Group, event: Any) -> None:
        """For an event that concerns only blocks of its sequence's tenant."""
        if (tenant := self.by_sequence.get(event.sequence)) is None:
            return effect(group, event)
        tree, index = group.tree, group.index
        cached, held = tree.num_cached[0], group.num_in_use[0] - tree.num_idle[0]
        effect(group, event)
        tenant.held[index] += group.num_in_use[0] - tree.num_idle[0] - held
        if cached != tree.num_cached[0]:
            tenant.cached[index] += tree.num_cached[0] - cached
            if tenant.cached[index] > tenant.floors[index] > 0:
                self.risen[index][tenant] = None
        return None

    def _count_move(self, effect: Effect, group: Group, event: Any) -> None:
        (self._count if event.tier is DEVICE else self._count_loss)(effect, group, event)

    def _count_loss(self, effect: Effect, group: Group, event: Any) -> None:
        """For blocks of one run, whoever's it is."""
        tree, blocks = group.tree, event.blocks
        run = tree.runs[tree.run_id_of[blocks[-1]]]
        if (tenant := self.by_salt.get(run.scope.salt)) is not None:
            if run.tier is DEVICE:
                tenant.cached[run.group] -= len(blocks)
            if event.reason in FOR_LACK_OF_ROOM and type(event) is not ev.Moved:
                tenant.evicted_blocks += len(blocks)
        effect(group, event)

    def _count_losses(self, effect: Effect, group: Group, event: Any) -> None:
        for run in group.tree.carve(event.blocks):
            if (tenant := self.by_salt.get(run.scope.salt)) is not None:
                tenant.cached[run.group] -= len(run.blocks) * (run.tier is DEVICE)
                tenant.evicted_blocks += len(run.blocks) * (event.reason in FOR_LACK_OF_ROOM)
        effect(group, event)

    def _counted(self, quota: Quota, sequences: list[SequenceState]) -> Tenant:
        cached, held = [], []
        for group in self._groups:
            roots = (root for scope, root in group.tree.roots.items() if scope.salt == quota.salt)
            cached.append(sum(len(run.blocks) for run in subtree(roots) if run.tier is DEVICE))
            tables = (sequence.tables[group.index] for sequence in sequences)
            held.append(len(set().union(*(table.blocks[table.first :] for table in tables))))
        return Tenant(quota, cached, held)

    def _add_terms(self, tenant: Tenant, sign: int) -> None:
        self.floor_tokens += sign * tenant.quota.floor_tokens
        self.floors = [total + sign * own for total, own in zip(self.floors, tenant.floors)]
        if sign > 0:
            self.labels[tenant.quota.label] = tenant
        else:
            self.labels.pop(tenant.quota.label, None)
