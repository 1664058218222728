"""How full a cache is: in blocks for each space of ids, and in bytes for an arena."""

from typing import NamedTuple

from kvstate.model import Layout
from kvstate.state import LiveState
from kvstate.state.tree import DEVICE, HOST

ARENA = -1  # in place of a space


class Counts(NamedTuple):
    """A group in an arena has the size of the chunks that it owns."""

    held: int = 0
    idle: int = 0
    on_host: int = 0
    size: int = 0
    host_size: int = 0


def counts_of(state: LiveState) -> dict[int, Counts]:
    counts = {}
    for number, (space, groups) in enumerate(state.spaces.items()):
        used = idle = on_host = 0
        for group in groups:
            used += group.num_in_use[DEVICE]
            idle += group.tree.num_idle[DEVICE]
            on_host += group.num_in_use[HOST]
        sizes = (used + space.blanks[DEVICE].count, on_host + space.blanks[HOST].count)
        counts[number] = Counts(used - idle, idle, on_host, *sizes)
    if state.arenas:
        weighed = list(zip(counts.values(), bytes_per_block(state.layout)))
        in_use = (sum(own[field] * each for own, each in weighed) for field in range(3))
        counts[ARENA] = Counts(*in_use, *(a.num_chunks * a.chunk_bytes for a in state.arenas))
    return counts


def bytes_per_block(layout: Layout) -> list[int]:
    """What a block of each group takes of the arena, with its padding. Zeros without an arena."""
    arena = layout.arena
    return [arena.chunk_bytes // group.per_chunk if arena else 0 for group in layout.groups]


def pools_of(layout: Layout) -> range:
    """The spaces that can run full."""
    return range(ARENA, ARENA + 1) if layout.arena else range(len(layout.spaces))
