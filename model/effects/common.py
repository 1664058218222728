"""Checks and edits that several events share."""

from collections.abc import Sequence

from .. import events as ev
from ..blocks import GroupModel
from ..rules import InvariantViolation, Rule
from ..state import ModelState, SequenceModel
from ..terms import TOKEN_BYTES, Tier


def need(holds: bool, rule: Rule, detail: str, block: int | None = None) -> None:
    if not holds:
        raise InvariantViolation(rule, detail, block)


def need_in_table(table: list[int], start: int, blocks: list[int]) -> None:
    listed = start >= 0 and table[start : start + len(blocks)] == blocks
    need(listed, Rule.TABLE_AGREES, f"the table has other blocks from index {start}", blocks[0])


def need_freed(claimed: Sequence[int], actual: list[int]) -> None:
    if list(claimed) != actual:
        block = min(set(claimed) ^ set(actual), default=None)
        raise InvariantViolation(Rule.FREED_IS_EXACT, "`freed` is wrong about it", block)


def blocks_in(group: GroupModel, named: Sequence[int], tier: Tier) -> list[int]:
    blocks = list(named)
    group.require_tier(blocks, tier)
    return blocks


def running(state: ModelState, number: int | None) -> SequenceModel:
    if number is None or number not in state.sequences:
        raise InvariantViolation(Rule.KNOWN_SEQUENCE, f"sequence {number} is not running")
    return state.sequences[number]


def actors(state: ModelState, event: ev.Event) -> tuple[GroupModel, SequenceModel, list[int]]:
    sequence = running(state, event.sequence)
    return state.groups[event.group], sequence, sequence.tables[event.group]


def is_full(state: ModelState, group: GroupModel, position: int) -> bool:
    return len(group.edge_of[position][1]) == state.layout.tokens_per_block * TOKEN_BYTES


def hand_over(
    state: ModelState, event: ev.Deduplicated | ev.Moved, old: list[int], new: list[int]
) -> None:
    """Every holder of an old block holds the new one instead."""
    group, own, _ = actors(state, event)
    alone = all(group.holders[block] == 1 for block in old)
    for sequence in [own] if alone else state.sequences.values():
        table = sequence.tables[event.group]
        for index, block in enumerate(table[event.start : event.start + len(old)]):
            if block == old[index]:
                table[event.start + index] = new[index]
    for before, after in zip(old, new, strict=True):
        group.holders[after] += group.holders[before]
        group.holders[before] = 0
