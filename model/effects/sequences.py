"""Events by which sequences begin, take blocks, let go of them and end."""

from dataclasses import replace

from .. import events as ev
from ..lifecycle import Phase
from ..lookup import item_cut_by, next_plain_tokens, reusable, whole_block_hit
from ..rules import InvariantViolation, Rule
from ..snapshot import ReservationView
from ..state import ModelState, SequenceModel, held_blocks
from ..terms import MAX_PRIORITY, NO_BLOCK, TOKEN_BYTES, Tier
from .common import actors, blocks_in, need, need_freed, need_in_table, running


def created(state: ModelState, event: ev.Created) -> None:
    """Requires: it is event 0, with the model's layout. Effect: none; all blocks are blank."""
    need(event.layout == state.layout, Rule.WELL_FORMED, "its layout is not the cache's")


def admitted(state: ModelState, event: ev.Admitted) -> None:
    """Requires: a new sequence id, and a hit with the longest valid number of whole blocks.

    Effect: the sequence exists with empty tables, and is owed that hit.
    """
    number, (paths, tail) = _new_id(state, event), _checked_hit(state, event)
    priorities = [step.priority or 0 for step in event.retention]
    need(max(priorities, default=0) <= MAX_PRIORITY, Rule.WELL_FORMED, "no such priority")
    loaded = event.num_loaded_tokens
    need(loaded * TOKEN_BYTES <= len(event.tokens), Rule.WELL_FORMED, "it loads past its prompt")
    expires_at = None if event.duration is None else event.time + event.duration
    sequence = state.sequences[number] = SequenceModel(
        event.request, event.reason, event.scope, event.storing, [[] for _ in state.groups],
        event.counted, event.retention, expires_at,
    )  # fmt: skip
    _promise(state, sequence, paths, tail, loaded)


def rematched(state: ModelState, event: ev.Rematched) -> None:
    """Requires: the tokens are a valid hit of whole blocks, which goes on from each table's end.

    Effect: the sequence is owed the rest of that hit.
    """
    layout, sequence = state.layout, running(state, event.sequence)
    need(event.scope == sequence.scope, Rule.WELL_FORMED, "the scope is not the sequence's")
    paths = whole_block_hit(layout, state.groups, sequence.scope, event.tokens, event.media)
    length = len(paths[0]) * layout.tokens_per_block
    is_hit = length * TOKEN_BYTES == len(event.tokens) and not sequence.promised
    is_hit &= item_cut_by(layout, event.media, length) is None
    need(is_hit, Rule.HIT_MATCHES_PROMPT, "the tokens are not a hit")
    need(0 < event.num_skipped_tokens <= length, Rule.WELL_FORMED, "it cannot skip so many")
    for group, table, path in zip(state.groups, sequence.tables, paths, strict=True):
        need(len(table) < len(path), Rule.TABLE_AGREES, "the table is past the hit")
        for block in group.path(held_blocks(table[-1:])):
            on_path = group.position_of[block] == path[len(table) - 1]
            need(on_path, Rule.HIT_MATCHES_PROMPT, "the hit does not pass through it", block)
    _promise(state, sequence, paths, b"", 0)


def forked(state: ModelState, event: ev.Forked) -> None:
    """Requires: a new sequence id and a running parent.

    Effect: the sequence has the parent's tables, and each block in them one more holder.
    A beam also shares the parent's reservation.
    """
    number, parent = _new_id(state, event), running(state, event.parent)
    need(not parent.promised, Rule.HIT_IS_LONGEST, "the parent does not hold its hit yet")
    child = state.sequences[number] = replace(
        parent.copy(),
        request=event.request,
        kind=event.reason,
        reservation=parent.reservation if event.reason == "fork" else None,
    )
    for group, table in zip(state.groups, child.tables, strict=True):
        group.hold(held_blocks(table))


def reserved(state: ModelState, event: ev.Reserved) -> None:
    """Requires: a running sequence, and counts for each group that fit the pool.

    Effect: they are the reservation of the sequence and its beams.
    """
    sequence, layout = running(state, event.sequence), state.layout
    sizes = {len(event.firm), len(event.claims), len(event.decode_claims or event.claims)}
    need(sizes == {len(state.groups)}, Rule.WELL_FORMED, "it needs one count for each group")
    for space in layout.spaces:
        total = sum(event.firm[index] + event.claims[index] for index in space)
        capacity = layout.groups[space[0]].num_blocks - layout.reserved_blocks
        need(total <= capacity, Rule.WELL_FORMED, "it sets aside more than the pool")
    assert event.sequence is not None
    key = sequence.reservation = sequence.reservation or event.sequence
    state.reservations[key] = ReservationView(key, event.firm, event.claims, event.decode_claims)


def reused(state: ModelState, event: ev.Reused) -> None:
    """Requires: the blocks are the next ones of the hit that the sequence is owed.

    Effect: they join its table and are active.
    """
    group, sequence, table = actors(state, event)
    blocks, size = blocks_in(group, event.blocks, event.tier), state.layout.tokens_per_block
    group.require("reuse", blocks)
    need(event.group in sequence.promised, Rule.HIT_MATCHES_PROMPT, "no hit is owed", blocks[0])
    path, gap = sequence.promised[event.group], _gap_before(state, event)
    for index, block in enumerate(blocks, event.start):
        if index < len(path):
            matches = group.position_of[block] == path[index]
        else:
            group.require_written([block])
            parent, tokens, media = group.edge_of[group.position(block)]
            matches = (
                index * size < sequence.num_reused_tokens
                and (parent, media) == (path[-1] if path else sequence.scope, ())
                and tokens.startswith(sequence.promised_tail)
            )
        if not matches:
            detail = f"it does not hold block {index} of this prompt"
            raise InvariantViolation(Rule.HIT_MATCHES_PROMPT, detail, block)
    table += gap + blocks
    group.advance("reuse", blocks)
    group.hold(blocks)
    if len(table) * size >= sequence.num_reused_tokens:
        del sequence.promised[event.group]


def allocated(state: ModelState, event: ev.Allocated) -> None:
    """Requires: blank device blocks, at the end of the table. Effect: they join it, private."""
    group, sequence, table = actors(state, event)
    blocks = blocks_in(group, event.blocks, Tier.DEVICE)
    group.require("allocate", blocks)
    need(event.group not in sequence.promised, Rule.HIT_IS_LONGEST, "the hit is not held yet")
    table += _gap_before(state, event) + blocks
    group.advance("allocate", blocks)
    group.hold(blocks)


def copied(state: ModelState, event: ev.Copied) -> None:
    """Requires: a written source, cached or shared, with nothing cached after it; a blank target.

    Effect: the target replaces the source in that table, private.
    """
    group, _, table = actors(state, event)
    source, target = event.source, event.target
    group.require_tier([source], event.tier)
    group.require_tier([target], Tier.DEVICE)
    group.require("allocate", [target])
    need(0 < event.num_tokens < state.layout.tokens_per_block, Rule.WELL_FORMED, "not a part")
    need_in_table(table, event.start, [source])
    is_last = not any(map(group.is_on_path, table[event.start + 1 : event.start + 2]))
    need(is_last, Rule.TABLE_AGREES, "later blocks still depend on it", source)
    group.require_written([source])
    survives = group.holders[source] > 1 or group.phase[source] is Phase.ACTIVE
    need(survives, Rule.FREED_IS_EXACT, "the source would turn blank unannounced", source)
    table[event.start] = target
    group.advance("allocate", [target])
    group.hold([target])
    group.let_go([source])


def released(state: ModelState, event: ev.Released) -> None:
    """Requires: the blocks end the table, or begin it in a window group.

    Effect: each has one holder fewer; without any it turns idle if cached, else blank.
    """
    group, _, table = actors(state, event)
    blocks = blocks_in(group, event.blocks, Tier.DEVICE)
    need_in_table(table, event.start, blocks)
    end = event.start + len(blocks)
    is_head = event.start == 0 or table[event.start - 1] == NO_BLOCK
    allowed = end == len(table) or (is_head and not group.kind.needs_ancestors)
    need(allowed, Rule.TABLE_AGREES, "later blocks still depend on it", blocks[-1])
    last_held = [block for block in blocks if group.holders[block] == 1]
    group.require_written(last_held)
    need_freed(event.freed, [block for block in last_held if group.phase[block] is Phase.PRIVATE])
    table[event.start : end] = [] if end == len(table) else [NO_BLOCK] * len(blocks)
    group.let_go(blocks)


def finished(state: ModelState, event: ev.Finished) -> None:
    """Requires: the sequence holds nothing.

    Effect: it no longer exists, and neither does a reservation that nobody else shares.
    """
    sequence = running(state, event.sequence)
    for table in sequence.tables:
        for block in held_blocks(table):
            raise InvariantViolation(Rule.TABLE_AGREES, "the sequence still holds it", block)
    assert event.sequence is not None
    del state.sequences[event.sequence]
    key = sequence.reservation
    if key is not None and all(other.reservation != key for other in state.sequences.values()):
        del state.reservations[key]


def detached(state: ModelState, event: ev.Detached) -> None:
    """Requires: a running sequence. Effect: it may no longer store."""
    running(state, event.sequence).storing = False


def _new_id(state: ModelState, event: ev.Event) -> int:
    if event.sequence is None or event.sequence in state.sequences:
        raise InvariantViolation(Rule.KNOWN_SEQUENCE, f"sequence {event.sequence} cannot begin")
    return event.sequence


def _checked_hit(state: ModelState, event: ev.Admitted) -> tuple[list[list[int]], bytes]:
    """The positions of the hit's whole blocks, and its tokens after them."""
    layout, media, claimed = state.layout, event.media, event.num_reused_tokens
    size, is_pin = layout.tokens_per_block, event.reason == "pin"
    usable = event.tokens if is_pin else reusable(layout, event.tokens, event.max_reuse)
    while True:
        paths = whole_block_hit(
            layout, state.groups, event.scope, usable, media, written_only=is_pin
        )
        whole = len(paths[0]) * size
        tail = next_plain_tokens(usable, media, whole, size - 1) if layout.partial_reuse else b""
        is_longest = whole <= claimed <= whole + len(tail) // TOKEN_BYTES
        if is_longest and item_cut_by(layout, media, claimed) is None:
            return paths, tail[: (claimed - whole) * TOKEN_BYTES]
        if (item := item_cut_by(layout, media, whole)) is None:
            detail = f"it claims {claimed} tokens, but whole blocks give {whole}"
            raise InvariantViolation(Rule.HIT_IS_LONGEST, detail)
        usable = usable[: item.start * TOKEN_BYTES]


def _promise(
    state: ModelState, sequence: SequenceModel, paths: list[list[int]], tail: bytes, loaded: int
) -> None:
    """A group is owed nothing if the whole hit will lie behind its window."""
    size = state.layout.tokens_per_block
    hit = sequence.num_reused_tokens = len(paths[0]) * size + len(tail) // TOKEN_BYTES
    sequence.resumes_at, sequence.promised_tail = max(hit, loaded), tail
    sequence.promised = {
        index: path
        for index, path in enumerate(paths)
        if state.groups[index].kind.first_needed(sequence.resumes_at) * size < hit
    }


def _gap_before(state: ModelState, event: ev.Reused | ev.Allocated) -> list[int]:
    """The entries behind a window that an empty table gains before the event's blocks."""
    group, sequence, table = actors(state, event)
    start = max(len(table), group.kind.first_needed(sequence.resumes_at))
    fits = event.start == start and (start == len(table) or not held_blocks(table))
    need(fits, Rule.TABLE_AGREES, f"the next index is {start}", event.blocks[0])
    return [NO_BLOCK] * (start - len(table))
