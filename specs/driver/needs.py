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
        if never_fits or -(-length // size) - first - shared > num_available(group):
            return True
    return False


def completes_alone(rig: Rig, tokens: Sequence[int], chunk: int | None) -> bool:
    """Whether every chunk of the prompt, and not only the first, fits an empty pool."""
    size, step = rig.layout.tokens_per_block, chunk or len(tokens)
    return all(
        -(-min(done + step, len(tokens)) // size) - group.first_needed_block(done, size)
        <= group.num_blocks
        for group in rig.layout.groups
        for done in range(0, len(tokens), step)
    )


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
        if count and num_new + writers.total() - keepers > num_available(group):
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


def growth_never_fits(rig: Rig, members: Sequence[Shadow], count: int, index: int) -> bool:
    """Whether the beams of one request, grown and committed, would overflow a group alone."""
    size, group = rig.layout.tokens_per_block, rig.layout.groups[index]
    for family in {member.family for member in members}:
        filled, num_own = set[int](), 0
        for beam in (member for member in members if member.family == family):
            length = len(beam.tokens)
            filled.update(
                rig.tables(beam)[index][group.first_needed_block(length, size) : length // size]
            )
            num_own += -(-(length + count) // size) - length // size
        if len(filled) + num_own > group.num_blocks:
            return True
    return False


def blocks_owed(rig: Rig) -> int:
    """The least that reserved requests may still ask of a group without a window."""
    size, owed = rig.layout.tokens_per_block, 0
    for promise in {shadow.promise for shadow in rig.sequences if shadow.promise is not None}:
        beams = [(s.num_committed, len(s.tokens)) for s in rig.sequences if s.promise is promise]
        if promise.covers(beams, windowed=False):
            budget, lengths = promise.budget, sorted(length for _, length in beams)
            final = promise.prompt_length + budget.max_new_tokens + budget.lookahead
            lengths += [max(lengths[0], promise.prompt_length)] * (budget.beam_width - len(beams))
            owed += sum(-(-final // size) + (-length // size) for length in lengths)
    return owed


def pins_are_too_many(rig: Rig, added: Sequence[Sequence[int]], *, cached: bool) -> bool:
    """Whether more pins, on these labels, might exceed the budget. Only whole blocks are shared.

    For prompts that are not `cached` yet, the manager's estimate shares nothing within a window,
    nor with a pin that has media.
    """
    size = rig.layout.tokens_per_block
    standing = [pin for pin in rig.pins if not pin.handle.is_released]
    for group in rig.layout.groups:
        shares = cached or (group.window is None and not any(pin.media for pin in standing))
        whole, num_partial = set[tuple[int, int]](), 0
        for number, labels in enumerate([*(pin.labels for pin in standing), *added]):
            first = group.first_needed_block(len(labels), size)
            ends = labels[(first + 1) * size - 1 :: size]
            whole.update((0 if shares else number, label) for label in ends)
            num_partial += bool(len(labels) % size)
        if len(whole) + num_partial > group.num_blocks * rig.config.pin_budget:
            return True
    return False


def num_available(group: GroupModel) -> int:
    return group.holders[: group.layout.num_blocks].count(0)
