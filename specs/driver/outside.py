"""The fake engine's store: a real `PrefixStore` on a dictionary, with no threads.

Each step attaches one and closes it again, so between steps there is only data, which the explorer
can copy. What should be found in it is worked out from the labels in the objects, never their keys.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvstate import Media, ReuseScope
from kvstate.gpu import KVShape
from kvstate.model import Admitted, StoreFailed
from kvstate.stores import PrefixStore
from kvstate.stores.backends.protocol import MARKER, Item, scatter
from kvstate.stores.workers import Workers
from kvstate.transfer import Prefix
from specs.driver import engine
from specs.driver.checks import check_match
from specs.driver.failures import Check, require
from specs.driver.labels import LABEL_BITS, labels_of, unwritten_along
from specs.driver.rig import Rig
from specs.driver.serving import UNSCOPED
from specs.driver.shadow import Shadow

_MASK = (1 << LABEL_BITS) - 1


class DictStore:
    name, is_remote = "a dictionary", False

    def __init__(self, objects: dict[str, bytes]) -> None:
        self.objects = objects

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return [key in self.objects for key in keys]

    def get_into(self, items: Sequence[Item]) -> Iterator[int | None]:
        return (scatter(self.objects.get(key), buffers) for key, buffers in items)

    def put(self, items: Sequence[Item]) -> None:
        for key, buffers in items:
            self.objects.setdefault(key, b"".join(buffers))

    def touch(self, keys: Sequence[str]) -> None: ...

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.objects.pop(key, None)

    def close(self) -> None: ...


class _Inline(Workers):
    def __init__(self, name: str, count: int) -> None:
        super().__init__(name, 0)

    def submit(self, job: Callable[[], object]) -> None:
        job()


class InlineStore(PrefixStore):
    _workers_type = _Inline


class _LabelPool:
    """The driver's labels as a pool's blocks: a word for each slot, with its group above it."""

    def __init__(self, rig: Rig) -> None:
        self._rig, self.layout, self.whole_pool = rig, rig.layout, self
        groups = list(rig.attention)
        self.shape = KVShape(
            num_layers=len(groups), num_kv_heads=1, head_dim=2, kv_layout="MLA", layer_groups=groups
        )
        self.scales = ((1.0, 1.0),) * len(groups)

    def __call__(self, events: object) -> None:
        """A sink, since that is where a transfer looks for all ranks' pools."""

    def read_blocks(self, blocks: NDArray[Any], group: int = 0) -> torch.Tensor:
        self._rig.catch_up()
        labels = torch.tensor(self._rig.list_store.read(group, blocks.tolist()))
        words = labels & _MASK | (group + 1) << LABEL_BITS
        if group == self.layout.recurrent:
            width = self.layout.groups[group].block_bytes // words.itemsize
            return words[:, None].repeat(1, width).view(torch.uint8)
        return words.view(torch.float32).view(len(blocks), 1, 1, -1, 1, 2)

    def write_blocks(self, blocks: NDArray[Any], contents: torch.Tensor, group: int = 0) -> None:
        self._rig.catch_up()
        size = 1 if group == self.layout.recurrent else self.layout.tokens_per_block
        words = contents.flatten(1).view(torch.int64)[:, :size] & _MASK
        slots = np.add.outer(blocks * size, np.arange(size))
        engine.put(self._rig, group, slots.ravel().tolist(), words.flatten().tolist())


@contextmanager
def attached(rig: Rig) -> Iterator[PrefixStore]:
    rig.cache.subscribe(pool := _LabelPool(rig))
    with InlineStore(rig.cache, DictStore(rig.outside.objects), model="m", deadline=1000) as store:
        store._reporter.known = rig.outside.known
        yield store
    rig.cache.unsubscribe(pool)
    rig.catch_up()


def save(
    rig: Rig, tokens: Sequence[int], scope: ReuseScope = UNSCOPED, media: tuple[Media, ...] = ()
) -> None:
    outside, labels = rig.outside, labels_of(scope, tokens, media, 0)
    expected, before = _written_hit(rig, (*tokens, 0), scope, media), dict(outside.objects)
    with attached(rig) as store:
        count = store.save(Prefix(tokens, scope, media))
    require(count == expected, Check.STORE_IS_EXACT, "it saved {}, not {}", count, expected)
    for key, data in outside.objects.items():
        if before.get(key) != data and not key.startswith(MARKER):
            words = np.frombuffer(data, np.int64, offset=len(data) % 8)
            last = int(words[words != 0][-1])
            outside.sound[key] = scope, (last >> LABEL_BITS) - 1, last & _MASK
    # Only a load finds damage, so a save may leave it in place.
    if not outside.damaged & outside.objects.keys():
        found = _stored_hit(rig, [*labels[:count], 0], 0)
        require(found == count, Check.STORE_IS_EXACT, "it has {} of {} tokens", found, count)


def prefetch(
    rig: Rig, tokens: Sequence[int], scope: ReuseScope = UNSCOPED, media: tuple[Media, ...] = ()
) -> None:
    prompt, labels = (tuple(tokens), scope, media), labels_of(scope, tokens, media, 0)
    before = check_match(rig, prompt)
    expected = _stored_hit(rig, labels, _written_hit(rig, *prompt))
    with attached(rig) as store:
        gained = store.prefetch(tokens, scope, media=media).finish()
    if any(isinstance(event, Admitted) for event in rig.events):
        rig.ended.append(shadow := Shadow(None, 0, scope, media, may_store=True, family=0))  # type: ignore[arg-type]
        shadow.add(tokens[:expected])
        shadow.num_committed = len(shadow.labels)
    after = check_match(rig, prompt)
    require(gained == max(0, after - before), Check.STORE_IS_EXACT, "it claims {} tokens", gained)
    size = rig.layout.tokens_per_block
    causes = {event.cause for event in rig.events if isinstance(event, StoreFailed)}
    excused = (
        "no_room" in causes
        or (expected % size and ("damaged" in causes or _has_later_kv(rig, labels, expected)))
        or any(unwritten_along(rig.runs, labels, size))
        or any(item.start < expected < item.end for item in media if rig.config.whole_media)
    )
    may_go_on = rig.has_windows or not gained  # a loaded window can lead on to cached blocks
    require(after <= max(before, expected) or may_go_on, Check.STORE_IS_EXACT, "it got {}", after)
    require(excused or after >= expected, Check.STORE_IS_EXACT, "{}, not {}", after, expected)


def spoil(rig: Rig, which: int, how: str) -> None:
    """One object is lost, or has a bit flipped."""
    outside = rig.outside
    if keys := sorted(outside.sound, key=lambda key: outside.sound[key][1:]):
        del outside.sound[key := keys[which % len(keys)]]
        data = outside.objects.pop(key)
        if how == "flip":
            outside.objects[key] = data[:-1] + bytes([data[-1] ^ 1])
            outside.damaged.add(key)


def drop(rig: Rig, command: Callable[[], None]) -> None:
    """The dropped scopes' objects stay where they are, and must never be found again."""
    outside = rig.outside
    with attached(rig):
        command()
    if (is_dropped := rig.is_dropped) is not None:
        outside.sound = {
            k: what for k, what in outside.sound.items() if not is_dropped(what[0], [])
        }


def _written_hit(
    rig: Rig, tokens: Sequence[int], scope: ReuseScope, media: tuple[Media, ...]
) -> int:
    size, labels = rig.layout.tokens_per_block, labels_of(scope, tokens, media, 0)
    ends = [(index + 1) * size - 1 for _, index, _ in unwritten_along(rig.runs, labels, size)]
    return check_match(rig, (tuple(tokens), scope, media), min(ends, default=None))


def _has_later_kv(rig: Rig, labels: list[int], hit: int) -> bool:
    """A state within a block is sought only where the KV of whole blocks ends."""
    size, outside = rig.layout.tokens_per_block, rig.outside
    later = set(labels[hit // size * size + size - 1 :: size])
    is_sound = any(what[2] in later for what in outside.sound.values())
    return rig.has_states and (is_sound or bool(outside.damaged & outside.objects.keys()))


def _stored_hit(rig: Rig, labels: list[int], start: int) -> int:
    """The longest hit that sound objects give a prompt whose first `start` tokens are cached."""
    size, stored = rig.layout.tokens_per_block, {what[1:] for what in rig.outside.sound.values()}
    for end in range(len(labels), start, -1):
        hit = min(end, len(labels) - 1)
        needed = [
            (group, labels[min(end, (index + 1) * size) - 1])
            for group, layout in zip(rig.attention, rig.layout.groups)
            for index in range(
                max(start // size, layout.first_needed_block(hit, size)), -(-end // size)
            )
        ]
        needed += [(len(rig.attention), labels[end - 1])] * rig.has_states
        can_end = end == hit or (hit % size and not rig.has_states)
        if can_end and (rig.config.partial_reuse or not hit % size) and stored.issuperset(needed):
            return hit
    return start
