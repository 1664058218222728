"""Every token sequence that a log has shown, as one trie that never forgets.

The trie is made of strands. A strand is the new part of a sequence, from the token where it left
all earlier ones, and it is never split; so a strand and a token's index name a prefix for good.
A media item always begins a strand, and is part of its key. Scopes share the trie, and each has its
own tracks along it:

- one for each group, marked (how many cached blocks can serve the token, the loss that took the
  last one), where a recurrent group marks only the last token of each state;
- `SEEN`, marked (`OFFERED` or `PASSED`, the latest such admission).

Tokens stay in the database, so memory follows the number of strands and not their length.
"""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from kvstate.inspection.index.tracks import Mark, Track
from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope, media_by_block
from kvstate.state.search import common_tokens

ROOT = 0
SEEN = -1
PASSED, OFFERED = 1, 2  # a prompt had the token; and in a block from which it could be reused

_SHORT_STRAND = 2048  # tokens
_decode_media = msgspec.msgpack.Decoder(tuple[Media, ...]).decode
_decode_track = msgspec.msgpack.Decoder(Track).decode


class Stretch(NamedTuple):
    """Tokens `[start, end)` of a sequence lie on this strand."""

    strand: int
    start: int
    end: int


class Link(NamedTuple):
    """A strand has tokens `[start, stop)`, and follows the earlier ones of its parent."""

    parent: int
    start: int
    stop: int
    media: bytes  # the items with which it begins, encoded


class Origin(NamedTuple):
    """Who first showed a strand."""

    event: int
    request: str | None
    scope: int


class History:
    """Reads a finished index."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        rows = database.execute("SELECT lora, salt FROM scopes ORDER BY id")
        self.scopes = [ReuseScope(*row) for row in rows]
        self.scope_ids = {scope: index for index, scope in enumerate(self.scopes)}
        self._links = {ROOT: Link(ROOT, 0, 0, b"")}

    def follow(
        self, tokens: bytes, media: Sequence[Media], strand: int = ROOT, start: int = 0
    ) -> list[Stretch]:
        """As much as is known of `tokens`, which come after the first `start` of a strand."""
        items = media_by_block(media, 1)
        path, position, end = [], start, start + len(tokens) // TOKEN_BYTES
        _, first, stop, _ = self.link(strand)
        is_new_strand = False
        while position < end:
            offset = (position - start) * TOKEN_BYTES
            if position < stop and (is_new_strand or position not in items):
                reach = min(stop, end, *(at for at in items if at > position))
                known = self._read(strand, position - first, reach - position, stop - first)
                if not tokens.startswith(known, offset):
                    reach = position + common_tokens(known, tokens, offset)
                if reach > position:
                    path.append(Stretch(strand, position, reach))
                position, offset = reach, (reach - start) * TOKEN_BYTES
            branch = self.database.execute(
                "SELECT id, stop FROM strands WHERE parent = ? AND start = ? AND key = ?",
                (strand, position, _key(tokens, offset, items.get(position, ()))),
            ).fetchone()
            if branch is None:
                break
            (strand, stop), first, is_new_strand = branch, position, True
        return path

    def link(self, strand: int) -> Link:
        if strand not in self._links:
            query = "SELECT parent, start, stop, key FROM strands WHERE id = ?"
            parent, start, stop, key = self.database.execute(query, (strand,)).fetchone()
            self._links[strand] = Link(parent, start, stop, key[TOKEN_BYTES:])
        return self._links[strand]

    def ending_in(self, strand: int, start: int, end: int) -> Iterator[Stretch]:
        """Tokens `[start, end)` of the sequence whose last one is on `strand`, last first."""
        while start < end and strand != ROOT:
            parent, first, _, _ = self.link(strand)
            if first < end:
                yield Stretch(strand, max(start, first), end)
                end = first
            strand = parent

    def read(self, strand: int, start: int, end: int) -> tuple[bytes, list[Media]]:
        """Up to tokens `[start, end)` of the sequence that ends with a strand, and their media."""
        parts: list[bytes] = []
        media: list[Media] = []
        for part in self.ending_in(strand, start, min(end, self.link(strand).stop)):
            _, first, stop, items = self.link(part.strand)
            count = part.end - part.start
            parts.append(self._read(part.strand, part.start - first, count, stop - first))
            media += _decode_media(items) if items else ()
        return b"".join(reversed(parts)), media

    def origin(self, strand: int) -> Origin:
        query = "SELECT event, request, scope FROM strands WHERE id = ?"
        return Origin(*self.database.execute(query, (strand,)).fetchone())

    def continuation(self, last: Stretch) -> int | None:
        """The first strand that went on past the end of a path, if any did."""
        if last.end < self.link(last.strand).stop:
            return last.strand
        query = "SELECT min(id) FROM strands WHERE parent = ? AND start = ?"
        strand: int | None = self.database.execute(query, (last.strand, last.end)).fetchone()[0]
        return strand

    def along(self, path: Sequence[Stretch], scope: int, track: int) -> Track:
        """One track's marks for the tokens of a path."""
        joined = Track.blank()
        for strand, start, end in path:
            joined.add_part(self._track(strand, scope, track), start, end)
        return joined

    def _read(self, strand: int, skipped: int, count: int, length: int) -> bytes:
        """`substr` loads a strand whole; but a connection remembers each blob that it opened."""
        offset, size = skipped * TOKEN_BYTES, count * TOKEN_BYTES
        if length <= _SHORT_STRAND:
            query = "SELECT substr(packed, ?, ?) FROM tokens WHERE strand = ?"
            return bytes(self.database.execute(query, (offset + 1, size, strand)).fetchone()[0])
        with self.database.blobopen("tokens", "packed", strand, readonly=True) as blob:
            blob.seek(offset)
            return blob.read(size)

    def _track(self, strand: int, scope: int, track: int) -> Track | None:
        query = "SELECT marks FROM tracks WHERE strand = ? AND scope = ? AND track = ?"
        row = self.database.execute(query, (strand, scope, track)).fetchone()
        return None if row is None else _decode_track(row[0])


class GrowingHistory(History):
    """The history of an index that is being built, or extended."""

    def __init__(self, database: sqlite3.Connection) -> None:
        super().__init__(database)
        (self._last_saved,) = database.execute("SELECT ifnull(max(id), 0) FROM strands").fetchone()
        self._tracks: dict[tuple[int, int, int], Track] = {}  # those in use since the last save

    def scope_id(self, scope: ReuseScope) -> int:
        if scope not in self.scope_ids:
            self.scope_ids[scope] = len(self.scopes)
            row = (len(self.scopes), scope.lora, scope.salt)
            self.database.execute("INSERT INTO scopes VALUES (?, ?, ?)", row)
            self.scopes.append(scope)
        return self.scope_ids[scope]

    def complete(
        self,
        path: list[Stretch],
        tokens: bytes,
        media: Sequence[Media],
        origin: Origin,
        strand: int = ROOT,
        start: int = 0,
    ) -> list[Stretch]:
        """Add what `follow` did not find, and return the whole path."""
        items, end = media_by_block(media, 1), start + len(tokens) // TOKEN_BYTES
        strand, position = (path[-1].strand, path[-1].end) if path else (strand, start)
        while position < end:
            stop = min([end, *(at for at in items if at > position)])
            offset = (position - start) * TOKEN_BYTES
            key = _key(tokens, offset, items.get(position, ()))
            packed = memoryview(tokens)[offset : (stop - start) * TOKEN_BYTES]
            query = "INSERT INTO strands VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)"
            new = self.database.execute(query, (strand, position, stop, key, *origin)).lastrowid
            assert new is not None
            self.database.execute("INSERT INTO tokens VALUES (?, ?)", (new, packed))
            self._links[new] = Link(strand, position, stop, key[TOKEN_BYTES:])
            path = [*path, Stretch(new, position, stop)]
            strand, position = new, stop
        return path

    def paint(self, part: Stretch, scope: int, track: int, change: Callable[[Mark], Mark]) -> None:
        key = (part.strand, scope, track)
        if (found := self._track(*key)) is None:
            found = self._tracks[key] = Track.blank()
        found.paint(part.start, part.end, change)

    def save(self) -> None:
        rows = ((*key, msgspec.msgpack.encode(track)) for key, track in self._tracks.items())
        self.database.executemany("REPLACE INTO tracks VALUES (?, ?, ?, ?)", rows)
        self._last_saved = max(self._last_saved, *self._links)
        self._tracks, self._links = {}, {ROOT: self._links[ROOT]}

    def _track(self, strand: int, scope: int, track: int) -> Track | None:
        found = self._tracks.get((strand, scope, track))
        if found is None and strand <= self._last_saved:
            found = self._tracks[strand, scope, track] = (
                super()._track(strand, scope, track) or Track.blank()
            )
        return found


def _key(tokens: bytes, offset: int, items: Sequence[Media]) -> bytes:
    """Several items begin at one place only under `kv_lookahead`, at the root."""
    token = tokens[offset : offset + TOKEN_BYTES]
    return token + msgspec.msgpack.encode(items) if items else token
