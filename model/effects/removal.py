"""Events by which blocks leave the tree or their tier."""

from typing import Any

import numpy as np

from .. import events as ev
from ..columns import Ids, listed, pick
from ..rules import Rule
from ..state import ModelState, held_ids
from ..terms import ReuseScope
from ..tree import NOWHERE
from .common import (
    DEVICE,
    HOST,
    actors,
    forbid,
    goes_on,
    hand_over,
    need,
    need_freed,
    need_in_table,
)


def leaf_freed(state: ModelState, event: ev.LeafFreed) -> None:
    """Requires: the sequence's last cached block, a written leaf; a full one has no other holder.

    Effect: it leaves the tree and is private.
    """
    group, _, table = actors(state, event)
    blocks, leaf = group.select(event.blocks, DEVICE)
    need(len(blocks) == 1, Rule.WELL_FORMED, "a leaf is one block")
    phase = group.require("free_leaf", leaf)
    group.require_written(leaf)
    need(leaf in table, Rule.TABLE_AGREES, "the sequence does not hold it", leaf)
    is_last = not goes_on(group, table, table.index(leaf))
    need(is_last, Rule.CHILDREN_FIRST, "the sequence keeps its child cached", leaf)
    holders, is_partial = group.holders_of(leaf), group.tree.one.missing[group.require_cached(leaf)]
    alone = holders == 1 or (is_partial and holders == group.num_listings(leaf))
    need(alone, Rule.LIFE_CYCLE, "other sequences read it", leaf)
    _remove(state, event, phase, leaf)


def evicted(state: ModelState, event: ev.Evicted) -> None:
    """Requires: idle blocks; without a window, with all their descendants.

    Effect: they leave the tree and turn blank.
    """
    group = state.groups[event.group]
    _, ids = group.select(event.blocks, event.tier)
    _remove(state, event, group.require("evict", ids), ids)


def subtree_released(state: ModelState, event: ev.SubtreeReleased) -> None:
    """Requires: cached blocks with all their descendants (with a window, the held ones).

    Whoever holds a written one is detached.

    Effect: they leave the tree. Idle ones turn blank and active ones private.
    """
    group = state.groups[event.group]
    _, ids = group.select(event.blocks, event.tier)
    phases, holders = group.require("release_subtree", ids), group.holders_of(ids)
    need_freed(event.freed, pick(ids, holders == 0))
    if (held := pick(ids, holders > 0)) is None:
        return _remove(state, event, phases, ids)
    positions, num_listings = group.positions(held), group.num_listings(held)
    forbid(num_listings == 0, Rule.FREED_IS_EXACT, "only duplicates hold it", held)
    entries = _checked_holders(state, event, held)
    _remove(state, event, phases, ids)
    for duplicates in entries:
        group.set_twins(duplicates, NOWHERE)
    group.tree.face[type(held)].num_indirect[positions] = 0
    return group.set_holders(held, num_listings)


def moved(state: ModelState, event: ev.Moved) -> None:
    """Requires: a chain with these tokens, idle to go to the host and active to come back.

    Effect: the blank targets take the blocks' positions and holders; the blocks turn blank.
    That an offload leaves no device child behind is checked on the state, by `tiers-ordered`.
    """
    group, offload = state.groups[event.group], event.tier == HOST
    direction, tree = "offload" if offload else "onboard", group.tree
    blocks, ids = group.select(event.blocks, DEVICE if offload else HOST)
    targets, target_ids = group.select(event.targets, event.tier)
    need(len(targets) == len(blocks), Rule.WELL_FORMED, "each block needs one target")
    phases = group.require(f"{direction}_from", ids)
    target_phases = group.require(f"{direction}_to", target_ids)
    positions = group.require_cached(ids)
    above = tree.one.parent[group.positions(blocks[0])]
    path = tree.follow(above, event.tokens, {0: event.media})
    same = len(event.tokens) <= len(blocks) * tree.width and path == listed(positions)
    need(same, Rule.WELL_FORMED, "the blocks are not a chain with these tokens", blocks[0])
    if group.kind.needs_ancestors and not offload:
        on_host = tree.one.block[above] in group.tiers[HOST].allowed
        need(not on_host, Rule.TIERS_ORDERED, "its parent is on the host", blocks[0])
    if not offload:
        need_in_table(actors(state, event)[2], event.start, blocks)
        hand_over(state, event, blocks, targets)
    if state.tenancy is not None:
        if offload:
            state.tenancy.leave(state.groups, event, ids, _asker(state, event), is_chain=True)
        else:
            state.tenancy.enter(event.group, target_ids, actors(state, event)[1].scope)
    group.enter(phases, ids)
    group.enter(target_phases, target_ids)
    group.displace(ids)
    group.put(target_ids, positions)


def _remove(state: ModelState, event: ev.Event, phases: Any, ids: Ids) -> None:
    group = state.groups[event.group]
    positions, breaks = group.require_cached(ids), None
    if not group.tree.is_twig(positions):  # as most evictions are; so their children go first
        breaks = group.tree.breaks(positions)
        group.require_children_first(ids, positions, breaks)
    if state.tenancy is not None and event.tier == DEVICE:
        state.tenancy.leave(state.groups, event, ids, _asker(state, event), not breaks)
    if breaks is None:
        group.tree.remove_twig(positions)
    else:
        group.tree.vacate(positions, breaks)
    group.displace(ids)
    group.enter(phases, ids)


def _asker(state: ModelState, event: ev.Event) -> ReuseScope | None:
    return state.sequences[event.sequence].scope if event.sequence in state.sequences else None


def _checked_holders(state: ModelState, event: ev.SubtreeReleased, held: Ids) -> list[Ids]:
    """The entries of each table that stand for the held blocks. It searches until it has all."""
    group, entries = state.groups[event.group], []
    at, dropped = group.tree.many, np.sort(np.atleast_1d(group.positions(held)))
    num_left = group.total_holders(held)
    for number in state.lineup.around(event.sequence):
        sequence = state.sequences[number]
        ids = held_ids(sequence.tables[event.group])
        path = group.positions(ids) | group.twin_positions(ids)
        goes = (dropped.take(dropped.searchsorted(path), mode="clip") == path) & (path != NOWHERE)
        if not goes.any():
            continue
        blocks = at.block[path]
        if sequence.storing:
            detail = f"sequence {number} holds it and may still store"
            forbid(goes & ~at.unwritten[path], Rule.DETACHED_STORES_NOTHING, detail, blocks)
        orphans = goes[:-1] & ~goes[1:] & (path[1:] != NOWHERE)
        detail = f"sequence {number} keeps its child cached"
        forbid(orphans, Rule.CHILDREN_FIRST, detail, blocks[:-1])
        entries.append(ids[goes])
        if not (num_left := num_left - len(entries[-1])):
            break
    return entries
