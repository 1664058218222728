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
_decode_track = msgspec.msgpack.Decoder(Track).decode


class Stretch(NamedTuple):
    """Tokens `[start, end)` of a sequence lie on this strand."""

    strand: int
    start: int
    end: int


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

    def follow(
        self, tokens: bytes, media: Sequence[Media], strand: int = ROOT, start: int = 0
    ) -> list[Stretch]:
        """As much as is known of `tokens`, which come after the first `start` of a strand."""
        items = media_by_block(media, 1)
        path, position, end = [], start, start + len(tokens) // TOKEN_BYTES
        first, stop = self.extent(strand)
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

    def extent(self, strand: int) -> tuple[int, int]:
        row = self.database.execute("SELECT start, stop FROM strands WHERE id = ?", (strand,))
        return row.fetchone() or (0, 0)

    def origin(self, strand: int) -> Origin:
        query = "SELECT event, request, scope FROM strands WHERE id = ?"
        return Origin(*self.database.execute(query, (strand,)).fetchone())

    def continuation(self, last: Stretch) -> Origin | None:
        """The first sequence that went on past the end of a path, if any did."""
        if last.end < self.extent(last.strand)[1]:
            return self.origin(last.strand)
        query = "SELECT min(id) FROM strands WHERE parent = ? AND start = ?"
        (strand,) = self.database.execute(query, (last.strand, last.end)).fetchone()
        return None if strand is None else self.origin(strand)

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
    """The history of an index that is being built."""

    def __init__(self, database: sqlite3.Connection) -> None:
        super().__init__(database)
        self._parents = [ROOT]
        self._extents = [(0, 0)]
        self._tracks: dict[tuple[int, int, int], Track] = {}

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
            offset, new = (position - start) * TOKEN_BYTES, len(self._parents)
            key = _key(tokens, offset, items.get(position, ()))
            packed = memoryview(tokens)[offset : (stop - start) * TOKEN_BYTES]
            row = (new, strand, position, stop, key, *origin)
            self.database.execute("INSERT INTO strands VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
            self.database.execute("INSERT INTO tokens VALUES (?, ?)", (new, packed))
            self._parents.append(strand)
            self._extents.append((position, stop))
            path = [*path, Stretch(new, position, stop)]
            strand, position = new, stop
        return path

    def extent(self, strand: int) -> tuple[int, int]:
        return self._extents[strand]

    def ending_in(self, strand: int, start: int, end: int) -> Iterator[Stretch]:
        """Tokens `[start, end)` of the sequence whose last one is on `strand`, last first."""
        while start < end and strand != ROOT:
            first = self._extents[strand][0]
            if first < end:
                yield Stretch(strand, max(start, first), end)
                end = first
            strand = self._parents[strand]

    def paint(self, part: Stretch, scope: int, track: int, change: Callable[[Mark], Mark]) -> None:
        key = (part.strand, scope, track)
        if key not in self._tracks:
            self._tracks[key] = Track.blank()
        self._tracks[key].paint(part.start, part.end, change)

    def save(self) -> None:
        rows = ((*key, msgspec.msgpack.encode(track)) for key, track in self._tracks.items())
        self.database.executemany("INSERT INTO tracks VALUES (?, ?, ?, ?)", rows)

    def _track(self, strand: int, scope: int, track: int) -> Track | None:
        return self._tracks.get((strand, scope, track))


def _key(tokens: bytes, offset: int, items: Sequence[Media]) -> bytes:
    """Several items begin at one place only under `kv_lookahead`, at the root."""
    token = tokens[offset : offset + TOKEN_BYTES]
    return token + msgspec.msgpack.encode(items) if items else token
