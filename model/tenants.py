"""The model's account of tenants: whose each cached block is, and since when it has been idle.

It exists from the first quota on. Tenants without a quota count as one, whose floor is nothing.
"""

from math import inf
from typing import Final

import numpy as np

from . import events as ev
from .blocks import IDLE, GroupModel
from .columns import Ids, Table, collapsed, first
from .quotas import Quota, competitors, floor_blocks
from .rules import InvariantViolation, Rule
from .terms import Blocks, Layout, ReuseScope, Tier

_OTHERS: Final = 0
_DEVICE: Final = Tier.DEVICE


class Tenancy:
    def __init__(self, layout: Layout, groups: list[GroupModel]) -> None:
        self.quotas: dict[str | None, Quota] = {}
        self.floor_tokens = 0  # of all together
        self._layout = layout
        self._numbers: dict[str | None, int] = {}
        self._terms = [(Quota(None), [0] * len(groups))]  # by number, with its floors by group
        self._unused: list[int] = []
        # A release that the account did not see may have been any time ago.
        self._blocks = [Table({"owner": "i", "released": "d"}, g.layout.num_ids) for g in groups]
        for table in self._blocks:
            table.many.released.fill(-inf)
        self._cached = [[len(_on_device(group))] for group in groups]  # by group, then number
        self._above = [{_OTHERS} if counts[0] else set[int]() for counts in self._cached]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tenancy) and self._facts() == other._facts()

    def _facts(self) -> tuple[object, ...]:
        return self.quotas, self._cached, [table.rows(table.size) for table in self._blocks]

    def set(self, groups: list[GroupModel], quota: Quota) -> None:
        old = self.quotas.pop(quota.salt, Quota(None))
        self.floor_tokens += quota.floor_tokens - old.floor_tokens
        if quota.salt not in self._numbers:
            if not self._unused:
                self._unused.append(len(self._terms))
                self._terms.append(self._terms[_OTHERS])
                for counts in self._cached:
                    counts.append(0)
            self._numbers[quota.salt] = self._unused.pop()
            self._hand_over(groups, quota.salt, _OTHERS, self._numbers[quota.salt])
        number = self._numbers[quota.salt]
        self._terms[number] = quota, floor_blocks(self._layout, quota.floor_tokens)
        for index in range(len(groups)):
            self.count(index, number, 0)
        if quota.is_void:
            self._hand_over(groups, quota.salt, number, _OTHERS)
            self._unused.append(self._numbers.pop(quota.salt))
        else:
            self.quotas[quota.salt] = quota

    def leave(
        self,
        groups: list[GroupModel],
        event: ev.Evicted | ev.SubtreeReleased | ev.LeafFreed | ev.Moved,
        asker: ReuseScope | None,
    ) -> list[tuple[int, int]]:
        """Check blocks that are to leave the device. Returns their tenants' numbers and counts."""
        index, ids = event.group, groups[event.group].select(event.blocks, _DEVICE)[1]
        at, losses = self._blocks[index].face[type(ids)], []
        owners = collapsed(at.owner[ids])
        for number in (owners,) if type(owners) is int else np.unique(owners).tolist():
            own = ids if type(owners) is int else ids[owners == number]
            count, (quota, floors) = 1 if type(own) is int else len(own), self._terms[number]
            losses.append((number, count))
            if self._cached[index][number] - count >= floors[index] or event.reason != "pressure":
                continue
            if asker is None or asker.salt != quota.salt:
                after = quota.lapse_after
                protected = first(own, after is None or at.released[own] + after > event.time)
                if protected is not None and (other := self._unprotected(groups, index)):
                    detail = f"a floor covers it, and block {other[1]} of group {other[0]} could go"
                    raise InvariantViolation(Rule.FLOORS_HOLD, detail, protected)
        return losses

    def release(self, index: int, ids: Ids, time: float) -> None:
        self._blocks[index].face[type(ids)].released[ids] = time

    def inherit(self, index: int, old: Blocks, new: Blocks) -> None:
        at = self._blocks[index].many
        at.owner[new], at.released[new] = at.owner[old], at.released[old]

    def enter(self, index: int, ids: Ids, scope: ReuseScope) -> None:
        number = self._numbers.get(scope.salt, _OTHERS)
        self._blocks[index].face[type(ids)].owner[ids] = number
        self.count(index, number, 1 if type(ids) is int else len(ids))

    def count(self, index: int, number: int, change: int) -> None:
        self._cached[index][number] += change
        if self._cached[index][number] > self._terms[number][1][index]:
            self._above[index].add(number)
        else:
            self._above[index].discard(number)

    def _unprotected(self, groups: list[GroupModel], needy: int) -> tuple[int, int] | None:
        """A competing group and an idle block of it, whose tenant is above its floor.

        This takes a pass over the pool, but only when such tenants' blocks are all held.
        """
        for index in next(pool for pool in competitors(self._layout) if needy in pool):
            if above := self._above[index]:
                group, cached = groups[index], _on_device(groups[index])
                idle = cached[group.space.many.phase[cached] == IDLE]
                for block in idle[np.isin(self._blocks[index].many.owner[idle], list(above))][:1]:
                    return index, int(block)
        return None

    def _hand_over(self, groups: list[GroupModel], salt: str | None, old: int, new: int) -> None:
        for index, group in enumerate(groups):
            labels = (pair for shard in group.tree.labels for pair in shard.items())
            roots = [at for at, label in labels if type(label) is ReuseScope and label.salt == salt]
            if roots:
                cached = _on_device(group)
                own = cached[np.isin(_roots(group)[group.positions(cached)], roots)]
                self._blocks[index].many.owner[own] = new
                self.count(index, old, -len(own))
                self.count(index, new, len(own))


def _on_device(group: GroupModel) -> Ids:
    return group.places.many.position[: group.layout.num_blocks].nonzero()[0]


def _roots(group: GroupModel) -> Ids:
    """The root above each position."""
    parents = group.tree.many.parent[: group.tree.end]
    above = np.where(parents, parents, np.arange(len(parents)))
    while not np.array_equal(further := above[above], above):
        above = further
    return above
