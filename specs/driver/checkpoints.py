"""Where a hit is likely to end, and whether the state or the window there is kept."""

from collections.abc import Sequence
from math import lcm

from kvstate import SequenceHandle
from kvstate.model import Checkpointed, Released, Rematched
from specs.driver import blocks, needs, room, states
from specs.driver.failures import Check, require
from specs.driver.labels import labels_of
from specs.driver.rig import Rig
from specs.driver.shadow import Prompt, Shadow


def expected(
    rig: Rig, prompt: Prompt, hit: int, loaded: int, boundaries: Sequence[int]
) -> tuple[range, list[int] | None]:
    """Before an admission: the lengths that may be checkpoints, and with LRU those that are."""
    if not (rig.has_states or rig.layout.sparse_windows):
        return range(0), []
    (tokens, scope, media), size = prompt, rig.layout.tokens_per_block
    step = lcm(size, getattr(rig.config.groups[-1], "alignment", 1))
    labels = labels_of(scope, tokens, media, rig.layout.kv_lookahead)
    allowed = range((max(hit, loaded - 1) // step + 1) * step, len(labels) + 1, step)
    if rig.config.policy != "lru" or (rig.config.whole_media and media):
        return allowed, None
    group = next(filter(rig.keeps_all, rig.attention), 0)
    known = {
        label for run, _, own in rig.runs if run.group == group for label in own[size - 1 :: size]
    }
    fork = size * sum(label in known for label in labels[size - 1 :: size])
    wanted = {at - at % step for at in (fork, min(len(labels), len(tokens) - 1), *boundaries)}
    return allowed, sorted(wanted.intersection(allowed))


def check_offer(rig: Rig, handle: SequenceHandle, stops: tuple[range, list[int] | None]) -> None:
    (allowed, wanted), offered = stops, list(handle.checkpoints)
    right = offered == ([at for at in allowed if at in offered] if wanted is None else wanted)
    require(right, Check.STOPS_AS_ASKED, "they are {}, not {}", offered, stops)


def is_saved_at_commit(rig: Rig, shadow: Shadow) -> bool:
    return shadow.num_committed in shadow.stops and _may_save(rig, shadow) and _has_room(rig)


def is_saved_at_release(rig: Rig, shadow: Shadow) -> bool:
    if shadow.num_committed < shadow.length or not _may_save(rig, shadow):
        return False
    is_own = blocks.holders(rig.model, len(rig.attention), states.held(rig, shadow)[0]) == 1
    return is_own or _has_room(rig)


def check_saved(rig: Rig, shadow: Shadow) -> None:
    cached = states.cached(rig, rig.runs)
    is_saved = shadow.labels[shadow.num_committed - 1] in cached
    if any(event.reason == "pin" for event in rig.events):  # fetching a wanted prefix may evict it
        is_saved |= any(isinstance(event, Checkpointed) for event in rig.events)
    require(is_saved, Check.STATE_IS_SAVED, "{} left no state", shadow)


def check_windows(rig: Rig) -> None:
    if any(isinstance(event, Rematched) for event in rig.events):
        return  # a skip keeps the window of the earlier hit, which the shadow has forgotten
    size = rig.layout.tokens_per_block
    shadows: dict[int | None, Shadow] = {shadow.handle.id: shadow for shadow in rig.sequences}
    for event in rig.events:
        if not isinstance(event, Released) or event.reason not in ("window", "checkpoint"):
            continue
        shadow, group = shadows.get(event.sequence), rig.layout.groups[event.group]
        if shadow is not None and not shadow.has_gaps:
            stops = filter(None, (shadow.num_reused, *shadow.stops))
            views = [range(group.first_needed_block(at, size), at // size + 1) for at in stops]
            for index in range(event.start, event.start + len(event.blocks)):
                right = any(index in view for view in views) == (event.reason == "checkpoint")
                require(right, Check.WINDOWS_ARE_KEPT, "block {} in {}", index, event)


def _may_save(rig: Rig, shadow: Shadow) -> bool:
    size, count = rig.layout.tokens_per_block, shadow.num_committed
    if not (rig.has_states and count and rig.is_storing(shadow)):
        return False
    has_media = any(item.start // size == count // size for item in shadow.media)
    return not count % size or (rig.config.partial_reuse and not has_media)


def _has_room(rig: Rig) -> bool:
    """For one more state. A checkpoint may take what a reservation has not."""
    is_short = room.is_short(rig, lambda group: group not in rig.attention)
    return not (is_short or needs.has_reservations(rig))
