"""Events by which an arena's chunks change hands, and blocks change their place in it."""

import numpy as np

from .. import events as ev
from ..columns import Ids, Sieve
from ..rules import InvariantViolation, Rule
from ..state import NO_OWNER, ModelState
from ..terms import Blocks, block_list
from ..tree import NOWHERE
from .common import DEVICE, forbid, need


def granted(state: ModelState, event: ev.Granted) -> None:
    """Requires: chunks within the budget that have no owner. Effect: the group owns them."""
    chunks, owners = _select(state, event), np.frombuffer(state.owners, np.int8)
    need((owners[chunks] == NO_OWNER).all(), Rule.ONE_OWNER, "a chunk has an owner already")
    owners[chunks] = event.group


def surrendered(state: ModelState, event: ev.Surrendered) -> None:
    """Requires: the group's own chunks, with only blank blocks. Effect: they have no owner."""
    chunks, owners = _select(state, event), np.frombuffer(state.owners, np.int8)
    need((owners[chunks] == event.group).all(), Rule.ONE_OWNER, "a chunk is not the group's")
    group = state.groups[event.group]
    blocks = (chunks[:, None] * group.layout.per_chunk + np.arange(group.layout.per_chunk)).ravel()
    forbid(group.space.many.phase[blocks] != 0, Rule.ONE_OWNER, "it is still in use", blocks)
    owners[chunks] = NO_OWNER


def resized(state: ModelState, event: ev.Resized) -> None:
    """Requires: a size within the arena's maximum, beyond which no chunk has an owner.

    Effect: only chunks below it can be granted.
    """
    most = state.layout.arena.max_chunks if state.layout.arena else 0
    need(0 < event.num_chunks <= most, Rule.WITHIN_BUDGET, "the arena cannot have this size")
    beyond = state.owners[event.num_chunks : most]
    need(beyond.count(NO_OWNER) == len(beyond), Rule.WITHIN_BUDGET, "a chunk beyond it is in use")
    state.num_chunks = event.num_chunks


def relocated(state: ModelState, event: ev.Relocated) -> None:
    """Requires: written blocks that no transfer holds, and as many blank targets of their tier.

    Of the blocks that other sequences than its cause list, it moves those of pins, and unless
    tables are stable, whole cached ones. Only a resize moves private or partly filled ones.

    Effect: the targets take the blocks' phases, positions and holders; the blocks turn blank.
    """
    group = state.groups[event.group]
    blocks, _ = group.select(event.blocks, event.tier)
    targets, _ = group.select(event.targets, event.tier)
    need(len(targets) == len(blocks), Rule.WELL_FORMED, "each block needs one target")
    old, new = np.array(blocks, np.intp), np.array(targets, np.intp)
    blank = group.require("relocate", old)
    group.require("allocate", new)
    group.require_written(old)
    forbid(group.twin_positions(old) != NOWHERE, Rule.HELD_STAYS_PUT, "it is a duplicate", old)
    tables = _tables_after(state, event, dict(zip(blocks, targets)), old)
    for number, table in tables.items():
        state.sequences[number].tables[event.group] = table
    at, positions = group.space.many, group.positions(old)
    at.phase[new], at.holders[new] = at.phase[old], at.holders[old]
    at.phase[old], at.holders[old] = blank, 0
    group.displace(old)
    group.put(new[positions != NOWHERE], positions[positions != NOWHERE])
    if state.tenancy is not None:
        state.tenancy.accounts[event.group].inherit(old, new)


def require_owned(state: ModelState, index: int, blocks: Blocks) -> None:
    """The group owns the chunks of blocks that it takes. Ids that do not exist are found later."""
    per_chunk, owners = state.layout.groups[index].per_chunk, state.owners
    ids: Ids
    if len(blocks) == 1 and 0 <= (chunk := blocks[0] // per_chunk) < len(owners):
        ids, is_foreign = blocks[0], owners[chunk] != index
    else:
        ids = np.array(blocks, np.intp)
        is_foreign = np.frombuffer(owners, np.int8).take(ids // per_chunk, mode="clip") != index
    forbid(is_foreign, Rule.ONE_OWNER, "its chunk is not the group's", ids)


def _select(state: ModelState, event: ev.Granted | ev.Surrendered) -> np.ndarray:
    if (arena := state.layout.arena) is None or not event.chunks:
        raise InvariantViolation(Rule.WELL_FORMED, "it names no chunk of an arena")
    on_host = range(arena.max_chunks, len(state.owners))
    allowed = range(state.num_chunks) if event.tier == DEVICE else on_host
    chunks = Sieve(allowed).index(block_list(event.chunks))
    if chunks is None:
        raise InvariantViolation(Rule.WITHIN_BUDGET, "a chunk is named twice or does not exist")
    return np.asarray(chunks)


def _tables_after(
    state: ModelState, event: ev.Relocated, heirs: dict[int, int], ids: np.ndarray
) -> dict[int, Blocks]:
    """The new table of each sequence that lists one of the blocks."""
    group, tables = state.groups[event.group], {}
    num_left = int(np.broadcast_to(group.num_listings(ids), len(ids)).sum())
    positions = group.positions(ids)
    writable = set(ids[(positions == NOWHERE) | (group.tree.many.missing[positions] > 0)].tolist())
    tables_may_change = state.layout.arena is not None and state.layout.arena.moves_running
    for number in state.lineup.around(event.sequence) if num_left else ():
        sequence = state.sequences[number]
        table = sequence.tables[event.group]
        if not (listed := heirs.keys() & table):
            continue
        is_safe = tables_may_change and (event.reason == "resize" or writable.isdisjoint(listed))
        may_move = sequence.kind == "pin" or is_safe or number == event.sequence
        detail = f"sequence {number} is using it"
        need(may_move and sequence.kind != "hold", Rule.HELD_STAYS_PUT, detail, min(listed))
        tables[number] = block_list(map(heirs.get, table, table))
        if not (num_left := num_left - len(listed)):
            break
    return tables
