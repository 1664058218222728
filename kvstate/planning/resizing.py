"""Whether the arena can have another size, and what stands in the way."""

from kvstate.errors import InvalidArgument, ResizeBlocked
from kvstate.model.terms import check_count
from kvstate.planning.room import largest_holders, promised_blocks
from kvstate.state import LiveState
from kvstate.state.arena import Anchors
from kvstate.state.sequence import SequenceState
from kvstate.state.tree import DEVICE

_MOST_NAMED = 10


def chunks_in(state: LiveState, memory_bytes: int) -> int:
    if (sizes := state.layout.arena) is None:
        raise InvalidArgument("only a cache that was configured with memory_bytes can be resized")
    count = check_count("memory_bytes", memory_bytes, 1, 1 << 62) // sizes.chunk_bytes
    if not len(state.groups) <= count <= sizes.max_chunks:
        least, most = (n * sizes.chunk_bytes for n in (len(state.groups), sizes.max_chunks))
        raise InvalidArgument(
            f"memory_bytes must be from {least:,}, which holds a block of each group, to {most:,}, "
            f"which CacheConfig.max_memory_bytes sets, not {memory_bytes:,}"
        )
    return count


def plan_resize(
    state: LiveState, num_chunks: int, in_use: list[tuple[SequenceState, int]]
) -> Anchors:
    """The chunks that must stay where they are. Raises `ResizeBlocked`.

    `in_use` has the sequences whose blocks may not move, each from the given index on.
    """
    arena, anchors = state.arenas[DEVICE], Anchors(state.layout)
    in_the_way: dict[str, int] = {}
    for sequence, start in in_use:
        for group, table in zip(state.groups, sequence.tables):
            span = range(table.first if group is state.recurrent else start, len(table.blocks))
            anchors.count(sequence, group.index, span, 1)
            end = num_chunks * arena.per_chunk[group.index]
            if count := sum(block >= end for block in table.blocks[span.start :]):
                name = f"{sequence.kind} {sequence.request!r}"
                in_the_way[name] = in_the_way.get(name, 0) + count
    needed = sum(arena.chunks_for(promised_blocks(state), anchors.num_chunks))
    if needed > num_chunks:
        holders = largest_holders(state, range(len(state.groups)))
    elif in_the_way:
        needed = int(anchors.entries.nonzero()[0][-1]) + 1
        holders = dict(sorted(in_the_way.items(), key=lambda pair: -pair[1])[:_MOST_NAMED])
    else:
        return anchors
    raise ResizeBlocked(needed * arena.chunk_bytes, num_chunks * arena.chunk_bytes, 0, holders)
