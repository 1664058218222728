"""The fake engine's serving calls. Sequences are named by their index in `rig.sequences`.

Each makes the call, checks its answer, and writes the labels of new tokens as a model would.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvstate import (
    Budget,
    KVCacheManager,
    Media,
    OutOfBlocks,
    RequestTooLarge,
    Retention,
    ReuseScope,
    SequenceHandle,
)
from kvstate.model.terms import TOKEN_BYTES
from specs.driver import needs
from specs.driver.checks import check_match, check_none_due
from specs.driver.failures import Check, must_refuse, require
from specs.driver.rig import Rig
from specs.driver.shadow import Handle, Promise, Shadow

T = TypeVar("T")
UNSCOPED = ReuseScope()


def admit(
    rig: Rig,
    tokens: Sequence[int],
    scope: ReuseScope = UNSCOPED,
    media: tuple[Media, ...] = (),
    chunk_tokens: int | None = None,
    reserve: Budget | None = None,
    retention: Retention | None = None,
    store: bool = True,
) -> None:
    cache, prompt = rig.cache, (tuple(tokens), scope, media)
    shape: dict[str, Any] = {"media": media, "chunk_tokens": chunk_tokens, "reserve": reserve}
    name: dict[str, Any] = {"request_id": "same"} if len(tokens) % 2 else {}  # ids may repeat
    hit = check_match(rig, prompt)
    rig.recent = [*rig.recent[-2:], ((*tokens, 0), scope, media)]
    length = min(len(tokens), hit + (chunk_tokens or len(tokens)))
    rig.priorities.next_retention = retention
    handle = _as_foretold(
        rig,
        cache.can_admit(tokens, scope, **shape),
        lambda: cache.admit(tokens, scope, retention=retention, store=store, **shape, **name),
    )
    rig.priorities.next_retention = None
    if isinstance(handle, OutOfBlocks):
        never_fits = not KVCacheManager(rig.config).can_admit(tokens, scope, **shape)
        helped = hit and any(group.window for group in rig.layout.groups)  # it may fit by its hit
        stalls = never_fits or not needs.completes_alone(rig, tokens, chunk_tokens)
        _check_kind(handle, may=stalls, must=never_fits and not helped)
        if reserve is None and not needs.has_reservations(rig):
            short = needs.admission_is_short(rig, prompt, hit, length)
            require(short, Check.REFUSAL_IS_NEEDED, "the prompt fits")
        return
    reused = handle.num_reused_tokens
    if (
        chunk_tokens
        and any(group.window for group in rig.layout.groups)
        and handle.num_tokens < length
    ):
        length = hit + chunk_tokens - hit % chunk_tokens  # as with no hit, for lack of room
    require(reused == hit, Check.HIT_EQUALS_MODEL, "it reused {} tokens, not {}", reused, hit)
    promise = None if reserve is None else Promise(reserve, len(tokens), chunk_tokens)
    shadow = Shadow(handle, scope, media, prompt[0], [], [], hit, store, promise)
    shadow.add(tokens[:length])
    rig.sequences.append(shadow)
    prefill(rig, shadow)


def prefill(rig: Rig, shadow: Shadow) -> None:
    """Write the labels of the uncommitted tokens."""
    _write(rig, [(shadow, shadow.num_committed)], _own_slots(rig, shadow.handle))


def commit(rig: Rig, sequence: int, num_tokens: int | None = None) -> None:
    shadow = rig.sequences[sequence]
    rig.cache.commit(rig.handles([sequence])[0], num_tokens)
    written = len(shadow.tokens) if num_tokens is None else num_tokens
    shadow.num_committed = max(shadow.num_committed, written)


def load(rig: Rig, sequence: int, num_tokens: int) -> None:
    """Commit KV that was copied in, and has nonsense in the blocks behind each window."""
    shadow, size = rig.sequences[sequence], rig.layout.tokens_per_block
    (handle,), unwritten = rig.handles([sequence]), []
    for index, (group, table) in enumerate(zip(rig.model.groups, rig.tables(shadow))):
        end = group.layout.first_needed_block(num_tokens, size) * size
        for at in range(shadow.num_committed, end):
            block = table[at // size]
            if group.holders[block] > 1:
                must_refuse(lambda: rig.cache.commit(handle, num_tokens, within_windows=True))
                rig.refused = True
                return
            position = group.position_of[block]
            if position is None or at % size * TOKEN_BYTES >= len(group.edge_of[position][1]):
                unwritten.append((index, block * size + at % size))
    for index, slot in unwritten:
        _put(rig, index, [slot], [0])
    rig.cache.commit(handle, num_tokens, within_windows=True)
    shadow.num_committed = max(shadow.num_committed, num_tokens)


def commit_all(rig: Rig, batch: Sequence[int]) -> None:
    rig.cache.commit_all(rig.handles(batch))
    for index in batch:
        rig.sequences[index].num_committed = len(rig.sequences[index].tokens)


def append(rig: Rig, batch: Sequence[int], tokens: Sequence[int]) -> None:
    handles = rig.handles(batch)
    each = [[token] for token in tokens]
    if (slots := _grow(rig, batch, each, lambda: rig.cache.append(handles, tokens))) is not None:
        rig.appended = [rig.sequences[index] for index in batch], slots


def extend(rig: Rig, sequence: int, tokens: Sequence[int]) -> None:
    (handle,) = rig.handles([sequence])
    _grow(rig, [sequence], [tokens], lambda: rig.cache.extend(handle, tokens))


def truncate(rig: Rig, sequence: int, length: int) -> None:
    shadow = rig.sequences[sequence]
    rig.cache.truncate(rig.handles([sequence])[0], length)
    del shadow.tokens[length:], shadow.labels[length:]


def fork(rig: Rig, sequence: int) -> None:
    child = rig.cache.fork(*rig.handles([sequence]))
    rig.sequences.append(_beam_of(rig.sequences[sequence], child))


def reorder(rig: Rig, batch: Sequence[int], parents: Sequence[int]) -> None:
    old = [rig.sequences[index] for index in batch]
    beams = rig.cache.reorder(rig.handles(batch), parents)
    require(len(set(beams)) == len(parents), Check.HANDLES_AGREE, "the beams are {}", beams)
    rig.sequences = [shadow for shadow in rig.sequences if shadow not in old] + [
        old[parent] if old[parent].handle is beam else _beam_of(old[parent], beam)
        for parent, beam in zip(parents, beams, strict=True)
    ]


def release(rig: Rig, sequence: int) -> None:
    rig.cache.release(*rig.handles([sequence]))
    rig.ended.append(rig.sequences.pop(sequence))


def add_dummies(
    rig: Rig,
    lengths: Sequence[int],
    beam_width: int = 1,
    drafts: int = 0,
    excess: int | None = None,
) -> None:
    """With `excess`, there is one more prompt: so much longer than the longest that fits."""
    cache, size = rig.cache, rig.layout.tokens_per_block
    shape = {"beam_width": beam_width, "draft_tokens": drafts // 2, "extra_tokens": -(-drafts // 2)}
    longest = cache.available_tokens(beside=lengths[: -1 if excess is None else None], **shape)
    check_none_due(rig)
    if excess is not None:
        lengths = [*lengths, max(1, longest + excess)]
    beams = cache.add_dummy_sequences(lengths, **shape)
    rig.catch_up()
    rig.refused = beams is None
    if lengths[-1] <= longest + 1:
        agrees = rig.refused == (lengths[-1] > longest)
        require(agrees, Check.ASKING_AGREES, "`available_tokens` said {}", longest)
    if beams is not None:
        whole = len(beams) == len(lengths) * beam_width
        require(whole, Check.HANDLES_AGREE, "the dummies are {}", beams)
    for index, beam in enumerate(beams or ()):
        length, is_first = lengths[index // beam_width], index % beam_width == 0
        family = -1 if is_first else rig.sequences[-1].family
        rig.sequences.append(shadow := Shadow(beam, UNSCOPED, family=family))
        shadow.add([0] * (length + drafts))
        shared = length - length % size
        slots = _own_slots(rig, beam)
        if is_first and shared:
            for group, row in enumerate(slots):
                _put(rig, group, row[:shared], shadow.labels[:shared])
        _write(rig, [(shadow, shared)], [row[shared:] for row in slots])


def _beam_of(parent: Shadow, handle: SequenceHandle) -> Shadow:
    if parent.promise is not None and len(parent.tokens) < parent.promise.prompt_length:
        parent.promise.void = True
    return parent.twin(handle)


def _as_foretold(rig: Rig, foretold: bool, call: Callable[[], T]) -> T | OutOfBlocks:
    check_none_due(rig)
    caused = [event for event in rig.events if event.reason != "expire"]
    require(not caused, Check.REFUSAL_CHANGES_NOTHING, "asking emitted {}", caused)
    result: T | OutOfBlocks
    try:
        result = call()
    except OutOfBlocks as refusal:
        result, rig.refused = refusal, True
    rig.catch_up()
    require(foretold != rig.refused, Check.ASKING_AGREES, "the answer was {}", foretold)
    return result


def _check_kind(refusal: OutOfBlocks, *, may: bool, must: bool) -> None:
    right = may if isinstance(refusal, RequestTooLarge) else not must
    require(right, Check.TOO_LARGE_IS_EXACT, "it raised {!r}", refusal)


def _grow(
    rig: Rig,
    batch: Sequence[int],
    tokens: Sequence[Sequence[int]],
    call: Callable[[], NDArray[np.int64]],
) -> NDArray[np.int64] | None:
    members, count = [rig.sequences[index] for index in batch], len(tokens[0])
    slots = _as_foretold(rig, rig.cache.can_append(rig.handles(batch), count), call)
    if isinstance(slots, OutOfBlocks):
        alone = len(members) == 1 and needs.growth_never_fits(rig, members, count, slots.group)
        _check_kind(
            slots, may=needs.growth_never_fits(rig, members, count, slots.group), must=alone
        )
        promised = needs.growth_is_promised(rig, members, count)
        require(not promised, Check.RESERVATION_HOLDS, "it was refused within its budget")
        justified = needs.has_reservations(rig) or needs.growth_is_short(rig, members, count)
        require(justified, Check.REFUSAL_IS_NEEDED, "the tokens fit")
        return None
    starts = [(member, len(member.tokens)) for member in members]
    for member, added in zip(members, tokens, strict=True):
        member.add(added)
    _write(rig, starts, [slots.tolist()] if len(rig.layout.groups) == 1 else slots.tolist())
    return slots


def _own_slots(rig: Rig, handle: Handle) -> list[list[int]]:
    return [handle.slots(group=group).tolist() for group in range(len(rig.layout.groups))]


def _write(rig: Rig, starts: list[tuple[Shadow, int]], given: list[list[int]]) -> None:
    """Write each sequence's labels from its start on, to the slots that the manager gave."""
    size = rig.layout.tokens_per_block
    labels = [label for shadow, start in starts for label in shadow.labels[start:]]
    for group, model in enumerate(rig.model.groups):
        slots = []
        for shadow, start in starts:
            table, end = rig.tables(shadow)[group], len(shadow.tokens)
            require(len(table) * size >= end, Check.HANDLES_AGREE, "{} is too short", table)
            slots += [table[at // size] * size + at % size for at in range(start, end)]
        require(given[group] == slots, Check.HANDLES_AGREE, "slots {}, not {}", given[group], slots)
        shared = [slot for slot in slots if model.holders[slot // size] != 1]
        require(not shared, Check.ONE_WRITER, "others hold slots {} of group {}", shared, group)
        if slots:
            _put(rig, group, slots, labels)


def _put(rig: Rig, group: int, slots: list[int], labels: list[int]) -> None:
    for store in rig.stores:
        store.write(group, slots, labels)
