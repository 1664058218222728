"""Quotas, and what they ask of the events that take blocks off the device."""

from collections.abc import Callable
from typing import Any, TypeAlias

from .. import events as ev
from ..columns import ids_of
from ..quotas import Quota, room_for_floors
from ..rules import Rule
from ..state import ModelState
from ..tenants import Tenancy
from .common import DEVICE, HOST, need

Effect: TypeAlias = Callable[[ModelState, Any], None]
_REMOVALS = frozenset({ev.Evicted, ev.SubtreeReleased, ev.LeafFreed, ev.Moved})


def quota_set(state: ModelState, event: ev.QuotaSet) -> None:
    """Requires: a floor that does not rise, or fits the device beside all the others.

    Effect: it is the tenant's quota. One without a floor, a limit or a label is none.
    """
    quota, tenancy = event.quota, state.tenancy or Tenancy(state.layout, state.groups)
    numbers = quota.floor_tokens, quota.max_held_tokens or 0, quota.lapse_after or 0
    need(all(number >= 0 for number in numbers), Rule.WELL_FORMED, "a quota cannot be negative")
    rise = quota.floor_tokens - tenancy.quotas.get(quota.salt, Quota(None)).floor_tokens
    room = room_for_floors(state.layout, state.num_chunks) - tenancy.floor_tokens
    need(rise <= max(0, room), Rule.FLOORS_HOLD, "the floors do not fit the device")
    tenancy.set(state.groups, quota)
    state.tenancy = tenancy


def fold_with_tenants(state: ModelState, tenancy: Tenancy, event: Any, effect: Effect) -> None:
    """The event's effect, within the floors, and with each tenant's blocks counted."""
    kind, index = type(event), event.group
    if kind in _REMOVALS and event.tier == (HOST if kind is ev.Moved else DEVICE):
        asker = state.sequences.get(event.sequence)
        losses = tenancy.leave(state.groups, event, asker and asker.scope)
        effect(state, event)
        for number, count in losses:
            tenancy.count(index, number, -count)
        return
    effect(state, event)
    if kind is ev.Stored:
        tenancy.enter(index, state.groups[index].select(event.blocks, DEVICE)[1], event.scope)
    elif kind is ev.Released:
        tenancy.release(index, state.groups[index].select(event.blocks, DEVICE)[1], event.time)
    elif kind is ev.Copied:
        tenancy.release(index, event.source, event.time)
    elif kind is ev.Checkpointed:
        tenancy.enter(index, event.target, event.scope)
        tenancy.release(index, event.target, event.time)
    elif kind is ev.Moved:
        tenancy.enter(index, ids_of(event.targets), event.scope)
    elif kind is ev.Promoted:
        tenancy.inherit(index, event.cached, event.blocks)
    elif kind is ev.Relocated:
        tenancy.inherit(index, event.blocks, event.targets)
