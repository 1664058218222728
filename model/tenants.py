"""The model's account of tenants: whose each cached block is, and since when it has been idle.

It exists from the first quota on. Tenants without a quota count as one, whose floor is nothing.
"""

from math import inf
from typing import Final

import numpy as np

from . import events as ev
from .blocks import IDLE, GroupModel
from .columns import Ids, Table
from .quotas import Quota, competitors, floor_blocks
from .rules import InvariantViolation, Rule
from .terms import Layout, ReuseScope

_OTHERS: Final = 0


class Account:
    """One group's device blocks by tenant. A tenant is known by a number."""

    def __init__(self, group: GroupModel) -> None:
        self.blocks = Table({"owner": "i", "released": "d"}, group.layout.num_ids)
        self.blocks.many.released.fill(-inf)  # a release that it did not see may be any time ago
        self.cached, self.floors = [len(_on_device(group))], [0]  # by tenant
        # Whether a search found no idle block above a floor, and none can have appeared since.
        self.is_bare = False

    def release(self, ids: Ids, time: float) -> None:
        self.blocks.face[type(ids)].released[ids] = time
        self.is_bare = False

    def inherit(self, old: Ids, new: Ids) -> None:
        at = self.blocks.many
        at.owner[new], at.released[new] = at.owner[old], at.released[old]

    def spare_block(self, group: GroupModel) -> int | None:
        """An idle block whose tenant is above its floor. This takes a pass over the pool."""
        if not self.is_bare and (above := np.greater(self.cached, self.floors)).any():
            cached = _on_device(group)
            idle = cached[group.space.many.phase[cached] == IDLE]
            for block in idle[above[self.blocks.many.owner[idle]]][:1]:
                return int(block)
        self.is_bare = True
        return None


class Tenancy:
    def __init__(self, layout: Layout, groups: list[GroupModel]) -> None:
        self.quotas: dict[str | None, Quota] = {}
        self.floor_tokens = 0  # of all together
        self.accounts = list(map(Account, groups))
        self._layout = layout
        self._numbers: dict[str | None, int] = {}
        self._by_number = [Quota(None)]
        self._unused: list[int] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tenancy) and self._facts() == other._facts()

    def _facts(self) -> tuple[object, ...]:
        return self.quotas, [(a.cached, a.blocks.rows(a.blocks.size)) for a in self.accounts]

    def set(self, groups: list[GroupModel], quota: Quota) -> None:
        old = self.quotas.pop(quota.salt, Quota(None))
        self.floor_tokens += quota.floor_tokens - old.floor_tokens
        if (number := self._numbers.get(quota.salt)) is None:
            number = self._numbers[quota.salt] = self._free_number()
            self._hand_over(groups, quota.salt, _OTHERS, number)
        self._by_number[number] = quota
        for account, floor in zip(self.accounts, floor_blocks(self._layout, quota.floor_tokens)):
            account.floors[number], account.is_bare = floor, False
        if quota.is_void:
            self._hand_over(groups, quota.salt, number, _OTHERS)
            self._unused.append(self._numbers.pop(quota.salt))
        else:
            self.quotas[quota.salt] = quota

    def enter(self, index: int, ids: Ids, scope: ReuseScope) -> None:
        """The blocks are now cached on the device."""
        account, number = self.accounts[index], self._numbers.get(scope.salt, _OTHERS)
        if account.is_bare and account.cached[number] <= account.floors[number]:
            account.is_bare = False
        if type(ids) is int:
            account.blocks.one.owner[ids] = number
            account.cached[number] += 1
        else:
            account.blocks.many.owner[ids] = number
            account.cached[number] += len(ids)

    def leave(
        self,
        groups: list[GroupModel],
        event: ev.Event,
        ids: Ids,
        asker: ReuseScope | None,
        is_chain: bool,
    ) -> None:
        """The blocks leave the device, if the floors let them. It is an event's last check."""
        account = self.accounts[event.group]
        if is_chain:  # and so within one scope
            block, count = (ids, 1) if type(ids) is int else (ids.item(0), len(ids))
            number = account.blocks.one.owner[block]
            if account.cached[number] - count < account.floors[number]:
                self._require_unprotected(groups, event, ids, asker, self._by_number[number])
            account.cached[number] -= count
            return
        owners = account.blocks.many.owner[ids]
        shares = {number: ids[owners == number] for number in np.unique(owners).tolist()}
        for number, own in shares.items():
            if account.cached[number] - len(own) < account.floors[number]:
                self._require_unprotected(groups, event, own, asker, self._by_number[number])
        for number, own in shares.items():
            account.cached[number] -= len(own)

    def _require_unprotected(
        self,
        groups: list[GroupModel],
        event: ev.Event,
        ids: Ids,
        asker: ReuseScope | None,
        quota: Quota,
    ) -> None:
        """They go for no other tenant's need, or have all lapsed, or nothing else can go."""
        if event.reason != "pressure" or (asker is not None and asker.salt == quota.salt):
            return
        blocks, after = self.accounts[event.group].blocks, quota.lapse_after
        latest = ids if type(ids) is int else ids.item(blocks.many.released[ids].argmax())
        if after is not None and blocks.one.released[latest] + after <= event.time:
            return
        for index in next(pool for pool in competitors(self._layout) if event.group in pool):
            if (block := self.accounts[index].spare_block(groups[index])) is not None:
                detail = f"a floor covers it, and block {block} of group {index} could go"
                raise InvariantViolation(Rule.FLOORS_HOLD, detail, latest)

    def _free_number(self) -> int:
        if self._unused:
            return self._unused.pop()
        self._by_number.append(Quota(None))
        for account in self.accounts:
            account.cached.append(0)
            account.floors.append(0)
        return len(self._by_number) - 1

    def _hand_over(self, groups: list[GroupModel], salt: str | None, old: int, new: int) -> None:
        for group, account in zip(groups, self.accounts):
            labels = (pair for shard in group.tree.labels for pair in shard.items())
            roots = [at for at, label in labels if type(label) is ReuseScope and label.salt == salt]
            if roots:
                cached = _on_device(group)
                own = cached[np.isin(_roots(group)[group.positions(cached)], roots)]
                account.blocks.many.owner[own] = new
                account.cached[old] -= len(own)
                account.cached[new] += len(own)


def _on_device(group: GroupModel) -> Ids:
    return group.places.many.position[: group.layout.num_blocks].nonzero()[0]


def _roots(group: GroupModel) -> Ids:
    """The root above each position."""
    parents = group.tree.many.parent[: group.tree.end]
    above = np.where(parents, parents, np.arange(len(parents)))
    while not np.array_equal(further := above[above], above):
        above = further
    return above
