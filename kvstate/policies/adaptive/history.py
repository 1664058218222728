"""The prompts of the recent past, as a tree of fingerprints.

It reaches further back than the cache, because a policy that saw only its own hits could never
learn that it evicts something too soon.
"""

from collections import OrderedDict
from math import isqrt
from sys import maxsize
from typing import TypeAlias

from msgspec import Struct

from kvstate.model.terms import ReuseScope
from kvstate.policies.adaptive import kinds
from kvstate.policies.adaptive.fingerprints import PRINT_BYTES
from kvstate.policies.adaptive.hazard import Hazards
from kvstate.policies.adaptive.shadow import ShadowLRU
from kvstate.state.search import common_tokens

_POOLS_REMEMBERED = 16
_FEWEST_SEGMENTS, _MOST_SEGMENTS = 1 << 12, 1 << 18

Key: TypeAlias = bytes | tuple[ReuseScope, bytes]  # the first print; at the top, with the scope


class Stop(Struct, eq=False, gc=False):
    """A position at which a hit can end in a hybrid cache, if its state or window is kept."""

    kind: int
    since: int  # when it began to wait
    turn: int
    ways: int  # in how many ways prompts have gone on from it
    state_at: int = 0  # in tokens, if its recurrent state is known to be cached


class Segment:
    """A stretch of blocks that the same requests have used."""

    __slots__ = (
        "children",
        "end",
        "key",
        "kind",
        "last_use",
        "parent",
        "prints",
        "start",
        "stop",
        "turn",
        "visits",
        "weight",
    )

    def __init__(self, parent: "Segment | None", key: Key, start: int, prints: bytes) -> None:
        self.parent = parent or self
        self.key = key
        self.start = start  # depth in blocks
        self.end = start + len(prints) // PRINT_BYTES
        self.prints = prints
        self.children: dict[Key, Segment] = {}
        self.visits = 0  # by prompts, so a reply has none
        self.turn = 0
        self.kind = kinds.TAIL
        self.last_use = 0
        self.weight = 0  # of its wait; 0 while it is in use
        self.stop: Stop | None = None  # at its end, in a hybrid cache

    def at(self, depth: int) -> "Segment":
        """This segment or the one above it that has the block at `depth`."""
        segment = self
        while segment.start > depth:
            segment = segment.parent
        return segment


class History:
    def __init__(
        self, num_blocks: int, tokens_per_block: int, hazards: Hazards, shadow: ShadowLRU
    ) -> None:
        self.lru_hit = 0  # the blocks of the latest path that LRU would have had
        self._shadow = shadow
        self._tokens_per_block = tokens_per_block
        self._hazards = hazards
        self._root = Segment(None, b"", 0, b"")
        self._root.kind = kinds.SHARED
        self._by_age: OrderedDict[Segment, None] = OrderedDict()  # children before their parents
        self._num_blocks = 0
        self._first_size = num_blocks
        self.resize(1)

    def resize(self, factor: float) -> None:
        """For a cache of so many times its first size."""
        num_blocks = round(factor * self._first_size)
        self._shadow.resize(num_blocks)
        self._most_blocks = _POOLS_REMEMBERED * num_blocks
        self._most_segments = min(max(2 * num_blocks, _FEWEST_SEGMENTS), _MOST_SEGMENTS)

    def note_prompt(self, scope: ReuseScope, prints: bytes) -> list[Segment]:
        """Learn from a request's prompt. Returns its path."""
        path = self._match(scope, prints, hit=True)
        known = path[-1] if path else self._root
        new = prints[known.end * PRINT_BYTES :]
        if new and path and len(known.children) == 1:
            self._drop_unwanted_reply(known)
        turn = known.turn + 1 if path and len(known.children) < 2 else 0
        if new and path and not known.children:
            self._lengthen(known, new)
        elif new:
            path.append(self._add(known, scope, new))
        path = self._merged(path)
        own_kind = kinds.tail_kind(turn, len(new) // PRINT_BYTES * self._tokens_per_block)
        for segment in path:
            segment.visits += 1
            if len(segment.children) > 1:
                segment.kind = kinds.shared_kind(segment.visits)
            else:
                segment.kind, segment.turn = own_kind, turn
        self._renew(path)
        return path

    def note_reply(self, scope: ReuseScope, prints: bytes) -> list[Segment]:
        """The path of a request that ends. What is new in it was generated."""
        path = self._match(scope, prints, hit=False)
        known = path[-1] if path else self._root
        if new := prints[known.end * PRINT_BYTES :]:
            path.append(reply := self._add(known, scope, new))
            reply.kind, reply.turn = kinds.reply_kind(known.kind), known.turn
        self._renew(path)
        return path

    def begin_waits(self, path: list[Segment]) -> Segment:
        """The path just noted is released. Returns the segment at its end."""
        hazards = self._hazards
        for segment in path:
            # By the root of the length, so that neither long prompts nor short ones rule.
            segment.weight = isqrt((segment.end - segment.start) << 12)
            hazards.begin_wait(segment.kind, segment.weight)
        return path[-1] if path else self._root

    def find(self, scope: ReuseScope, prints: bytes) -> Segment | None:
        """The segment with the last of these blocks, if they are all remembered."""
        segment = self._root.children.get((scope, prints[:PRINT_BYTES]))
        while segment is not None:
            start, end = segment.start * PRINT_BYTES, segment.end * PRINT_BYTES
            if not segment.prints.startswith(prints[start:end]):
                return None
            if end >= len(prints):
                break
            segment = segment.children.get(prints[end : end + PRINT_BYTES])
        return segment

    def _match(self, scope: ReuseScope, prints: bytes, *, hit: bool) -> list[Segment]:
        """The segments that `prints` begin with, split where need be. Their waits end."""
        path, self.lru_hit = [], 0
        segment = self._root.children.get((scope, prints[:PRINT_BYTES]))
        while segment is not None:
            offset = segment.start * PRINT_BYTES
            if not prints.startswith(segment.prints, offset):
                segment = self._split(segment, common_tokens(segment.prints, prints, offset))
            path.append(segment)
            self._hazards.end_wait(segment.kind, segment.last_use, segment.weight, hit=hit)
            segment.weight = 0
            if self._shadow.take(segment.last_use, segment.end - segment.start):
                self.lru_hit = segment.end
            offset = segment.end * PRINT_BYTES
            segment = segment.children.get(prints[offset : offset + PRINT_BYTES])
        return path

    def _renew(self, path: list[Segment]) -> None:
        """Make the path the newest part of the history, and forget the oldest beyond the limits."""
        by_age, now = self._by_age, self._hazards.now
        if path:
            self._shadow.put(now, path[-1].end)
        for segment in reversed(path):
            segment.last_use = now
            by_age[segment] = None
            by_age.move_to_end(segment)
        while len(by_age) > len(path) and (
            self._num_blocks > self._most_blocks or len(by_age) > self._most_segments
        ):
            self._forget(next(iter(by_age)))

    def _add(self, parent: Segment, scope: ReuseScope, prints: bytes) -> Segment:
        first = prints[:PRINT_BYTES]
        key = (scope, first) if parent is self._root else first
        segment = parent.children[key] = Segment(parent, key, parent.end, prints)
        self._num_blocks += segment.end - segment.start
        return segment

    def _lengthen(self, leaf: Segment, prints: bytes) -> None:
        count = len(prints) // PRINT_BYTES
        leaf.prints += prints
        leaf.end += count
        leaf.visits = 0
        self._num_blocks += count

    def _split(self, tail: Segment, count: int) -> Segment:
        """Cut off and return the first `count` blocks."""
        cut = count * PRINT_BYTES
        head = Segment(tail.parent, tail.key, tail.start, tail.prints[:cut])
        head.visits, head.turn = tail.visits, tail.turn
        head.kind, head.last_use = tail.kind, tail.last_use
        head.weight = tail.weight * count // (tail.end - tail.start)
        tail.weight -= head.weight
        tail.parent, tail.start, tail.prints = head, head.end, tail.prints[cut:]
        tail.key = tail.prints[:PRINT_BYTES]
        head.parent.children[head.key] = head
        head.children[tail.key] = tail
        return head

    def _merged(self, path: list[Segment]) -> list[Segment]:
        """Join each segment that has one child to that child."""
        kept: list[Segment] = []
        for segment in path:
            if kept and len(kept[-1].children) == 1:
                above = kept.pop()
                segment.parent, segment.key, segment.start = above.parent, above.key, above.start
                segment.prints = above.prints + segment.prints
                segment.parent.children[segment.key] = segment
                self._by_age.pop(above, None)
                # Runs may still be tagged with it, so `at` must lead on to its successor.
                above.parent, above.start, above.prints = segment, maxsize, b""
                above.children.clear()
            kept.append(segment)
        return kept

    def _drop_unwanted_reply(self, prompt: Segment) -> None:
        """A chat that goes on without its last reply is still one chat, not a shared prefix."""
        [child] = prompt.children.values()
        if not child.visits and not child.children:
            self._forget(child)

    def _forget(self, leaf: Segment) -> None:
        del self._by_age[leaf], leaf.parent.children[leaf.key]
        self._hazards.end_wait(leaf.kind, leaf.last_use, leaf.weight, hit=False)
        self._num_blocks -= leaf.end - leaf.start
        leaf.prints = b""
