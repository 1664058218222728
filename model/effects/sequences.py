"""Events by which sequences begin, take blocks, let go of them and end."""

from .. import events as ev
from ..blocks import ACTIVE, PRIVATE, GroupModel
from ..columns import differs, ids_of, pick
from ..lookup import item_cut_by, next_plain_tokens, num_reusable, whole_block_hit
from ..rules import InvariantViolation, Rule
from ..snapshot import ReservationView
from ..state import ModelState, SequenceModel, held_blocks, held_ids
from ..terms import MAX_PRIORITY, NO_BLOCK, TOKEN_BYTES, Blocks, block_list, media_by_block
from ..tree import Path, positions_in
from .common import DEVICE, actors, forbid, goes_on, need, need_freed, need_in_table, running

_BEHIND_WINDOW = block_list([NO_BLOCK])


def created(state: ModelState, event: ev.Created) -> None:
    """Requires: it is event 0, with the model's layout. Effect: none; all blocks are blank."""
    need(event.layout == state.layout, Rule.WELL_FORMED, "its layout is not the cache's")


def admitted(state: ModelState, event: ev.Admitted) -> None:
    """Requires: a new sequence id, and a hit with the longest valid number of whole blocks.

    Effect: the sequence exists with empty tables, and is owed that hit.
    """
    number, (paths, tail) = _new_id(state, event), _checked_hit(state, event)
    for step in event.retention:
        need((step.priority or 0) <= MAX_PRIORITY, Rule.WELL_FORMED, "no such priority")
    loaded = event.num_loaded_tokens
    need(loaded * TOKEN_BYTES <= len(event.tokens), Rule.WELL_FORMED, "it loads past its prompt")
    if stops := event.boundaries:
        need(list(stops) == sorted(set(stops)), Rule.WELL_FORMED, "its boundaries do not rise")
    if (after := event.expected_after) is not None:
        need(0 <= after < event.number, Rule.WELL_FORMED, "it was not expected before it came")
    expires_at = None if event.duration is None else event.time + event.duration
    tables = [block_list() for _ in state.groups]
    sequence = SequenceModel(
        event.request, event.reason, event.scope, event.storing, tables,
        event.counted, event.retention, expires_at,
    )  # fmt: skip
    state.begin(number, sequence)
    _promise(state, sequence, paths, tail, loaded)


def rematched(state: ModelState, event: ev.Rematched) -> None:
    """Requires: the tokens are a valid hit of whole blocks, which goes on from each table's end.

    Effect: the sequence is owed the rest of that hit.
    """
    layout, sequence = state.layout, running(state, event.sequence)
    need(event.scope == sequence.scope, Rule.WELL_FORMED, "the scope is not the sequence's")
    need(layout.recurrent is None, Rule.STATE_COVERS_TOKENS, "a live state cannot skip")
    paths = whole_block_hit(layout, state.groups, sequence.scope, event.tokens, event.media)
    length = len(paths[0]) * layout.tokens_per_block
    is_hit = length * TOKEN_BYTES == len(event.tokens) and not sequence.promised
    is_hit &= item_cut_by(layout, event.media, length) is None
    need(is_hit, Rule.HIT_MATCHES_PROMPT, "the tokens are not a hit")
    need(0 < event.num_skipped_tokens <= length, Rule.WELL_FORMED, "it cannot skip so many")
    for group, table, path in zip(state.groups, sequence.tables, paths, strict=True):
        need(len(table) < len(path), Rule.TABLE_AGREES, "the table is past the hit")
        for block in held_blocks(table[-1:]):
            on_path = group.place_on_path(block) == path[len(table) - 1]
            need(on_path, Rule.HIT_MATCHES_PROMPT, "the hit does not pass through it", block)
    _promise(state, sequence, paths, b"", 0)


def forked(state: ModelState, event: ev.Forked) -> None:
    """Requires: a new sequence id and a running parent.

    Effect: the sequence has the parent's tables, and each block in them one more holder.
    A beam also shares the parent's reservation.
    """
    number, parent = _new_id(state, event), running(state, event.parent)
    need(not parent.promised, Rule.HIT_IS_LONGEST, "the parent does not hold its hit yet")
    child = parent.copy()
    child.request, child.kind = event.request, event.reason
    child.reservation = parent.reservation if event.reason == "fork" else None
    state.begin(number, child, event.parent)
    for group, table in zip(state.groups, child.tables, strict=True):
        group.hold(held_ids(table))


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
    state.num_members[sequence.reservation] -= 1
    key = sequence.reservation = sequence.reservation or event.sequence
    state.num_members[key] += 1
    state.reservations[key] = ReservationView(key, event.firm, event.claims, event.decode_claims)


def reused(state: ModelState, event: ev.Reused) -> None:
    """Requires: the blocks are the next ones of the hit that the sequence is owed.

    Effect: they join its table and are active.
    """
    group, sequence, table = actors(state, event)
    (blocks, ids), size = group.select(event.blocks, event.tier), state.layout.tokens_per_block
    phases, tree = group.require("reuse", ids), group.tree
    need(event.group in sequence.promised, Rule.HIT_MATCHES_PROMPT, "no hit is owed", blocks[0])
    path, gap = sequence.promised[event.group], _gap_before(group, sequence, table, event)
    owed, detail = path[event.start : event.start + len(blocks)], "it is not this prompt's block"
    if owed:
        whole = ids if len(owed) == len(blocks) else ids_of(blocks[: len(owed)])
        forbid(
            differs(group.positions(whole), positions_in(owed)),
            Rule.HIT_MATCHES_PROMPT,
            detail,
            whole,
        )
    for index, block in enumerate(blocks[len(owed) :], event.start + len(owed)):
        group.require_written(block)
        position = group.require_cached(block)
        matches = (
            index * size < sequence.num_reused_tokens
            and tree.one.parent[position] == (path[-1] if path else tree.root(sequence.scope))
            and not tree.label_at(position)
            and tree.tokens_at(position).startswith(sequence.promised_tail)
        )
        need(matches, Rule.HIT_MATCHES_PROMPT, detail, block)
        overshoots = group.kind.is_recurrent and tree.tokens_at(position) != sequence.promised_tail
        need(not overshoots, Rule.STATE_COVERS_TOKENS, "it is past the hit's end", block)
    table += _BEHIND_WINDOW * gap + blocks if gap else blocks
    group.enter(phases, ids)
    group.add_holders(ids, 1)
    if len(table) * size >= sequence.num_reused_tokens:
        del sequence.promised[event.group]


def allocated(state: ModelState, event: ev.Allocated) -> None:
    """Requires: blank device blocks, at the end of the table. Effect: they join it, private."""
    group, sequence, table = actors(state, event)
    blocks, ids = group.select(event.blocks, DEVICE)
    phases = group.require("allocate", ids)
    if event.group in sequence.promised:
        raise InvariantViolation(Rule.HIT_IS_LONGEST, "the hit is not held yet")
    gap = _gap_before(group, sequence, table, event)
    table += _BEHIND_WINDOW * gap + blocks if gap else blocks
    group.enter(phases, ids)
    group.set_holders(ids, 1)


def copied(state: ModelState, event: ev.Copied) -> None:
    """Requires: a written source, cached or shared, with nothing cached after it; a blank target.

    Effect: the target replaces the source in that table, private.
    """
    group, _, table = actors(state, event)
    sources, source = group.select([event.source], event.tier)
    _, target = group.select([event.target], DEVICE)
    phase = group.require("allocate", target)
    parts = range(1) if group.kind.is_recurrent else range(1, state.layout.tokens_per_block)
    need(event.num_tokens in parts, Rule.WELL_FORMED, "not a part")
    need_in_table(table, event.start, sources)
    is_last = not goes_on(group, table, event.start)
    need(is_last, Rule.TABLE_AGREES, "later blocks still depend on it", source)
    group.require_written(source)
    survives = group.holders_of(source) > 1 or group.phase_of(source) == ACTIVE
    need(survives, Rule.FREED_IS_EXACT, "the source would turn blank unannounced", source)
    table[event.start] = target
    group.enter(phase, target)
    group.set_holders(target, 1)
    group.let_go(source, group.holders_of(source))
    if state.tenancy is not None:
        state.tenancy.accounts[event.group].release(source, event.time)


def released(state: ModelState, event: ev.Released) -> None:
    """Requires: the blocks end the table, or begin it in a window group.

    Effect: each has one holder fewer; without any it turns idle if cached, else blank.
    """
    group, _, table = actors(state, event)
    blocks, ids = group.select(event.blocks, DEVICE)
    need_in_table(table, event.start, blocks)
    end = event.start + len(blocks)
    is_head = event.start == 0 or table[event.start - 1] == NO_BLOCK
    if end < len(table) and (group.kind.needs_ancestors or not is_head):
        raise InvariantViolation(Rule.TABLE_AGREES, "later blocks still depend on it", blocks[-1])
    holders, freed = group.holders_of(ids), None
    if (last_held := pick(ids, holders == 1)) is not None:
        group.require_written(last_held)
        freed = pick(last_held, group.phase_of(last_held) == PRIVATE)
    need_freed(event.freed, freed)
    table[event.start : end] = _BEHIND_WINDOW * (0 if end == len(table) else len(blocks))
    group.let_go(ids, holders)
    if state.tenancy is not None:
        state.tenancy.accounts[event.group].release(ids, event.time)


def finished(state: ModelState, event: ev.Finished) -> None:
    """Requires: the sequence holds nothing.

    Effect: it no longer exists, and neither does a reservation that nobody else shares.
    """
    sequence = running(state, event.sequence)
    for table in sequence.tables:
        for block in held_blocks(table) if table != _BEHIND_WINDOW * len(table) else ():
            raise InvariantViolation(Rule.TABLE_AGREES, "the sequence still holds it", block)
    assert event.sequence is not None
    del state.sequences[event.sequence]
    state.lineup.remove(event.sequence)
    state.num_members[key := sequence.reservation] -= 1
    if key is not None and not state.num_members[key]:
        del state.reservations[key], state.num_members[key]


def detached(state: ModelState, event: ev.Detached) -> None:
    """Requires: a running sequence. Effect: it may no longer store."""
    running(state, event.sequence).storing = False


def _new_id(state: ModelState, event: ev.Event) -> int:
    if event.sequence is None or event.sequence in state.sequences:
        raise InvariantViolation(Rule.KNOWN_SEQUENCE, f"sequence {event.sequence} cannot begin")
    return event.sequence


def _checked_hit(state: ModelState, event: ev.Admitted) -> tuple[list[Path], bytes]:
    """The positions of the hit's whole blocks, and its tokens after them."""
    layout, media, claimed = state.layout, event.media, event.num_reused_tokens
    size, is_pin = layout.tokens_per_block, event.reason == "pin"
    tokens = event.tokens
    limit = len(tokens) // TOKEN_BYTES if is_pin else num_reusable(layout, tokens, event.max_reuse)
    if state.groups[-1].kind.is_recurrent:
        return _checked_state_hit(state, event, limit)
    while True:
        paths = whole_block_hit(
            layout, state.groups, event.scope, tokens, media, limit=limit, written_only=is_pin
        )
        whole = len(paths[0]) * size
        most = min(size - 1, limit - whole) if layout.partial_reuse else 0
        tail = next_plain_tokens(tokens, media, whole, most)
        is_longest = whole <= claimed <= whole + len(tail) // TOKEN_BYTES
        if is_longest and item_cut_by(layout, media, claimed) is None:
            return paths, tail[: (claimed - whole) * TOKEN_BYTES]
        if (item := item_cut_by(layout, media, whole)) is None:
            detail = f"it claims {claimed} tokens, but whole blocks give {whole}"
            raise InvariantViolation(Rule.HIT_IS_LONGEST, detail)
        limit = item.start


def _checked_state_hit(
    state: ModelState, event: ev.Admitted, limit: int
) -> tuple[list[Path], bytes]:
    """With a recurrent group: no state after whole blocks would give a longer hit."""
    layout, tokens, media, claimed = (
        state.layout,
        event.tokens,
        event.media,
        event.num_reused_tokens,
    )
    size, (*attention, recurrent) = layout.tokens_per_block, state.groups

    def kv_paths(length: int) -> list[Path]:
        is_pin = event.reason == "pin"
        return whole_block_hit(
            layout, attention, event.scope, tokens, media, limit=length, written_only=is_pin
        )

    paths, tree = kv_paths(limit), recurrent.tree
    most, whole = len(paths[0]), claimed // size
    states = tree.follow(tree.root(event.scope), tokens, media_by_block(media, size), most)
    has_state = tree.many.block[states[whole:]] != NO_BLOCK
    for depth in (has_state.nonzero()[0] + whole + 1).tolist():
        if not item_cut_by(layout, media, depth * size) and len(kv_paths(depth * size)[0]) == depth:
            detail = f"it claims {claimed} tokens, but a state gives {depth * size}"
            raise InvariantViolation(Rule.HIT_IS_LONGEST, detail)
    paths = [*(paths if whole == most else kv_paths(claimed)), states[:whole]]
    tail = next_plain_tokens(tokens, media, whole * size, claimed % size * layout.partial_reuse)
    is_hit = claimed <= limit and whole * size + len(tail) // TOKEN_BYTES == claimed
    is_hit &= {len(path) for path in paths} == {whole} and not item_cut_by(layout, media, claimed)
    need(is_hit, Rule.HIT_MATCHES_PROMPT, f"no hit has {claimed} tokens")
    return paths, tail


def _promise(
    state: ModelState, sequence: SequenceModel, paths: list[Path], tail: bytes, loaded: int
) -> None:
    """A group is owed nothing if the hit will lie behind its window, or its state be replaced."""
    size = state.layout.tokens_per_block
    hit = sequence.num_reused_tokens = len(paths[0]) * size + len(tail) // TOKEN_BYTES
    sequence.resumes_at, sequence.promised_tail = max(hit, loaded), tail
    sequence.promised = {
        index: path
        for index, path in enumerate(paths)
        if state.groups[index].kind.first_needed(sequence.resumes_at) * size < hit
        and not (loaded > hit and state.groups[index].kind.is_recurrent)
    }


def _gap_before(
    group: GroupModel, sequence: SequenceModel, table: Blocks, event: ev.Reused | ev.Allocated
) -> int:
    """How many entries behind a window an empty table gains before the event's blocks."""
    gap = group.kind.first_needed(sequence.resumes_at) - len(table)
    start = len(table) + gap if gap > 0 else len(table)
    if event.start != start or (gap > 0 and held_blocks(table)):
        raise InvariantViolation(Rule.TABLE_AGREES, f"the next index is {start}", event.blocks[0])
    return start - len(table)
