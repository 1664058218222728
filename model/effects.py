"""Each event's precondition and effect. A function checks all before it changes anything.

The docstrings are the spec: the table of events in `specs/` is generated from them.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from . import events as ev
from .blocks import GroupModel, Place
from .lifecycle import Phase
from .lookup import next_plain_tokens, split_blocks, whole_block_hit
from .rules import InvariantViolation, Rule
from .state import ModelState, SequenceModel, held_blocks
from .terms import MAX_PRIORITY, NO_BLOCK, TOKEN_BYTES, Tier


def created(state: ModelState, event: ev.Created) -> None:
    """Requires: it is event 0, with the model's layout. Effect: none; all blocks are blank."""
    _need(event.layout == state.layout, Rule.WELL_FORMED, "its layout is not the cache's")


def admitted(state: ModelState, event: ev.Admitted) -> None:
    """Requires: a new sequence id, and a hit with the longest valid number of whole blocks.

    Effect: the sequence exists with empty tables, and is owed that hit.
    """
    number, size = _new_id(state, event), state.layout.tokens_per_block
    usable = event.tokens if event.reason == "pin" else event.tokens[:-TOKEN_BYTES]
    paths = whole_block_hit(state.layout, state.groups, event.scope, usable, event.media)
    whole = len(paths[0]) * size
    tail = next_plain_tokens(usable, event.media, whole, size)
    most = min(len(tail) // TOKEN_BYTES, size - 1) if state.layout.partial_reuse else 0
    extra = event.num_reused_tokens - whole
    if not 0 <= extra <= most:
        detail = f"it claims {event.num_reused_tokens} tokens, but whole blocks give {whole}"
        raise InvariantViolation(Rule.HIT_IS_LONGEST, detail)
    state.sequences[number] = SequenceModel(
        event.request,
        event.reason,
        event.scope,
        event.storing,
        [[] for _ in state.groups],
        event.num_reused_tokens,
        dict(enumerate(paths)) if event.num_reused_tokens else {},
        tail[: extra * TOKEN_BYTES],
    )


def forked(state: ModelState, event: ev.Forked) -> None:
    """Requires: a new sequence id and a running parent.

    Effect: the sequence has the parent's tables, and each block in them one more holder.
    """
    number, parent = _new_id(state, event), _running(state, event.parent)
    _need(not parent.promised, Rule.HIT_IS_LONGEST, "the parent does not hold its hit yet")
    tables = [list(table) for table in parent.tables]
    state.sequences[number] = SequenceModel(
        event.request, event.reason, parent.scope, parent.storing, tables
    )
    for group, table in zip(state.groups, tables, strict=True):
        group.hold(held_blocks(table))


def reused(state: ModelState, event: ev.Reused) -> None:
    """Requires: the blocks are the next ones of the hit that the sequence is owed.

    Effect: they join its table and are active.
    """
    group, sequence, table = _actors(state, event)
    blocks, size = _blocks(group, event.blocks, event.tier), state.layout.tokens_per_block
    group.require("reuse", blocks)
    _need(event.group in sequence.promised, Rule.HIT_MATCHES_PROMPT, "no hit is owed", blocks[0])
    path = sequence.promised[event.group]
    start = len(table) or group.layout.first_needed_block(sequence.num_reused_tokens, size)
    _need(event.start == start, Rule.TABLE_AGREES, f"the next index is {start}", blocks[0])
    for index, block in enumerate(blocks, start):
        if index < len(path):
            matches = group.position_of[block] == path[index]
        else:
            parent, tokens, media = group.edge_of[group.position(block)]
            matches = (
                index * size < sequence.num_reused_tokens
                and (parent, media) == (path[-1] if path else sequence.scope, ())
                and tokens.startswith(sequence.promised_tail)
            )
        if not matches:
            detail = f"it does not hold block {index} of this prompt"
            raise InvariantViolation(Rule.HIT_MATCHES_PROMPT, detail, block)
    table += [NO_BLOCK] * (start - len(table)) + blocks
    group.advance("reuse", blocks)
    group.hold(blocks)
    if len(table) * size >= sequence.num_reused_tokens:
        del sequence.promised[event.group]


def allocated(state: ModelState, event: ev.Allocated) -> None:
    """Requires: blank device blocks, at the end of the table. Effect: they join it, private."""
    group, sequence, table = _actors(state, event)
    blocks = _blocks(group, event.blocks, Tier.DEVICE)
    group.require("allocate", blocks)
    _need(event.group not in sequence.promised, Rule.HIT_IS_LONGEST, "the hit is not held yet")
    _need(event.start == len(table), Rule.TABLE_AGREES, "not the end of the table", blocks[0])
    table += blocks
    group.advance("allocate", blocks)
    group.hold(blocks)


def copied(state: ModelState, event: ev.Copied) -> None:
    """Requires: the source ends the table and is cached or shared; the target is blank.

    Effect: the target replaces the source in that table, private.
    """
    group, _, table = _actors(state, event)
    source, target = event.source, event.target
    group.require_tier([source], event.tier)
    group.require_tier([target], Tier.DEVICE)
    group.require("allocate", [target])
    _need(0 < event.num_tokens < state.layout.tokens_per_block, Rule.WELL_FORMED, "not a part")
    _need_in_table(table, event.start, [source])
    _need(event.start == len(table) - 1, Rule.TABLE_AGREES, "it does not end the table", source)
    survives = group.holders[source] > 1 or group.phase[source] is Phase.ACTIVE
    _need(survives, Rule.FREED_IS_EXACT, "the source would turn blank unannounced", source)
    table[-1] = target
    group.advance("allocate", [target])
    group.hold([target])
    group.let_go([source])


def stored(state: ModelState, event: ev.Stored) -> None:
    """Requires: a storing sequence's private blocks, whose positions have no device block.

    Effect: the blocks are active at those positions; host copies there turn blank.
    """
    group, sequence, table = _actors(state, event)
    blocks, replaced = _blocks(group, event.blocks, Tier.DEVICE), list(event.replaced)
    group.require("store", blocks)
    place, chunks, existing = _destination(state, event, blocks)
    parent = table[event.start - 1] if event.start else None
    _need(event.parent == parent, Rule.PARENT_FIRST, f"its parent is {parent}", blocks[0])
    _need(event.scope == sequence.scope, Rule.WELL_FORMED, "the scope is not the sequence's")
    _need(0 <= event.priority <= MAX_PRIORITY, Rule.WELL_FORMED, "no such priority")
    occupants = [group.block_at[position] for position in existing if position in group.block_at]
    _need(occupants == replaced, Rule.ONE_COPY, "these tokens are cached already", blocks[0])
    if replaced:
        _need(len(replaced) == len(blocks), Rule.WELL_FORMED, "it replaces only some blocks")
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


def deduplicated(state: ModelState, event: ev.Deduplicated) -> None:
    """Requires: a storing sequence's private blocks, whose tokens `cached` already holds.

    Effect: every table that lists one lists its cached twin instead, and the blocks turn blank.
    """
    group, _, _ = _actors(state, event)
    blocks = _blocks(group, event.blocks, Tier.DEVICE)
    cached = _blocks(group, event.cached, Tier.DEVICE)
    group.require("deduplicate", blocks)
    group.require("reuse", cached)
    _, _, existing = _destination(state, event, blocks)
    equal = len(cached) == len(blocks) and existing == [group.position_of[b] for b in cached]
    _need(equal, Rule.HIT_MATCHES_PROMPT, "the cached blocks hold other tokens", cached[0])
    group.advance("deduplicate", blocks)
    group.advance("reuse", cached)
    _hand_over(state, event, blocks, cached)


def released(state: ModelState, event: ev.Released) -> None:
    """Requires: the blocks end the table, or begin it in a window group.

    Effect: each has one holder fewer; without any it turns idle if cached, else blank.
    """
    group, _, table = _actors(state, event)
    blocks = _blocks(group, event.blocks, Tier.DEVICE)
    _need_in_table(table, event.start, blocks)
    end = event.start + len(blocks)
    is_head = event.start == 0 or table[event.start - 1] == NO_BLOCK
    allowed = end == len(table) or (is_head and group.layout.window is not None)
    _need(allowed, Rule.TABLE_AGREES, "later blocks still depend on it", blocks[-1])
    phase, holders = group.phase, group.holders
    _need_freed(event.freed, [b for b in blocks if phase[b] is Phase.PRIVATE and holders[b] == 1])
    table[event.start : end] = [] if end == len(table) else [NO_BLOCK] * len(blocks)
    group.let_go(blocks)


def finished(state: ModelState, event: ev.Finished) -> None:
    """Requires: the sequence holds nothing. Effect: it no longer exists."""
    for table in _running(state, event.sequence).tables:
        for block in held_blocks(table):
            raise InvariantViolation(Rule.TABLE_AGREES, "the sequence still holds it", block)
    assert event.sequence is not None
    del state.sequences[event.sequence]


def detached(state: ModelState, event: ev.Detached) -> None:
    """Requires: a running sequence. Effect: it may no longer store."""
    _running(state, event.sequence).storing = False


def leaf_freed(state: ModelState, event: ev.LeafFreed) -> None:
    """Requires: the sequence's last cached block, a leaf; a full one has no other holder.

    Effect: it leaves the tree and is private.
    """
    group, _, table = _actors(state, event)
    blocks = _blocks(group, event.blocks, Tier.DEVICE)
    _need(len(blocks) == 1, Rule.WELL_FORMED, "a leaf is one block")
    group.require("free_leaf", blocks)
    (leaf,) = blocks
    _need(leaf in table, Rule.TABLE_AGREES, "the sequence does not hold it", leaf)
    after = table[table.index(leaf) + 1 :][:1]
    is_last = not after or group.position_of[after[0]] is None
    _need(is_last, Rule.CHILDREN_FIRST, "the sequence keeps its child cached", leaf)
    alone = group.holders[leaf] == 1 or not _is_full(state, group, group.position(leaf))
    _need(alone, Rule.LIFE_CYCLE, "other sequences read it", leaf)
    _remove(group, "free_leaf", blocks)


def evicted(state: ModelState, event: ev.Evicted) -> None:
    """Requires: idle blocks; without a window, with all their descendants.

    Effect: they leave the tree and turn blank.
    """
    group = state.groups[event.group]
    blocks = _blocks(group, event.blocks, event.tier)
    group.require("evict", blocks)
    _remove(group, "evict", blocks)


def subtree_released(state: ModelState, event: ev.SubtreeReleased) -> None:
    """Requires: cached blocks with all their descendants (with a window, the held ones).

    Whoever holds one is detached.

    Effect: they leave the tree. Idle ones turn blank and active ones private.
    """
    group = state.groups[event.group]
    blocks = _blocks(group, event.blocks, event.tier)
    group.require("release_subtree", blocks)
    _need_freed(event.freed, [block for block in blocks if not group.holders[block]])
    if held := {block for block in blocks if group.holders[block]}:
        for number, sequence in state.sequences.items():
            for block in held.intersection(sequence.tables[event.group]):
                detail = f"sequence {number} holds it and may still store"
                _need(not sequence.storing, Rule.DETACHED_STORES_NOTHING, detail, block)
            for block, after in pairwise(sequence.tables[event.group]):
                if block in held and after not in held and group.position_of[after] is not None:
                    detail = f"sequence {number} keeps its child cached"
                    raise InvariantViolation(Rule.CHILDREN_FIRST, detail, block)
    _remove(group, "release_subtree", blocks)


def moved(state: ModelState, event: ev.Moved) -> None:
    """Requires: a chain with these tokens, idle to go to the host and active to come back.

    Effect: the blank targets take the blocks' positions and holders; the blocks turn blank.
    That an offload leaves no device child behind is checked on the state, by `tiers-ordered`.
    """
    group, offload = state.groups[event.group], event.tier == Tier.HOST
    direction = "offload" if offload else "onboard"
    blocks = _blocks(group, event.blocks, Tier.DEVICE if offload else Tier.HOST)
    targets = _blocks(group, event.targets, event.tier)
    _need(len(targets) == len(blocks), Rule.WELL_FORMED, "each block needs one target")
    group.require(f"{direction}_from", blocks)
    group.require(f"{direction}_to", targets)
    positions = [group.position(block) for block in blocks]
    above = group.edge_of[positions[0]][0]
    chunks = split_blocks(event.tokens, state.layout.tokens_per_block)
    same = len(chunks) == len(blocks) and group.follow(above, chunks, {0: event.media}) == positions
    _need(same, Rule.WELL_FORMED, "the blocks are not a chain with these tokens", blocks[0])
    if group.layout.window is None and not offload and isinstance(above, int):
        on_device = group.layout.tier_of(group.block_at[above]) == Tier.DEVICE
        _need(on_device, Rule.TIERS_ORDERED, "its parent is on the host", blocks[0])
    if not offload:
        _need_in_table(_actors(state, event)[2], event.start, blocks)
        _hand_over(state, event, blocks, targets)
    group.advance(f"{direction}_from", blocks)
    group.advance(f"{direction}_to", targets)
    for block, target, position in zip(blocks, targets, positions, strict=True):
        group.put(target, position, group.retention[block])
        group.position_of[block] = None


def reprioritized(state: ModelState, event: ev.Reprioritized) -> None:
    """Requires: cached blocks. Effect: they have this priority and duration."""
    group = state.groups[event.group]
    blocks = _blocks(group, event.blocks, event.tier)
    group.require("reprioritize", blocks)
    _need(0 <= event.priority <= MAX_PRIORITY, Rule.WELL_FORMED, "no such priority")
    for block in blocks:
        group.retention[block] = (event.priority, event.duration)


EFFECTS: dict[type[ev.Event], Callable[[ModelState, Any], None]] = {
    ev.Created: created,
    ev.Admitted: admitted,
    ev.Forked: forked,
    ev.Reused: reused,
    ev.Allocated: allocated,
    ev.Copied: copied,
    ev.Stored: stored,
    ev.Deduplicated: deduplicated,
    ev.Released: released,
    ev.Finished: finished,
    ev.Detached: detached,
    ev.LeafFreed: leaf_freed,
    ev.Evicted: evicted,
    ev.SubtreeReleased: subtree_released,
    ev.Moved: moved,
    ev.Reprioritized: reprioritized,
}


def _need(holds: bool, rule: Rule, detail: str, block: int | None = None) -> None:
    if not holds:
        raise InvariantViolation(rule, detail, block)


def _need_in_table(table: list[int], start: int, blocks: list[int]) -> None:
    listed = start >= 0 and table[start : start + len(blocks)] == blocks
    _need(listed, Rule.TABLE_AGREES, f"the table has other blocks from index {start}", blocks[0])


def _need_freed(claimed: Sequence[int], actual: list[int]) -> None:
    if list(claimed) != actual:
        block = min(set(claimed) ^ set(actual), default=None)
        raise InvariantViolation(Rule.FREED_IS_EXACT, "`freed` is wrong about it", block)


def _blocks(group: GroupModel, named: Sequence[int], tier: Tier) -> list[int]:
    blocks = list(named)
    group.require_tier(blocks, tier)
    return blocks


def _new_id(state: ModelState, event: ev.Event) -> int:
    if event.sequence is None or event.sequence in state.sequences:
        raise InvariantViolation(Rule.KNOWN_SEQUENCE, f"sequence {event.sequence} cannot begin")
    return event.sequence


def _running(state: ModelState, number: int | None) -> SequenceModel:
    if number is None or number not in state.sequences:
        raise InvariantViolation(Rule.KNOWN_SEQUENCE, f"sequence {number} is not running")
    return state.sequences[number]


def _actors(state: ModelState, event: ev.Event) -> tuple[GroupModel, SequenceModel, list[int]]:
    sequence = _running(state, event.sequence)
    return state.groups[event.group], sequence, sequence.tables[event.group]


def _is_full(state: ModelState, group: GroupModel, position: int) -> bool:
    return len(group.edge_of[position][1]) == state.layout.tokens_per_block * TOKEN_BYTES


def _destination(
    state: ModelState, event: ev.Stored | ev.Deduplicated, blocks: list[int]
) -> tuple[Place, list[bytes], list[int]]:
    """Where committed blocks belong: the parent, their tokens, and the positions that exist."""
    group, sequence, table = _actors(state, event)
    _need(sequence.storing, Rule.DETACHED_STORES_NOTHING, "the sequence is detached", blocks[0])
    _need_in_table(table, event.start, blocks)
    chunks = split_blocks(event.tokens, state.layout.tokens_per_block)
    fills = len(chunks) == len(blocks) and len(event.tokens) % TOKEN_BYTES == 0
    _need(fills, Rule.WELL_FORMED, "its tokens do not fill its blocks", blocks[-1])
    place: Place = sequence.scope
    if event.start:
        parent = table[event.start - 1]
        position = None if parent == NO_BLOCK else group.position_of[parent]
        if position is None or not _is_full(state, group, position):
            detail = "the block before it is not a full cached one"
            raise InvariantViolation(Rule.PARENT_FIRST, detail, blocks[0])
        place = position
    return place, chunks, group.follow(place, chunks, {0: event.media})


def _remove(group: GroupModel, trigger: str, blocks: list[int]) -> None:
    group.require_children_first(blocks)
    group.take_out(blocks)
    group.advance(trigger, blocks)


def _hand_over(
    state: ModelState, event: ev.Deduplicated | ev.Moved, old: list[int], new: list[int]
) -> None:
    """Every holder of an old block holds the new one instead."""
    group, own, _ = _actors(state, event)
    alone = all(group.holders[block] == 1 for block in old)
    for sequence in [own] if alone else state.sequences.values():
        table = sequence.tables[event.group]
        for index, block in enumerate(table[event.start : event.start + len(old)]):
            if block == old[index]:
                table[event.start + index] = new[index]
    for before, after in zip(old, new, strict=True):
        group.holders[after] += group.holders[before]
        group.holders[before] = 0
