"""The invariants of a whole state. They cost a pass over the pool, so tests call them."""

from collections import Counter
from itertools import pairwise

from .blocks import ACTIVE, PRIVATE, GroupModel
from .columns import listed as as_list
from .effects.memory import require_owned
from .lifecycle import Phase
from .rules import InvariantViolation, Rule
from .state import ModelState, held_blocks
from .terms import NO_BLOCK, Tier
from .tree import NOWHERE
from .views import PHASES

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
        cached: set[int] = set()
        for index in space:
            group = state.groups[index]
            held = [b for s in state.sequences.values() for b in held_blocks(s.tables[index])]
            held += _checked_twins(group, held)
            in_tree = group.places.many.position.nonzero()[0].tolist()
            for block in {*held, *in_tree}.intersection([*listed, *cached]):
                raise InvariantViolation(Rule.ONE_COPY, "two groups use it", block)
            listed.update(held)
            cached.update(in_tree)
        _check_holders(group, listed, cached)
    for index, group in enumerate(state.groups):
        bridge = state.bridge
        _check_positions(group, bridge.position if bridge and bridge.group == index else NOWHERE)
        _check_parents(group)
        if state.owners:
            require_owned(state, index, as_list(group.space.many.phase.nonzero()[0]))
        for sequence in state.sequences.values():
            _check_path(group, held_blocks(sequence.tables[index]))


def _checked_twins(group: GroupModel, held: list[int]) -> list[int]:
    """The twin of each held block that is a duplicate."""
    at, twin_position = group.tree.one, group.places.one.twin_position
    positions = [twin_position[block] for block in held if twin_position[block]]
    counted = {p: count for p, count in enumerate(at.num_indirect[: group.tree.end]) if count}
    if (positions or counted) and counted != Counter(positions):
        raise InvariantViolation(Rule.HOLDERS_COUNTED, "the holders of duplicates are miscounted")
    return [at.block[position] for position in positions]


def _check_holders(group: GroupModel, listed: Counter[int], cached: set[int]) -> None:
    at, columns = group.space.one, group.space.many
    in_use = [*columns.phase.nonzero()[0].tolist(), *columns.holders.nonzero()[0].tolist()]
    for block in sorted({*in_use, *listed, *cached}):
        phase, expected = (
            PHASES[at.phase[block]],
            _PHASE_BY_HELD_AND_CACHED[block in listed, block in cached],
        )
        if (at.holders[block], phase) != (listed.get(block, 0), expected):
            detail = (
                f"it is {phase.value} with {at.holders[block]} holders, "
                f"but {listed[block]} tables list it and it should be {expected.value}"
            )
            raise InvariantViolation(Rule.HOLDERS_COUNTED, detail, block)


def _check_positions(group: GroupModel, bridged: int) -> None:
    tree, at, position_of = group.tree, group.tree.one, group.places.one.position
    parents = at.parent[: tree.end].tolist()
    num_children, spare = Counter(parents), set(at.spare[: tree.num_spare])
    for position in range(1, tree.end):
        if position in spare:
            continue
        block = None if at.block[position] == NO_BLOCK else at.block[position]
        if (
            tree.child(parents[position], tree.tokens_at(position), tree.label_at(position))
            != position
        ):
            raise InvariantViolation(Rule.ONE_COPY, "two positions have the same tokens", block)
        if block is not None and position_of[block] != position:
            raise InvariantViolation(Rule.ONE_COPY, "it is at two positions", block)
        if at.num_children[position] != num_children.get(position, 0):
            raise InvariantViolation(Rule.CHILDREN_FIRST, "its children are miscounted", block)
        if block is None and position not in num_children and position != bridged:
            raise InvariantViolation(Rule.NO_DEAD_BRANCH, "a leaf has no block")
    for duplicate, twin in group.twin_of.items():
        if (group.phase_of(duplicate), group.phase_of(twin)) != (PRIVATE, ACTIVE):
            raise InvariantViolation(Rule.ONE_COPY, "it is no duplicate of its twin", duplicate)
    for block in group.unwritten:
        if group.phase_of(block) != ACTIVE:
            raise InvariantViolation(Rule.UNWRITTEN_STAYS_PUT, "nobody will write it", block)


def _check_parents(group: GroupModel) -> None:
    at, host = group.tree.one, group.tiers[Tier.HOST].allowed
    for position, block in group.block_at.items():
        parent = at.parent[position]
        if at.parent[parent] == NOWHERE:  # a root
            continue
        if at.missing[parent]:
            raise InvariantViolation(Rule.PARENT_FIRST, "its parent is partly filled", block)
        if at.unwritten[parent] and not at.unwritten[position]:
            raise InvariantViolation(Rule.UNWRITTEN_STAYS_PUT, "its parent is not written", block)
        if not group.kind.needs_ancestors:
            continue
        if at.block[parent] == NO_BLOCK:
            raise InvariantViolation(Rule.CHILDREN_FIRST, "its parent has left the tree", block)
        if at.block[parent] in host and block not in host:
            raise InvariantViolation(Rule.TIERS_ORDERED, "its parent is on the host", block)


def _check_path(group: GroupModel, blocks: list[int]) -> None:
    """The cached blocks of a table come first, and form one path."""
    at = group.tree.one
    for before, position in pairwise(map(group.place_on_path, blocks)):
        if position and at.parent[position] != before:
            detail = "its parent is not the block before it in a table"
            raise InvariantViolation(Rule.TABLE_AGREES, detail, at.block[position])
