"""One worker's blocks, as its events tell them.

Engines hash in ways of their own, so, like a router, the index computes its own key for each block
from the tokens and uses the engine's hash only as a handle. Copies are counted, since vLLM stores
and removes each physical copy of a block.
"""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Final

from msgspec import msgpack
from xxhash import xxh3_64_intdigest

from kvstate.model.terms import TOKEN_BYTES, GroupLayout, Media
from kvstate.router.decoding import BlockRemoved, BlockStored
from kvstate.router.encoding import TAGGED_SALT

DEVICE_MEDIUM: Final = "GPU"
HOST_MEDIUM: Final = "CPU"
_MEDIUM_ALIASES: Final = {"": DEVICE_MEDIUM, "CPU_PINNED": HOST_MEDIUM}
_FULL_KINDS: Final = frozenset([None, "full_attention", "mla_attention", "sink_full_attention"])
_WINDOW_KINDS: Final = frozenset(["sliding_window", "sliding_window_mla"])


class _Group:
    def __init__(self, event: BlockStored) -> None:
        self.is_full = event.kind in _FULL_KINDS
        self.window = event.window if event.kind in _WINDOW_KINDS else None
        self.block_size = 0
        self.copies: dict[str, Counter[int]] = {}  # by medium, then by the engine's hash

    def has(self, handle: int | None) -> bool:
        return any(handle in copies for copies in self.copies.values())


class BlockIndex:
    """`store` and `remove` return what is wrong with the event, or None."""

    def __init__(self) -> None:
        self._groups: dict[int, _Group] = {}
        self._num_copies: Counter[int] = Counter()  # over all groups and media
        self._key_of: dict[int, int] = {}
        self._handle_of: dict[int, int] = {}

    @property
    def num_blocks(self) -> int:
        return sum(len(copies) for g in self._groups.values() for copies in g.copies.values())

    @property
    def has_unplaced_window(self) -> bool:
        """Whether blocks hang below tokens that no full-attention group could have told of."""
        unplaced = len(self._key_of) < len(self._num_copies)
        return unplaced and not any(group.is_full for group in self._groups.values())

    def most_in(self, medium: str) -> int:
        """The number of distinct blocks in the fullest group."""
        return max((len(g.copies.get(medium, ())) for g in self._groups.values()), default=0)

    def clear(self) -> None:
        for table in (self._num_copies, self._key_of, self._handle_of):
            table.clear()
        for group in self._groups.values():
            group.copies.clear()

    def store(self, event: BlockStored) -> str | None:
        if (event.group or 0) not in self._groups:
            self._groups[event.group or 0] = _Group(event)
        group = self._groups[event.group or 0]
        group.block_size = max(group.block_size, event.block_size)  # a short page has a smaller one
        group.copies.setdefault(_medium(event.medium), Counter()).update(event.hashes)
        self._num_copies.update(event.hashes)
        if not event.num_tokens or all(handle in self._key_of for handle in event.hashes):
            return None  # a placeholder, or further copies of known blocks
        problem = self._place(event)
        return problem if group.is_full else None  # a window's head goes first, and is skipped

    def remove(self, event: BlockRemoved) -> str | None:
        group, problem = self._groups.get(event.group or 0), None
        copies = (group and group.copies.get(_medium(event.medium))) or Counter()
        for handle in event.hashes:
            if handle not in copies:
                problem = f"block {handle} was removed but never stored"
                continue
            _count_down(copies, handle)
            if not _count_down(self._num_copies, handle) and handle in self._key_of:
                key = self._key_of.pop(handle)
                if self._handle_of.get(key) == handle:
                    del self._handle_of[key]
        return problem

    def overlap(
        self, tokens: bytes, lora: str | None, salt: str | None, media: Sequence[Media]
    ) -> int:
        """How many of the tokens lie in whole blocks that every group can serve."""
        groups = [g for g in self._groups.values() if g.block_size and (g.is_full or g.window)]
        if not groups:
            return 0
        size = max(groups, key=lambda group: group.is_full).block_size
        groups = [group for group in groups if group.block_size == size]
        full, handles = [group for group in groups if group.is_full], []
        for key in _keys(_root(lora, salt), tokens, size, _media_keys(media, size)):
            handle = self._handle_of.get(key)
            if not all(group.has(handle) for group in full):
                break
            handles.append(handle)
        windows = [(g, GroupLayout(0, 0, g.window)) for g in groups if not g.is_full]
        length = len(handles)
        while gaps := [
            index
            for group, layout in windows
            for index in range(layout.first_needed_block(length * size, size), length)
            if not group.has(handles[index])
        ]:
            length = min(gaps)
        return length * size

    def _place(self, event: BlockStored) -> str | None:
        try:
            tokens = array("i", event.tokens() or ()).tobytes()
        except OverflowError:
            tokens = b""
        if not tokens or len(tokens) != len(event.hashes) * event.block_size * TOKEN_BYTES:
            return "a stored event's tokens do not make up its blocks"
        extras, salt = _split_extra_keys(event)
        if event.parent is None:
            parent = _root(event.lora, salt)
        elif event.parent in self._key_of:
            parent = self._key_of[event.parent]
        else:
            return f"blocks were stored below {event.parent}, which is not known"
        keys = list(_keys(parent, tokens, event.block_size, extras))
        self._key_of.update(zip(event.hashes, keys, strict=True))
        self._handle_of.update(zip(keys, event.hashes, strict=True))
        return None


def _medium(name: str | None) -> str:
    name = (name or "").upper()
    return _MEDIUM_ALIASES.get(name, name)


def _count_down(counts: Counter[int], handle: int) -> int:
    left = counts.pop(handle) - 1
    if left:
        counts[handle] = left
    return left


def _root(lora: str | None, salt: str | None) -> int:
    return xxh3_64_intdigest(msgpack.encode((lora, salt)))


def _keys(key: int, tokens: bytes, size: int, extras: dict[int, list[Any]]) -> Iterator[int]:
    step = size * TOKEN_BYTES
    for index in range(len(tokens) // step):
        key = xxh3_64_intdigest(tokens[index * step : (index + 1) * step], key)
        if index in extras:
            key = xxh3_64_intdigest(msgpack.encode(extras[index]), key)
        yield key


def _media_keys(media: Sequence[Media], size: int) -> dict[int, list[Any]]:
    keys: dict[int, list[Any]] = {}
    for item in media:
        for index in range(item.start // size, -(-item.end // size)):
            keys.setdefault(index, []).append((item.digest.hex(), item.start - index * size))
    return keys


def _split_extra_keys(event: BlockStored) -> tuple[dict[int, list[Any]], str | None]:
    """Each block's keys without the adapter and the salt, which vLLM mixes in; and that salt."""
    extras, salt = {}, event.salt
    for index, listed in enumerate(event.extra_keys or ()):
        keys = list(listed or ())
        if keys and event.lora is not None and keys[0] == event.lora:
            del keys[0]
        if index == 0 and (names := [key for key in keys if isinstance(key, str)]):
            if salt is None and (event.parent is None or names[-1].startswith(TAGGED_SALT)):
                salt = names[-1].removeprefix(TAGGED_SALT)
            if salt is not None:
                keys = [key for key in keys if key not in (salt, TAGGED_SALT + salt)]
        if keys:
            extras[index] = keys
    return extras, salt
