"""One group's tree of positions, in arrays. It keeps facts and knows no rule.

A position is reached from its parent by one block's tokens and media, and usually has a block;
behind a sliding window it can outlive that block. A scope's root is a position too, without tokens
or block, and with `NOWHERE` as its parent.

A parent points to one child that is full and has no media. All other children are found in a dict.
"""

from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import pairwise
from struct import pack
from typing import TYPE_CHECKING, Any, Final, TypeAlias
from zlib import crc32

import numpy as np
from msgspec.msgpack import encode

from .columns import FEW, Ids, Mask, Table, collapsed, differs, indices, num_equal_rows
from .terms import NO_BLOCK, Media, ReuseScope

if TYPE_CHECKING:
    Path: TypeAlias = array[int]
else:
    Path = array
Label: TypeAlias = tuple[Media, ...] | ReuseScope  # the media that start in it, or a root's scope
MediaByDepth: TypeAlias = Mapping[int, tuple[Media, ...]]

NOWHERE: Final = 0
_COLUMNS = {
    "parent": "q",
    "block": "q",
    "num_children": "i",
    "first_child": "q",
    "missing": "i",  # the bytes of tokens that a partly filled position lacks
    "priority": "h",
    "duration": "d",  # NaN for none
    "unwritten": "?",
    "num_indirect": "i",  # the holders of its block that list a duplicate instead
    "spare": "q",  # not by position: a stack of those that are free again
}
_ONE, _NONE = pack("i", 1), pack("i", 0)  # as `num_children` has them
_MOST_BYTES_RESERVED = 1 << 30
_POSITIONS_A_SHARD = 1 << 15  # a dict stalls while it grows, so none may get large


class Tree:
    def __init__(self, width: int, expected: int) -> None:
        """For `width` bytes of tokens a block. Past `expected` positions, the arrays are copied."""
        size = min(expected, _MOST_BYTES_RESERVED // (width + 48)) + 1
        self.width = width
        self.table = Table({**_COLUMNS, "tokens": f"V{width}"}, size)
        self.one, self.many, self.face = self.table.one, self.table.many, self.table.face
        self.one.block[NOWHERE] = NO_BLOCK
        self.end, self.num_spare = 1, 0  # no position from `end` on was ever used
        shards = range(size // _POSITIONS_A_SHARD + 1)
        self.branches: list[dict[bytes, int]] = [{} for _ in shards]
        self.labels: list[dict[int, Label]] = [{} for _ in shards]

    def __getstate__(self) -> tuple[Any, ...]:
        dicts = [list(map(dict.copy, shards)) for shards in (self.branches, self.labels)]
        return (
            self.width,
            self.table.size,
            self.table.rows(self.end),
            self.end,
            self.num_spare,
            dicts,
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        width, size, rows, end, num_spare, dicts = state
        Tree.__init__(self, width, size - 1)
        if self.table.size < size:
            self.table.enlarge(size)
        self.table.fill(rows)
        self.end, self.num_spare, (self.branches, self.labels) = end, num_spare, dicts

    def tokens_at(self, position: int) -> bytes:
        start, at = position * self.width, self.one
        return bytes(at.tokens[start : start + self.width - at.missing[position]])

    def label_at(self, position: int) -> Label:
        return self.labels[position % len(self.labels)].get(position, ())

    def root(self, scope: ReuseScope) -> int:
        return self._branch(NOWHERE, b"", scope)

    def make_root(self, scope: ReuseScope) -> int:
        return self.root(scope) or self.add(NOWHERE, b"", scope)

    def child(self, place: int, tokens: bytes, media: Label) -> int:
        eldest: int = self.one.first_child[place]
        if eldest and not media and self.tokens_at(eldest) == tokens:
            return eldest
        has_others = self.one.num_children[place] > (eldest != NOWHERE)
        return self._branch(place, tokens, media) if has_others else NOWHERE

    def children(self, place: int) -> list[int]:
        """Scans the whole tree."""
        found = (self.many.parent[: self.end] == place).nonzero()[0]
        return found.tolist() if place else []

    def follow(
        self, place: int, tokens: bytes, media: MediaByDepth, end: int | None = None
    ) -> Path:
        """The positions below `place` that the tokens lead through, down to the depth `end`."""
        path, width, reach = array("q"), self.width, 4 * FEW
        stops = _stops(media, len(tokens) // width if end is None else end)
        while (depth := len(path)) != end and depth * width < len(tokens):
            chunk = tokens[depth * width : (depth + 1) * width]
            if not (place := self.child(place, chunk, media.get(depth, ()))):
                break
            path.append(place)
            if (depth := depth + 1) + FEW <= stops[-1] and (count := _gap(stops, depth)) >= FEW:
                line = self._neighbours(place, count, tokens, depth * width)
                if line is None:
                    line = self._eldest(place, min(count, reach), tokens, depth * width)
                path.frombytes(line)
                # A chase past the end of the match is wasted, so it grows with what has matched.
                place, reach = path[-1], 4 * (FEW + len(path) - depth)
        return path

    def add(self, place: int, tokens: bytes, label: Label) -> int:
        """A new position below `place`."""
        at, width = self.one, self.width
        position: int
        if self.num_spare:
            self.num_spare -= 1
            position = at.spare[self.num_spare]
        else:
            position = self._unused(1)
            at.block[position] = NO_BLOCK
        at.parent[position] = place
        at.tokens[position * width : position * width + len(tokens)] = tokens
        at.num_children[place] += 1
        if label or len(tokens) < width or at.first_child[place]:
            at.missing[position] = width - len(tokens)
            key = encode((place, tokens, label))
            self._shard(key)[key] = position
            if label:
                self.labels[position % len(self.labels)][position] = label
        else:
            at.first_child[place] = position
        return position

    def grow(self, place: int, tokens: bytes, media: MediaByDepth, path: Path | None = None) -> Ids:
        """Lengthen the path below `place` by new positions, until it has all the tokens."""
        width = self.width
        if not path and len(tokens) <= width:
            return self.add(place, tokens, media.get(0, ()))
        path, stops = path or array("q"), _stops(media, len(tokens) // width)
        place, depth = path[-1] if path else place, len(path)
        while chunk := tokens[depth * width : (depth + 1) * width]:
            path.append(place := self.add(place, chunk, media.get(depth, ())))
            if (depth := depth + 1) + FEW <= stops[-1] and (count := _gap(stops, depth)) >= FEW:
                rows = np.frombuffer(tokens, self.many.tokens.dtype, count, depth * width)
                path.frombytes(self._add_chain(place, rows).tobytes())
                place, depth = path[-1], len(path)
        return positions_in(path)

    def vacate(self, positions: Ids, breaks: Sequence[int] = ()) -> None:
        """They lose their blocks, and every position that no longer leads to a block goes.

        Between two `breaks`, each position is the parent of the next.
        """
        if type(positions) is int:
            self.one.block[positions], self.one.unwritten[positions] = NO_BLOCK, False
            return self._prune(positions)
        at = self.many
        for start, end in pairwise([0, *breaks, len(positions)]):
            chain = positions[start:end]
            if len(chain) < FEW:
                for position in chain.tolist():
                    self.vacate(position)
                continue
            at.block[chain], at.unwritten[chain] = NO_BLOCK, False
            if not self.one.num_children[chain[-1]]:
                forks = collapsed(at.num_children[chain[:-1]]) > 1
                num_kept = len(chain) - 1 if forks is True else max(indices(forks), default=-1) + 1
                self._prune(self._cut(chain[num_kept:]))
        return None

    def is_twig(self, positions: Ids) -> bool:
        """Whether each of many positions has the next as its only child, and the last has none."""
        if type(positions) is int:
            return False
        at = self.many
        if at.parent[positions].tobytes()[8:] != positions.tobytes()[:-8]:
            return False
        return bool(at.num_children[positions].tobytes() == _ONE * (len(positions) - 1) + _NONE)

    def remove_twig(self, twig: Ids) -> None:
        """As `vacate`, which would look for its forks."""
        self.many.block[twig], self.many.unwritten[twig] = NO_BLOCK, False
        self._prune(self._cut(twig))

    def num_children_after(self, positions: Ids, breaks: list[int]) -> Any:
        """For each position, how many of its children come later in the list."""
        if type(positions) is int:
            return 0
        counts = np.empty(len(positions), np.intc)
        counts.fill(1)
        counts[-1] = 0
        index_of = dict(zip(positions.tolist(), range(len(positions)))) if breaks else {}
        for index in breaks:
            counts[index - 1] -= 1
            if (above := index_of.get(self.one.parent[positions[index]], index)) < index:
                counts[above] += 1
        return counts

    def lacks_parent(self, positions: Ids) -> Mask:
        """For each position, whether its parent is not in the list."""
        if type(positions) is int:
            return True
        if self.breaks(positions):
            return np.isin(self.many.parent[positions], positions, invert=True, kind="sort")
        return positions == positions[0]

    def breaks(self, positions: Ids) -> list[int]:
        """The indices of those that do not follow their parent."""
        if type(positions) is int:
            return []
        apart = differs(self.many.parent[positions[1:]], positions[:-1])
        return [index + 1 for index in indices(apart)]

    def _shard(self, key: bytes) -> dict[bytes, int]:
        return self.branches[crc32(key) % len(self.branches)]

    def _branch(self, place: int, tokens: bytes, label: Label) -> int:
        key = encode((place, tokens, label))
        return self._shard(key).get(key, NOWHERE)

    def _eldest(self, place: int, most: int, tokens: bytes, offset: int) -> bytes:
        """The line of first children below `place`, packed, as far as it has these tokens."""
        first_child = self.one.first_child
        found = [place := first_child[place] for _ in range(most)]
        del found[most if place else found.index(NOWHERE) :]
        line = pack(f"{len(found)}q", *found)
        rows = memoryview(self.many.tokens.take(np.frombuffer(line, np.int64)).tobytes())
        return line[: 8 * num_equal_rows(rows, tokens, offset, self.width)]

    def _neighbours(self, place: int, most: int, tokens: bytes, offset: int) -> bytes | None:
        """As much of that as lies in consecutive rows, which needs no chase; None if few do."""
        at, width = self.one, self.width
        if not (start := at.first_child[place]):
            return b""
        end = min(start + most, self.end)
        if start + FEW > end or at.first_child[start + FEW - 2] != start + FEW - 1:
            return None
        count = num_equal_rows(at.tokens[start * width : end * width], tokens, offset, width)
        line = np.arange(start, start + count, dtype=np.int64).tobytes()
        if count < 2:
            return line
        links = at.first_child[start : start + count - 1].cast("B")
        return line[: 8 + 8 * num_equal_rows(links, line, 8, 8)]

    def _unused(self, count: int) -> int:
        """The first of so many positions that were never used."""
        self.end += count
        if self.end > self.table.size:
            self.table.enlarge(2 * self.end)
        return self.end - count

    def _add_chain(self, leaf: int, rows: Any) -> Ids:
        at, num_spare = self.many, min(len(rows), self.num_spare)
        line = np.empty(len(rows) + 1, np.int64)
        line[0], line[1 : 1 + num_spare] = (
            leaf,
            at.spare[self.num_spare - num_spare : self.num_spare],
        )
        self.num_spare -= num_spare
        if num_spare < len(rows):
            start = self._unused(len(rows) - num_spare)
            line[1 + num_spare :], at.block[start : self.end] = np.arange(start, self.end), NO_BLOCK
        parents, chain = line[:-1], line[1:]
        at.parent[chain], at.tokens[chain] = parents, rows
        at.first_child[parents], at.num_children[parents] = chain, 1
        return chain

    def _prune(self, place: int) -> None:
        """Remove a leaf without a block, and the ancestors that led only to it."""
        at = self.one
        parent, block, num_children = at.parent, at.block, at.num_children
        dead: list[int] = []
        while place and block[place] == NO_BLOCK and num_children[place] == bool(dead):
            dead.append(place)
            place = parent[place]
        if len(dead) >= FEW:
            self._cut(np.array(dead[::-1]))
        else:
            for position in dead:
                self._unlink(position)
                parent[position], at.spare[self.num_spare] = NOWHERE, position
                self.num_spare += 1

    def _cut(self, chain: Ids) -> int:
        """Remove a chain that has no other descendants, and return its parent."""
        at, top = self.many, chain.item(0)
        above: int = self.one.parent[top]
        self._unlink(top)
        if len(chain) > 1:
            self._unlink(chain.item(-1))  # on its own, since it is often partly filled
        for index in indices(differs(at.first_child[chain[:-2]], chain[1:-1])):
            self._unlink(chain.item(index + 1))
        at.parent[chain] = at.first_child[chain] = at.num_children[chain] = 0
        at.spare[self.num_spare : self.num_spare + len(chain)] = chain
        self.num_spare += len(chain)
        return above

    def _unlink(self, position: int) -> None:
        at = self.one
        place = at.parent[position]
        at.num_children[place] -= 1
        if at.first_child[place] == position:
            at.first_child[place] = NOWHERE
        else:
            label = self.labels[position % len(self.labels)].pop(position, ())
            key = encode((place, self.tokens_at(position), label))
            del self._shard(key)[key]
            at.missing[position] = 0


def positions_in(path: Path) -> Ids:
    """An array shares the path's memory, so the path cannot grow while it is in use."""
    return path[0] if len(path) == 1 else np.frombuffer(path, np.int64)


def _stops(media: MediaByDepth, num_full: int) -> list[int]:
    """The depths at which a line of first children must end."""
    if len(media) == (0 in media):  # the first block is always looked up on its own
        return [num_full]
    stops = sorted([*media, num_full])
    return stops[: stops.index(num_full) + 1]


def _gap(stops: list[int], depth: int) -> int:
    return stops[bisect_left(stops, depth)] - depth
