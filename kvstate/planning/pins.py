"""Whether pins fit: their names, their budget and the room that they take."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from kvstate.errors import InvalidArgument, InvalidTokens, OutOfBlocks, PinBudgetExceeded, Refusal
from kvstate.model.terms import TOKEN_BYTES, Blocks, Media, ReuseScope, check_name
from kvstate.planning.hits import GroupHit, Hit, group_hit
from kvstate.planning.prompt import Prompt
from kvstate.planning.quotas import check_limit
from kvstate.planning.room import check_available, check_room, num_not_firm, tighter
from kvstate.state import LiveState
from kvstate.state.group import Group
from kvstate.state.kinds import blocks_for
from kvstate.state.search import common_tokens, media_starts, walk
from kvstate.state.space import BlockSpace
from kvstate.state.tree import DEVICE

Prefix = tuple[Prompt, int]  # with how many of its tokens are pinned


def check_names(state: LiveState, names: Iterable[str], yielding: set[str]) -> list[str]:
    plain = [check_name("a pin's name", name) for name in names]
    for name, count in Counter(plain).items():
        if count > 1 or (name in state.ledger.pins and name not in yielding):
            raise InvalidArgument(f"there is a pin named {name!r} already; unpin it first")
    return plain


def is_same(one: Prompt, other: Prompt) -> bool:
    return (one.scope, one.tokens, one.media) == (other.scope, other.tokens, other.media)


def check_budget(state: LiveState, share: float, hit: Hit | None = None) -> None:
    """Refuse unless the blocks that pins hold, with those of the hit, are within their share."""
    added = [[] if hit is None else _blocks_of(groups, hit) for groups in state.spaces.values()]
    _require_budget(state, share, [_num_pinned(state, *each) for each in zip(state.spaces, added)])


def check_estimate(
    state: LiveState, share: float, present: list[Prefix], prompts: list[Prompt]
) -> None:
    """Refuse prefixes that are not computed yet, if their tokens show that they cannot fit."""
    unit = 1 if state.layout.partial_reuse else state.size
    added = [(prompt, prompt.num_keys - prompt.num_keys % unit) for prompt in prompts]
    if not all(prompt.tokens for prompt in prompts):
        raise InvalidTokens("a prompt needs at least one token")
    least = state.size if state.layout.kv_lookahead else unit
    if any(length < least for _, length in added):
        raise InvalidArgument(
            "without partial reuse, or with kv_lookahead, a prompt must fill a block to be pinned"
        )
    if any(_meets_unwritten(group, prompt) for group in state.groups for prompt in prompts):
        raise InvalidArgument(
            "a prompt begins with blocks that are only scheduled; commit their step first"
        )
    needed = []
    for space, groups in state.spaces.items():
        more = sum(_num_spanned(g, present + added) - _num_spanned(g, present) for g in groups)
        needed.append(_num_pinned(state, space, []) + more)
    _require_budget(state, share, needed)


def check_hold(
    state: LiveState, hit: Hit, first: int = 0, *, reserved: bool = False
) -> OutOfBlocks | None:
    """Is there room on the device to hold the hit, from index `first` on?"""
    taken, not_firm = [], []
    must_fit = state.ledger.reservations and not reserved
    for space, groups in state.spaces.items():
        needed, held = 0, []
        for group in groups:
            needed += _num_unheld(own := _part(group, hit, first))
            held += [blocks for _, blocks, _ in own.stretches]
        taken.append(needed)
        not_firm.append(num_not_firm(state, space, held) if must_fit else 0)
    return tighter(check_available(state, taken), check_room(state, not_firm) if must_fit else None)


def check_holder(
    state: LiveState, scope: ReuseScope, hit: Hit, first: int = 0, *, reserved: bool = False
) -> Refusal | None:
    """As `check_hold`, and within the tenant's limit."""
    refusal = None
    if not reserved and state.tenants and (tenant := state.tenants.by_salt.get(scope.salt)):
        needed = [_num_unheld(_part(group, hit, first)) for group in state.attention]
        refusal = check_limit(state, tenant, needed)
    return refusal or check_hold(state, hit, first, reserved=reserved)


def _part(group: Group, hit: Hit, first: int) -> GroupHit:
    return group_hit(group, hit, max(first, group.kind.first_needed(hit.num_tokens)))


def _num_unheld(own: GroupHit) -> int:
    return own.num_idle + own.num_on_host + bool(own.partial and not own.partial.holders)


def _meets_unwritten(group: Group, prompt: Prompt) -> bool:
    """Then a prefill outside their step would read them, and its commit would vouch for them."""
    root, size = group.tree.roots.get(prompt.scope), group.size
    if root is None:
        return False
    starts = media_starts(prompt.key_media, size)
    path, _ = walk(root, prompt.keys, prompt.num_keys // size, starts, group.tree.block_bytes)
    return not all(run.written for run in path)


def _blocks_of(groups: list[Group], hit: Hit) -> list[Blocks]:
    return [blocks for group in groups for _, blocks, _ in group_hit(group, hit).stretches]


def _num_pinned(state: LiveState, space: BlockSpace, added: list[Blocks]) -> int:
    tables = [pin.tables[index] for pin in state.ledger.pins.values() for index in space.groups]
    held = [table.blocks[table.first :] for table in tables]
    return len(np.unique(np.frombuffer(b"".join(held + added), np.int32)))


def _num_spanned(group: Group, prefixes: list[Prefix]) -> int:
    """How many blocks these prefixes take if they share all the whole ones that they can."""
    size, count = group.size, 0
    kin: dict[tuple[ReuseScope, tuple[Media, ...]], set[bytes]] = defaultdict(set)
    for prompt, length in prefixes:
        kin[prompt.scope, prompt.key_media].add(prompt.keys[: length * TOKEN_BYTES])
    for members in kin.values():
        counted = 0  # a bit for each block on the present path
        for before, keys in pairwise([b"", *sorted(members)]):  # neighbours share the most
            length = len(keys) // TOKEN_BYTES
            counted &= (1 << common_tokens(before, keys) // size) - 1
            needed = (1 << blocks_for(length, size)) - (1 << group.kind.first_needed(length))
            count += (needed & ~counted).bit_count()
            counted |= needed
    return count


def _require_budget(state: LiveState, share: float, needed: list[int]) -> None:
    if state.arenas:
        arena = state.arenas[DEVICE]
        size = sum(
            count * arena.chunk_bytes // each for count, each in zip(needed, arena.per_chunk)
        )
        limits = [(size, "bytes", arena.num_chunks * arena.chunk_bytes)]
    else:
        pairs = zip(needed, state.spaces)
        limits = [(count, f"blocks of group {s.groups[0]}", s.capacity) for count, s in pairs]
    for count, unit, capacity in limits:
        if count > (budget := int(capacity * share)):
            pins = state.ledger.pins
            names = ", ".join(map(repr, list(pins)[:10])) or "none"
            raise PinBudgetExceeded(
                f"pins would hold {count} {unit}, and the budget is "
                f"{budget} ({len(pins)} pinned now: {names}); "
                "unpin something or raise CacheConfig.pin_budget"
            )
