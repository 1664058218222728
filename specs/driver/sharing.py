"""The calls and checks of a cache that has tenants and a queue."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from kvstate import (
    InvalidArgument,
    KVCacheManager,
    Media,
    OutOfBlocks,
    QuotaExceeded,
    ReuseScope,
    Snapshot,
)
from kvstate.model import NO_BLOCK, Admitted, Phase, Tier
from specs.driver import blocks
from specs.driver.failures import Check, require
from specs.driver.rig import Rig
from specs.driver.shadow import Prompt
from specs.driver.wanted import Waiter

T = TypeVar("T")


class OverLimit(OutOfBlocks):
    """Stands in for `QuotaExceeded`, which must be as needed as any other refusal."""


def within_limits(rig: Rig, call: Callable[[], T]) -> T:
    try:
        return call()
    except QuotaExceeded as refusal:
        is_limited = refusal.salt in rig.limits
        require(is_limited, Check.LIMIT_HOLDS, "a tenant without a limit met {!r}", refusal)
        rig.judged_by_limit = [refusal.salt]
        raise OverLimit(refusal.needed, 0) from refusal


def set_quota(
    rig: Rig,
    salt: str | None,
    floor: int = 0,
    limit: int | None = None,
    lapse_after: float | None = None,
) -> None:
    """The floors fit for certain if a prompt as long as all of them together does."""
    empty, floors = KVCacheManager(rig.config), rig.floors | {salt: floor}
    if rig.cache.memory_bytes:
        empty.resize(rig.cache.memory_bytes)
    try:
        rig.cache.set_quota(salt, floor, limit, lapse_after)
    except InvalidArgument as error:
        is_needed = sum(floors.values()) > empty.available_tokens()
        require(is_needed and floor > rig.floors.get(salt, 0), Check.REFUSAL_IS_NEEDED, "{}", error)
        rig.refused = True
        return
    rig.floors = floors
    rig.limits.pop(salt, None)
    if limit is not None:
        rig.limits[salt] = -(-limit // rig.layout.tokens_per_block)


def expect(
    rig: Rig,
    tokens: Sequence[int],
    scope: ReuseScope = ReuseScope(),  # noqa: B008
    media: tuple[Media, ...] = (),
    rank: int = 0,
) -> None:
    answers = partial(_answers, rig, (tuple(tokens), scope, media))
    before = answers()
    handle = rig.cache.expect(tokens, scope, media=media, rank=rank)
    rig.waiting.append(Waiter((tuple(tokens), scope, media), rank, handle))
    require(answers() == before, Check.HINTS_HOLD_NOTHING, "the answers were {}", before)


def cancel(rig: Rig, index: int) -> None:
    rig.waiting.pop(index).handle.cancel()


def admitted(rig: Rig, prompt: Prompt, event: Admitted) -> None:
    """The soonest request that announced this prompt no longer waits."""
    rank = None
    if equal := [waiter for waiter in rig.waiting if waiter.prompt == prompt]:
        rig.waiting.remove(soonest := min(equal, key=lambda waiter: waiter.rank))
        rank = soonest.rank
    told = None if event.expected_after is None else event.rank
    require(told == rank, Check.HINTS_HOLD_NOTHING, "it waited with rank {}, not {}", rank, told)


def check_sharing(rig: Rig, snapshot: Snapshot) -> None:
    stats, size = rig.cache.stats(), rig.layout.tokens_per_block
    is_exact = all(waiter.handle.is_waiting for waiter in rig.waiting)
    is_exact &= stats.waiting_requests == len(rig.waiting)
    require(is_exact, Check.HINTS_HOLD_NOTHING, "{} requests wait", stats.waiting_requests)
    for group, position in rig.spared:
        block = rig.model.groups[group].block_at.get(position)
        is_left = block is not None and block in blocks.ids(rig.layout, group)
        is_left = is_left and blocks.phase(rig.model, group, block or 0) is Phase.IDLE
        is_copy = any(event.reason == "partial" for event in rig.events)  # its source makes way
        detail = "a wanted block went before block {} of group {}"
        require(is_copy or not is_left, Check.WANTED_GOES_LAST, detail, block, group)
    before, rig.held_by_salt = rig.held_by_salt, {}
    for salt in rig.floors:
        own = rig.sequences_of(salt)
        held = [len({b for s in own for b in s.tables[g]} - {NO_BLOCK}) for g in rig.attention]
        runs = [r for r in snapshot.runs if r.scope.salt == salt and r.tier is Tier.DEVICE]
        cached = max(sum(len(r.blocks) for r in runs if r.group == g) for g in rig.attention)
        if (told := stats.tenants.get(salt)) is not None:
            same = (told.cached_tokens, told.held_tokens) == (cached * size, max(held) * size)
            require(same, Check.BLOCKS_ADD_UP, "{}, and the model has {}", told, (cached, held))
        rig.held_by_salt[salt] = held
        if salt in rig.limits and not any(s.reservation for s in own):
            for now, then in zip(held, before.get(salt, held)):
                detail = "a tenant holds {} blocks, and may hold {}"
                limit = rig.limits[salt]
                require(now <= max(then, limit), Check.LIMIT_HOLDS, detail, now, limit)


def _answers(rig: Rig, prompt: Prompt) -> tuple[object, ...]:
    cache, (tokens, scope, media) = rig.cache, prompt
    return cache.available_tokens(), cache.can_admit(tokens, scope, media=media), cache.pins
