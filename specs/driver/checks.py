"""The checks that follow every step."""

from array import array
from collections import Counter
from collections.abc import Sequence

from kvstate import Snapshot
from kvstate.model import (
    NO_BLOCK,
    Detached,
    Evicted,
    Moved,
    Phase,
    Released,
    SubtreeReleased,
    Tier,
    check_state,
    expected_hit,
)
from kvstate.model.events import blocks_freed, blocks_taken
from specs.driver import internals, needs
from specs.driver.failures import Check, require
from specs.driver.labels import LabelledRun, cached_labels, label_runs
from specs.driver.rig import Prompt, Rig
from specs.driver.shadow import Shadow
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
    _check_bytes(rig)
    _check_new_labels(rig, before)
    if rig.is_dropped is not None:
        _check_drop(rig, before)
    elif rig.events:
        _check_losses(rig, before)
    if not rig.ended:  # `pin_prompts` evicts, and may then free blocks
        _check_blank_first(rig)
    for observer in rig.observers:
        observer.follow(rig.events, snapshot)


def check_standing(rig: Rig) -> None:
    """What depends on the state alone."""
    check_state(rig.model)
    _check_counts(rig)
    _check_claims(rig)
    for prompt in rig.probes or rig.recent:
        check_match(rig, prompt)
    require(not rig.inbox, Check.REFUSAL_CHANGES_NOTHING, "a lookup emitted {}", rig.inbox)


def check_match(rig: Rig, prompt: Prompt) -> int:
    tokens, scope, media = prompt
    expected = expected_hit(rig.model, array("i", tokens).tobytes(), scope, media)
    matched = rig.cache.match(tokens, scope, media=media)
    detail = "{} matches {} tokens, and the model says {}"
    require(matched == expected, Check.HIT_EQUALS_MODEL, detail, prompt, matched, expected)
    return expected


def check_none_due(rig: Rig) -> None:
    """After a call that applies deadlines, and does nothing else."""
    rig.catch_up()
    rig.priorities.require_none_due(rig.model, rig.clock.now)
    for pin in rig.pins:
        overdue = pin.deadline is not None and pin.deadline <= rig.clock.now
        require(pin.handle.is_released or not overdue, Check.HOLDS_STAY, "{} is due", pin.handle)


def check_empty(rig: Rig, snapshot: Snapshot) -> None:
    left = (snapshot.runs, snapshot.sequences, rig.cache.pins)
    require(not any(left), Check.ENDS_EMPTY, "there is left {}", left)
    blank = [(group.blank, group.host_blank) for group in rig.cache.stats().groups]
    sizes = [(group.num_blocks, group.host_blocks) for group in rig.layout.groups]
    require(blank == sizes, Check.ENDS_EMPTY, "{} blocks are blank", blank)
    litter = [*internals.indexes(rig.cache), *(group.edge_of for group in rig.model.groups)]
    require(not any(litter), Check.ENDS_EMPTY, "indexes keep {}", litter)


def _check_counts(rig: Rig) -> None:
    available = cached = 0
    for told, model in zip(rig.cache.stats().groups, rig.model.groups, strict=True):
        device, host = (
            model.phase[: model.layout.num_blocks],
            model.phase[model.layout.num_blocks :],
        )
        shown = (told.blank, told.private, told.active, told.idle, told.host_blank, told.host_idle)
        counted = (
            *map(device.count, (Phase.BLANK, Phase.PRIVATE, Phase.ACTIVE, Phase.IDLE)),
            *map(host.count, (Phase.BLANK, Phase.IDLE)),
        )
        require(shown == counted, Check.BLOCKS_ADD_UP, "{}, and the model has {}", told, counted)
        available += told.blank + told.idle
        cached += told.active + told.idle + told.host_idle
    totals = (rig.cache.num_available_blocks, rig.cache.num_cached_blocks)
    agree = totals == (available, cached)
    require(agree, Check.BLOCKS_ADD_UP, "available and cached are {}", totals)


def _check_claims(rig: Rig) -> None:
    owed = needs.blocks_owed(rig)
    for group in rig.model.groups if owed else ():
        kept = group.layout.window is not None or owed <= needs.num_available(group)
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
        require(hit >= len(pin.tokens), Check.HOLDS_STAY, "{} hits {} tokens", pin.handle, hit)
    for index, group in enumerate(rig.layout.groups) if rig.pins else ():
        held = {block for pin in rig.pins for block in rig.tables(pin)[index]} - {NO_BLOCK}
        within = len(held) <= group.num_blocks * rig.config.pin_budget
        require(within, Check.PINS_WITHIN_BUDGET, "pins hold {} of group {}", held, index)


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
        shown = (handle.tokens, handle.num_committed_tokens, handle.block_ids)
        same = shown == (shadow.tokens, shadow.num_committed, tables[0])
        require(same, check, "{} shows {}", handle, shown)
        for layout, table in zip(rig.layout.groups, tables, strict=True):
            first = layout.first_needed_block(shadow.num_committed, size)
            shape = (table.count(NO_BLOCK), len(table)) == (first, -(-len(shadow.tokens) // size))
            require(shape and max(table) < layout.num_blocks, check, "{} has {}", handle, table)
        in_place = shadow.fixed_tables in (None, tables)
        require(in_place, Check.HOLDS_STAY, "{} moved to {}", handle, tables)


def _check_bytes(rig: Rig) -> None:
    size = rig.layout.tokens_per_block
    for group in range(len(rig.layout.groups)):
        wanted: list[tuple[Sequence[int], list[int]]]
        wanted = [
            (run.blocks, own) for run, _, own in rig.runs if run.group == group and run.blocks
        ]
        for shadow in rig.shadows:
            table = rig.tables(shadow)[group]
            first = table.count(NO_BLOCK)
            wanted.append((table[first:], shadow.labels[first * size :]))
        for store in rig.stores:
            _read_back(store, group, wanted, size)


def _read_back(
    store: Store, group: int, wanted: list[tuple[Sequence[int], list[int]]], size: int
) -> None:
    found = store.read(group, [block for blocks, _ in wanted for block in blocks]) if wanted else []
    offset = 0
    for blocks, labels in wanted:
        intact = found[offset : offset + len(labels)] == labels
        detail = "blocks {} of group {} have other KV in the {}"
        require(intact, Check.BYTES_READ_BACK, detail, blocks, group, type(store).__name__)
        offset += len(blocks) * size


def _check_new_labels(rig: Rig, before: list[LabelledRun]) -> None:
    size, cached = rig.layout.tokens_per_block, cached_labels(rig.runs)
    if added := cached - cached_labels(before):
        storers = [shadow for shadow in rig.sequences + rig.ended if shadow.may_store]
        allowed = {label for shadow in storers for label in shadow.labels[: shadow.num_committed]}
        stray = Counter(group for group, label in added if label not in allowed)
        require(not stray, Check.ONLY_COMMITTED_IS_CACHED, "stray tokens, by group: {}", stray)
    for event in rig.events:
        if isinstance(event, Detached):
            explained = rig.is_dropped is not None or rig.holds
            require(explained, Check.COMMITTED_IS_CACHED, "no cause for {}", event)
    for shadow in rig.sequences:
        if shadow.may_store and rig.model.sequences[shadow.handle.id].storing:
            whole = shadow.num_committed - shadow.num_committed % size
            stored = not whole or all(
                (group, shadow.labels[whole - 1]) in cached
                for group in range(len(rig.layout.groups))
            )
            require(stored, Check.COMMITTED_IS_CACHED, "{} is not cached", shadow.handle)


def _check_drop(rig: Rig, before: list[LabelledRun]) -> None:
    assert rig.is_dropped is not None
    for run, path, _ in rig.runs:
        require(not rig.is_dropped(run.scope, path), Check.DROP_IS_EXACT, "{} is left", run)
    size, cached = rig.layout.tokens_per_block, cached_labels(rig.runs)
    for run, path, _ in before:
        for index in range(run.start + 1, run.start + len(run.blocks) + 1):
            prefix = path[: index * size]
            spared = rig.is_dropped(run.scope, prefix) or (run.group, prefix[-1]) in cached
            require(spared, Check.DROP_IS_EXACT, "block {} of {} went too", index - 1, run)


def _check_losses(rig: Rig, before: list[LabelledRun]) -> None:
    # A policy may name a whole subtree, and `load` replaces host copies by blocks that it discards.
    excused = {
        event.group
        for event in rig.events
        if (type(event), event.reason) in ((SubtreeReleased, "pressure"), (Evicted, "window"))
    }
    cached = cached_labels(rig.runs)
    for run, _, own in before:
        if run.blocks and run.group not in excused and (run.group, own[-1]) not in cached:
            full = _tiers_filled(rig, run.group)
            too_low = run.priority < rig.config.offload_min_priority
            needed = Tier.DEVICE in full and (Tier.HOST in full or too_low)
            require(needed, Check.LOSS_IS_NEEDED, "{} lost tokens; full were {}", run, full)


def _tiers_filled(rig: Rig, index: int) -> set[Tier]:
    """Those that had no blank block at some moment of the step."""
    group = rig.model.groups[index]
    blank = {block for block, phase in enumerate(group.phase) if phase is Phase.BLANK}
    always = set(map(group.layout.tier_of, blank))
    for event in reversed(rig.events):
        if event.group == index:
            blank = blank - set(blocks_freed(event)) | set(blocks_taken(event))
            always &= set(map(group.layout.tier_of, blank))
    return set(Tier) - always


def _check_blank_first(rig: Rig) -> None:
    squeezed = {
        event.group
        for event in rig.events
        if (isinstance(event, Evicted) and event.tier is Tier.DEVICE and event.reason == "pressure")
        or (isinstance(event, Moved) and event.tier is Tier.HOST)
    }
    for index in squeezed - {e.group for e in rig.events if isinstance(e, SubtreeReleased)}:
        group = rig.model.groups[index]
        full = Phase.BLANK not in group.phase[: group.layout.num_blocks]
        require(full, Check.BLANK_FIRST, "group {} evicted and has blank blocks", index)
