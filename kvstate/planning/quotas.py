"""Whether a quota can be set, and whether a tenant's limit lets it hold more blocks.

A limit counts in each attention group the blocks that the tenant's sequences hold, and those that
its reservations have set aside and not yet taken.
"""

from collections.abc import Iterable

from kvstate.arguments import check_duration
from kvstate.errors import InvalidArgument, QuotaExceeded
from kvstate.model.quotas import Quota, room_for_floors
from kvstate.model.terms import ReuseScope, check_count, check_name
from kvstate.state import LiveState
from kvstate.state.tenants import NO_LIMIT, Tenant

MOST_TOKENS = 1 << 50


def checked_quota(
    salt: str | None, floor: int, limit: int | None, lapse_after: float | None, label: str | None
) -> Quota:
    return Quota(
        ReuseScope(salt=salt).salt,
        check_count("floor_tokens", floor, 0, MOST_TOKENS),
        None if limit is None else check_count("max_held_tokens", limit, 0, MOST_TOKENS),
        check_duration(lapse_after, "lapse_after"),
        None if label is None else check_name("label", label),
    )


def require_fit(state: LiveState, quota: Quota) -> None:
    """A floor may always fall, even if the arena has shrunk below the floors."""
    total, old = 0, None
    if (tenants := state.tenants) is not None:
        total, old = tenants.floor_tokens, tenants.by_salt.get(quota.salt)
        if quota.label is not None and tenants.labels.get(quota.label, old) is not old:
            raise InvalidArgument(f"another tenant has the label {quota.label!r}")
    before = old.quota.floor_tokens if old else 0
    room = room_for_floors(state.layout, state.arenas[0].num_chunks if state.arenas else 0)
    if quota.floor_tokens > max(before, left := room - total + before):
        raise InvalidArgument(
            f"a floor of {quota.floor_tokens:,} tokens does not fit: the device holds {room:,}, "
            f"and the other floors leave {max(0, left):,}; lower one of them"
        )


def check_limit(
    state: LiveState, tenant: Tenant, needed: Iterable[int], peak: int = 0
) -> QuotaExceeded | None:
    """Can it hold so many more blocks of each attention group?

    `peak` is what the request would need, now or later, if the tenant held nothing else.
    """
    if tenant.limit == NO_LIMIT:
        return None
    if peak > tenant.limit:
        return _refusal(state, tenant, peak, 0)
    for index, count in enumerate(needed):
        if count > 0 and (taken := _taken(state, tenant, index)) + count > tenant.limit:
            return _refusal(state, tenant, count, taken)
    return None


def _taken(state: LiveState, tenant: Tenant, group: int) -> int:
    count, ledger = tenant.held[group], state.ledger
    if ledger.reservations:
        for own in filter(None, set(map(ledger.reservation_of, tenant.sequences.values()))):
            count += max(0, own.terms.claims[group] - own.num_claimed_blocks_held(group))
    return count


def _refusal(state: LiveState, tenant: Tenant, needed: int, taken: int) -> QuotaExceeded:
    quota, size = tenant.quota, state.size
    refusal = QuotaExceeded(needed * size, taken * size, quota.max_held_tokens or 0, quota.label)
    refusal.salt = quota.salt
    return refusal
