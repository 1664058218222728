"""The fake engine's other calls: pins, holds, drops, time, mistakes and the end."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from kvstate import (
    Hold,
    InvalidArgument,
    Media,
    OutOfBlocks,
    Pin,
    PinBudgetExceeded,
    ResizeBlocked,
    ReuseScope,
    SequenceHandle,
)
from kvstate.model import SubtreeReleased
from specs.driver import engine, needs, room, states
from specs.driver.checks import check_empty, check_match, check_none_due
from specs.driver.failures import Check, must_refuse, require
from specs.driver.labels import labels_of, unwritten_along
from specs.driver.rig import Rig
from specs.driver.serving import UNSCOPED, release
from specs.driver.shadow import Shadow
from specs.driver.sharing import within_limits


def pin(
    rig: Rig,
    tokens: Sequence[int],
    scope: ReuseScope = UNSCOPED,
    media: tuple[Media, ...] = (),
    duration: float | None = None,
) -> None:
    size, shift = rig.layout.tokens_per_block, rig.layout.kv_lookahead
    labels = labels_of(scope, tokens, media, shift)
    ends = [(index + 1) * size - 1 for _, index, _ in unwritten_along(rig.runs, labels, size)]
    padded = (*tokens,) if shift else (*tokens, 0)  # a pin has no last token to compute
    hit = check_match(rig, (padded, scope, media), min(ends, default=None))
    try:
        handle = within_limits(
            rig, partial(rig.cache.pin, tokens, scope, media=media, duration=duration)
        )
    except (OutOfBlocks, PinBudgetExceeded, InvalidArgument) as error:
        require(
            isinstance(error, InvalidArgument) == (not hit), Check.HIT_EQUALS_MODEL, "{}", error
        )
        _refuse_pins(rig, error, [labels[:hit]], cached=True)
        return
    _add_pin(rig, Shadow(handle, shift, scope, media), tokens[: hit + shift], duration)


def pin_prompts(
    rig: Rig,
    prompts: Sequence[Sequence[int]],
    scope: ReuseScope = UNSCOPED,
    duration: float | None = None,
    chunk_tokens: int | None = None,
) -> None:
    size, shift = rig.layout.tokens_per_block, rig.layout.kv_lookahead

    def compute(handle: SequenceHandle) -> None:
        rig.catch_up()
        shadow = Shadow(handle, shift, scope, may_store=True)
        shadow.add(handle.tokens)
        shadow.num_written = start = handle.num_committed_tokens
        shadow.num_committed = start
        states.begin(rig, shadow, start)
        engine.take_slots(rig, [(shadow, start)], engine.own_slots(rig, handle))
        shadow.num_committed = len(shadow.labels)
        rig.ended.append(shadow)

    kept = [labels_of(scope, prompt, (), shift) for prompt in prompts]
    for labels in kept:  # with a lookahead, the first block is cached only whole
        if not rig.config.partial_reuse or (shift and len(labels) < size):
            del labels[len(labels) - len(labels) % size :]
    is_valid = all(kept) and not any(any(unwritten_along(rig.runs, own, size)) for own in kept)
    try:
        call = partial(rig.cache.pin_prompts, prompts, compute, scope, duration=duration)
        pins = within_limits(rig, partial(call, chunk_tokens=chunk_tokens))
    except (OutOfBlocks, PinBudgetExceeded, InvalidArgument) as error:
        valid = isinstance(error, InvalidArgument) != is_valid
        require(valid, Check.REFUSAL_IS_NEEDED, "{}", error)
        _refuse_pins(rig, error, kept, cached=False)
        rig.refused = not rig.ended  # what was computed before a later prompt failed stays cached
        return
    for handle, tokens, labels in zip(pins, prompts, kept, strict=True):
        _add_pin(rig, Shadow(handle, shift, scope), tokens[: len(labels) + shift], duration)


def _add_pin(rig: Rig, shadow: Shadow, tokens: Sequence[int], duration: float | None) -> None:
    shadow.add(tokens)
    shadow.num_committed = shadow.num_written = len(shadow.labels)
    states.begin(rig, shadow, len(shadow.labels))
    shadow.deadline = None if duration is None else rig.clock.now + duration
    rig.pins.append(shadow)


def _refuse_pins(rig: Rig, error: Exception, labels: list[list[int]], *, cached: bool) -> None:
    if isinstance(error, PinBudgetExceeded):
        needed = needs.pins_are_too_many(rig, labels, cached=cached)
        require(needed, Check.PINS_WITHIN_BUDGET, "they would fit: {}", error)
    rig.refused = True


def unpin(rig: Rig, index: int) -> None:
    ended = rig.cache.unpin(cast(Pin, rig.pins.pop(index).handle))
    require(ended, Check.HOLDS_STAY, "the pin had ended already")


def hold(rig: Rig, sequence: int) -> None:
    owner = rig.sequences[sequence]
    call = partial(rig.cache.hold, rig.handle(sequence))
    if owner.is_scheduled or engine.leaders(rig, owner):
        engine.accepted(rig, call, invalid=True)
        return
    try:
        shadow = owner.twin(call())
    except OutOfBlocks:
        require(needs.has_reservations(rig), Check.REFUSAL_IS_NEEDED, "a hold takes no block")
        rig.refused = True
        return
    shadow.promise, shadow.may_store = None, False
    end = -(-owner.length // rig.layout.tokens_per_block)
    shadow.fixed_tables = [table[:end] for table in rig.tables(owner)]
    if rig.has_states:  # drafts' states stay with their sequence
        shadow.fixed_tables[-1] = rig.tables(owner)[-1][: -owner.num_drafts or None]
        del shadow.states[1:]
    rig.holds.append(shadow)


def release_hold(rig: Rig, index: int) -> None:
    ended = rig.cache.release_hold(cast(Hold, rig.holds.pop(index).handle))
    require(ended, Check.HOLDS_STAY, "the hold had ended already")


def release_subtree(
    rig: Rig, prefix: Sequence[int], scope: ReuseScope = UNSCOPED, media: tuple[Media, ...] = ()
) -> None:
    labels = labels_of(scope, prefix, media, rig.layout.kv_lookahead)
    call = partial(rig.cache.release_subtree, prefix, scope, media=media)
    if prefix and not labels:
        engine.accepted(rig, call, invalid=True)
        return
    _dropped(rig, call(), lambda other, path: other == scope and path[: len(labels)] == labels)


def release_scopes(rig: Rig, lora: str | None = None, salt: str | None = None) -> None:
    count = rig.cache.release_scopes(lora=lora, salt=salt)
    _dropped(rig, count, lambda scope, _: scope.lora == lora if lora else scope.salt == salt)


def clear(rig: Rig) -> None:
    _dropped(rig, rig.cache.clear(), lambda scope, path: True)


def tick(rig: Rig) -> None:
    rig.clock.now += 1


def expire(rig: Rig) -> None:
    rig.cache.expire()
    check_none_due(rig)


def resize(rig: Rig, chunks: int) -> None:
    arena = rig.layout.arena
    assert arena is not None
    call = partial(rig.cache.resize, chunks * arena.chunk_bytes + chunks % 2)  # it rounds down
    if not len(rig.layout.groups) <= chunks <= arena.max_chunks:
        engine.accepted(rig, call, invalid=True)
        return
    rig.cache.can_append([])  # deadlines take effect
    rig.catch_up()
    unmoved = room.unmoved(rig)
    outcome = engine.as_foretold(rig, room.least_chunks(rig) <= chunks, call)
    if isinstance(outcome, OutOfBlocks):
        is_explained = isinstance(outcome, ResizeBlocked) and outcome.holders
        require(is_explained, Check.RESIZE_IS_EXACT, "it raised {!r}", outcome)
        return
    require(rig.model.num_chunks == chunks, Check.RESIZE_IS_EXACT, "it has another size")
    require(room.unmoved(rig) == unmoved, Check.RESIZE_IS_EXACT, "some of {} moved", unmoved)


def rejoin(rig: Rig) -> None:
    """The observers start over from a snapshot: a late router feed, a checkpoint."""
    for observer in rig.observers:
        observer.restart(rig.cache.snapshot())


MISTAKES: dict[str, Callable[[Rig, SequenceHandle], object]] = {
    "negative token": lambda rig, handle: rig.cache.extend(handle, [0, 1, -1]),
    "float token": lambda rig, handle: rig.cache.append([handle], [0.5]),  # type: ignore[list-item]
    "too many tokens": lambda rig, handle: rig.cache.append([handle], [0, 0]),
    "listed twice": lambda rig, handle: rig.cache.append([handle, handle], [0, 0]),
    "commit too far": lambda rig, handle: rig.cache.commit(handle, handle.num_tokens + 1),
    "cut committed": lambda rig, h: rig.cache.truncate(h, h.num_committed_tokens - 1),
    "name too many": lambda rig, h: rig.cache.resolve([h], [0] * (h.num_unnamed_tokens + 1)),
    "schedule too far": lambda rig, handle: rig.cache.schedule(handle, handle.num_tokens + 1),
    "no such parent": lambda rig, handle: rig.cache.reorder([handle], [0, 0, 1]),
    "empty prompt": lambda rig, handle: rig.cache.admit([]),
    "media outside": lambda rig, handle: rig.cache.admit([0], media=[Media(0, 2, b"a")]),
}


def mistake(rig: Rig, sequence: int, kind: str) -> None:
    must_refuse(lambda: MISTAKES[kind](rig, rig.handle(sequence)))
    rig.refused = True


def release_twice(rig: Rig, sequence: int) -> None:
    (handle,) = rig.handles([sequence])
    release(rig, sequence)
    if not rig.refused:
        must_refuse(lambda: rig.cache.release(handle))
        must_refuse(lambda: rig.cache.append([handle], [0]))


def drain(rig: Rig) -> None:
    """Release everything and clear."""
    cache = rig.cache
    for shadow, handle in zip(rig.sequences, rig.handles(range(len(rig.sequences)))):
        if shadow.is_scheduled and not handle.is_released:
            cache.retract(handle)
        if not handle.is_released:
            cache.release(handle)
    for shadow in rig.holds:
        cache.release_hold(cast(Hold, shadow.handle))
    cache.clear()
    _emptied(rig)


def close(rig: Rig) -> None:
    rig.cache.close()
    rig.waiting = []
    _emptied(rig)


def _dropped(rig: Rig, count: int, is_dropped: Callable[[ReuseScope, Sequence[int]], bool]) -> None:
    rig.catch_up()
    rig.is_dropped = is_dropped
    told = sum(len(event.blocks) for event in rig.events if isinstance(event, SubtreeReleased))
    require(count == told, Check.DROP_IS_EXACT, "it returned {} and announced {}", count, told)
    for shadow in rig.sequences:
        shadow.may_store &= not is_dropped(shadow.scope, shadow.labels)


def _emptied(rig: Rig) -> None:
    rig.catch_up()
    rig.sequences, rig.holds, rig.pins = [], [], []
    rig.is_dropped = lambda scope, path: True
    check_empty(rig, rig.cache.snapshot())
