"""What routers are told of the cache's events.

Only full blocks are announced. The hash of each cached block is kept by block id, with 0 for one
that is partly filled, so that a removal is a gather. An entry is written whenever its block enters
the tree and means nothing while it is outside.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

import numpy as np

from kvstate.model import events as ev
from kvstate.model.snapshot import RunView, Snapshot
from kvstate.model.terms import Blocks, GroupLayout, Layout, Media, Tier
from kvstate.router.wire.encoding import EventEncoder, ExtraKeys
from kvstate.router.wire.hashes import BlockHasher, Hashes, scope_hash

_FEW_REMOVALS: Final = 32  # up to here, a loop beats numpy's cost per call


class _Announced:
    """What is known of one group's cached blocks."""

    def __init__(self, layout: GroupLayout) -> None:
        self.hashes = np.zeros(layout.num_blocks + layout.host_blocks, np.uint64)
        self.hash_of = self.hashes.data  # the same memory, faster for one block
        self.media_in: dict[int, Sequence[Media]] = {}  # only for blocks that overlap an item

    def put(self, blocks: Blocks, hashes: Hashes) -> None:
        count = len(hashes)
        if isinstance(hashes, list):
            for index, value in enumerate(hashes):
                self.hash_of[blocks[index]] = value
        else:
            self.hashes[np.frombuffer(blocks, np.int32, count).astype(np.intp)] = hashes
        if count < len(blocks):
            self.hash_of[blocks[-1]] = 0

    def take(self, blocks: Blocks) -> Hashes:
        """Forget the blocks, and return the hashes of the full ones, children first."""
        if self.media_in:
            for block in self.media_in.keys() & blocks:
                del self.media_in[block]
        if len(blocks) <= _FEW_REMOVALS:
            return [value for block in reversed(blocks) if (value := self.hash_of[block])]
        hashes = self.hashes.take(np.frombuffer(blocks, np.int32))[::-1]
        if np.count_nonzero(hashes) < len(blocks):
            hashes = hashes[hashes != 0]
        return hashes


class Projection:
    """Turns the cache's events into encoded router events, which gather in `pending`."""

    def __init__(self, layout: Layout, encoder: EventEncoder) -> None:
        self.pending: list[bytes] = []
        self.pending_bytes = 0
        self._encoder = encoder
        self._size = layout.tokens_per_block
        self._hasher = BlockHasher(layout.tokens_per_block)
        self._groups = [_Announced(group) for group in layout.groups]

    def apply(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            if (effect := _EFFECTS.get(type(event))) is not None:
                effect(self, event)

    def take(self) -> list[bytes]:
        events, self.pending, self.pending_bytes = self.pending, [], 0
        return events

    def start_from(self, snapshot: Snapshot) -> None:
        """Replace what is pending with a clear and the snapshot's contents, parents first."""
        self.take()
        self._emit(self._encoder.cleared())
        for group in self._groups:
            group.media_in.clear()
        ends: list[tuple[int, Sequence[Media]]] = []  # by run: last hash, and the items it ends in
        for run in snapshot.runs:
            parent, open_items = (
                (scope_hash(run.scope), ()) if run.parent is None else ends[run.parent]
            )
            hashes = self._hasher.chain(parent, run.start, run.tokens, run.media)
            items = [*open_items, *run.media]
            if run.tier is not None:
                self._announce(run, run.tier, run.blocks, hashes, parent, items)
            end = (run.start + len(hashes)) * self._size
            last = int(hashes[-1]) if len(hashes) else parent
            ends.append((last, [item for item in items if item.end > end]))

    def _stored(self, event: ev.Stored) -> None:
        group = self._groups[event.group]
        items: Sequence[Media] = event.media
        if event.parent is None:
            parent = scope_hash(event.scope)
        else:
            parent = group.hash_of[event.parent]
            if event.parent in group.media_in:
                items = [*group.media_in[event.parent], *items]
        hashes = self._hasher.chain(parent, event.start, event.tokens, event.media)
        self._announce(event, Tier.DEVICE, event.blocks, hashes, parent, items)
        if event.replaced:
            self._withdraw(event.group, Tier.HOST, event.replaced)

    def _moved(self, event: ev.Moved) -> None:
        group, first = self._groups[event.group], event.blocks[0]
        parent = 0
        if child := group.hash_of[first]:
            parent = self._hasher.parent_of(child, event.start, event.tokens, event.media)
        hashes = self._hasher.chain(parent, event.start, event.tokens, event.media)
        items = group.media_in.get(first, ())
        self._announce(event, event.tier, event.targets, hashes, parent, items)
        source = Tier.DEVICE if event.tier == Tier.HOST else Tier.HOST
        self._withdraw(event.group, source, event.blocks)

    def _removed(self, event: ev.LeafFreed | ev.Evicted | ev.SubtreeReleased) -> None:
        self._withdraw(event.group, event.tier, event.blocks)

    def _announce(
        self,
        run: ev.Stored | ev.Moved | RunView,
        tier: Tier,
        blocks: Blocks,
        hashes: Hashes,
        parent: int,
        items: Sequence[Media],
    ) -> None:
        group = self._groups[run.group]
        group.put(blocks, hashes)
        if len(hashes):
            keys = (
                self._mark_media(group, run.start, blocks[: len(hashes)], items) if items else None
            )
            above = parent if run.start else None
            self._emit(
                self._encoder.stored(
                    run.group, tier, hashes, above, run.tokens, run.scope, keys, run.media
                )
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
            keys[index] = [(item.digest.hex(), item.start - first_token) for item in items]
        return keys if keys[0] else None

    def _emit(self, event: bytes) -> None:
        self.pending.append(event)
        self.pending_bytes += len(event)


_EFFECTS: dict[type[ev.Event], Callable[[Projection, Any], None]] = {
    ev.Stored: Projection._stored,
    ev.Moved: Projection._moved,
    ev.LeafFreed: Projection._removed,
    ev.Evicted: Projection._removed,
    ev.SubtreeReleased: Projection._removed,
}
