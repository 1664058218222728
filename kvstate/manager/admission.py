"""Admitting a request: one plan answers both "will it fit?" and "take the blocks"."""

from msgspec import Struct

from kvstate.errors import OutOfBlocks, RequestTooLarge
from kvstate.manager import capacity
from kvstate.manager.capacity import Budget, blocks_for
from kvstate.manager.core import Core
from kvstate.manager.eviction import allocate, make_room, move, release_subtrees, set_aside
from kvstate.manager.growth import copy_last_block
from kvstate.manager.hits import Hit, Share, find_hit, share_of
from kvstate.manager.reservations import Reservation, check_room
from kvstate.manager.retention import NO_STEPS, Retention, steps_of
from kvstate.manager.sequence import Running
from kvstate.manager.storing import renew_retention
from kvstate.model import LeafFreed, Media, Reused, ReuseScope
from kvstate.model.events import Reason
from kvstate.model.terms import TOKEN_BYTES, Blocks
from kvstate.state.group import Group
from kvstate.state.tree import DEVICE, HOST


class Plan(Struct):
    scope: ReuseScope
    prompt: bytes
    media: tuple[Media, ...]
    hit: Hit
    length: int  # the tokens that get blocks now
    shares: list[Share]
    reservation: Reservation | None
    refusal: OutOfBlocks | None


def plan_admission(
    core: Core,
    scope: ReuseScope,
    prompt: bytes,
    media: tuple[Media, ...],
    chunk: int | None,
    budget: Budget | None,
) -> Plan:
    """Reads only. With a `budget`, the plan reserves blocks to completion."""
    size, prompt_length = core.block_size, len(prompt) // TOKEN_BYTES
    hit = find_hit(core, scope, prompt, media, prompt_length - 1)
    length = prompt_length
    if chunk is not None:
        length = min(length, _end_of_first_chunk(core, hit.num_tokens, length, chunk))
    shares = []
    for group in core.groups:  # on every request's path, where a comprehension or zip shows
        shares.append(share_of(group, hit, size))
    reservation = None
    if budget is not None:
        reservation = _reservation(core, shares, prompt_length, length, chunk, budget)
    refusal = None
    for group in core.groups:
        share = shares[group.index]
        problem = _check_group(core, group, share, hit, length, prompt_length, reservation)
        if refusal is None or isinstance(problem, RequestTooLarge):
            refusal = problem
    return Plan(scope, prompt, media, hit, length, shares, reservation, refusal)


def _end_of_first_chunk(core: Core, start: int, end: int, chunk: int) -> int:
    """A hit shifts the chunks. Where a window has no room for that, they stay as with no hit."""
    for group in core.windowed:
        if (
            capacity.chunked_peak(group.layout, start, end, chunk, core.block_size)
            > group.layout.num_blocks
        ):
            return start + chunk - start % chunk
    return start + chunk


def admit(
    core: Core, plan: Plan, name: str | None, storing: bool, retention: Retention | None
) -> Running:
    hit, size = plan.hit, core.block_size
    running = core.begin(
        "request", name, plan.scope, plan.prompt, plan.media, hit.num_tokens, storing
    )
    for _, policy in core.learners:
        policy.admitted(plan.scope, plan.prompt, plan.media, hit.num_tokens)
    if plan.length < running.prompt_length:
        running.cut_to(plan.length)
    if retention is not None:
        running.retention = steps_of(retention, running.prompt_length, size)
        core.has_deadlines |= any(duration is not None for _, _, duration in running.retention)
    if plan.reservation is not None:
        plan.reservation.join(running)
        core.reservations[plan.reservation] = None
    for group in core.groups:
        _take_blocks(core, group, plan.shares[group.index], running, plan)
    return running


def hold_share(core: Core, group: Group, share: Share, running: Running, reason: Reason) -> None:
    """Hold the hit's blocks where they are, before anything is evicted."""
    journal = core.journal
    for start, blocks, tier in share.stretches:
        journal.emit(Reused(*journal.stamp(running, reason, group.index, tier), start, blocks))


def onboard(
    core: Core, group: Group, share: Share, running: Running, end: int, reason: Reason
) -> None:
    """Bring the held host blocks below index `end` to the device."""
    on_host = [
        (start, blocks[: end - start])
        for start, blocks, tier in share.stretches
        if tier is HOST and start < end
    ]
    total = sum(len(blocks) for _, blocks in on_host)
    make_room(core, group, total, running)
    core.counters.onboarded_blocks += total
    for start, blocks in on_host:
        depth = start
        while depth < start + len(blocks):
            run = group.tree.run_of(blocks[depth - start])
            part = blocks[depth - start : run.end - start]
            move(core, group, run, depth, part, running, reason)
            depth += len(part)


def _take_blocks(core: Core, group: Group, share: Share, running: Running, plan: Plan) -> None:
    size = core.block_size
    whole, extra = plan.hit.num_tokens // size, plan.hit.num_tokens % size
    num_new = blocks_for(plan.length, size) - whole
    take_over = False
    if extra and _is_in_the_way(group, share, plan.hit, num_new):
        take_over = not _hold_by_way_of_host(core, group, share, running)
    else:
        hold_share(core, group, share, running, "request")
    if take_over:
        _take_over(core, group, running)
    if share.num_on_host:
        onboard(core, group, share, running, whole, "request")
    make_room(core, group, num_new - 1 if take_over else num_new, running)
    if extra and not take_over:
        copy_last_block(core, group, running, extra, "partial")
    allocate(core, group, [(running, num_new - 1 if extra else num_new)], "request")
    if core.has_deadlines or running.retention is not NO_STEPS:
        reused = running.holder.tables[group.index].blocks[share.first : whole]
        renew_retention(core, group, running, share.first, reused)


def _is_in_the_way(group: Group, share: Share, hit: Hit, num_new: int) -> bool:
    """Whether the device has no room for both the partly matching block and a copy of it."""
    run = hit.paths[group.index][-1]
    is_idle = not run.holders and run.tier is DEVICE
    return is_idle and num_new + share.num_idle + share.num_on_host == group.num_available


def _hold_by_way_of_host(core: Core, group: Group, share: Share, running: Running) -> bool:
    """Hold the hit, with its last block moved to the host if it can go. Returns whether it did."""
    *stretches, (start, blocks, tier) = share.stretches
    depth = start + len(blocks) - 1
    if depth > start:
        stretches.append((start, blocks[:-1], tier))
    hold_share(core, group, Share(share.first, stretches, 0, 0), running, "request")
    last = set_aside(core, group, blocks[-1], depth, running)
    tier = group.layout.tier_of(last[0])
    hold_share(core, group, Share(share.first, [(depth, last, tier)], 0, 0), running, "request")
    return tier is HOST


def _take_over(core: Core, group: Group, running: Running) -> None:
    leaf = running.holder.tables[group.index].blocks[-1:]
    run = group.tree.run_of(leaf[0])
    if run.children and not group.tree.windowed:
        release_subtrees(core, group, run.children.values(), run.end, running, "partial")
    core.journal.emit(LeafFreed(*core.journal.stamp(running, "partial", group.index), leaf))


def _check_group(
    core: Core,
    group: Group,
    share: Share,
    hit: Hit,
    length: int,
    prompt_length: int,
    reservation: Reservation | None,
) -> OutOfBlocks | None:
    size, index, pool_size = core.block_size, group.index, group.layout.num_blocks
    whole, total = hit.num_tokens // size, blocks_for(length, size)
    if reservation is not None:
        peak = reservation.num_firm[index] + reservation.claims[index]
    elif group.tree.windowed:
        peak = total - share.first
    else:
        peak = total if length == prompt_length else blocks_for(prompt_length, size)
    if peak > pool_size:
        return RequestTooLarge(peak, pool_size, index)
    # Matched idle blocks are about to be held, so they are not available as well.
    needed, available = total - whole + share.num_on_host, group.num_available - share.num_idle
    if needed > available:
        return OutOfBlocks(needed, available, index)
    if reservation is not None and group.tree.windowed:
        return check_room(core, group, peak)
    if reservation is not None or core.reservations:
        num_new = (total if reservation is None else peak) - whole
        return check_room(core, group, num_new, _whole_blocks(share, whole))
    return None


def _whole_blocks(share: Share, whole: int) -> list[Blocks]:
    return [blocks[: whole - start] for start, blocks, _ in share.stretches]


def _reservation(
    core: Core, shares: list[Share], prompt: int, length: int, chunk: int | None, budget: Budget
) -> Reservation:
    size = core.block_size
    reservation = Reservation([], [], decode_claims := [])
    for group, share in zip(core.groups, shares):
        window = group.layout.window
        prefill = capacity.prefill_blocks(prompt, budget, size) - share.first
        if window is not None and chunk is not None:
            bound = capacity.chunked_prefill_bound(window, prompt, chunk, budget, size)
            prefill = min(prefill, bound)
        decode = capacity.decode_blocks(group.layout, prompt, budget, size)
        num_firm = length // size if window is None else 0
        reservation.num_firm.append(num_firm)
        reservation.claims.append(max(prefill, decode) - num_firm)
        decode_claims.append(decode - num_firm)
    return reservation
