"""Giving each token that was not reused its cause.

A token can be served by its whole block or, with partial reuse, by any block that agrees up to it
and has no media. So two places in the history can speak for a token, its "witnesses": the end of
its block, and the token itself. That makes "evicted" mean that a larger pool would have served the
token, and not merely that it was once in some block.

With a recurrent group, all that is of the attention groups, from where their own hit would end. The
tokens before that lack only a state.

The cause can change only where a track, a strand or a block with a special role begins, so it is
worked out once for each stretch between such places.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from kvstate.inspection.index.forks import Fork
from kvstate.inspection.index.history import OFFERED, SEEN, History, Stretch
from kvstate.inspection.index.tracks import UNMARKED
from kvstate.inspection.misses import Cause, Miss
from kvstate.model import Layout, Media

_CACHED, _NEVER_CACHED = 0, -1  # in place of the id of a loss


class Prompt(Struct, array_like=True):
    event: int
    request: str | None
    scope: int
    length: int
    limit: int  # the most that it may reuse
    media: tuple[Media, ...]
    path: list[Stretch]  # as far as the history has it
    fork: Fork | None = None


def explain(
    history: History,
    layout: Layout,
    prompt: Prompt,
    num_reused: int,
    num_matched: int,
    running: Iterable[Prompt],
) -> list[Miss]:
    """The prompt's misses. `running` are the prompts of the sequences that may yet store theirs."""
    last = max(0, prompt.length - max(1, layout.kv_lookahead))
    misses = _stateless(history, layout, prompt, num_reused, num_matched)
    for miss in _MissFinder(history, layout, prompt, num_matched, running).misses():
        if misses and _go_together(misses[-1], miss):
            miss = replace(misses.pop(), end=miss.end)
        misses.append(miss)
    if prompt.limit < last:
        misses.append(Miss(prompt.limit, last, Cause.MAX_REUSE))
    return [*misses, Miss(last, prompt.length, Cause.LAST_TOKEN)]


def first_media_by_block(media: Sequence[Media], size: int) -> dict[int, int]:
    """Where the first item begins, for each block in which one does."""
    return {item.start // size: item.start for item in reversed(media)}


def servable_spans(
    media: Sequence[Media], size: int, start: int, end: int
) -> Iterator[tuple[int, int]]:
    """A block with media serves no partial match, so its tokens before the item are left out."""
    for block, at in sorted(first_media_by_block(media, size).items()):
        if start < at < end:
            yield start, block * size
            start = at
    yield start, end


def _stateless(
    history: History, layout: Layout, prompt: Prompt, start: int, end: int
) -> list[Miss]:
    """The last state that these tokens ever had would have served all those before it."""
    if start == end or layout.recurrent is None:
        return []
    path = [part for part in prompt.path if part.end > start]
    states = history.along(path, prompt.scope, layout.recurrent)
    reach, (is_cached, loss) = states.last_within(start, end, any)
    if is_cached:  # so a window lacks a block just before it
        windows = (g for g, group in enumerate(layout.groups) if group.window is not None)
        tracks = (history.along(prompt.path, prompt.scope, group) for group in windows)
        lacking = (track.last_within(0, reach, itemgetter(1)) for track in tracks)
        _, (_, loss) = max(lacking, default=(0, UNMARKED))
    if not loss:
        return [Miss(start, end, Cause.NO_STATE)]
    lost = _lost(history, start, reach, loss)
    if not is_cached:
        cause = Cause.STATE_EVICTED if lost.cause is Cause.EVICTED else Cause.NO_STATE
        lost = replace(lost, cause=cause)
    return [lost, *[Miss(reach, end, Cause.NO_STATE)] * (reach < end)]


def _lost(history: History, start: int, end: int, loss: int) -> Miss:
    query = "SELECT cause, event, request, grp, idle FROM losses WHERE id = ?"
    cause, *facts = history.database.execute(query, (loss,)).fetchone()
    return Miss(start, end, Cause.TAKEN_OVER if cause == "regrown" else Cause(cause), *facts)


class _MissFinder:
    def __init__(
        self,
        history: History,
        layout: Layout,
        prompt: Prompt,
        num_reused: int,
        running: Iterable[Prompt],
    ) -> None:
        self._history, self._layout, self._prompt = history, layout, prompt
        self._size, self._start, self._end = layout.tokens_per_block, num_reused, prompt.limit
        self._path = path = [part for part in prompt.path if part.end > num_reused]
        self._known = prompt.path[-1].end if prompt.path else 0
        self._first_media = first_media_by_block(prompt.media, self._size)
        self._whole_items = prompt.media[bool(layout.kv_lookahead) :] * layout.whole_media
        self._seen = history.along(path, prompt.scope, SEEN)
        tracks = [
            (group.window is not None, history.along(path, prompt.scope, index))
            for index, group in enumerate(layout.groups[: layout.recurrent])
        ]
        self._tracks = [track for _, track in sorted(tracks, key=lambda pair: pair[0])]
        self._num_full = sum(not windowed for windowed, _ in tracks)
        self._rivals = [
            (other, shared)
            for other in (running if path else ())
            if other.scope == prompt.scope
            and (shared := _common_length(other.path, prompt.path)) > num_reused
        ]

    def misses(self) -> list[Miss]:
        stretches = [(start, end, self._fates(start)) for start, end in pairwise(self._cuts())]
        num_stranded, blame = self._stranded(stretches)
        misses = []
        for index, (start, end, fates) in enumerate(stretches):
            fate = next(filter(None, fates), _CACHED)
            if index < num_stranded or fate == _CACHED:
                fate = blame or fate
            if fate > 0:
                misses.append(_lost(self._history, start, end, fate))
            elif fate == _CACHED:
                in_item = any(item.start <= start < item.end for item in self._whole_items)
                cause = Cause.PARTIAL_MEDIA if in_item else Cause.PARTIAL_BLOCK
                misses.append(Miss(start, end, cause))
            else:
                misses.append(self._never_cached(start, end))
        return misses

    def _cuts(self) -> list[int]:
        places = {self._start, self._end, self._known, *self._seen.starts}
        places.add(self._prompt.fork.end if self._prompt.fork else 0)
        places.update(part.start for part in self._path)
        places.update(self._first_media.values())
        places.update(place for item in self._whole_items for place in (item.start, item.end))
        for track in self._tracks:
            places.update(track.starts)
        for other, shared in self._rivals:
            places.update([shared, *(item.start for item in other.media)])
        for block in {place // self._size for place in places}:
            places.update((block * self._size, (block + 1) * self._size))
        return sorted(place for place in places if self._start <= place <= self._end)

    def _witnesses(self, token: int) -> list[int]:
        block = token // self._size
        block_end = (block + 1) * self._size
        witnesses = [block_end - 1] if block_end <= self._end else []
        if self._layout.partial_reuse and token < self._first_media.get(block, block_end):
            witnesses.append(token)
        return witnesses

    def _fates(self, token: int) -> list[int]:
        """For each group, full attention first: cached, never cached, or the latest loss."""
        witnesses, fates = self._witnesses(token), []
        for track in self._tracks:
            count, loss = max(map(track.at, witnesses), default=(0, 0))
            fates.append(_CACHED if count else loss or _NEVER_CACHED)
        return fates

    def _stranded(self, stretches: list[tuple[int, int, list[int]]]) -> tuple[int, int]:
        """How many stretches only the windows kept from being reused, and the loss that did it.

        A window needs only the blocks just before the end of a hit. So of its losses within the
        whole blocks that would otherwise be served, the last is to blame for them all.
        """
        count = 0
        for _, _, fates in stretches:
            if any(fates[: self._num_full]) or _NEVER_CACHED in fates:
                break
            count += 1
        reach = stretches[count - 1][1] // self._size * self._size if count else 0
        whole = [fates for _, end, fates in stretches[:count] if end <= reach]
        losses = (fate for fates in reversed(whole) for fate in fates if fate)
        return len(whole), next(losses, _CACHED)

    def _never_cached(self, start: int, end: int) -> Miss:
        history, witnesses = self._history, self._witnesses(start)
        if start >= self._known:
            if (fork := self._prompt.fork) and start < fork.end:
                other, at = history.origin(fork.strand), fork.at + self._layout.kv_lookahead
                return Miss(start, end, Cause.DIFFERS, other.event, other.request, differs_at=at)
            return Miss(start, end, Cause.NEVER_SEEN)
        for rival, shared in self._rivals:
            media = first_media_by_block(rival.media, self._size)
            if any(media.get(at // self._size, 0) <= at < shared for at in witnesses):
                return Miss(start, end, Cause.NOT_COMMITTED, rival.event, rival.request)
        how, admission = max(map(self._seen.at, witnesses), default=(0, 0))
        if how == OFFERED:
            query = "SELECT request FROM requests WHERE event = ?"
            (name,) = history.database.execute(query, (admission,)).fetchone()
            return Miss(start, end, Cause.NOT_STORED, admission, name)
        if any(any(track.at(at)) for track in self._tracks for at in witnesses):
            return Miss(start, end, Cause.NOT_STORED)  # generated, and stored in some groups only
        if any(any(track.at(start)) for track in (self._seen, *self._tracks)):
            return Miss(start, end, Cause.PARTIAL_BLOCK)
        part = self._path[bisect_right(self._path, start, key=lambda part: part.start) - 1]
        event, request, scope = history.origin(part.strand)
        return Miss(start, end, Cause.OTHER_SCOPE, event, request, scope=history.scopes[scope])


def _common_length(left: Sequence[Stretch], right: Sequence[Stretch]) -> int:
    length = 0
    for one, other in zip(left, right):
        if one.strand != other.strand:
            break
        length = min(one.end, other.end)
    return length


def _go_together(before: Miss, after: Miss) -> bool:
    """Whether one line can tell both. A request's generated tokens come in many events."""
    if before.cause is after.cause is Cause.OTHER_SCOPE:
        return (before.request, before.scope) == (after.request, after.scope)
    return replace(before, start=after.start, end=after.end) == after
