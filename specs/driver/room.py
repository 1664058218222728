"""What fits, counted from the model's blocks and the engine's own records.

In an arena each group's blocks are rounded up to chunks. A chunk with a block that may not move
stays with its group, however empty it is. Which chunks a group owns decides nothing here.
"""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from itertools import count
from operator import add

from kvstate.model import NO_BLOCK, Phase, Tier
from specs.driver import blocks
from specs.driver.rig import Rig

Counts = Callable[[int], int]  # of blocks, for each group


def is_short(rig: Rig, needed: Counts) -> bool:
    """Whether so many more blocks cannot be held."""
    for salt in rig.judged_by_limit:
        return is_over_limit(rig, salt, needed)
    if rig.layout.arena is None:
        return any(
            sum(map(needed, space)) > blocks.num_available(rig.model, space[0])
            for space in rig.layout.spaces
        )
    wanted = [held + needed(group) for group, held in enumerate(num_held(rig))]
    return num_chunks(rig, wanted, anchored(rig)) > rig.model.num_chunks


def is_over_limit(rig: Rig, salt: str | None, needed: Counts) -> bool:
    own = rig.sequences_of(salt)
    return salt in rig.limits and any(
        len({block for s in own for block in s.tables[group]} - {NO_BLOCK}) + needed(group)
        > rig.limits[salt]
        for group in rig.attention
    )


def overflows(rig: Rig, needed: Counts) -> bool:
    """Whether so many blocks would not fit an empty cache."""
    for salt in rig.judged_by_limit:
        return any(needed(group) > rig.limits[salt] for group in rig.attention)
    if rig.layout.arena is None:
        return exceeds_share(rig, needed, 1)
    return num_chunks(rig, map(needed, range(len(rig.layout.groups)))) > rig.model.num_chunks


def exceeds_share(rig: Rig, counts: Counts, share: float) -> bool:
    """Of a space's blocks, or of an arena's bytes."""
    layout = rig.layout
    if layout.arena is not None:
        chunks = sum(Fraction(counts(g), each.per_chunk) for g, each in enumerate(layout.groups))
        return chunks > rig.model.num_chunks * share
    return any(
        sum(map(counts, space)) > len(blocks.ids(layout, space[0])) * share
        for space in layout.spaces
    )


def most_blocks(rig: Rig, num_states: int = 0) -> int:
    """How many more every attention group can have; in an arena, beside states and claims."""
    if rig.layout.arena is None:
        spaces = [space for space in rig.layout.spaces if space[0] in rig.attention]
        return min(blocks.num_available(rig.model, space[0]) // len(space) for space in spaces)
    taken, least = num_promised(rig), anchored(rig)
    for most in count():
        added = [most + 1] * len(rig.attention) + [num_states]
        if num_chunks(rig, map(add, taken, added), least) > rig.model.num_chunks:
            break
    return most


def num_chunks(rig: Rig, counts: Iterable[int], least: Sequence[int] = ()) -> int:
    filled = [-(-each // group.per_chunk) for each, group in zip(counts, rig.layout.groups)]
    return sum(map(max, filled, least) if least else filled)


def num_held(rig: Rig) -> list[int]:
    return [
        sum(map(blocks.phases(rig.model, group).count, (Phase.PRIVATE, Phase.ACTIVE)))
        for group in range(len(rig.layout.groups))
    ]


def num_in_use(rig: Rig, tier: Tier) -> list[int]:
    found = (blocks.phases(rig.model, group, tier) for group in range(len(rig.layout.groups)))
    return [len(phases) - phases.count(Phase.BLANK) for phases in found]


def num_promised(rig: Rig) -> list[int]:
    """What is held or, for a reserved request, its firm blocks and the claims in its events."""
    if not (reservations := rig.model.reservations):
        return num_held(rig)
    counts = []
    for group in range(len(rig.layout.groups)):
        firm = {NO_BLOCK}
        for sequence in rig.model.sequences.values():
            terms = reservations.get(sequence.reservation or 0)
            firm.update(sequence.tables[group][: terms.firm[group] if terms else None])
        counts.append(len(firm) - 1 + sum(terms.claims[group] for terms in reservations.values()))
    return counts


def anchored(rig: Rig) -> list[int]:
    """By group, the chunks with a block of a hold or a stable table, or one that may be written."""
    tables = list(map(rig.tables, rig.holds))
    for shadow in rig.sequences:
        tables.append(own := rig.tables(shadow))
        for group, table in zip(rig.model.groups, () if rig.config.stable_tables else own):
            at, positions = group.tree.one, group.places.one.position
            table[:] = [
                block
                for block in table
                if not (place := positions[block]) or at.missing[place] or at.unwritten[place]
            ]
    return list(map(len, _chunks_of(rig, tables)))


def unmoved(rig: Rig) -> list[list[list[int]]]:
    """The parts of tables that not even a resize may move."""
    found, size = [], rig.layout.tokens_per_block
    for shadow in rig.sequences + rig.holds:
        if shadow in rig.holds or rig.config.stable_tables:
            found.append(rig.tables(shadow))
        elif shadow.num_committed < shadow.length:
            starts = [shadow.num_committed // size] * len(rig.attention) + [0]
            found.append([table[start:] for table, start in zip(rig.tables(shadow), starts)])
    return found


def least_chunks(rig: Rig) -> int:
    """The smallest size that `resize` must accept."""
    chunks = _chunks_of(rig, unmoved(rig))
    needed = num_chunks(rig, num_promised(rig), list(map(len, chunks)))
    return max(len(chunks), needed, *(chunk + 1 for each in chunks for chunk in each))


def _chunks_of(rig: Rig, tables: Sequence[list[list[int]]]) -> list[set[int]]:
    return [
        {block // group.per_chunk for own in tables for block in own[index] if block != NO_BLOCK}
        for index, group in enumerate(rig.layout.groups)
    ]
