"""What the fake engine's calls share: writing labels as a model writes KV, and meeting refusals."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from kvstate import InvalidArgument, OutOfBlocks, RequestTooLarge
from kvstate.model import NO_BLOCK
from specs.driver import blocks, states
from specs.driver.checks import check_none_due
from specs.driver.failures import Check, must_refuse, require
from specs.driver.labels import unwritten_along
from specs.driver.rig import Rig
from specs.driver.shadow import Handle, Shadow
from specs.driver.sharing import OverLimit, within_limits

T = TypeVar("T")
NONSENSE = 0


def as_foretold(rig: Rig, foretold: bool, call: Callable[[], T]) -> T | OutOfBlocks:
    check_none_due(rig)
    caused = [event for event in rig.events if event.reason != "expire"]
    require(not caused, Check.REFUSAL_CHANGES_NOTHING, "asking emitted {}", caused)
    result: T | OutOfBlocks
    try:
        result = within_limits(rig, call)
    except OutOfBlocks as refusal:
        result, rig.refused = refusal, True
    rig.catch_up()
    require(foretold != rig.refused, Check.ASKING_AGREES, "the answer was {}", foretold)
    return result


def accepted(
    rig: Rig, call: Callable[[], object], *, invalid: object, unsure: bool = False
) -> bool:
    """Make a call that must be refused if it is `invalid`, and may be if the engine is `unsure`."""
    if invalid:
        must_refuse(call)
        rig.refused = True
        return False
    try:
        call()
    except InvalidArgument:
        if not unsure:
            raise
        rig.refused = True
    rig.catch_up()
    return not rig.refused


def check_kind(refusal: OutOfBlocks, *, may: bool, must: bool) -> None:
    right = may if isinstance(refusal, RequestTooLarge) else not must
    right |= isinstance(refusal, OverLimit)
    require(right, Check.TOO_LARGE_IS_EXACT, "it raised {!r}", refusal)


def own_slots(rig: Rig, handle: Handle) -> list[list[int]]:
    return [handle.slots(group=group).tolist() for group in range(len(rig.layout.groups))]


def take_slots(rig: Rig, starts: list[tuple[Shadow, int]], given: list[list[int]]) -> None:
    """Use the slots that the manager gave for each sequence's tokens from its start on."""
    size = rig.layout.tokens_per_block
    if rig.has_states:
        states.take_slots(rig, starts, given[-1])
    for group, found in zip(rig.attention, given):
        slots = [
            slot
            for shadow, start in starts
            for slot in slots_of(rig, shadow, group, start, shadow.length)
        ]
        require(found == slots, Check.HANDLES_AGREE, "slots {}, not {}", found, slots)
        for block in {slot // size for slot in slots if slot >= 0}:
            count = blocks.holders(rig.model, group, block)
            if rig.config.stable_tables:  # holds and pins read only the slots before these
                count = sum(block in rig.tables(other)[group] for other in rig.sequences) or 1
            require(count == 1, Check.ONE_WRITER, "others hold block {} of group {}", block, group)
        if any(shadow.late or len(shadow.labels) < shadow.length for shadow, _ in starts):
            put(rig, group, slots, [NONSENSE] * len(slots))
    for shadow, _ in starts:
        keep_up(rig, shadow)


def keep_up(rig: Rig, shadow: Shadow) -> None:
    if not shadow.late:
        write(rig, shadow, len(shadow.labels))
        if rig.has_states:
            states.compute(rig, shadow, shadow.length)


def run_step(rig: Rig, shadow: Shadow, end: int) -> None:
    """Write the first `end` labels. The step also writes the blocks that they rest on."""
    for leader, num_blocks in shadow.awaited.items():
        if not leader.handle.is_released:
            write(rig, leader, num_blocks * rig.layout.tokens_per_block)
    shadow.awaited = {}
    write(rig, shadow, end)
    if rig.has_states:
        states.compute(rig, shadow, end)


def write(rig: Rig, shadow: Shadow, end: int) -> None:
    if (start := shadow.num_written) < end:
        for group in rig.attention:
            put(rig, group, slots_of(rig, shadow, group, start, end), shadow.labels[start:end])
        shadow.num_written = end


def put(rig: Rig, group: int, slots: Sequence[int], labels: Sequence[int]) -> None:
    """Slots behind a window are -1, and take nothing."""
    if pairs := [pair for pair in zip(slots, labels, strict=True) if pair[0] >= 0]:
        for store in rig.stores:
            store.write(group, [slot for slot, _ in pairs], [label for _, label in pairs])


def slots_of(rig: Rig, shadow: Shadow, group: int, start: int, end: int) -> list[int]:
    table, size = rig.tables(shadow)[group], rig.layout.tokens_per_block
    require(len(table) * size >= end, Check.HANDLES_AGREE, "{} is too short", table)
    return [
        -1 if table[at // size] == NO_BLOCK else table[at // size] * size + at % size
        for at in range(start, end)
    ]


def await_writers(rig: Rig, shadow: Shadow) -> None:
    """Note who has yet to write the blocks that it has just reused."""
    reused = shadow.labels[: shadow.num_committed]
    for group, index, block in unwritten_along(rig.runs, reused, rig.layout.tokens_per_block):
        for leader in rig.writers_of(group, index, block):
            shadow.awaited[leader] = max(shadow.awaited.get(leader, 0), index + 1)


def leaders(rig: Rig, shadow: Shadow) -> list[Shadow]:
    """Those that have not committed what it reuses."""
    size = rig.layout.tokens_per_block
    return [leader for leader, end in shadow.awaited.items() if leader.num_committed < end * size]


def followers(rig: Rig, leader: Shadow) -> list[Shadow]:
    """Those that rest on its scheduled tokens, directly or through each other."""
    found = [leader]
    for writer in found:
        found += [s for s in rig.sequences if s not in found and writer in leaders(rig, s)]
    return found[1:]
