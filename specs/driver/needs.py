"""Whether a refusal is justified, worked out from the model and the engine's own records."""

from array import array
from collections import Counter
from collections.abc import Sequence

from kvstate.model import Phase
from kvstate.model.blocks import GroupModel
from kvstate.model.lookup import whole_block_hit
from specs.driver.rig import Prompt, Rig
from specs.driver.shadow import Shadow


def has_reservations(rig: Rig) -> bool:
    return any(shadow.promise is not None for shadow in rig.sequences)


def admission_is_short(rig: Rig, prompt: Prompt, hit: int, length: int) -> bool:
    (tokens, scope, media), size = prompt, rig.layout.tokens_per_block
    packed = array("i", tokens[:-1]).tobytes()
    paths = whole_block_hit(rig.layout, rig.model.groups, scope, packed, media)
    for group, path in zip(rig.model.groups, paths, strict=True):
        first = group.layout.first_needed_block(hit, size)
        shared = sum(bool(group.holders[group.block_at[position]]) for position in path[first:])
        never_fits = group.layout.window is None and len(tokens) > group.layout.num_blocks * size
        if never_fits or -(-length // size) - first - shared > _available(group):
            return True
    return False


def growth_is_short(rig: Rig, members: Sequence[Shadow], count: int) -> bool:
    size = rig.layout.tokens_per_block
    lengths = [len(member.tokens) for member in members]
    num_new = sum(-(-(length + count) // size) + (-length // size) for length in lengths)
    for index, group in enumerate(rig.model.groups):
        writers = Counter(rig.tables(m)[index][-1] for m in members if len(m.tokens) % size)
        # The last holder of a block keeps it, unless it might overwrite cached tokens.
        keepers = sum(
            group.phase[block] is Phase.PRIVATE and group.holders[block] == number
            for block, number in writers.items()
        )
        if count and num_new + writers.total() - keepers > _available(group):
            return True
    return False


def growth_is_promised(rig: Rig, members: Sequence[Shadow], count: int) -> bool:
    windowed = any(group.window is not None for group in rig.layout.groups)
    for promise in {member.promise for member in members}:
        beams = [
            (beam.num_committed, len(beam.tokens) + count * (beam in members))
            for beam in rig.sequences
            if beam.promise is promise
        ]
        if promise is None or not promise.covers(beams, windowed):
            return False
    return True


def _available(group: GroupModel) -> int:
    return group.holders[: group.layout.num_blocks].count(0)
