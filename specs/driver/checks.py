"""The checks that follow every step."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

from kvstate import Snapshot
from kvstate.model import (
    NO_BLOCK,
    Detached,
    Phase,
    Released,
    SubtreeReleased,
    Tier,
    check_state,
)
from kvstate.model.state import NO_OWNER
from specs.driver import blocks, checkpoints, internals, losses, needs, room, sharing, states
from specs.driver.failures import Check, require
from specs.driver.labels import LabelledRun, cached_labels, label_runs, unwritten_along
from specs.driver.rig import Rig
from specs.driver.shadow import Prompt, Shadow
from specs.driver.stores import Store


def check_step(rig: Rig) -> None:
    """What depends on how the state was reached. Moves `rig.runs` on."""
    snapshot = rig.cache.snapshot()
    if rig.refused:
        caused = [event for event in rig.events if event.reason != "expire"]
        require(not caused, Check.REFUSAL_CHANGES_NOTHING, "it emitted {}", caused)
    expected = rig.model.snapshot()
    require(snapshot == expected, Check.LIVE_EQUALS_MODEL, "{}\nmodel: {}", snapshot, expected)
    before, rig.runs = rig.runs, label_runs(snapshot)
    rig.priorities.compare(snapshot)
    _check_pins(rig)
    _check_handles(rig)
    _check_sharing(rig, snapshot)
    if rig.waiting or rig.floors:
        sharing.check_sharing(rig, snapshot)
    _check_bytes(rig)
    if rig.has_states:
        states.check_all(rig)
    _check_new_labels(rig, before)
    if rig.saving is not None and not rig.saving.stalled_at:
        checkpoints.check_saved(rig, rig.saving)
    if rig.layout.sparse_windows:
        checkpoints.check_windows(rig)
    if rig.is_dropped is not None:
        losses.check_drop(rig, before)
    elif rig.events:
        losses.check_losses(rig, before)
    if not rig.ended:  # `pin_prompts` evicts, and may then free blocks
        losses.check_blank_first(rig)
    if rig.layout.arena is not None:
        rig.anchored = room.anchored(rig)
    for observer in rig.observers:
        observer.follow(rig.events, snapshot)


def check_standing(rig: Rig) -> None:
    """What depends on the state alone."""
    rig.judged_by_limit = []  # a limit explains only its own refusal
    check_state(rig.model)
    _check_counts(rig)
    _check_claims(rig)
    for prompt in rig.probes or rig.recent:
        check_match(rig, prompt)
    require(not rig.inbox, Check.REFUSAL_CHANGES_NOTHING, "a lookup emitted {}", rig.inbox)


def check_match(rig: Rig, prompt: Prompt, max_reuse: int | None = None) -> int:
    tokens, scope, media = prompt
    expected = blocks.hit_of(rig.model, prompt, max_reuse)
    matched = rig.cache.match(tokens, scope, media=media, max_reuse=max_reuse)
    cuts = rig.config.whole_media and any(item.start < matched < item.end for item in media)
    require(not cuts, Check.HIT_EQUALS_MODEL, "a hit of {} ends within {}", matched, media)
    detail = "{} matches {} tokens, and the model says {}"
    require(matched == expected, Check.HIT_EQUALS_MODEL, detail, prompt, matched, expected)
    return expected


def check_none_due(rig: Rig) -> None:
    """After a call that applies deadlines, and does nothing else."""
    rig.catch_up()
    due = rig.priorities.due(rig.model, rig.clock.now)
    require(not due, Check.PRIORITY_AS_ASKED, "blocks {} should have expired", due)
    for pin in rig.pins:
        overdue = pin.deadline is not None and pin.deadline <= rig.clock.now
        require(pin.handle.is_released or not overdue, Check.HOLDS_STAY, "{} is due", pin.handle)


def check_empty(rig: Rig, snapshot: Snapshot) -> None:
    left = (snapshot.runs, snapshot.sequences, rig.cache.pins)
    require(not any(left), Check.ENDS_EMPTY, "there is left {}", left)
    told = rig.cache.stats().groups
    for first, *_ in rig.layout.spaces:
        blank = [told[first].blank, told[first].host_blank]
        sizes = [len(blocks.phases(rig.model, first, tier)) for tier in Tier]
        require(blank == sizes, Check.ENDS_EMPTY, "{} blocks are blank", blank)
    litter = [*internals.indexes(rig.cache), *(group.edge_of for group in rig.model.groups)]
    require(not any(litter), Check.ENDS_EMPTY, "indexes keep {}", litter)


def _check_counts(rig: Rig) -> None:
    groups = rig.cache.stats().groups
    for space in rig.layout.spaces:
        device, host = (blocks.phases(rig.model, space[0], tier) for tier in Tier)
        shown = [
            sum(getattr(groups[index], name) for index in space)
            for name in ("blank", "private", "active", "idle", "host_blank", "host_idle")
        ]
        counted = [
            *map(device.count, (Phase.BLANK, Phase.PRIVATE, Phase.ACTIVE, Phase.IDLE)),
            *map(host.count, (Phase.BLANK, Phase.IDLE)),
        ]
        require(shown == counted, Check.BLOCKS_ADD_UP, "{}, and the model has {}", shown, counted)
    available = sum(told.blank + told.idle for told in groups)
    cached = sum(told.active + told.idle + told.host_idle for told in groups)
    if arena := rig.layout.arena:
        told = rig.cache.stats()
        unowned = rig.model.owners[: rig.model.num_chunks].count(NO_OWNER)
        sizes = [rig.cache.memory_bytes, told.memory_bytes, told.unassigned_bytes]
        agree = sizes == [n * arena.chunk_bytes for n in (*[rig.model.num_chunks] * 2, unowned)]
        require(agree, Check.BLOCKS_ADD_UP, "the sizes are {}", sizes)
        available = room.most_blocks(rig) * len(rig.attention)
    totals = (rig.cache.num_available_blocks, rig.cache.num_cached_blocks)
    agree = totals == (available, cached)
    require(agree, Check.BLOCKS_ADD_UP, "available and cached are {}", totals)


def _check_claims(rig: Rig) -> None:
    if owed := needs.blocks_owed(rig):
        kept = not room.is_short(rig, lambda group: owed * rig.keeps_all(group))
        require(kept, Check.RESERVATION_HOLDS, "the {} blocks owed are not available", owed)


def _check_pins(rig: Rig) -> None:
    for pin in [pin for pin in rig.pins if pin.handle.is_released]:
        due = pin.deadline is not None and pin.deadline <= rig.clock.now
        dropped = rig.is_dropped is not None and (
            rig.is_dropped(pin.scope, pin.labels) or _lost_a_block(rig, pin)
        )
        require(due or dropped, Check.HOLDS_STAY, "{} ended without cause", pin.handle)
        rig.pins.remove(pin)
    for pin in rig.pins:
        media = [item for item in pin.media if item.start < len(pin.tokens)]
        padding = [0] * max([1, *(item.end - len(pin.tokens) for item in media)])
        hit = rig.cache.match(pin.tokens + padding, pin.scope, media=media)
        require(hit >= pin.num_committed, Check.HOLDS_STAY, "{} hits {} tokens", pin.handle, hit)
    if any(
        event.reason == "pin" and event.request != "expected" for event in rig.events
    ):  # a later shrink ends no pin
        held = [{*chain(*tables)} - {NO_BLOCK} for tables in zip(*map(rig.tables, rig.pins))]
        over = held and room.exceeds_share(rig, lambda g: len(held[g]), rig.config.pin_budget)
        require(not over, Check.PINS_WITHIN_BUDGET, "pins hold {}", held)


def _lost_a_block(rig: Rig, shadow: Shadow) -> bool:
    """A block is dropped whole, so also for tokens or media that are not the pin's."""
    dropped = {(e.group, b) for e in rig.events if isinstance(e, SubtreeReleased) for b in e.blocks}
    return any(
        (event.group, block) in dropped
        for event in rig.events
        if isinstance(event, Released) and event.sequence == shadow.handle.id
        for block in event.blocks
    )


def _check_handles(rig: Rig) -> None:
    size, shadows = rig.layout.tokens_per_block, rig.shadows
    running, known = sorted(rig.model.sequences), sorted(shadow.handle.id for shadow in shadows)
    check = Check.REFUSAL_CHANGES_NOTHING if rig.refused else Check.HANDLES_AGREE
    require(running == known, check, "{} are running, and the engine has {}", running, known)
    for shadow in shadows:
        handle, tables = shadow.handle, rig.tables(shadow)
        shown = (handle.tokens, handle.num_tokens, handle.num_committed_tokens, handle.block_ids)
        same = shown == (shadow.tokens, shadow.length, shadow.num_committed, tables[0])
        require(same, check, "{} shows {}", handle, shown)
        length = shadow.num_committed if shadow in rig.pins else shadow.length
        num_blocks = max(-(-length // size), shadow.num_kept_blocks)
        for group, layout, table in zip(rig.attention, rig.layout.groups, tables):
            first = layout.first_needed_block(max(shadow.num_committed, shadow.num_loaded), size)
            shape = (table.count(NO_BLOCK), len(table)) == (first, num_blocks)
            usable = all(map(blocks.ids(rig.layout, group).__contains__, table[first:]))
            require(shape and usable, check, "{} has {}", handle, table)
        if shadow in rig.holds:
            in_place = shadow.fixed_tables == tables
            require(in_place, Check.HOLDS_STAY, "{} moved to {}", handle, tables)
        elif rig.config.stable_tables and shadow not in rig.pins:
            for old, new in zip(shadow.fixed_tables or (), tables):
                same = all(now in (given, NO_BLOCK) for given, now in zip(old, new))
                require(same, Check.TABLES_ARE_STABLE, "{} has become {}", old, new)
            shadow.fixed_tables = [table[:] for table in tables]


def _check_sharing(rig: Rig, snapshot: Snapshot) -> None:
    for run in snapshot.runs:
        for index, block in () if run.written else enumerate(run.blocks, run.start):
            has_writer = rig.writers_of(run.group, index, block)
            require(has_writer, Check.UNWRITTEN_HAS_WRITER, "nobody will write {}", run)
    for duplicate in snapshot.duplicates:
        listed = any(duplicate.twin in view.tables[duplicate.group] for view in snapshot.sequences)
        require(listed, Check.NO_IDLE_TWIN, "no table lists the twin of {}", duplicate)
    if rig.layout.shared_blocks:
        uses = {(block, run.group) for run in snapshot.runs for block in run.blocks}
        for view in snapshot.sequences:
            uses |= {(b, g) for g, table in enumerate(view.tables) for b in table if b != NO_BLOCK}
        require(len(dict(uses)) == len(uses), Check.HANDLES_AGREE, "groups use {}", sorted(uses))


def _check_bytes(rig: Rig) -> None:
    size = rig.layout.tokens_per_block
    readers = [  # a follower reads nothing until its step runs
        shadow
        for shadow in rig.shadows
        if all(leader.num_written >= end * size for leader, end in shadow.awaited.items())
    ]
    for group in rig.attention:
        wanted: list[tuple[Sequence[int], list[int]]] = [
            (run.blocks, own)
            for run, _, own in rig.runs
            if run.group == group and run.blocks and run.written
        ]
        for shadow in readers:
            table = rig.tables(shadow)[group]
            first = table.count(NO_BLOCK)
            wanted.append((table[first:], shadow.labels[first * size : shadow.num_written]))
        for store in rig.stores:
            _read_back(store, group, wanted, size)


def _read_back(
    store: Store, group: int, wanted: list[tuple[Sequence[int], list[int]]], size: int
) -> None:
    found = store.read(group, [block for ids, _ in wanted for block in ids]) if wanted else []
    offset = 0
    for ids, labels in wanted:
        intact = found[offset : offset + len(labels)] == labels
        detail = "blocks {} of group {} have other KV in the {}"
        require(intact, Check.BYTES_READ_BACK, detail, ids, group, type(store).__name__)
        offset += len(ids) * size


def _check_new_labels(rig: Rig, before: list[LabelledRun]) -> None:
    cached, engines = cached_labels(rig.runs), rig.sequences + rig.ended
    allowed = (s.labels[: max(s.num_committed, s.num_scheduled)] for s in engines if s.may_store)
    _require_among(cached - cached_labels(before), allowed)
    written = [cached_labels(r for r in runs if r.run.written) for runs in (before, rig.runs)]
    _require_among(written[1] - written[0], (s.labels[: s.num_committed] for s in engines))
    for event in rig.events:
        if isinstance(event, Detached):
            explained = rig.is_dropped is not None or rig.holds
            require(explained, Check.COMMITTED_IS_CACHED, "no cause for {}", event)
    for shadow in filter(rig.is_storing, rig.sequences):
        whole = shadow.num_committed - shadow.num_committed % rig.layout.tokens_per_block
        if whole and not _is_stalled(rig, shadow, shadow.labels[:whole], before):
            last = shadow.labels[whole - 1]
            stored = all(
                (group, last) in cached or whole < shadow.num_loaded  # it holds no such block
                for group in rig.attention
            )
            require(stored, Check.COMMITTED_IS_CACHED, "{} is not cached", shadow.handle)


def _require_among(added: set[tuple[int, int]], allowed: Iterable[list[int]]) -> None:
    if added:
        known = set().union(*allowed)
        stray = Counter(group for group, label in added if label not in known)
        require(not stray, Check.ONLY_COMMITTED_IS_CACHED, "stray tokens, by group: {}", stray)


def _is_stalled(rig: Rig, shadow: Shadow, labels: list[int], before: list[LabelledRun]) -> bool:
    """Whether another's unwritten block kept it out, and no commit since could make up for it."""
    size, tables = rig.layout.tokens_per_block, rig.tables(shadow)
    unwritten = unwritten_along(before + rig.runs, labels, size)
    in_the_way = any(tables[group][index] != block for group, index, block in unwritten)
    # A window's path cannot start anew while a beam or a hold still needs earlier blocks.
    relatives = sum(other.family == shadow.family for other in rig.sequences + rig.holds)
    if in_the_way or (shadow.stalled_at and rig.has_windows and relatives > 1):
        shadow.stalled_at = len(labels)
    return shadow.stalled_at == len(labels)
