"""The invariants of a whole state. They cost a pass over the pool, so tests call them."""

from collections import Counter
from itertools import pairwise

from .blocks import GroupModel
from .lifecycle import Phase
from .rules import InvariantViolation, Rule
from .state import ModelState, held_blocks
from .terms import TOKEN_BYTES, Tier

_PHASE_BY_HELD_AND_CACHED = {
    (False, False): Phase.BLANK,
    (True, False): Phase.PRIVATE,
    (True, True): Phase.ACTIVE,
    (False, True): Phase.IDLE,
}


def check_state(state: ModelState) -> None:
    """Raise `InvariantViolation` unless the state keeps every rule."""
    for index, group in enumerate(state.groups):
        tables = [held_blocks(sequence.tables[index]) for sequence in state.sequences.values()]
        _check_holders(group, Counter(block for table in tables for block in table))
        _check_positions(group)
        _check_parents(group, state.layout.tokens_per_block * TOKEN_BYTES)
        for table in tables:
            _check_table(group, table)


def _check_holders(group: GroupModel, listed: Counter[int]) -> None:
    for block, phase in enumerate(group.phase):
        expected = _PHASE_BY_HELD_AND_CACHED[block in listed, group.position_of[block] is not None]
        if (group.holders[block], phase) != (listed[block], expected):
            detail = (
                f"it is {phase.value} with {group.holders[block]} holders, "
                f"but {listed[block]} tables list it and it should be {expected.value}"
            )
            raise InvariantViolation(Rule.HOLDERS_COUNTED, detail, block)


def _check_positions(group: GroupModel) -> None:
    parents = {edge[0] for edge in group.edge_of.values()}
    for position, edge in group.edge_of.items():
        block = group.block_at.get(position)
        if group.position_at[edge] != position:
            raise InvariantViolation(Rule.ONE_COPY, "two positions have the same tokens", block)
        if block is not None and group.position_of[block] != position:
            raise InvariantViolation(Rule.ONE_COPY, "it is at two positions", block)
        if block is None and position not in parents:
            raise InvariantViolation(Rule.NO_DEAD_BRANCH, "a leaf has no block")


def _check_parents(group: GroupModel, block_bytes: int) -> None:
    for position, block in group.block_at.items():
        parent = group.edge_of[position][0]
        if not isinstance(parent, int):
            continue
        if len(group.edge_of[parent][1]) != block_bytes:
            raise InvariantViolation(Rule.PARENT_FIRST, "its parent is partly filled", block)
        if group.layout.window is not None:
            continue
        if parent not in group.block_at:
            raise InvariantViolation(Rule.CHILDREN_FIRST, "its parent has left the tree", block)
        tiers = group.layout.tier_of(group.block_at[parent]), group.layout.tier_of(block)
        if tiers == (Tier.HOST, Tier.DEVICE):
            raise InvariantViolation(Rule.TIERS_ORDERED, "its parent is on the host", block)


def _check_table(group: GroupModel, table: list[int]) -> None:
    """The cached blocks of a table come first, and form one path."""
    for before, block in pairwise(table):
        position = group.position_of[block]
        if position is not None and group.edge_of[position][0] != group.position_of[before]:
            detail = "its parent is not the block before it in a table"
            raise InvariantViolation(Rule.TABLE_AGREES, detail, block)
