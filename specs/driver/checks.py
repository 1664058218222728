"""The checks that follow every step."""

from array import array
from collections import Counter
from collections.abc import Sequence

from kvstate import Snapshot
from kvstate.manager.reservations import room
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
    _check_pins(rig)
    _check_handles(rig)
    _check_bytes(rig)
    _check_new_labels(rig, before)
    if rig.is_dropped is not None:
        _check_drop(rig, before)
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


def check_empty(rig: Rig, snapshot: Snapshot) -> None:
    core, pool_size = rig.cache._core, sum(group.num_blocks for group in rig.layout.groups)
    left = (snapshot.runs, snapshot.sequences, core.running, core.reservations, core.pins)
    require(not any(left), Check.ENDS_EMPTY, "there is left {}", left)
    available = rig.cache.num_available_blocks
    require(available == pool_size, Check.ENDS_EMPTY, "{} blocks are available", available)
    for group, model in zip(core.groups, rig.model.groups, strict=True):
        tree = group.tree
        litter = (tree.roots, tree._runs, tree.deadlines, group.extra_holders, model.edge_of)
        require(not any(litter), Check.ENDS_EMPTY, "indexes keep {}", litter)
        blanks = sorted(block for tier in group.blanks for block in tier.peek(tier.count))
        require(blanks == list(range(len(model.phase))), Check.ENDS_EMPTY, "blank: {}", blanks)


def _check_counts(rig: Rig) -> None:
    available = cached = 0
    for group, model in zip(rig.cache._core.groups, rig.model.groups, strict=True):
        size, tree = model.layout.num_blocks, group.tree
        for tier, phases in enumerate((model.phase[:size], model.phase[size:])):
            blank, idle, active = map(phases.count, (Phase.BLANK, Phase.IDLE, Phase.ACTIVE))
            counted = (group.blanks[tier].count, tree.num_idle[tier], tree.num_cached[tier])
            detail = "blank, idle and cached are {} in tier {}, and the model has {}"
            agree = counted == (blank, idle, idle + active)
            require(agree, Check.BLOCKS_ADD_UP, detail, counted, tier, phases)
            available += 0 if tier else blank + idle
            cached += idle + active
    told = (rig.cache.num_available_blocks, rig.cache.num_cached_blocks)
    require(told == (available, cached), Check.BLOCKS_ADD_UP, "available and cached are {}", told)


def _check_claims(rig: Rig) -> None:
    core = rig.cache._core
    for group in core.groups if core.reservations else ():
        left = room(core, group)
        require(0 <= left <= group.num_available, Check.RESERVATION_HOLDS, "the room is {}", left)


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
    for group, layout in enumerate(rig.layout.groups):
        wanted: list[tuple[Sequence[int], list[int]]]
        wanted = [
            (run.blocks, own) for run, _, own in rig.runs if run.group == group and run.blocks
        ]
        for shadow in rig.shadows:
            table = rig.tables(shadow)[group]
            first = table.count(NO_BLOCK)
            wanted.append((table[first:], shadow.labels[first * size :]))
        _read_back(rig.list_store, group, wanted, size)
        for store in rig.device_stores:
            on_device = [pair for pair in wanted if pair[0][0] < layout.num_blocks]
            _read_back(store, group, on_device, size)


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
