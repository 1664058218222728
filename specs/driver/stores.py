"""Where the fake engine keeps its labels. A recurrent group's block is one slot: its state."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from kvstate.model import (
    Allocated,
    Checkpointed,
    Copied,
    Event,
    Granted,
    Layout,
    Moved,
    Relocated,
    Resized,
    Surrendered,
)
from kvstate.model.events import blocks_freed

GARBAGE = -1
WORD_BYTES = 8  # a label's
LAYER_BYTES = 16  # for a token, where a config states its sizes


class Store(Protocol):
    def write(self, group: int, slots: Sequence[int], labels: Sequence[int]) -> None: ...

    def read(self, group: int, blocks: Sequence[int]) -> list[int]:
        """Every slot of these blocks, in order."""


class _View(NamedTuple):
    """How a group sees its memory, in words."""

    words: list[int]
    stride: int
    num_slots: int  # in a block
    width: int  # of a slot, which has its label in every word

    def span(self, block: int, num_slots: int = 0) -> slice:
        start = block * self.stride
        return slice(start, start + (num_slots or self.num_slots) * self.width)


class ListStore:
    """Both tiers in plain lists. A block that turns blank is wiped, so stale luck cannot pass.

    Groups with shared ids or an arena have one memory, where labels are offset by the group.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._views: list[_View] = []
        shared: list[int] = []
        for group in layout.groups:
            num_slots = 1 if group.state else layout.tokens_per_block
            stride, width = num_slots, 1
            if layout.arena is not None:
                stride = layout.arena.chunk_bytes // group.per_chunk // WORD_BYTES
                width = group.block_bytes // num_slots // WORD_BYTES
            words = shared if layout.shared_blocks or layout.arena else []
            words += [GARBAGE] * (group.num_ids * stride - len(words))
            self._views.append(_View(words, stride, num_slots, width))

    def apply(self, event: Event) -> None:
        view, arena = self._views[event.group], self._layout.arena
        words, wiped = view.words, list(map(view.span, blocks_freed(event)))
        if isinstance(event, Copied | Checkpointed):
            count = event.num_tokens if isinstance(event, Copied) and view.num_slots > 1 else 0
            words[view.span(event.target, count)] = words[view.span(event.source, count)]
        elif isinstance(event, Moved | Relocated):
            for old, new in zip(event.blocks, event.targets, strict=True):
                words[view.span(new)] = words[view.span(old)]
        elif isinstance(event, Allocated) and event.group == self._layout.recurrent:
            self.write(event.group, event.blocks, [0] * len(event.blocks))
        elif arena and isinstance(event, Granted | Surrendered):
            wiped = self._spans(event.chunks)
        elif arena and isinstance(event, Resized):
            wiped = self._spans(range(event.num_chunks, arena.max_chunks))
        for span in wiped:
            words[span] = [GARBAGE] * (span.stop - span.start)

    def write(self, group: int, slots: Sequence[int], labels: Sequence[int]) -> None:
        words, stride, num_slots, width = self._views[group]
        for slot, label in zip(slots, labels, strict=True):
            start = slot // num_slots * stride + slot % num_slots * width
            words[start : start + width] = [label + group] * width

    def read(self, group: int, blocks: Sequence[int]) -> list[int]:
        words, stride, num_slots, width = self._views[group]
        size = num_slots * width
        found = [word - group for b in blocks for word in words[b * stride : b * stride + size]]
        if width == 1:
            return found
        slots = zip(*[iter(found)] * width)
        return [slot[0] if slot.count(slot[0]) == width else GARBAGE for slot in slots]

    def _spans(self, chunks: Iterable[int]) -> list[slice]:
        size = self._views[0].stride * self._layout.groups[0].per_chunk
        return [slice(chunk * size, (chunk + 1) * size) for chunk in chunks]
