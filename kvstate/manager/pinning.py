"""Pins: holders that keep cached prefixes on the device, within a budget."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

from kvstate.errors import InvalidArgument, OutOfBlocks, PinBudgetExceeded
from kvstate.manager.admission import hold_share, onboard
from kvstate.manager.capacity import blocks_for
from kvstate.manager.core import Core
from kvstate.manager.hits import find_hit, share_of
from kvstate.manager.reservations import check_room, refuse
from kvstate.manager.sequence import Pin, running_of
from kvstate.model import Media, ReuseScope
from kvstate.model.terms import TOKEN_BYTES, check_name
from kvstate.state.search import common_tokens

Prefix: TypeAlias = tuple[ReuseScope, tuple[Media, ...], bytes]


def check_names(core: Core, names: Iterable[str]) -> None:
    taken = set(core.pins)
    for name in names:
        check_name("a pin's name", name)
        if name in taken:
            raise InvalidArgument(f"there is a pin named {name!r} already; unpin it first")
        taken.add(name)


def check_budget(core: Core, added: list[Prefix]) -> None:
    """Refuse unless these prefixes fit the budget beside the present pins."""
    size = core.block_size
    kin: dict[tuple[ReuseScope, tuple[Media, ...]], set[bytes]] = defaultdict(set)
    present = [(p.scope, p.media, running_of(p).head) for p in core.pins.values()]
    for scope, media, tokens in present + added:
        whole = len(tokens) - len(tokens) % core.block_bytes
        kin[scope, media].add(tokens if core.config.partial_reuse else tokens[:whole])
    lengths, num_shared = [], 0
    for prefixes in kin.values():
        before = b""
        for tokens in sorted(prefixes):  # each shares the most with its neighbour
            lengths.append(len(tokens) // TOKEN_BYTES)
            num_shared += common_tokens(before, tokens) // size
            before = tokens
    for group in core.groups:
        layout = group.layout
        needed = sum(blocks_for(n, size) - layout.first_needed_block(n, size) for n in lengths)
        needed -= num_shared if layout.window is None else 0
        budget = int(layout.num_blocks * core.config.pin_budget)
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
