"""What routers are told of the cache's events.

Only full blocks are announced. The hash of each cached block is kept by block id, with 0 for one
that is partly filled, so that a removal is a gather. An entry is written whenever its block enters
the tree and means nothing while it is outside.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Final, NamedTuple

import numpy as np

from kvstate.model import events as ev
from kvstate.model.snapshot import RunView
from kvstate.model.terms import (
    TOKEN_BYTES,
    Blocks,
    GroupLayout,
    Layout,
    Media,
    ReuseScope,
    Tier,
    block_list,
)
from kvstate.model.zeros import zeros
from kvstate.router.publish.storage import StoreProjection
from kvstate.router.publish.unshifting import Unshifter
from kvstate.router.wire.encoding import EventEncoder, ExtraKeys, media_keys
from kvstate.router.wire.hashes import BlockHasher, Hashes, scope_hash
from kvstate.state.search import media_starts

_ID_TYPE, _INDEX_TYPE = np.dtype(np.int32), np.dtype(np.intp)
_FEW_REMOVALS: Final = 32  # up to here, a loop beats numpy's cost per call


class _Announced:
    """What is known of one group's cached blocks."""

    def __init__(self, layout: GroupLayout) -> None:
        self.hashes = zeros((layout.num_ids,), np.uint64)
        self.hash_of = self.hashes.data  # the same memory, faster for one block
        self.media_in: dict[int, Sequence[Media]] = {}  # only for blocks that overlap an item

    def put(self, blocks: Blocks, hashes: Hashes) -> None:
        count = len(hashes)
        if isinstance(hashes, list):
            for index, value in enumerate(hashes):
                self.hash_of[blocks[index]] = value
        else:
            self.hashes[np.frombuffer(blocks, _ID_TYPE, count).astype(_INDEX_TYPE)] = hashes
        if count < len(blocks):
            self.hash_of[blocks[-1]] = 0

    def take(self, blocks: Blocks) -> Hashes:
        """Forget the blocks, and return the hashes of the full ones, children first."""
        if self.media_in:
            for block in self.media_in.keys() & blocks:
                del self.media_in[block]
        if len(blocks) <= _FEW_REMOVALS:
            return [value for block in reversed(blocks) if (value := self.hash_of[block])]
        hashes = self.hashes[np.frombuffer(blocks, _ID_TYPE)[::-1].astype(_INDEX_TYPE)]
        if np.count_nonzero(hashes) < len(blocks):
            hashes = hashes[hashes != 0]
        return hashes


class _Edge(NamedTuple):
    """What announcing a block must know of all before it."""

    parent: int  # the hash
    items: Sequence[Media]  # those that may reach past the edge
    lead: bytes = b""  # with `kv_lookahead`, the first tokens after it


class _Stretch(NamedTuple):
    """The part of a run that `_announce` reads."""

    group: int
    start: int
    tokens: bytes
    scope: ReuseScope


class Projection:
    """Turns the cache's events into encoded router events, which gather in `pending`."""

    def __init__(self, layout: Layout, encoder: EventEncoder) -> None:
        self.pending: list[bytes] = []
        self.pending_bytes = 0
        self._encoder = encoder
        self._size = layout.tokens_per_block
        self._hasher = BlockHasher(layout.tokens_per_block)
        self._groups = [_Announced(group) for group in layout.groups]
        self._unshifter = Unshifter(layout) if layout.kv_lookahead else None
        self._storage = StoreProjection(layout, encoder, self._hasher)
        self._bridge = _Edge(0, ())  # where the last `Bridged` ended

    def apply(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            if (effect := _EFFECTS.get(type(event))) is not None:
                effect(self, event)

    def take(self) -> list[bytes]:
        events, self.pending, self.pending_bytes = self.pending, [], 0
        return events

    def take_some(self, num_bytes: int) -> list[bytes]:
        """The oldest events, up to the one that takes them past `num_bytes`."""
        count, goal = 0, max(0, self.pending_bytes - num_bytes)
        while self.pending_bytes > goal:
            self.pending_bytes -= len(self.pending[count])
            count += 1
        events, self.pending[:count] = self.pending[:count], []
        return events

    def start_from(self, runs: Iterable[RunView]) -> Iterator[RunView]:
        """Replace what is pending with a clear and these runs. Yields each once it is announced."""
        self.take()
        self._emit(self._encoder.cleared())
        self._storage.announced.clear()
        for group in self._groups:
            group.media_in.clear()
        ends: list[tuple[Any, ...]] = []  # by run; the collector passes plain tuples by
        for run in runs:
            edge = (
                self._root(run.scope, run.media) if run.parent is None else _Edge(*ends[run.parent])
            )
            hashes = self._hasher.chain(edge.parent, run.start, run.tokens, run.media)
            items = [*edge.items, *self._items(run.start, run.media)]
            if run.tier is not None:
                self._announce(run, run.tier, run.blocks, hashes, edge._replace(items=items))
            ends.append(tuple(self._past(edge, run.start, run.tokens, hashes, items)))
            yield run

    def _stored(self, event: ev.Stored) -> None:
        group, unshifter = self._groups[event.group], self._unshifter
        if event.parent is None:
            parent, items, lead = (
                self._bridge if event.start else self._root(event.scope, event.media)
            )
        else:
            parent, items = group.hash_of[event.parent], group.media_in.get(event.parent, ())
            lead = unshifter.lead(event.group, event.parent, after=True) if unshifter else b""
        if event.media:
            items = [*items, *self._items(event.start, event.media)]
        hashes = self._hasher.chain(parent, event.start, event.tokens, event.media)
        self._announce(event, Tier.DEVICE, event.blocks, hashes, (parent, items, lead))
        if event.replaced:
            self._withdraw(event.group, Tier.HOST, event.replaced)

    def _moved(self, event: ev.Moved) -> None:
        group, first, unshifter = self._groups[event.group], event.blocks[0], self._unshifter
        parent = 0
        if child := group.hash_of[first]:
            parent = self._hasher.parent_of(child, event.start, event.tokens, event.media)
        hashes = self._hasher.chain(parent, event.start, event.tokens, event.media)
        lead = unshifter.lead(event.group, first, after=False) if unshifter else b""
        edge = (parent, group.media_in.get(first, ()), lead)
        self._announce(event, event.tier, event.targets, hashes, edge)
        source = Tier.DEVICE if event.tier == Tier.HOST else Tier.HOST
        self._withdraw(event.group, source, event.blocks)

    def _removed(self, event: ev.LeafFreed | ev.Evicted | ev.SubtreeReleased) -> None:
        self._withdraw(event.group, event.tier, event.blocks)

    def _promoted(self, event: ev.Promoted) -> None:
        self._renumber(event.group, event.cached, event.blocks)

    def _relocated(self, event: ev.Relocated) -> None:
        self._renumber(event.group, event.blocks, event.targets)

    def _renumber(self, index: int, blocks: Blocks, targets: Blocks) -> None:
        """Routers know no block ids, so they hear nothing of it."""
        group = self._groups[index]
        group.hashes[targets] = group.hashes[blocks]
        for block, target in zip(blocks, targets) if group.media_in else ():
            if block in group.media_in:
                group.media_in[target] = group.media_in.pop(block)
        if self._unshifter:
            self._unshifter.move(index, blocks, targets)

    def _checkpointed(self, event: ev.Checkpointed) -> None:
        """A state is announced as the block at whose end it stands, if that is full."""
        start, rest = divmod(len(event.tokens) // TOKEN_BYTES - 1, self._size)
        if rest + 1 < self._size:
            self._groups[event.group].hash_of[event.target] = 0
            return
        edge = self._walk(event, start)
        tokens = event.tokens[start * self._size * TOKEN_BYTES :]
        media = media_starts(event.media, self._size).get(start, ())
        last = _Stretch(event.group, start, tokens, event.scope)
        hashes = self._hasher.chain(edge.parent, start, tokens, media)
        edge = edge._replace(items=[*edge.items, *media])
        self._announce(last, Tier.DEVICE, block_list([event.target]), hashes, edge)

    def _in_a_store(self, event: ev.Saved | ev.Loaded | ev.Forgotten) -> None:
        for encoded in self._storage.apply(event):
            self._emit(encoded)

    def _bridged(self, event: ev.Bridged) -> None:
        self._bridge = self._walk(event, len(event.tokens) // (self._size * TOKEN_BYTES))

    def _walk(self, path: ev.Bridged | ev.Checkpointed, depth: int) -> _Edge:
        """From the root over so many of the path's blocks."""
        edge, block_bytes = self._root(path.scope, path.media), self._size * TOKEN_BYTES
        starts = {0: (), **media_starts(path.media, self._size)}
        for start, end in pairwise([*(start for start in starts if start < depth), depth]):
            tokens = path.tokens[start * block_bytes : end * block_bytes]
            hashes = self._hasher.chain(edge.parent, start, tokens, starts[start])
            items = [*edge.items, *self._items(start, starts[start])]
            edge = self._past(edge, start, tokens, hashes, items)
        return edge

    def _root(self, scope: ReuseScope, media: Sequence[Media]) -> _Edge:
        return _Edge(scope_hash(scope), (), media[0].digest if self._unshifter else b"")

    def _items(self, start: int, media: Sequence[Media]) -> Sequence[Media]:
        return self._unshifter.media(start, media) if self._unshifter else media

    def _past(
        self, edge: _Edge, start: int, tokens: bytes, hashes: Hashes, items: Sequence[Media]
    ) -> _Edge:
        end = (start + len(hashes)) * self._size
        return _Edge(
            int(hashes[-1]) if len(hashes) else edge.parent,
            tuple(item for item in items if item.end > end),
            self._unshifter.lead_after(edge.lead, tokens) if self._unshifter else b"",
        )

    def _announce(
        self,
        run: ev.Stored | ev.Moved | RunView | _Stretch,
        tier: Tier,
        blocks: Blocks,
        hashes: Hashes,
        edge: tuple[int, Sequence[Media], bytes],
    ) -> None:
        group, tokens, (parent, items, lead) = self._groups[run.group], run.tokens, edge
        group.put(blocks, hashes)
        if self._unshifter:
            tokens = self._unshifter.tokens(run.group, blocks, lead, tokens)
        if not len(hashes):
            return
        keys, starting = None, []
        if items:
            keys = self._mark_media(group, run.start, blocks[: len(hashes)], items)
            span = range(run.start * self._size, (run.start + len(hashes)) * self._size)
            starting = [item for item in items if item.start in span]
        above = parent if run.start else None
        self._emit(
            self._encoder.stored(run.group, tier, hashes, above, tokens, run.scope, keys, starting)
        )

    def _withdraw(self, group: int, tier: Tier, blocks: Blocks) -> None:
        hashes = self._groups[group].take(blocks)
        if len(hashes):
            self._emit(self._encoder.removed(group, tier, hashes))

    def _mark_media(
        self, group: _Announced, start: int, blocks: Blocks, items: Sequence[Media]
    ) -> ExtraKeys | None:
        """Note the items that each block overlaps. Returns vLLM's `[digest, offset]` keys."""
        keys: ExtraKeys = [None] * len(blocks)
        for index, block in enumerate(blocks):
            first_token = (start + index) * self._size
            items = [item for item in items if item.end > first_token]
            if not items:
                break
            group.media_in[block] = items
            keys[index] = media_keys(items, first_token, self._size)
        return keys if any(keys) else None

    def _emit(self, event: bytes) -> None:
        self.pending.append(event)
        self.pending_bytes += len(event)


_EFFECTS: dict[type[ev.Event], Callable[[Projection, Any], None]] = {
    ev.Stored: Projection._stored,
    ev.Moved: Projection._moved,
    ev.Promoted: Projection._promoted,
    ev.Relocated: Projection._relocated,
    ev.Checkpointed: Projection._checkpointed,
    ev.Bridged: Projection._bridged,
    ev.Saved: Projection._in_a_store,
    ev.Loaded: Projection._in_a_store,
    ev.Forgotten: Projection._in_a_store,
    ev.LeafFreed: Projection._removed,
    ev.Evicted: Projection._removed,
    ev.SubtreeReleased: Projection._removed,
}
PROJECTED_KINDS: Final = frozenset(_EFFECTS)
