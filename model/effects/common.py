"""Checks and edits that several events share."""

from collections.abc import Sequence

from .. import events as ev
from ..blocks import GroupModel
from ..columns import Ids, Mask, first, ids_of, listed
from ..rules import InvariantViolation, Rule
from ..state import ModelState, SequenceModel
from ..terms import Blocks, Tier

DEVICE, HOST = Tier.DEVICE, Tier.HOST


def need(holds: object, rule: Rule, detail: str, block: int | None = None) -> None:
    """The events of every decode step raise by themselves instead, which saves the call."""
    if not holds:
        raise InvariantViolation(rule, detail, block)


def forbid(faulty: Mask, rule: Rule, detail: str, ids: Ids) -> None:
    if (block := first(ids, faulty)) is not None:
        raise InvariantViolation(rule, detail, block)


def need_in_table(table: Blocks, start: int, blocks: Blocks) -> None:
    if start < 0 or table[start : start + len(blocks)] != blocks:
        detail = f"the table has other blocks from index {start}"
        raise InvariantViolation(Rule.TABLE_AGREES, detail, blocks[0])


def need_freed(claimed: Sequence[int], ids: Ids | None) -> None:
    if (claimed or ids is not None) and list(claimed) != (actual := listed(ids).tolist()):
        block = min(set(claimed) ^ set(actual), default=None)
        raise InvariantViolation(Rule.FREED_IS_EXACT, "`freed` is wrong about it", block)


def running(state: ModelState, number: int | None) -> SequenceModel:
    if number is None or number not in state.sequences:
        raise InvariantViolation(Rule.KNOWN_SEQUENCE, f"sequence {number} is not running")
    return state.sequences[number]


def actors(state: ModelState, event: ev.Event) -> tuple[GroupModel, SequenceModel, Blocks]:
    sequence = running(state, event.sequence)
    return state.groups[event.group], sequence, sequence.tables[event.group]


def goes_on(group: GroupModel, table: Blocks, index: int) -> bool:
    """Whether the table's path reaches past this index."""
    return any(map(group.place_on_path, table[index + 1 : index + 2]))


def hand_over(
    state: ModelState, event: ev.Deduplicated | ev.Moved, old: Blocks, new: Blocks
) -> None:
    """Every holder of an old block holds the new one instead."""
    group, start, end = state.groups[event.group], event.start, event.start + len(old)
    counts = group.holders_of(ids := ids_of(old))
    num_left = group.total_holders(ids)
    for number in state.lineup.around(event.sequence):
        table = state.sequences[number].tables[event.group]
        if table[start:end] == old:
            table[start:end] = new
            num_left -= len(old)
        else:
            for index, block in enumerate(table[start:end]):
                if block == old[index]:
                    table[start + index] = new[index]
                    num_left -= 1
        if not num_left:
            break
    group.add_holders(ids_of(new), counts)
    group.set_holders(ids, 0)
