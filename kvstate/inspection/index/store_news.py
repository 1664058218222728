"""Telling each request what a store did that bears on its hit."""

import sqlite3
from collections import OrderedDict
from typing import TypeAlias

from msgspec.structs import astuple
from xxhash import xxh3_128, xxh3_128_digest

from kvstate.inspection.misses import StoreNote
from kvstate.model import events as ev
from kvstate.model.terms import TOKEN_BYTES, ReuseScope

_MOST_WAITING = 1 << 16

_Key: TypeAlias = tuple[ReuseScope, int, bytes]  # a prefix's scope, length and digest
_Drop: TypeAlias = tuple[str, str | None, str | None]
SavedNews: TypeAlias = tuple[list[tuple[_Key, list[StoreNote]]], list[tuple[_Drop, int]]]


class StoreNews:
    """News waits for the next request that begins with its tokens, as far as it concerns them."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._waiting: OrderedDict[_Key, list[StoreNote]] = OrderedDict()
        self._lengths: dict[ReuseScope, dict[int, int]] = {}  # to how many keys have each
        self._drops: dict[_Drop, int] = {}  # to the latest event

    def saved(self) -> SavedNews:
        return list(self._waiting.items()), list(self._drops.items())

    def restore(self, saved: SavedNews) -> None:
        self._waiting, self._drops = OrderedDict(saved[0]), dict(saved[1])
        for scope, length, _ in self._waiting:
            lengths = self._lengths.setdefault(scope, {})
            lengths[length] = lengths.get(length, 0) + 1

    def note(self, event: ev.StoreEvent) -> None:
        start, end = event.first_token, len(event.tokens) // TOKEN_BYTES
        if isinstance(event, ev.Forgotten) and not end:
            self._drops[event.extent, event.scope.lora, event.scope.salt] = event.number
        elif isinstance(event, ev.StoreFailed) and end:
            # A failed load concerns the prompt that asked; a failed save, any that goes that way.
            length = min(end, start + 1) if event.reason == "save" else end
            self._keep(
                event, length, StoreNote(event.number, event.reason, start, end, event.cause)
            )
        elif isinstance(event, ev.Loaded | ev.Forgotten):
            what, length = ("loaded", end) if isinstance(event, ev.Loaded) else ("lost", start + 1)
            self._keep(event, length, StoreNote(event.number, what, start, end))

    def explain(self, event: ev.Admitted) -> None:
        is_the_load = event.request == "load" and not event.counted
        if is_the_load or not (self._waiting or self._drops):
            return
        scope, digest, done, notes = event.scope, xxh3_128(), 0, []
        for length in sorted(self._lengths.get(scope, ())):
            if length * TOKEN_BYTES > len(event.tokens):
                break
            digest.update(memoryview(event.tokens)[done : (done := length * TOKEN_BYTES)])
            notes += self._take((scope, length, digest.digest()))
        lora, salt = scope.lora, scope.salt
        keys = (
            ("all", None, None),
            ("lora", lora, None),
            ("salt", None, salt),
            ("scope", lora, salt),
        )
        if not event.num_reused_tokens and (drop := max(self._drops.get(k, 0) for k in keys)):
            notes.append(StoreNote(drop, "dropped", 0, 0))
        # What went wrong within its hit, or with another group of the same block, is no news.
        told = {
            (note.what, note.start): (event.number, *astuple(note))
            for note in notes
            if note.what in ("loaded", "dropped") or note.end > event.num_reused_tokens + 1
        }
        self._database.executemany(
            "INSERT INTO store_notes VALUES (?, ?, ?, ?, ?, ?)", told.values()
        )

    def _keep(self, event: ev.StoreEvent, length: int, note: StoreNote) -> None:
        key = event.scope, length, xxh3_128_digest(event.tokens[: length * TOKEN_BYTES])
        if key not in self._waiting:
            lengths = self._lengths.setdefault(event.scope, {})
            lengths[length] = lengths.get(length, 0) + 1
        self._waiting.setdefault(key, []).append(note)
        if len(self._waiting) > _MOST_WAITING:
            self._take(next(iter(self._waiting)))

    def _take(self, key: _Key) -> list[StoreNote]:
        if key in self._waiting:
            lengths, length = self._lengths[key[0]], key[1]
            lengths[length] -= 1
            if not lengths[length]:
                del lengths[length]
        return self._waiting.pop(key, [])
