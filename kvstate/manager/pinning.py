"""Pins: holders that keep cached prefixes on the device, within a budget."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from kvstate.errors import InvalidArgument, OutOfBlocks, PinBudgetExceeded
from kvstate.manager.admission import hold_share, onboard
from kvstate.manager.capacity import blocks_for
from kvstate.manager.core import Core
from kvstate.manager.hits import Hit, find_hit, share_of
from kvstate.manager.reservations import check_room, refuse
from kvstate.manager.sequence import Pin, running_of
from kvstate.model import Media, ReuseScope
from kvstate.model.terms import TOKEN_BYTES, Blocks, check_name
from kvstate.state.group import Group
from kvstate.state.search import common_tokens

Prefix: TypeAlias = tuple[ReuseScope, tuple[Media, ...], bytes]


def check_names(core: Core, names: Iterable[str]) -> list[str]:
    plain = [check_name("a pin's name", name) for name in names]
    for name, count in Counter(plain).items():
        if count > 1 or name in core.pins:
            raise InvalidArgument(f"there is a pin named {name!r} already; unpin it first")
    return plain


def check_budget(core: Core, hit: Hit | None = None) -> None:
    """Refuse unless the blocks that pins hold, with those of the hit, are within the budget."""
    for group in core.groups:
        share = [] if hit is None else share_of(group, hit, core.block_size).stretches
        _require_budget(core, group, _num_pinned(core, group, [blocks for _, blocks, _ in share]))


def check_estimate(core: Core, added: list[Prefix]) -> None:
    """Refuse prefixes that are not computed yet, if their tokens show that they cannot fit."""
    present = [(p.scope, p.media, running_of(p).head) for p in core.pins.values()]
    for group in core.groups:
        more = _num_spanned(core, group, present + added) - _num_spanned(core, group, present)
        _require_budget(core, group, _num_pinned(core, group, []) + more)


def _num_pinned(core: Core, group: Group, added: list[Blocks]) -> int:
    tables = [running_of(pin).holder.tables[group.index] for pin in core.pins.values()]
    held = [table.blocks[table.first :] for table in tables]
    return len(np.unique(np.frombuffer(b"".join(held + added), np.int32)))


def _num_spanned(core: Core, group: Group, prefixes: list[Prefix]) -> int:
    """How many blocks these prefixes take if they share all the whole ones that they can."""
    size, count = core.block_size, 0
    kin: dict[tuple[ReuseScope, tuple[Media, ...]], set[bytes]] = defaultdict(set)
    for scope, media, tokens in prefixes:
        whole = len(tokens) - len(tokens) % core.block_bytes
        kin[scope, media].add(tokens if core.config.partial_reuse else tokens[:whole])
    for members in kin.values():
        for before, tokens in pairwise([b"", *sorted(members)]):  # neighbours share the most
            length = len(tokens) // TOKEN_BYTES
            count += blocks_for(length, size) - group.layout.first_needed_block(length, size)
            if not group.tree.windowed:
                count -= common_tokens(before, tokens) // size
    return count


def _require_budget(core: Core, group: Group, needed: int) -> None:
    budget = int(group.layout.num_blocks * core.config.pin_budget)
    if needed > budget:
        names = ", ".join(map(repr, list(core.pins)[:10])) or "none"
        raise PinBudgetExceeded(
            f"pins would hold {needed} blocks of group {group.index}, and the budget is "
            f"{budget} ({len(core.pins)} pinned now: {names}); "
            "unpin something or raise CacheConfig.pin_budget"
        )


def place(core: Core, prefix: Prefix, name: str | None, duration: float | None) -> Pin:
    """Pin what is cached of the prefix, bringing it back from the host if need be."""
    scope, media, tokens = prefix
    hit = find_hit(core, scope, tokens, media, len(tokens) // TOKEN_BYTES)
    shares = [share_of(group, hit, core.block_size) for group in core.groups]
    end = blocks_for(hit.num_tokens, core.block_size)
    for group, share, path in zip(core.groups, shares, hit.paths, strict=True):
        needed = share.num_idle + share.num_on_host
        if hit.num_tokens % core.block_size:
            needed += not path[-1].holders
        if needed > group.num_available:
            raise refuse(core, OutOfBlocks(needed, group.num_available, group.index))
        cached = [blocks for _, blocks, _ in share.stretches]
        if core.reservations and (refusal := check_room(core, group, 0, cached)):
            raise refuse(core, refusal)
    name = name or _free_name(core)
    running = core.begin("pin", name, scope, tokens, media, hit.num_tokens, False)
    running.cut_to(hit.num_tokens)
    for group, share in zip(core.groups, shares, strict=True):
        hold_share(core, group, share, running, "pin")
        onboard(core, group, share, running, end, "pin")
    pin = core.pins[name] = Pin(running, None if duration is None else core.journal.now + duration)
    if pin.expires_at is not None:
        core.has_deadlines = True
        core.next_pin_deadline = min(core.next_pin_deadline, pin.expires_at)
    core.next_slots.look_again_at_all()  # it may now share the last block of any
    return pin


def _free_name(core: Core) -> str:
    while (name := f"pin-{core.new_sequence_id()}") in core.pins:
        pass
    return name
