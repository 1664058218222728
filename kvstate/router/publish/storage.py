"""What routers are told of a store: the blocks that this worker knows to be in it.

A store is in no snapshot, so a feed that starts over announces a prefix again when it is next saved
or loaded. What was announced is kept here, so that stored and removed alternate.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import Final

from kvstate.manager.commands.drop import scopes_within
from kvstate.model import events as ev
from kvstate.model.terms import TOKEN_BYTES, Layout, ReuseScope
from kvstate.router.wire.encoding import EventEncoder, Locality, media_keys
from kvstate.router.wire.hashes import BlockHasher, scope_hash
from kvstate.state.kinds import kind_of
from kvstate.state.search import media_starts

_MOST_BLOCKS: Final = 1 << 20  # beyond these, the least recently mentioned are withdrawn


class StoreProjection:
    def __init__(self, layout: Layout, encoder: EventEncoder, hasher: BlockHasher) -> None:
        self._layout, self._size = layout, layout.tokens_per_block
        self._encoder, self._hasher = encoder, hasher
        self._kinds = [kind_of(group, self._size) for group in layout.groups]
        self.announced: OrderedDict[tuple[int, int], tuple[ReuseScope, Locality]] = OrderedDict()

    def apply(self, event: ev.Saved | ev.Loaded | ev.Forgotten) -> Iterator[bytes]:
        hashes, first = self._hashes(event), event.first_token // self._size
        if isinstance(event, ev.Forgotten):
            lost = [(event.group, value) for value in hashes[first:]]
            if event.extent != "blocks":
                is_dropped = scopes_within(event.extent, event.scope)
                lost = [key for key, (scope, _) in self.announced.items() if is_dropped(scope)][
                    ::-1
                ]
            yield from self._withdraw(lost[::-1])
            return
        length, is_loaded = len(event.tokens) // TOKEN_BYTES, isinstance(event, ev.Loaded)
        for group in range(len(self._kinds)) if is_loaded else [event.group]:
            kind = self._kinds[group]
            start = max(first, kind.first_needed(length)) if is_loaded else first
            # A router needs a block's parents, and a store keeps heads longer than tails.
            yield from self._announce(event, group, hashes, start * kind.evicts_interior)
        if (excess := len(self.announced) - _MOST_BLOCKS) > 0:
            yield from self._withdraw([key for key, _ in zip(self.announced, range(excess))])

    def _hashes(self, event: ev.StoreEvent) -> list[int]:
        width = self._size * TOKEN_BYTES
        starts, count = {0: (), **media_starts(event.media, self._size)}, len(event.tokens) // width
        hashes = [scope_hash(event.scope)]
        for start, end in pairwise([*(start for start in starts if start < count), count]):
            tokens = event.tokens[start * width : end * width]
            hashes += map(int, self._hasher.chain(hashes[-1], start, tokens, starts[start]))
        return hashes[1:]

    def _announce(
        self, event: ev.StoreEvent, group: int, hashes: list[int], first: int
    ) -> Iterator[bytes]:
        size, locality = self._size, _locality(event)
        new = [i for i in range(first, len(hashes)) if (group, hashes[i]) not in self.announced]
        for value in reversed(hashes[first:]):
            self.announced.setdefault((group, value), (event.scope, locality))
            self.announced.move_to_end((group, value))
        step = int(group != self._layout.recurrent)  # each state has an event of its own
        for _, pairs in groupby(enumerate(new), lambda pair: pair[1] - pair[0] * step):
            indices = [index for _, index in pairs]
            start, end = indices[0], indices[-1] + 1
            keys = [media_keys(event.media, index * size, size) for index in indices if event.media]
            tokens = event.tokens[start * size * TOKEN_BYTES :]
            yield self._encoder.stored(
                group, locality, hashes[start:end], hashes[start - 1] if start else None,
                tokens, event.scope, keys if any(keys) else None,
                [item for item in event.media if start * size <= item.start < end * size],
            )  # fmt: skip

    def _withdraw(self, keys: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        removed: dict[tuple[int, Locality], list[int]] = defaultdict(list)
        for group, value in keys:
            if (found := self.announced.pop((group, value), None)) is not None:
                removed[group, found[1]].append(value)
        return (self._encoder.removed(*place, values) for place, values in removed.items())


def _locality(event: ev.StoreEvent) -> Locality:
    return "REMOTE" if event.remote else "LOCAL"
