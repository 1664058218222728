"""The event that sets a tenant's quota."""

from .. import events as ev
from ..quotas import Quota, room_for_floors
from ..rules import Rule
from ..state import ModelState
from ..tenants import Tenancy
from .common import need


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
