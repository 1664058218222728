"""Where a prompt leaves the earlier ones, and whether it then agrees with one of them again.

A timestamp in a system prompt is a short change with much agreement after it. A new question is a
change that never ends. The trie cannot tell them apart, since it joins nothing after a branch, so
the new part of each prompt leaves a few anchors: hashes of `RUN` tokens in a row, chosen by their
value, so that equal text has equal anchors wherever it stands. Anchors only propose an earlier
prompt. What counts as agreement is decided by comparing tokens.
"""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh32_intdigest

from kvstate.inspection.index.history import ROOT, History, Stretch
from kvstate.model.terms import TOKEN_BYTES, Media
from kvstate.state.search import common_tokens

RUN = 16  # the fewest tokens that count as agreement
LONGEST_CHANGE = 256
_MOST_CHANGES = 8
_SPACING = 16  # between anchors, on average
# Anchors near the start find a prompt with the same system prompt, and those near the end find the
# same chat's previous turn.
_HEAD_TOKENS, _TAIL_TOKENS = 2 * LONGEST_CHANGE, 2048
_NUM_HEAD_ANCHORS, _NUM_TAIL_ANCHORS = 6, 2
_NUM_LANDMARKS = 4

Hashes = NDArray[np.int64]


class Fork(NamedTuple):
    """The prompt leaves the sequence that ends with `strand` at token `at`."""

    strand: int
    at: int
    end: int  # the new tokens up to here are a change and what agrees after it; later ones are new
    num_matching: int = 0  # of those, the ones that agree
    landmarks: tuple[int, ...] = ()  # hashes of what follows the change, which name its place


class ForkFinder:
    """For one prompt, whose `path` is as far as the history had it."""

    def __init__(
        self, history: History, keys: bytes, media: Sequence[Media], path: list[Stretch], scope: int
    ) -> None:
        self._history, self._keys, self._media, self._scope = history, keys, media, scope
        self._path, self._length = path, len(keys) // TOKEN_BYTES
        self._known = known = path[-1].end if path else 0
        self._head = self._anchors(known, known + _HEAD_TOKENS)
        self._tail = self._anchors(max(known + _HEAD_TOKENS, self._length - _TAIL_TOKENS), None)

    def find(self, limit: int, *, is_redacted: bool) -> Fork | None:
        """`limit` is the most that the prompt may reuse."""
        history, known, length = self._history, self._known, self._length
        if known >= limit:
            return None
        left = history.continuation(self._path[-1]) if self._path else None
        if is_redacted:  # pseudonyms never agree again after a difference
            return None if left is None else Fork(left, known, length)
        rivals = dict.fromkeys([left, *self._proposed()] if length - known > RUN else ())
        own = (s for s in rivals if s is not None and history.origin(s).scope == self._scope)
        forks = (self._align(strand, limit) for strand in own)
        best = max(forks, key=lambda fork: fork.num_matching, default=None)
        if best is not None and best.num_matching:
            return best
        # So short a rest could not show that it agrees again.
        return (
            None if left is None else Fork(left, known, known if length - known > RUN else length)
        )

    def leave_anchors(self, strand: int) -> None:
        anchors = [*self._head, *self._tail]
        kept = {*anchors[:_NUM_HEAD_ANCHORS], *anchors[-_NUM_TAIL_ANCHORS:]}
        rows = [(key, strand) for key in kept]
        self._history.database.executemany("REPLACE INTO anchors VALUES (?, ?)", rows)

    def _anchors(self, start: int, end: int | None) -> list[int]:
        hashes = _hashes(self._keys[start * TOKEN_BYTES : end and end * TOKEN_BYTES])
        keys = (hashes[(hashes >> 32) % _SPACING == 0] ^ self._scope).tolist()
        return list(dict.fromkeys(keys))[: 2 * _TAIL_TOKENS // _SPACING]

    def _proposed(self) -> list[int]:
        keys = [*self._head, *self._tail]
        # One statement for any number of keys: `IN (?, ...)` would be compiled for each count.
        query = "SELECT value, strand FROM json_each(?) CROSS JOIN anchors ON anchors.key = value"
        found = dict(self._history.database.execute(query, (str(keys),)))
        strands = [found[key] for key in keys if key in found]
        return strands[:1] + strands[-1:]

    def _align(self, strand: int, limit: int) -> Fork:
        history, ends = self._history, {part.strand: part.end for part in self._path}
        stop = history.link(strand).stop
        shared = (p for p in history.ending_in(strand, 0, stop) if p.strand in ends)
        last = next(shared, Stretch(ROOT, 0, 0))
        at = min(last.end, ends.get(last.strand, 0))
        mine = _with_media(self._keys[at * TOKEN_BYTES :], self._media, at)
        reach = min(stop, self._length + _MOST_CHANGES * LONGEST_CHANGE)
        theirs = _with_media(*history.read(strand, at, reach), at)
        fork = Fork(strand, at, self._known)
        landmarks: tuple[int, ...] = ()
        here = there = num_agreeing = num_matching = 0
        for _ in range(_MOST_CHANGES):
            if (skip := _next_agreement(mine, here, theirs, there)) is None:
                break
            here, there = here + skip[0], there + skip[1]
            rest = mine[here * TOKEN_BYTES :]
            count = common_tokens(rest, theirs, there * TOKEN_BYTES)
            if at + there + count == stop:  # such as the answer that was generated after it
                later = history.follow(rest[count * TOKEN_BYTES :], (), strand, stop)
                count += later[-1].end - stop if later else 0
            landmarks = landmarks or _landmarks(rest[: count * TOKEN_BYTES])
            num_matching += max(0, min(at + here + count, limit) - max(at + here, self._known))
            here, there, num_agreeing = here + count, there + count, num_agreeing + count
            if 2 * num_agreeing >= here:  # or a template's closing words would excuse any text
                fork = Fork(strand, at, at + here, num_matching, landmarks)
        return fork


def place_of(database: sqlite3.Connection, landmarks: Sequence[int], event: int) -> int:
    """Changes that have the same text after them are at one place, numbered by its first event."""
    query = f"SELECT min(place) FROM places WHERE key IN ({','.join('?' * len(landmarks))})"
    (place,) = database.execute(query, landmarks).fetchone()
    if place is None:
        database.executemany("INSERT INTO places VALUES (?, ?)", [(k, event) for k in landmarks])
    return event if place is None else int(place)


def _hashes(packed: bytes) -> Hashes:
    """One for each `RUN` tokens in a row."""
    mixed = (np.frombuffer(packed, np.uint32) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    sums = np.zeros(len(mixed) + 1, np.uint64)
    np.cumsum(mixed * np.uint64(0xBF58476D1CE4E5B9), out=sums[1:])
    return (sums[RUN:] - sums[:-RUN]).view(np.int64)


def _landmarks(agreeing: bytes) -> tuple[int, ...]:
    """The least hashes stay the same when a change ends a few tokens sooner or later."""
    return tuple(np.unique(_hashes(agreeing[: 4 * RUN * TOKEN_BYTES]))[:_NUM_LANDMARKS].tolist())


def _next_agreement(mine: bytes, here: int, theirs: bytes, there: int) -> tuple[int, int] | None:
    """How many tokens each must skip to have `RUN` in common."""
    size = (LONGEST_CHANGE + RUN) * TOKEN_BYTES
    mine, theirs = mine[here * TOKEN_BYTES :][:size], theirs[there * TOKEN_BYTES :][:size]
    own, others = _hashes(mine).tolist(), _hashes(theirs).tolist()
    common = set(others).intersection(own)
    for skip, value in enumerate(own if common else ()):
        if value in common:
            run = mine[skip * TOKEN_BYTES :][: RUN * TOKEN_BYTES]
            if theirs.startswith(run, (other_skip := others.index(value)) * TOKEN_BYTES):
                return skip, other_skip
    return None


def _with_media(packed: bytes, media: Iterable[Media], start: int) -> bytes:
    """Tokens from `start` on, changed so that the placeholders of different items differ."""
    tokens = np.frombuffer(packed, np.uint32).copy()
    for item in media:
        if item.start >= start:
            tokens[item.start - start : item.end - start] ^= xxh32_intdigest(item.digest)
    return tokens.tobytes()
