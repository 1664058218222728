"""The fake engine's calls that give running sequences more tokens, name them or cut them off."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvstate import OutOfBlocks
from specs.driver import blocks, needs, states
from specs.driver.engine import accepted, as_foretold, check_kind, keep_up, take_slots
from specs.driver.failures import Check, require
from specs.driver.rig import Rig
from specs.driver.shadow import Shadow


def append(rig: Rig, batch: Sequence[int], tokens: Sequence[int]) -> None:
    call = partial(rig.cache.append, rig.handles(batch), tokens)
    _grow(rig, batch, 1, [[token] for token in tokens], call)


def extend(rig: Rig, sequence: int, tokens: Sequence[int], draft: bool = False) -> None:
    call = partial(rig.cache.extend, rig.handle(sequence), tokens, draft=draft)
    _grow(rig, [sequence], len(tokens), [tokens], call, draft)


def grow(rig: Rig, batch: Sequence[int], count: int = 1, draft: bool = False) -> None:
    call = partial(rig.cache.grow, rig.handles(batch), count, draft=draft)
    _grow(rig, batch, count, [()] * len(batch), call, draft)


def resolve(rig: Rig, batch: Sequence[int], tokens: Sequence[int]) -> None:
    members, count = [rig.sequences[index] for index in batch], len(tokens) // len(batch)
    invalid = not 0 < count <= min(member.num_unnamed for member in members)
    if accepted(rig, partial(rig.cache.resolve, rig.handles(batch), tokens), invalid=invalid):
        for row, member in enumerate(members):
            member.num_unnamed -= count
            member.add(tokens[row * count : (row + 1) * count])
            keep_up(rig, member)


def truncate(rig: Rig, sequence: int, length: int, keep_blocks: bool = False) -> None:
    shadow, stable = rig.sequences[sequence], rig.config.stable_tables
    before, is_own = len(rig.tables(shadow)[0]), _owns_from(rig, shadow, length - shadow.shift)
    call = partial(rig.cache.truncate, rig.handle(sequence), length, keep_blocks=keep_blocks)
    in_place = stable or bool(shadow.shift)  # KV will be written again, where it is
    if not accepted(rig, call, invalid=length < shadow.shortest, unsure=in_place and not is_own):
        return
    is_kept = stable or (keep_blocks and (is_own or len(rig.tables(shadow)[0]) == before))
    shadow.num_kept_blocks = before if is_kept else 0
    shadow.cut_to(length)


def _owns_from(rig: Rig, shadow: Shadow, start: int) -> bool:
    """Whether nobody else holds or could reuse the slots of its tokens from `start` on."""
    size = rig.layout.tokens_per_block
    return all(
        blocks.holders(rig.model, group, block) == 1
        and blocks.num_cached_tokens(rig.model, group, block) <= max(0, start - index * size)
        and not rig.is_duplicate(group, block)
        for group, table in zip(rig.attention, rig.tables(shadow))
        for index, block in enumerate(table)
        if index >= start // size and block >= 0
    )


def _grow(
    rig: Rig,
    batch: Sequence[int],
    count: int,
    named: Sequence[Sequence[int]],
    call: Callable[[], NDArray[np.int64]],
    draft: bool = False,
) -> None:
    members = [rig.sequences[index] for index in batch]
    after_drafts = count and not draft and any(member.num_drafts for member in members)
    if after_drafts or (named[0] and any(member.num_unnamed for member in members)):
        accepted(rig, call, invalid=True)
        return
    slots = as_foretold(rig, rig.cache.can_append(rig.handles(batch), count, draft=draft), call)
    if isinstance(slots, OutOfBlocks):
        never_fits = needs.growth_never_fits(rig, members, count, draft)
        check_kind(slots, may=never_fits, must=never_fits)
        promised = needs.growth_is_promised(rig, members, count, draft)
        require(not promised, Check.RESERVATION_HOLDS, "it was refused within its budget")
        justified = needs.has_reservations(rig) or needs.growth_is_short(rig, members, count, draft)
        require(justified, Check.REFUSAL_IS_NEEDED, "the tokens fit")
        return
    starts = [(member, member.length) for member in members]
    for member, tokens in zip(members, named, strict=True):
        member.add(tokens)
        member.num_unnamed += count - len(tokens)
        member.states += [states.FRESH] * count * (draft and rig.has_states)
    take_slots(rig, starts, [slots.tolist()] if len(rig.layout.groups) == 1 else slots.tolist())
    if count == 1 and not draft:
        rig.appended = members, slots
