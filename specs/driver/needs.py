"""Whether a refusal is justified, worked out from the model and the engine's own records."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from kvstate import KVCacheManager, OutOfBlocks
from kvstate.model import Phase
from specs.driver import blocks, room, states
from specs.driver.rig import Rig
from specs.driver.shadow import Prompt, Shadow


def has_reservations(rig: Rig) -> bool:
    return any(shadow.promise is not None for shadow in rig.sequences)


def in_an_empty_pool(rig: Rig, prompt: Prompt, terms: dict[str, Any]) -> tuple[bool, bool]:
    """Whether the request would be admitted there, and whether all its chunks would follow."""
    (tokens, scope, media), cache = prompt, KVCacheManager(rig.config)
    if rig.cache.memory_bytes:
        cache.resize(rig.cache.memory_bytes)
    admitted = False
    try:
        sequence = cache.admit(tokens, scope, media=media, **{**terms, "headroom": 0})
        admitted = True
        while rest := tokens[len(sequence.tokens) :][: terms.get("chunk_tokens")]:
            cache.commit(sequence)
            cache.grow([sequence], len(rest))
            cache.resolve([sequence], rest)
    except OutOfBlocks:
        return admitted, False
    return True, True


def admission_is_short(
    rig: Rig, prompt: Prompt, hit: int, length: int, terms: dict[str, Any]
) -> bool:
    size, paths = rig.layout.tokens_per_block, blocks.whole_blocks_of(rig.model, prompt, hit)
    end: int = -(-(length + terms.get("unnamed_tokens", 0)) // size)

    def needed(group: int) -> int:
        if group not in rig.attention:
            return 1
        resumes_at = max(hit, terms.get("loaded_tokens", 0))
        first = rig.layout.groups[group].first_needed_block(resumes_at, size)
        held = [b for b in paths[group][first:] if b is not None]
        num_held = sum(bool(blocks.holders(rig.model, group, b)) for b in held)
        return end - first - num_held + headroom_of(rig, group, terms)

    whole, least = -(-len(prompt[0]) // size), int(rig.layout.arena is not None)
    never_fits = room.overflows(rig, lambda group: whole if rig.keeps_all(group) else least)
    return never_fits or room.is_short(rig, needed)


def headroom_of(rig: Rig, group: int, terms: dict[str, Any]) -> int:
    """It counts once for each space of attention blocks."""
    counts = group in rig.attention and group == blocks.space_of(rig.layout, group)[0]
    return int(terms.get("headroom", 0)) * counts


def num_states(beam_width: int, lookahead: int) -> int:
    """Each beam's live one, and with drafts one for each token of a step."""
    return beam_width * (1 + (lookahead and lookahead + 1))


def growth_is_short(rig: Rig, members: Sequence[Shadow], count: int, draft: bool) -> bool:
    size = rig.layout.tokens_per_block
    num_new = sum(max(0, -(-(m.length + count) // size) - len(rig.tables(m)[0])) for m in members)
    copiers = [m for m in members if m.length % size and not rig.config.stable_tables]

    def needed(group: int) -> int:
        if group in rig.attention:
            added, writers = (
                num_new,
                Counter(rig.tables(m)[group][m.length // size] for m in copiers),
            )
        else:
            added = len(members) * count * draft
            writers = Counter(states.held(rig, member)[0] for member in members)
        # The last holder of a block keeps it, unless it might overwrite cached tokens.
        keepers = sum(
            blocks.phase(rig.model, group, block) is Phase.PRIVATE
            and blocks.holders(rig.model, group, block) == number
            for block, number in writers.items()
        )
        return added + writers.total() - keepers

    return count > 0 and room.is_short(rig, needed)


def forks_are_short(rig: Rig, forked: Sequence[Shadow], pruned: Sequence[Shadow]) -> bool:
    """With stable tables each fork copies a partly filled block. Pruned beams give theirs up."""
    size = rig.layout.tokens_per_block
    count = sum(bool(shadow.length % size) for shadow in forked) - sum(
        all(
            blocks.holders(rig.model, group, table[shadow.length // size]) == 1
            for group, table in enumerate(rig.tables(shadow))
        )
        for shadow in pruned
        if shadow.length % size
    )
    return room.is_short(rig, lambda group: count)


def dummies_are_short(rig: Rig, lengths: Sequence[int], beam_width: int, drafts: int) -> bool:
    size = rig.layout.tokens_per_block
    count = sum(n // size + beam_width * -(-(n % size + drafts) // size) for n in lengths)
    if rig.layout.arena is not None:
        return count > room.most_blocks(rig, len(lengths) * num_states(beam_width, drafts))
    return has_reservations(rig) or room.is_short(
        rig,
        lambda g: count if g in rig.attention else len(lengths) * num_states(beam_width, drafts),
    )


def skip_is_due(rig: Rig, shadow: Shadow, end: int) -> bool:
    """Whether nothing can excuse a sequence from skipping to a hit that ends here."""
    size = rig.layout.tokens_per_block
    kept = shadow.length // size
    would_swap = rig.config.stable_tables and len(rig.tables(shadow)[0]) > kept
    if would_swap or shadow.stalled_at or has_reservations(rig) or not rig.is_storing(shadow):
        return False
    if room.is_over_limit(rig, shadow.scope.salt, lambda group: end // size - kept):
        return False
    return not rig.has_states and not room.is_short(rig, lambda group: end // size - kept)


def growth_is_promised(rig: Rig, members: Sequence[Shadow], count: int, draft: bool) -> bool:
    def has_states_for(beam: Shadow, lookahead: int) -> bool:
        added = count * (draft and rig.has_states and beam in members)
        return len(beam.states) + added <= num_states(1, lookahead)

    return all(
        promise is not None
        and all(has_states_for(beam, promise.budget.lookahead) for beam in _beams(rig, promise))
        and promise.covers(
            [beam.extent(count * (beam in members)) for beam in _beams(rig, promise)],
            rig.has_windows,
        )
        for promise in {member.promise for member in members}
    )


def forks_are_promised(rig: Rig, forked: Sequence[Shadow], pruned: Sequence[Shadow]) -> bool:
    promise = forked[0].promise if forked else None
    if promise is None or any(shadow.promise is not promise for shadow in (*forked, *pruned)):
        return False
    beams = [beam for beam in (*_beams(rig, promise), *forked) if beam not in pruned]
    is_past_prompt = all(beam.length >= promise.prompt_length for beam in forked)
    # A copy that is made at once counts as the first token's copy on write does.
    return is_past_prompt and promise.covers([beam.extent(1) for beam in beams], rig.has_windows)


def growth_never_fits(rig: Rig, members: Sequence[Shadow], count: int, draft: bool) -> bool:
    """Whether the beams of one request, grown and committed, would overflow the cache alone."""
    size = rig.layout.tokens_per_block

    def needed(beams: list[Shadow], group: int) -> int:
        if group not in rig.attention:
            return len(beams) * (1 + count * draft)
        filled, num_own = set[int](), 0
        for beam in beams:
            committed = max(0, beam.length - beam.shift)
            first = rig.layout.groups[group].first_needed_block(committed, size)
            filled.update(rig.tables(beam)[group][first : beam.length // size])
            num_own += -(-(beam.length + count) // size) - beam.length // size
        return len(filled) + num_own

    families = ([m for m in members if m.family == own] for own in {m.family for m in members})
    return any(room.overflows(rig, partial(needed, beams)) for beams in families)


def blocks_owed(rig: Rig) -> int:
    """The least that reserved requests may still ask of a group without a window."""
    size, owed = rig.layout.tokens_per_block, 0
    for promise in {shadow.promise for shadow in rig.sequences if shadow.promise is not None}:
        beams = _beams(rig, promise)
        if promise.covers([beam.extent() for beam in beams], windowed=False):
            budget = promise.budget
            lengths = sorted(max(s.length, s.num_kept_blocks * size) for s in beams)
            final = promise.prompt_length + budget.max_new_tokens + budget.lookahead
            lengths += [max(lengths[0], promise.prompt_length)] * (budget.beam_width - len(beams))
            owed += sum(-(-final // size) + (-length // size) for length in lengths)
    return owed


def pins_are_too_many(rig: Rig, added: Sequence[Sequence[int]], *, cached: bool) -> bool:
    """Whether more pins, on these labels, might exceed the budget. Only whole blocks are shared.

    For prompts that are not `cached` yet, the manager's estimate shares nothing with a pin that
    has media.
    """
    size = rig.layout.tokens_per_block
    standing = [pin for pin in rig.pins if not pin.handle.is_released]
    shares = cached or not any(pin.media for pin in standing)

    def needed(group: int) -> int:
        whole, num_partial = set[tuple[int, int]](), 0
        for number, labels in enumerate([*(pin.labels for pin in standing), *added]):
            first = rig.layout.groups[group].first_needed_block(len(labels), size)
            if group not in rig.attention:
                first = (len(labels) - 1) // size
            ends = labels[(first + 1) * size - 1 :: size]
            whole.update((0 if shares else number, label) for label in ends)
            num_partial += bool(len(labels) % size)
        return len(whole) + num_partial

    return room.exceeds_share(rig, needed, rig.config.pin_budget)


def _beams(rig: Rig, promise: object) -> list[Shadow]:
    return [shadow for shadow in rig.sequences if shadow.promise is promise]
