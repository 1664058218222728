"""The fake engine's calls that begin and end sequences, which it names by index in `rig.sequences`.

Each makes the call, checks its answer, and writes the labels of new tokens as a model would.
"""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from kvstate import Budget, Lookup, Media, OutOfBlocks, Retention, ReuseScope, SequenceHandle
from kvstate.model import Admitted
from specs.driver import blocks, checkpoints, engine, needs, room, sharing, states
from specs.driver.checks import check_match, check_none_due
from specs.driver.engine import accepted, followers
from specs.driver.failures import Check, require
from specs.driver.rig import Rig
from specs.driver.shadow import Promise, Prompt, Shadow

UNSCOPED = ReuseScope()


def lookup(
    rig: Rig,
    tokens: Sequence[int],
    scope: ReuseScope = UNSCOPED,
    media: tuple[Media, ...] = (),
    max_reuse: int | None = None,
) -> None:
    """The answer is kept, however stale it gets, for an `admit` that is `looked_up`."""
    prompt = (tuple(tokens), scope, media)
    found = rig.cache.lookup(tokens, scope, media=media, max_reuse=max_reuse)
    rig.lookups[prompt, max_reuse] = found
    _check_lookup(rig, found, prompt, blocks.hit_of(rig.model, prompt, max_reuse))


def admit(
    rig: Rig,
    tokens: Sequence[int],
    scope: ReuseScope = UNSCOPED,
    media: tuple[Media, ...] = (),
    *,
    retention: Retention | None = None,
    store: bool = True,
    max_reuse: int | None = None,
    looked_up: bool = False,
    late: bool = False,
    boundaries: Sequence[int] = (),
    **terms: Any,
) -> None:
    """`terms` are the other arguments of `can_admit`. A `late` sequence is written on commit."""
    cache, prompt, shift = rig.cache, (tuple(tokens), scope, media), rig.layout.kv_lookahead
    asked: dict[str, Any] = {"tokens": tokens, "scope": scope, "media": media}
    asked["max_reuse"] = max_reuse
    name: dict[str, Any] = {"request_id": "same"} if len(tokens) % 2 else {}  # ids may repeat
    hit = check_match(rig, prompt, max_reuse)
    rig.recent = [*rig.recent[-2:], ((*tokens, 0), scope, media)]
    equal = [waiter for waiter in rig.waiting if waiter.prompt == prompt and max_reuse is None]
    if looked_up and equal:
        asked = {"tokens": min(equal, key=lambda waiter: waiter.rank).handle}
    elif looked_up:
        asked = {"tokens": rig.lookups.pop((prompt, max_reuse), None) or cache.lookup(**asked)}
    call = partial(cache.admit, **asked, **terms, retention=retention, store=store, **name)
    call = partial(call, boundaries=boundaries) if boundaries else call
    chunk, loaded = terms.get("chunk_tokens"), terms.get("loaded_tokens", 0)
    if loaded > max(0, len(tokens) - shift):
        accepted(rig, call, invalid=True)
        return
    least = min(len(tokens), max(hit, loaded) + shift)
    length = min(len(tokens), max(least, hit + (chunk or len(tokens))))
    rig.priorities.next_retention = retention
    foretold = cache.can_admit(**asked, **terms)
    if looked_up:
        _check_lookup(rig, asked["tokens"], prompt, hit)
    stops = checkpoints.expected(rig, prompt, hit, loaded, boundaries)
    handle = engine.as_foretold(rig, foretold, call)
    rig.priorities.next_retention = None
    if isinstance(handle, OutOfBlocks):
        _check_refusal(rig, handle, prompt, hit, length, terms)
        return
    event = next(e for e in rig.events if isinstance(e, Admitted) and e.sequence == handle.id)
    sharing.admitted(rig, prompt, event)
    if chunk and rig.has_windows and len(handle.tokens) < length and not terms.get("exact_chunk"):
        length = max(least, hit + chunk - hit % chunk)  # as with no hit, for lack of room
    reused = handle.num_reused_tokens
    require(reused == hit, Check.HIT_EQUALS_MODEL, "it reused {} tokens, not {}", reused, hit)
    checkpoints.check_offer(rig, handle, stops)
    named = event.boundaries
    require(set(named) == set(boundaries), Check.STOPS_AS_ASKED, "its event has {}", named)
    reserve: Budget | None = terms.get("reserve")
    shadow = Shadow(
        handle, shift, scope, media, prompt[0], max_reuse, handle.checkpoints,
        num_unnamed=terms.get("unnamed_tokens", 0), num_loaded=loaded, late=late,
        may_store=store and len(tokens) >= shift,
        promise=None if reserve is None else Promise(reserve, len(tokens), chunk),
    )  # fmt: skip
    shadow.add(tokens[:length])
    rig.sequences.append(shadow)
    if "headroom" in terms:
        rig.headroom = [needs.headroom_of(rig, g, terms) for g in range(len(rig.layout.groups))]
        is_short = room.is_short(rig, rig.headroom.__getitem__)
        require(not is_short, Check.HEADROOM_STAYS, "less is left")
    _resume(rig, shadow, hit)
    states.begin(rig, shadow, hit)
    engine.take_slots(rig, [(shadow, hit)], engine.own_slots(rig, handle))


def skip_ahead(rig: Rig, sequence: int) -> None:
    shadow, size = rig.sequences[sequence], rig.layout.tokens_per_block
    prompt, length = (shadow.prompt, shadow.scope, shadow.media), shadow.length
    end = len(shadow.prompt) if shadow.max_reuse is None else shadow.max_reuse
    while (end := blocks.hit_of(rig.model, prompt, end)) % size:
        end -= end % size
    may = shadow.num_committed == length < end and shadow.tokens == list(shadow.prompt[:length])
    must = may and needs.skip_is_due(rig, shadow, end)
    gained = rig.cache.skip_ahead(rig.handle(sequence))
    rig.catch_up()
    right = gained == end - length and may if gained else not must
    require(right, Check.HIT_EQUALS_MODEL, "it gained {} tokens, of a hit of {}", gained, end)
    rig.refused = not gained
    if gained:
        shadow.add(shadow.prompt[length:end])
        shadow.num_kept_blocks = 0
        _resume(rig, shadow, end)


def fork(rig: Rig, sequence: int) -> None:
    (handle,), parent = rig.handles([sequence]), rig.sequences[sequence]
    if beams := _branch(rig, [parent], [0, 0], lambda: [handle, rig.cache.fork(handle)]):
        rig.sequences.append(beams[1])


def reorder(rig: Rig, batch: Sequence[int], parents: Sequence[int]) -> None:
    old = [rig.sequences[index] for index in batch]
    if beams := _branch(rig, old, parents, partial(rig.cache.reorder, rig.handles(batch), parents)):
        rig.sequences = [shadow for shadow in rig.sequences if shadow not in old] + beams


def release(rig: Rig, sequence: int) -> None:
    call = partial(rig.cache.release, rig.handle(sequence))
    is_due = checkpoints.is_saved_at_release(rig, shadow := rig.sequences[sequence])
    if accepted(rig, call, invalid=followers(rig, shadow)):
        rig.ended.append(rig.sequences.pop(sequence))
        shadow.num_scheduled = 0
        rig.saving = shadow if is_due else None


def add_dummies(
    rig: Rig,
    lengths: Sequence[int],
    beam_width: int = 1,
    drafts: int = 0,
    excess: int | None = None,
) -> None:
    """With `excess`, there is one more prompt: so much longer than the longest that fits."""
    cache, size = rig.cache, rig.layout.tokens_per_block
    if rig.layout.kv_lookahead:  # beams would write each other's last KV, which a warm-up allows
        beam_width = 1
    shape = {"beam_width": beam_width, "draft_tokens": drafts // 2, "extra_tokens": -(-drafts // 2)}
    longest = cache.available_tokens(beside=lengths[: -1 if excess is None else None], **shape)
    check_none_due(rig)
    if excess is not None:
        lengths = [*lengths, max(1, longest + excess)]
    is_short = needs.dummies_are_short(rig, lengths, beam_width, drafts)
    beams = cache.add_dummy_sequences(lengths, **shape)
    rig.catch_up()
    rig.refused = beams is None
    if lengths[-1] <= longest + 1:
        agrees = rig.refused == (lengths[-1] > longest)
        require(agrees, Check.ASKING_AGREES, "`available_tokens` said {}", longest)
    if beams is None:
        require(is_short, Check.REFUSAL_IS_NEEDED, "the dummies fit")
        return
    whole = len(beams) == len(lengths) * beam_width
    require(whole, Check.HANDLES_AGREE, "the dummies are {}", beams)
    for index, beam in enumerate(beams):
        length, is_first = lengths[index // beam_width], index % beam_width == 0
        family = -1 if is_first else rig.sequences[-1].family
        shadow = Shadow(beam, rig.layout.kv_lookahead, UNSCOPED, family=family, is_warm_up=True)
        shadow.add([0] * (length + drafts))
        shadow.states = [states.FRESH] * needs.num_states(1, drafts) * rig.has_states
        rig.sequences.append(shadow)
        shared = length - length % size
        own = [row[shared:] for row in engine.own_slots(rig, beam)]
        engine.take_slots(rig, [(shadow, shared)], own)


def _resume(rig: Rig, shadow: Shadow, hit: int) -> None:
    shadow.num_committed = shadow.num_written = shadow.num_reused = hit
    engine.await_writers(rig, shadow)


def _check_lookup(rig: Rig, found: Lookup, prompt: Prompt, hit: int) -> None:
    size, on_host = rig.layout.tokens_per_block, set()
    for group, path in zip(rig.layout.groups, blocks.whole_blocks_of(rig.model, prompt, hit)):
        needed = range(group.first_needed_block(hit, size), len(path))
        on_host |= {index for index in needed if (path[index] or 0) >= group.num_blocks}
    if states.is_on_host(rig, prompt, hit) and not hit % size:
        on_host.add(hit // size - 1)
    told = (found.num_tokens, found.num_host_tokens)
    right = told[0] == hit and told[1] - len(on_host) * size in (0, hit % size)
    require(right, Check.HIT_EQUALS_MODEL, "the lookup says {}, and the model {}", told, hit)


def _check_refusal(
    rig: Rig, refusal: OutOfBlocks, prompt: Prompt, hit: int, length: int, terms: dict[str, Any]
) -> None:
    admitted, finished = needs.in_an_empty_pool(rig, prompt, terms)
    helped = hit and rig.has_windows  # it may fit by its hit
    shifted = helped and terms.get("exact_chunk", False)  # or no longer fit, as the manual warns
    engine.check_kind(refusal, may=shifted or not finished, must=not admitted and not helped)
    if (budget := terms.get("reserve")) and not hit and set(terms) == {"reserve"}:
        needed = rig.cache.blocks_needed(len(prompt[0]), **asdict(budget))
        too_large = room.overflows(rig, needed.__getitem__)
        engine.check_kind(refusal, may=too_large, must=too_large)
    if not (terms.get("reserve") or needs.has_reservations(rig)):
        short = needs.admission_is_short(rig, prompt, hit, length, terms)
        require(short, Check.REFUSAL_IS_NEEDED, "the prompt fits")


def _branch(rig: Rig, old: list[Shadow], parents: Sequence[int], call: Any) -> list[Shadow]:
    """The next beams, or none if the call is refused."""
    size, stable = rig.layout.tokens_per_block, rig.config.stable_tables
    forked = [old[parent] for row, parent in enumerate(parents) if parent in parents[:row]]
    pruned = [shadow for index, shadow in enumerate(old) if index not in parents]
    if any(followers(rig, shadow) for shadow in pruned) or any(
        s.shift or s.is_scheduled or s.num_unnamed
        or ((rig.has_states or (stable and s.length % size)) and s.num_committed < s.length)
        for s in forked
    ):  # fmt: skip
        accepted(rig, call, invalid=True)
        return []
    try:
        beams: list[SequenceHandle] = sharing.within_limits(rig, call)
    except OutOfBlocks:
        short = needs.has_reservations(rig) or needs.forks_are_short(rig, forked, pruned)
        require(stable and short, Check.REFUSAL_IS_NEEDED, "the beams fit")
        promised = needs.forks_are_promised(rig, forked, pruned)
        require(not promised, Check.RESERVATION_HOLDS, "it was refused within its budget")
        rig.refused = True
        return []
    require(len(set(beams)) == len(parents), Check.HANDLES_AGREE, "the beams are {}", beams)
    for parent in forked:
        if parent.promise is not None and parent.length < parent.promise.prompt_length:
            parent.promise.void = True
    return [
        old[parent] if old[parent].handle is beam else old[parent].twin(beam)
        for parent, beam in zip(parents, beams, strict=True)
    ]
