"""The invariants of a whole state. They cost a pass over the pool, so tests call them."""

from collections import Counter
from itertools import pairwise

from .blocks import GroupModel, Place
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
    for space in state.layout.spaces:
        listed: Counter[int] = Counter()
        cached: list[int] = []
        for index in space:
            group = state.groups[index]
            tables = [held_blocks(sequence.tables[index]) for sequence in state.sequences.values()]
            held = Counter(block for table in tables for block in group.with_twins(table))
            own = {*held, *(b for b, place in enumerate(group.position_of) if place is not None)}
            for block in own.intersection([*listed, *cached]):
                raise InvariantViolation(Rule.ONE_COPY, "two groups use it", block)
            listed += held
            cached += (block for block in own if group.position_of[block] is not None)
        _check_holders(group, listed, set(cached))
    for index, group in enumerate(state.groups):
        bridge = state.bridge
        _check_positions(group, bridge.position if bridge and bridge.group == index else None)
        _check_parents(group, state.layout.tokens_per_block * TOKEN_BYTES)
        for sequence in state.sequences.values():
            _check_path(group, group.path(held_blocks(sequence.tables[index])))


def _check_holders(group: GroupModel, listed: Counter[int], cached: set[int]) -> None:
    for block, phase in enumerate(group.phase):
        expected = _PHASE_BY_HELD_AND_CACHED[block in listed, block in cached]
        if (group.holders[block], phase) != (listed[block], expected):
            detail = (
                f"it is {phase.value} with {group.holders[block]} holders, "
                f"but {listed[block]} tables list it and it should be {expected.value}"
            )
            raise InvariantViolation(Rule.HOLDERS_COUNTED, detail, block)


def _check_positions(group: GroupModel, bridged: Place | None) -> None:
    parents = {bridged, *(edge[0] for edge in group.edge_of.values())}
    for position, edge in group.edge_of.items():
        block = group.block_at.get(position)
        if group.position_at[edge] != position:
            raise InvariantViolation(Rule.ONE_COPY, "two positions have the same tokens", block)
        if block is not None and group.position_of[block] != position:
            raise InvariantViolation(Rule.ONE_COPY, "it is at two positions", block)
        if block is None and position not in parents:
            raise InvariantViolation(Rule.NO_DEAD_BRANCH, "a leaf has no block")
    for duplicate, twin in group.twin_of.items():
        if (group.phase[duplicate], group.phase[twin]) != (Phase.PRIVATE, Phase.ACTIVE):
            raise InvariantViolation(Rule.ONE_COPY, "it is no duplicate of its twin", duplicate)
    for block in group.unwritten:
        if group.phase[block] is not Phase.ACTIVE:
            raise InvariantViolation(Rule.UNWRITTEN_STAYS_PUT, "nobody will write it", block)


def _check_parents(group: GroupModel, block_bytes: int) -> None:
    for position, block in group.block_at.items():
        parent = group.edge_of[position][0]
        if not isinstance(parent, int):
            continue
        if len(group.edge_of[parent][1]) != block_bytes:
            raise InvariantViolation(Rule.PARENT_FIRST, "its parent is partly filled", block)
        if group.block_at.get(parent) in group.unwritten and block not in group.unwritten:
            raise InvariantViolation(Rule.UNWRITTEN_STAYS_PUT, "its parent is not written", block)
        if not group.kind.needs_ancestors:
            continue
        if parent not in group.block_at:
            raise InvariantViolation(Rule.CHILDREN_FIRST, "its parent has left the tree", block)
        tiers = group.layout.tier_of(group.block_at[parent]), group.layout.tier_of(block)
        if tiers == (Tier.HOST, Tier.DEVICE):
            raise InvariantViolation(Rule.TIERS_ORDERED, "its parent is on the host", block)


def _check_path(group: GroupModel, path: list[int]) -> None:
    """The cached blocks of a table come first, and form one path."""
    for before, block in pairwise(path):
        position = group.position_of[block]
        if position is not None and group.edge_of[position][0] != group.position_of[before]:
            detail = "its parent is not the block before it in a table"
            raise InvariantViolation(Rule.TABLE_AGREES, detail, block)
