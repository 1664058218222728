"""Whether a step had cause for what it took out of the cache."""

from operator import add

from kvstate.model import Evicted, Moved, Phase, SubtreeReleased, Tier
from kvstate.model.events import blocks_freed, blocks_taken
from specs.driver import blocks, room
from specs.driver.failures import Check, require
from specs.driver.labels import LabelledRun, cached_labels
from specs.driver.rig import Rig

_OF_A_COMMIT = ("commit", "window", "checkpoint")


def check_drop(rig: Rig, before: list[LabelledRun]) -> None:
    assert rig.is_dropped is not None
    for run, path, _ in rig.runs:
        require(not rig.is_dropped(run.scope, path), Check.DROP_IS_EXACT, "{} is left", run)
    size, cached = rig.layout.tokens_per_block, cached_labels(rig.runs)
    for run, path, _ in before:
        for index in range(run.start + 1, run.start + len(run.blocks) + 1):
            prefix = path[: index * size]
            spared = rig.is_dropped(run.scope, prefix) or (run.group, prefix[-1]) in cached
            require(spared, Check.DROP_IS_EXACT, "block {} of {} went too", index - 1, run)


def check_losses(rig: Rig, before: list[LabelledRun]) -> None:
    # A policy may name a whole subtree, and `load` replaces host copies by blocks that it discards.
    excused = {
        group
        for event in rig.events
        if (type(event), event.reason) in ((SubtreeReleased, "pressure"), (Evicted, "window"))
        for group in blocks.space_of(rig.layout, event.group)
    }
    cached = cached_labels(rig.runs)
    for run, _, own in before:
        is_lost = run.blocks and run.written and (run.group, own[-1]) not in cached
        if is_lost and run.group not in excused:
            full = _tiers_filled(rig, run.group)
            too_low = run.priority < rig.config.offload_min_priority
            too_low |= run.group in rig.priorities.lost_passed_blocks
            needed = Tier.DEVICE in full and (Tier.HOST in full or too_low)
            require(needed, Check.LOSS_IS_NEEDED, "{} lost tokens; full were {}", run, full)


def _tiers_filled(rig: Rig, index: int) -> set[Tier]:
    """Those that had no blank block at some moment of the step."""
    if rig.layout.arena is not None:
        return {Tier.DEVICE, *[Tier.HOST] * _host_arena_filled(rig)}  # see `check_blank_first`
    blank = {
        block
        for tier in Tier
        for block in blocks.ids(rig.layout, index, tier)
        if blocks.phase(rig.model, index, block) is Phase.BLANK
    }
    tier_of = rig.layout.groups[index].tier_of
    always = set(map(tier_of, blank))
    for event in reversed(rig.events):
        if event.group in blocks.space_of(rig.layout, index):
            blank = blank - set(blocks_freed(event)) | set(blocks_taken(event))
            always &= set(map(tier_of, blank))
    return set(Tier) - always


def _host_arena_filled(rig: Rig) -> bool:
    """Whether its blocks needed all its chunks at some moment of the step."""
    assert rig.layout.arena is not None
    counts = room.num_in_use(rig, Tier.HOST)
    most = room.num_chunks(rig, counts)
    for event in reversed(rig.events):
        first = rig.layout.groups[event.group].num_blocks
        counts[event.group] += sum(block >= first for block in blocks_freed(event))
        counts[event.group] -= sum(block >= first for block in blocks_taken(event))
        most = max(most, room.num_chunks(rig, counts))
    return most == rig.layout.arena.host_chunks


def check_blank_first(rig: Rig) -> None:
    """A batch's commit may evict for one member's state, and then free the next one's blocks."""
    squeezed, freed_later = [], [0] * len(rig.layout.groups)
    for event in rig.events:
        is_evicted = isinstance(event, Evicted) and event.reason == "pressure"
        is_offloaded = isinstance(event, Moved) and event.tier is Tier.HOST
        if is_offloaded or (is_evicted and event.tier is Tier.DEVICE):
            squeezed.append(event.group)
        elif squeezed and event.reason in _OF_A_COMMIT and event.tier is Tier.DEVICE:
            freed_later[event.group] += len(blocks_freed(event))
    subtrees = [event.group for event in rig.events if isinstance(event, SubtreeReleased)]
    if rig.layout.arena is not None:
        if squeezed and not subtrees:
            counts = list(map(add, room.num_in_use(rig, Tier.DEVICE), freed_later))
            counts[squeezed[-1]] += 1
            kept_free = map(add, room.num_promised(rig), rig.headroom)
            needed = room.num_chunks(rig, map(max, counts, kept_free), rig.anchored)
            require(needed > rig.model.num_chunks, Check.BLANK_FIRST, "the last victim would fit")
        return
    for index in set(squeezed).difference(*(blocks.space_of(rig.layout, g) for g in subtrees)):
        full = blocks.phases(rig.model, index).count(Phase.BLANK) <= freed_later[index]
        require(full, Check.BLANK_FIRST, "group {} evicted and has blank blocks", index)
