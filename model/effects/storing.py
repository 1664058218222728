"""Events by which a sequence's path goes on through the tree."""

from typing import Any

from .. import events as ev
from ..blocks import GroupModel
from ..columns import Ids, first, listed, pick
from ..rules import InvariantViolation, Rule
from ..state import Bridge, ModelState, SequenceModel, held_blocks, held_ids
from ..terms import MAX_PRIORITY, NO_BLOCK, TOKEN_BYTES, Blocks, block_list, media_by_block
from ..tree import NOWHERE, MediaByDepth, Path, positions_in
from .common import DEVICE, HOST, actors, forbid, hand_over, need, need_in_table


def stored(state: ModelState, event: ev.Stored) -> None:
    """Requires: a storing sequence's private blocks, whose positions have no device block.

    Written ones follow a written parent. Unwritten ones are full, and their positions are new.

    Effect: the blocks are active at those positions; host copies there turn blank.
    """
    group, sequence, table = actors(state, event)
    blocks, ids = group.select(event.blocks, DEVICE)
    phases = group.require("store", ids)
    place = _destination(state, event, group, sequence, table, blocks)
    tree, tokens, media = group.tree, event.tokens, {0: event.media}
    parent = tree.one.block[place] if event.start and state.bridge is None else None
    if event.parent != parent:
        raise InvariantViolation(Rule.PARENT_FIRST, f"its parent is {parent}", blocks[0])
    if event.scope is not sequence.scope and event.scope != sequence.scope:
        raise InvariantViolation(Rule.WELL_FORMED, "the scope is not the sequence's")
    if not 0 <= event.priority <= MAX_PRIORITY:
        raise InvariantViolation(Rule.WELL_FORMED, "no such priority")
    existing = tree.follow(place, tokens, media) if tree.one.num_children[place] else None
    if event.written:
        if tree.one.unwritten[place]:
            raise InvariantViolation(Rule.UNWRITTEN_STAYS_PUT, "it is not written yet", parent)
    elif existing or len(tokens) % tree.width:
        detail = "it is partly filled or not new"
        raise InvariantViolation(Rule.UNWRITTEN_STAYS_PUT, detail, blocks[0])
    if existing or event.replaced:
        _replace(group, event, existing or Path("q"))
    positions = tree.grow(place or tree.make_root(sequence.scope), tokens, media, existing)
    group.put(ids, positions)
    group.retain(positions, event.priority, event.duration)
    group.enter(phases, ids)
    if not event.written:
        tree.face[type(ids)].unwritten[positions] = True
    if state.tenancy is not None:
        state.tenancy.enter(event.group, ids, event.scope)


def deduplicated(state: ModelState, event: ev.Deduplicated) -> None:
    """Requires: a storing sequence's private blocks, whose tokens `cached` already holds.

    Effect: every table that lists one lists its cached twin instead, and the blocks turn blank.
    """
    ids, twins, blank = _twins(state, event)
    state.groups[event.group].enter(blank, ids)
    hand_over(state, event, listed(ids), listed(twins))


def advanced(state: ModelState, event: ev.Advanced) -> None:
    """Requires: a storing sequence's private blocks, whose tokens `cached` already holds.

    Effect: the blocks are duplicates. Every table that lists one also holds its cached twin.
    """
    group, (ids, twins, _) = state.groups[event.group], _twins(state, event)
    group.set_twins(ids, positions := group.positions(twins))
    group.hold_twins(positions, group.holders_of(ids))


def promoted(state: ModelState, event: ev.Promoted) -> None:
    """Requires: duplicates of the `cached` blocks, which only duplicates hold.

    Effect: the duplicates take their twins' positions and holders, and the twins turn blank.
    """
    group = state.groups[event.group]
    blocks, ids = group.select(event.blocks, DEVICE)
    cached, twins = group.select(event.cached, DEVICE)
    active, blank = group.require("store", ids), group.require("supersede", twins)
    positions = group.twin_positions(ids)
    are_twins = listed(group.tree.face[type(ids)].block[positions]) == cached
    need(are_twins, Rule.ONE_COPY, "they are not its twins", blocks[0])
    forbid(group.num_listings(twins) != 0, Rule.TABLE_AGREES, "a table still lists it", twins)
    group.hold_twins(positions, -group.holders_of(ids))
    group.add_holders(ids, group.holders_of(twins))
    group.set_holders(twins, 0)
    group.set_twins(ids, NOWHERE)
    group.displace(twins)
    group.put(ids, positions)
    group.enter(active, ids)
    group.enter(blank, twins)
    if state.tenancy is not None:
        state.tenancy.accounts[event.group].inherit(twins, ids)


def bridged(state: ModelState, event: ev.Bridged) -> None:
    """Requires: a storing sequence's tokens up to its first block, past no unwritten one.

    Effect: their positions exist, and the next event stores the sequence's blocks below them.
    """
    group, sequence, table = actors(state, event)
    size, depth = state.layout.tokens_per_block, len(table) - len(held_ids(table))
    need(sequence.storing, Rule.DETACHED_STORES_NOTHING, "the sequence is detached")
    need(event.scope == sequence.scope, Rule.WELL_FORMED, "the scope is not the sequence's")
    fits = 0 < depth < len(table) and len(event.tokens) == depth * size * TOKEN_BYTES
    need(fits, Rule.TABLE_AGREES, "its tokens do not end at the table's first block")
    tree, media = group.tree, media_by_block(event.media, size)
    existing = tree.follow(tree.root(sequence.scope), event.tokens, media)
    if (passed := _blocks_at(group, existing)) is not None:
        group.require_written(passed)
    positions = tree.grow(tree.make_root(sequence.scope), event.tokens, media, existing)
    state.bridge = Bridge(event.sequence, event.group, depth, listed(positions)[-1])


def written(state: ModelState, event: ev.Written) -> None:
    """Requires: unwritten cached blocks, with all their unwritten ancestors.

    Effect: they are written.
    """
    group = state.groups[event.group]
    _, ids = group.select(event.blocks, DEVICE)
    at, positions = group.tree.face[type(ids)], group.positions(ids)
    is_early = at.unwritten[at.parent[positions]] & group.tree.lacks_parent(positions)
    if (block := first(ids, is_early | (at.unwritten[positions] == 0))) is not None:
        is_due = group.tree.one.unwritten[group.positions(block)]
        need(is_due, Rule.WELL_FORMED, "it is written already", block)
        raise InvariantViolation(Rule.UNWRITTEN_STAYS_PUT, "its parent is not written", block)
    at.unwritten[positions] = False


def checkpointed(state: ModelState, event: ev.Checkpointed) -> None:
    """Requires: a storing sequence's live state, its cached tokens, and no state after those yet.

    The target is blank, or it is the source and nobody else holds that.

    Effect: the target is idle at the tokens' last position. A source that is kept leaves the table.
    """
    group, sequence, table = actors(state, event)
    (_, source), (_, target) = (group.select([b], DEVICE) for b in (event.source, event.target))
    need(group.kind.is_recurrent, Rule.WELL_FORMED, "the group is not recurrent")
    need(sequence.storing, Rule.DETACHED_STORES_NOTHING, "the sequence is detached", source)
    need(event.scope == sequence.scope, Rule.WELL_FORMED, "the scope is not the sequence's")
    need(0 <= event.priority <= MAX_PRIORITY, Rule.WELL_FORMED, "no such priority")
    held = held_blocks(table)
    need(held[:1] == [source], Rule.TABLE_AGREES, "it is not the live state", source)
    group.require("store", source)
    if target != source:
        group.require("allocate", target)
    else:
        is_alone = len(held) == 1 and group.holders_of(source) == 1
        need(is_alone, Rule.HOLDERS_COUNTED, "it is still needed", source)
    tree, tokens = group.tree, event.tokens
    media = media_by_block(event.media, state.layout.tokens_per_block)
    _need_own_tokens(state, sequence, tokens, media)
    existing = tree.follow(tree.root(sequence.scope), tokens, media)
    is_taken = (
        len(existing) * tree.width >= len(tokens) and tree.one.block[existing[-1]] != NO_BLOCK
    )
    need(not is_taken, Rule.ONE_COPY, "these tokens have a state already", target)
    position = listed(tree.grow(tree.make_root(sequence.scope), tokens, media, existing))[-1]
    group.put(target, position)
    group.retain(position, event.priority, event.duration)
    group.enter(group.require("checkpoint", target), target)
    if target == source:
        group.set_holders(table.pop(), 0)
    if state.tenancy is not None:
        state.tenancy.enter(event.group, target, event.scope)
        state.tenancy.accounts[event.group].release(target, event.time)


def reprioritized(state: ModelState, event: ev.Reprioritized) -> None:
    """Requires: cached blocks. Effect: they have this priority and duration."""
    group = state.groups[event.group]
    _, ids = group.select(event.blocks, event.tier)
    group.require("reprioritize", ids)
    need(0 <= event.priority <= MAX_PRIORITY, Rule.WELL_FORMED, "no such priority")
    group.retain(group.require_cached(ids), event.priority, event.duration)


def _need_own_tokens(
    state: ModelState, sequence: SequenceModel, tokens: bytes, media: MediaByDepth
) -> None:
    """Their whole blocks lead to a written block on the sequence's path in the first group."""
    group, table = state.groups[0], sequence.tables[0]
    whole, extra = divmod(len(tokens), group.tree.width)
    is_sound = tokens and not extra % TOKEN_BYTES and max(media, default=-1) < whole
    need(is_sound, Rule.WELL_FORMED, "no state can follow these tokens")
    need(len(table) >= whole + bool(extra), Rule.STATE_COVERS_TOKENS, "the sequence is shorter")
    if whole:
        path = group.tree.follow(group.tree.root(sequence.scope), tokens, media, whole)
        are_own = len(path) == whole and group.place_on_path(table[whole - 1]) == path[-1]
        are_written = are_own and not group.tree.one.unwritten[path[-1]]
        need(are_written, Rule.STATE_COVERS_TOKENS, "the sequence has not committed these tokens")


def _blocks_at(group: GroupModel, path: Path) -> Ids | None:
    positions = positions_in(path)
    blocks = group.tree.face[type(positions)].block[positions]
    return pick(blocks, blocks != NO_BLOCK)


def _replace(group: GroupModel, event: ev.Stored, existing: Path) -> None:
    """The positions that exist have no blocks, or the host copies that the event replaces."""
    blocks, replaced = event.blocks, block_list(event.replaced)
    is_free = listed(_blocks_at(group, existing)) == replaced
    need(is_free, Rule.ONE_COPY, "these tokens are cached already", blocks[0])
    if replaced:
        need(len(replaced) == len(blocks), Rule.WELL_FORMED, "it replaces only some blocks")
        _, ids = group.select(replaced, HOST)
        group.enter(group.require("evict", ids), ids)
        group.displace(ids)


def _twins(state: ModelState, event: ev.Deduplicated | ev.Advanced) -> tuple[Ids, Ids, Any]:
    """Check the blocks against their twins, which turn active. Returns both, and blank phases."""
    group, sequence, table = actors(state, event)
    blocks, ids = group.select(event.blocks, DEVICE)
    cached, twins = group.select(event.cached, DEVICE)
    blank, active = group.require("deduplicate", ids), group.require("reuse", twins)
    place = _destination(state, event, group, sequence, table, blocks)
    existing = group.tree.follow(place, event.tokens, {0: event.media})
    equal = len(cached) == len(blocks) and existing == listed(group.positions(twins))
    need(equal, Rule.HIT_MATCHES_PROMPT, "the cached blocks hold other tokens", cached[0])
    group.require_written(twins)
    group.enter(active, twins)
    return ids, twins, blank


def _destination(
    state: ModelState,
    event: ev.Stored | ev.Deduplicated | ev.Advanced,
    group: GroupModel,
    sequence: SequenceModel,
    table: Blocks,
    blocks: Blocks,
) -> int:
    """The position below which committed blocks belong. `NOWHERE` is a root yet to be made."""
    tree, start, length = group.tree, event.start, len(event.tokens)
    if not sequence.storing:
        raise InvariantViolation(
            Rule.DETACHED_STORES_NOTHING, "the sequence is detached", blocks[0]
        )
    if group.kind.is_recurrent:
        raise InvariantViolation(Rule.WELL_FORMED, "a state is not stored by token", blocks[0])
    need_in_table(table, start, blocks)
    if group.places.one.twin_position[blocks[0]]:
        raise InvariantViolation(Rule.ONE_COPY, "it is a duplicate", blocks[0])
    if -(-length // tree.width) != len(blocks) or length % TOKEN_BYTES:
        raise InvariantViolation(Rule.WELL_FORMED, "its tokens do not fill its blocks", blocks[-1])
    if state.bridge is not None:
        return state.bridge.position
    if not start:
        return tree.root(sequence.scope)
    place = group.place_on_path(table[start - 1])
    if place == NOWHERE or tree.one.missing[place]:
        detail = "the block before it is not a full cached one"
        raise InvariantViolation(Rule.PARENT_FIRST, detail, blocks[0])
    return place
