"""Events by which blocks leave the tree or their tier."""

from itertools import pairwise

from .. import events as ev
from ..blocks import GroupModel
from ..lookup import split_blocks
from ..rules import InvariantViolation, Rule
from ..state import ModelState, held_blocks
from ..terms import Tier
from .common import actors, blocks_in, hand_over, is_full, need, need_freed, need_in_table


def leaf_freed(state: ModelState, event: ev.LeafFreed) -> None:
    """Requires: the sequence's last cached block, a written leaf; a full one has no other holder.

    Effect: it leaves the tree and is private.
    """
    group, _, table = actors(state, event)
    blocks = blocks_in(group, event.blocks, Tier.DEVICE)
    need(len(blocks) == 1, Rule.WELL_FORMED, "a leaf is one block")
    group.require("free_leaf", blocks)
    group.require_written(blocks)
    (leaf,) = blocks
    need(leaf in table, Rule.TABLE_AGREES, "the sequence does not hold it", leaf)
    is_last = not any(map(group.is_on_path, table[table.index(leaf) + 1 :][:1]))
    need(is_last, Rule.CHILDREN_FIRST, "the sequence keeps its child cached", leaf)
    alone = group.holders[leaf] == 1 or not is_full(state, group, group.position(leaf))
    need(alone, Rule.LIFE_CYCLE, "other sequences read it", leaf)
    _remove(group, "free_leaf", blocks)


def evicted(state: ModelState, event: ev.Evicted) -> None:
    """Requires: idle blocks; without a window, with all their descendants.

    Effect: they leave the tree and turn blank.
    """
    group = state.groups[event.group]
    blocks = blocks_in(group, event.blocks, event.tier)
    group.require("evict", blocks)
    _remove(group, "evict", blocks)


def subtree_released(state: ModelState, event: ev.SubtreeReleased) -> None:
    """Requires: cached blocks with all their descendants (with a window, the held ones).

    Whoever holds a written one is detached.

    Effect: they leave the tree. Idle ones turn blank and active ones private.
    """
    group = state.groups[event.group]
    blocks = blocks_in(group, event.blocks, event.tier)
    group.require("release_subtree", blocks)
    need_freed(event.freed, [block for block in blocks if not group.holders[block]])
    held = group.num_listings([block for block in blocks if group.holders[block]])
    for block, count in held.items():
        need(count > 0, Rule.FREED_IS_EXACT, "only duplicates hold it", block)
    for number, sequence in state.sequences.items() if held else ():
        path = group.path(held_blocks(sequence.tables[event.group]))
        for block in (held.keys() & path) - group.unwritten:
            detail = f"sequence {number} holds it and may still store"
            need(not sequence.storing, Rule.DETACHED_STORES_NOTHING, detail, block)
        for block, after in pairwise(path):
            if block in held and after not in held and group.position_of[after] is not None:
                detail = f"sequence {number} keeps its child cached"
                raise InvariantViolation(Rule.CHILDREN_FIRST, detail, block)
    _remove(group, "release_subtree", blocks)
    group.twin_of = {block: twin for block, twin in group.twin_of.items() if twin not in held}
    for block, count in held.items():
        group.holders[block] = count


def moved(state: ModelState, event: ev.Moved) -> None:
    """Requires: a chain with these tokens, idle to go to the host and active to come back.

    Effect: the blank targets take the blocks' positions and holders; the blocks turn blank.
    That an offload leaves no device child behind is checked on the state, by `tiers-ordered`.
    """
    group, offload = state.groups[event.group], event.tier == Tier.HOST
    direction = "offload" if offload else "onboard"
    blocks = blocks_in(group, event.blocks, Tier.DEVICE if offload else Tier.HOST)
    targets = blocks_in(group, event.targets, event.tier)
    need(len(targets) == len(blocks), Rule.WELL_FORMED, "each block needs one target")
    group.require(f"{direction}_from", blocks)
    group.require(f"{direction}_to", targets)
    positions = [group.position(block) for block in blocks]
    above = group.edge_of[positions[0]][0]
    chunks = split_blocks(event.tokens, state.layout.tokens_per_block)
    same = len(chunks) == len(blocks) and group.follow(above, chunks, {0: event.media}) == positions
    need(same, Rule.WELL_FORMED, "the blocks are not a chain with these tokens", blocks[0])
    if group.kind.needs_ancestors and not offload and isinstance(above, int):
        on_device = group.layout.tier_of(group.block_at[above]) == Tier.DEVICE
        need(on_device, Rule.TIERS_ORDERED, "its parent is on the host", blocks[0])
    if not offload:
        need_in_table(actors(state, event)[2], event.start, blocks)
        hand_over(state, event, blocks, targets)
    group.advance(f"{direction}_from", blocks)
    group.advance(f"{direction}_to", targets)
    for block, target, position in zip(blocks, targets, positions, strict=True):
        group.put(target, position, group.retention[block])
        group.position_of[block] = None


def _remove(group: GroupModel, trigger: str, blocks: list[int]) -> None:
    for block in blocks:
        group.position(block)  # it is this group's
    group.require_children_first(blocks)
    group.take_out(blocks)
    group.advance(trigger, blocks)
