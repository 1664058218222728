"""Events by which a sequence's path goes on through the tree."""

from .. import events as ev
from ..blocks import Place
from ..lookup import split_blocks
from ..rules import InvariantViolation, Rule
from ..state import Bridge, ModelState
from ..terms import MAX_PRIORITY, NO_BLOCK, TOKEN_BYTES, Tier, media_by_block
from .common import actors, blocks_in, hand_over, is_full, need, need_in_table


def stored(state: ModelState, event: ev.Stored) -> None:
    """Requires: a storing sequence's private blocks, whose positions have no device block.

    Written ones follow a written parent. Unwritten ones are full, and their positions are new.

    Effect: the blocks are active at those positions; host copies there turn blank.
    """
    group, sequence, table = actors(state, event)
    blocks, replaced = blocks_in(group, event.blocks, Tier.DEVICE), list(event.replaced)
    group.require("store", blocks)
    place, chunks, existing = _destination(state, event, blocks)
    before = group.path([table[event.start - 1]]) if event.start and not state.bridge else []
    parent = before[0] if before else None
    need(event.parent == parent, Rule.PARENT_FIRST, f"its parent is {parent}", blocks[0])
    need(event.scope == sequence.scope, Rule.WELL_FORMED, "the scope is not the sequence's")
    need(0 <= event.priority <= MAX_PRIORITY, Rule.WELL_FORMED, "no such priority")
    if event.written:
        group.require_written(before)
    else:
        is_new = not existing and len(chunks[-1]) == state.layout.tokens_per_block * TOKEN_BYTES
        need(is_new, Rule.UNWRITTEN_STAYS_PUT, "it is partly filled or not new", blocks[0])
    occupants = [group.block_at[position] for position in existing if position in group.block_at]
    need(occupants == replaced, Rule.ONE_COPY, "these tokens are cached already", blocks[0])
    if replaced:
        need(len(replaced) == len(blocks), Rule.WELL_FORMED, "it replaces only some blocks")
        group.require_tier(replaced, Tier.HOST)
        group.require("evict", replaced)
    group.advance("evict", replaced)
    for block in replaced:
        group.position_of[block] = None
    retention = (event.priority, event.duration)
    for index, block in enumerate(blocks):
        if index < len(existing):
            place = existing[index]
        else:
            place = group.add_position((place, chunks[index], () if index else event.media))
        group.put(block, place, retention)
    group.advance("store", blocks)
    group.unwritten.update(() if event.written else blocks)


def deduplicated(state: ModelState, event: ev.Deduplicated) -> None:
    """Requires: a storing sequence's private blocks, whose tokens `cached` already holds.

    Effect: every table that lists one lists its cached twin instead, and the blocks turn blank.
    """
    group, (blocks, cached) = state.groups[event.group], _twins(state, event)
    group.advance("deduplicate", blocks)
    group.advance("reuse", cached)
    hand_over(state, event, blocks, cached)


def advanced(state: ModelState, event: ev.Advanced) -> None:
    """Requires: a storing sequence's private blocks, whose tokens `cached` already holds.

    Effect: the blocks are duplicates. Every table that lists one also holds its cached twin.
    """
    group, (blocks, cached) = state.groups[event.group], _twins(state, event)
    group.advance("reuse", cached)
    for block, twin in zip(blocks, cached, strict=True):
        group.twin_of[block] = twin
        group.holders[twin] += group.holders[block]


def promoted(state: ModelState, event: ev.Promoted) -> None:
    """Requires: duplicates of the `cached` blocks, which only duplicates hold.

    Effect: the duplicates take their twins' positions and holders, and the twins turn blank.
    """
    group = state.groups[event.group]
    blocks = blocks_in(group, event.blocks, Tier.DEVICE)
    cached = blocks_in(group, event.cached, Tier.DEVICE)
    group.require("store", blocks)
    group.require("supersede", cached)
    need(group.path(blocks) == cached, Rule.ONE_COPY, "they are not its twins", blocks[0])
    for twin, count in group.num_listings(cached).items():
        need(not count, Rule.TABLE_AGREES, "a table still lists it", twin)
    successors = dict(zip(cached, blocks, strict=True))
    for twin, block in successors.items():
        group.put(block, group.position(twin), group.retention[twin])
        group.holders[block], group.holders[twin] = group.holders[twin], 0
        group.position_of[twin] = None
        del group.twin_of[block]
    group.twin_of = {block: successors.get(twin, twin) for block, twin in group.twin_of.items()}
    group.advance("store", blocks)
    group.advance("supersede", cached)


def bridged(state: ModelState, event: ev.Bridged) -> None:
    """Requires: a storing sequence's tokens up to its first block, past no unwritten one.

    Effect: their positions exist, and the next event stores the sequence's blocks below them.
    """
    group, sequence, table = actors(state, event)
    size, depth = state.layout.tokens_per_block, table.count(NO_BLOCK)
    need(sequence.storing, Rule.DETACHED_STORES_NOTHING, "the sequence is detached")
    need(event.scope == sequence.scope, Rule.WELL_FORMED, "the scope is not the sequence's")
    fits = 0 < depth < len(table) and len(event.tokens) == depth * size * TOKEN_BYTES
    need(fits, Rule.TABLE_AGREES, "its tokens do not end at the table's first block")
    chunks, media = split_blocks(event.tokens, size), media_by_block(event.media, size)
    existing = group.follow(sequence.scope, chunks, media)
    group.require_written([group.block_at[at] for at in existing if at in group.block_at])
    place: Place = existing[-1] if existing else sequence.scope
    for index in range(len(existing), depth):
        place = group.add_position((place, chunks[index], media.get(index, ())))
    state.bridge = Bridge(event.sequence, event.group, depth, place)


def written(state: ModelState, event: ev.Written) -> None:
    """Requires: unwritten cached blocks, with all their unwritten ancestors.

    Effect: they are written.
    """
    group = state.groups[event.group]
    blocks = blocks_in(group, event.blocks, Tier.DEVICE)
    left = group.unwritten.difference(blocks)
    for block in blocks:
        need(block in group.unwritten, Rule.WELL_FORMED, "it is written already", block)
        parent = group.edge_of[group.position(block)][0]
        early = isinstance(parent, int) and group.block_at.get(parent) in left
        need(not early, Rule.UNWRITTEN_STAYS_PUT, "its parent is not written", block)
    group.unwritten = left


def reprioritized(state: ModelState, event: ev.Reprioritized) -> None:
    """Requires: cached blocks. Effect: they have this priority and duration."""
    group = state.groups[event.group]
    blocks = blocks_in(group, event.blocks, event.tier)
    group.require("reprioritize", blocks)
    need(0 <= event.priority <= MAX_PRIORITY, Rule.WELL_FORMED, "no such priority")
    for block in blocks:
        group.position(block)  # it is this group's
    for block in blocks:
        group.retention[block] = (event.priority, event.duration)


def _twins(state: ModelState, event: ev.Deduplicated | ev.Advanced) -> tuple[list[int], list[int]]:
    group, _, _ = actors(state, event)
    blocks = blocks_in(group, event.blocks, Tier.DEVICE)
    cached = blocks_in(group, event.cached, Tier.DEVICE)
    group.require("deduplicate", blocks)
    group.require("reuse", cached)
    _, _, existing = _destination(state, event, blocks)
    equal = len(cached) == len(blocks) and existing == [group.position_of[b] for b in cached]
    need(equal, Rule.HIT_MATCHES_PROMPT, "the cached blocks hold other tokens", cached[0])
    group.require_written(cached)
    return blocks, cached


def _destination(
    state: ModelState, event: ev.Stored | ev.Deduplicated | ev.Advanced, blocks: list[int]
) -> tuple[Place, list[bytes], list[int]]:
    """Where committed blocks belong: the parent, their tokens, and the positions that exist."""
    group, sequence, table = actors(state, event)
    need(sequence.storing, Rule.DETACHED_STORES_NOTHING, "the sequence is detached", blocks[0])
    need_in_table(table, event.start, blocks)
    need(blocks[0] not in group.twin_of, Rule.ONE_COPY, "it is a duplicate", blocks[0])
    chunks = split_blocks(event.tokens, state.layout.tokens_per_block)
    fills = len(chunks) == len(blocks) and len(event.tokens) % TOKEN_BYTES == 0
    need(fills, Rule.WELL_FORMED, "its tokens do not fill its blocks", blocks[-1])
    place: Place = sequence.scope
    if state.bridge is not None:
        place = state.bridge.position
    elif event.start:
        (parent,) = group.path([table[event.start - 1]])
        position = None if parent == NO_BLOCK else group.position_of[parent]
        if position is None or not is_full(state, group, position):
            detail = "the block before it is not a full cached one"
            raise InvariantViolation(Rule.PARENT_FIRST, detail, blocks[0])
        place = position
    return place, chunks, group.follow(place, chunks, {0: event.media})
