"""What a layout and a snapshot from a file must satisfy before a state is built from them."""

import os

import numpy as np

from kvstate.config import MAX_BLOCKS, MAX_GROUPS, MAX_TOKENS_PER_BLOCK
from kvstate.errors import UnreadableInput
from kvstate.model.snapshot import RunView, Snapshot
from kvstate.model.terms import MAX_PRIORITY, NO_BLOCK, TOKEN_BYTES, Blocks, Layout, Tier


def _check_layout(layout: Layout) -> None:
    possible = (
        1 <= layout.tokens_per_block <= MAX_TOKENS_PER_BLOCK
        and 1 <= len(layout.groups) <= MAX_GROUPS
        and all(
            1 <= group.num_blocks <= MAX_BLOCKS
            and 0 <= group.host_blocks <= MAX_BLOCKS
            and layout.reserved_blocks < group.num_blocks
            and not (layout.shared_blocks and group.num_ids != layout.groups[0].num_ids)
            and (group.window is None or 2 <= group.window < 1 << 31)
            for group in layout.groups
        )
    )
    arena = layout.arena
    possible &= not any(group.state for group in (*layout.groups[:1], *layout.groups[:-1])) and (
        arena is None
        or all(
            1 <= arena.num_chunks <= arena.max_chunks
            and group.num_blocks == arena.max_chunks * group.per_chunk
            and group.host_blocks == arena.host_chunks * group.per_chunk
            for group in layout.groups
        )
    )
    _need(possible, "no cache can have this layout")


def require_memory(layout: Layout, *, bytes_per_block: int) -> None:
    """A few bytes of header can ask for any pool, so refuse one that would swamp this machine."""
    num_blocks = sum(group.num_ids for group in layout.groups)
    needed = num_blocks * bytes_per_block
    if needed > memory_limit():
        raise UnreadableInput(
            f"the log is of a cache with {num_blocks:,} blocks; rebuilding it takes at least "
            f"{needed >> 20:,} MiB, which is over a quarter of this machine's memory"
        )


def memory_limit() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


def check_snapshot(snapshot: Snapshot) -> None:
    """It describes a forest over existing blocks. `check_state` knows the deeper rules."""
    layout = snapshot.layout
    _check_layout(layout)
    edges = set()
    cached: dict[tuple[int, Tier], list[Blocks]] = {}
    for index, run in enumerate(snapshot.runs):
        _check_run(snapshot, index, run)
        first_block = run.tokens[: layout.tokens_per_block * TOKEN_BYTES]
        edges.add((run.group, run.scope, run.parent, first_block, run.media))
        if run.tier is not None:
            cached.setdefault((run.group, run.tier), []).append(run.blocks)
    _need(len(edges) == len(snapshot.runs), "two runs of the checkpoint are at one position")
    for (index, tier), lists in cached.items():
        group, ids = layout.groups[index], np.sort(np.concatenate(lists))
        exist = ids[0] >= 0 and ids[-1] < group.num_ids
        in_tier = group.tier_of(ids[0]) == group.tier_of(ids[-1]) == tier
        _need(exist and in_tier, "the checkpoint caches a block that its tier does not have")
        _need(bool(np.diff(ids).all()), "the checkpoint caches a block twice")
    numbers = [sequence.id for sequence in snapshot.sequences]
    _need(numbers == sorted(set(numbers)), "the checkpoint's sequences are out of order")
    for sequence in snapshot.sequences:
        fits = len(sequence.tables) == len(layout.groups) and all(
            _is_table(table, group.num_blocks)
            for table, group in zip(sequence.tables, layout.groups, strict=True)
        )
        _need(fits, f"sequence {sequence.id} of the checkpoint has an impossible table")
    _check_ledger(snapshot)
    _check_chunks(snapshot)


def _check_chunks(snapshot: Snapshot) -> None:
    arena, chunks = snapshot.layout.arena, snapshot.chunks
    sound = arena is None and chunks is None
    if arena is not None and chunks is not None:
        ids = np.frombuffer(b"".join(chunks.owned), np.uint32)
        on_host = (ids >= arena.max_chunks) & (ids < arena.max_chunks + arena.host_chunks)
        sound = (
            1 <= chunks.num_chunks <= arena.max_chunks
            and len(chunks.owned) == len(snapshot.layout.groups)
            and len(np.unique(ids)) == np.count_nonzero((ids < chunks.num_chunks) | on_host)
            and len(np.unique(ids)) == len(ids)
        )
    _need(sound, "the checkpoint's chunks are not those of its arena")


def _check_ledger(snapshot: Snapshot) -> None:
    groups, members = (
        snapshot.layout.groups,
        {s.reservation for s in snapshot.sequences if s.reservation},
    )
    sound = sorted(members) == [view.id for view in snapshot.reservations] and all(
        len(view.firm) == len(view.claims) == len(groups) for view in snapshot.reservations
    )
    _need(sound, "the checkpoint's reservations are not those of its sequences")
    for view in snapshot.duplicates:
        exists = (
            view.group < len(groups) and max(view.block, view.twin) < groups[view.group].num_blocks
        )
        _need(exists, "the checkpoint has a duplicate that is no device block")


def _check_run(snapshot: Snapshot, index: int, run: RunView) -> None:
    block_bytes = snapshot.layout.tokens_per_block * TOKEN_BYTES
    num_positions = -(-len(run.tokens) // block_bytes)
    sound = (
        run.group < len(snapshot.layout.groups)
        and num_positions > 0
        and len(run.blocks) == (0 if run.tier is None else num_positions)
        and run.priority <= MAX_PRIORITY
    )
    _need(sound, f"run {index} of the checkpoint is malformed")
    if run.parent is None:
        follows = run.start == 0
    else:
        parent = snapshot.runs[min(run.parent, index)]
        follows = (
            run.parent < index
            and (parent.group, parent.scope) == (run.group, run.scope)
            and len(parent.tokens) == (run.start - parent.start) * block_bytes
        )
    _need(follows, f"run {index} of the checkpoint does not follow its parent")


def _is_table(table: Blocks, num_blocks: int) -> bool:
    held = table[table.count(NO_BLOCK) :]
    return not held or (min(held) >= 0 and max(held) < num_blocks and len(set(held)) == len(held))


def _need(holds: bool, otherwise: str) -> None:
    if not holds:
        raise UnreadableInput(otherwise)
