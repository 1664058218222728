"""Whether a quota can be set, and whether a tenant's limit lets it hold more blocks.

A limit counts in each attention group the blocks that the tenant's sequences hold, and those that
its reservations have set aside and not yet taken.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from kvstate.arguments import check_duration
from kvstate.errors import InvalidArgument, QuotaExceeded
from kvstate.model.quotas import Quota, room_for_floors
from kvstate.model.terms import ReuseScope, check_count, check_name
from kvstate.state import LiveState
from kvstate.state.kinds import blocks_for
from kvstate.state.tenants import Tenant

MOST_TOKENS = 1 << 50


def checked_quota(
    salt: str | None, floor: int, limit: int | None, lapse_after: float | None, label: str | None
) -> Quota:
    try:
        salt = ReuseScope(salt=salt).salt
    except InvalidArgument:  # whose message would show it
        raise InvalidArgument(
            "a tenant is a salt, as in ReuseScope, or None for requests without one"
        ) from None
    return Quota(
        salt,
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


def limited(state: LiveState, salt: str | None) -> Tenant | None:
    """The tenant, if it has a limit."""
    tenant = state.tenants and state.tenants.by_salt.get(salt)
    return tenant if tenant and tenant.quota.max_held_tokens is not None else None


def is_well_within(state: LiveState, tenant: Tenant, num_tokens: int) -> bool:
    """Whether so many more tokens fit even if they share no block, as is usual."""
    return (max(tenant.held) + 1) * state.size + num_tokens <= (tenant.quota.max_held_tokens or 0)


def check_limit(
    state: LiveState, tenant: Tenant, needed: Iterable[int], peak: int = 0
) -> QuotaExceeded | None:
    """Can it hold so many more blocks of each attention group?

    `peak` is what the request would need, now or later, if the tenant held nothing else.
    """
    quota, size = tenant.quota, state.size
    assert quota.max_held_tokens is not None
    limit, refusal = blocks_for(quota.max_held_tokens, size), None
    if peak > limit:
        refusal = QuotaExceeded(peak * size, 0, quota.max_held_tokens, quota.label)
    for index, count in enumerate(() if refusal else needed):
        if (
            count > 0
            and (taken := tenant.held[index] + _unspent(state, quota, index)) + count > limit
        ):
            refusal = QuotaExceeded(count * size, taken * size, quota.max_held_tokens, quota.label)
            break
    if refusal is not None:
        refusal.salt = quota.salt
    return refusal


def check_limits(
    state: LiveState, wanted: Iterable[tuple[str | None, int, int]]
) -> QuotaExceeded | None:
    """As `check_limit`, for a batch's salts, groups and numbers of blocks."""
    needed: dict[Tenant, Counter[int]] = defaultdict(Counter)
    for salt, index, count in wanted:
        if tenant := limited(state, salt):
            needed[tenant][index] += count
    for tenant, counts in needed.items():
        if refusal := check_limit(state, tenant, [counts[g.index] for g in state.attention]):
            return refusal
    return None


def _unspent(state: LiveState, quota: Quota, group: int) -> int:
    return sum(
        max(0, reservation.terms.claims[group] - reservation.num_claimed_blocks_held(group))
        for reservation in state.ledger.reservations.values()
        if next(iter(reservation.members.values())).scope.salt == quota.salt
    )
