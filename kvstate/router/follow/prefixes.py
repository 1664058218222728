"""The mirror's own keys for prefixes of a prompt.

Engines hash in ways of their own, so their hashes serve only as handles. A key is the sum of one
mixed term for each token and its position. It therefore does not depend on how the tokens were cut
into blocks, and tiers and groups with different block sizes agree on it.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple, TypeAlias

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope
from kvstate.router.wire.decoding import BlockStored
from kvstate.router.wire.encoding import TAGGED_SALT
from kvstate.router.wire.hashes import mix_all

Keys: TypeAlias = NDArray[np.uint64]  # item `n` is for the prefix that ends `n` tokens further on
_Mark: TypeAlias = tuple[int, object]  # the index of a token, and what else applies from there on

_POSITION_STEP: Final = np.uint64(1 << 32)


class Position(NamedTuple):
    """Where a block ends."""

    end: int  # in tokens
    key: int
    lookup_key: int  # also covers the tokens that the engine's hash looks ahead to


class Prompt:
    """A query. Its keys are computed once for all the workers that need the same ones."""

    def __init__(self, tokens: bytes, scope: ReuseScope, media: Sequence[Media]) -> None:
        self.tokens, self.scope, self.media = tokens, scope, media
        self._keys: dict[tuple[int, bool] | None, Keys] = {}

    def keys(self, block_size: int, with_lengths: bool) -> Keys:
        variant = (block_size, with_lengths) if self.media else None
        if variant not in self._keys:
            marks: list[_Mark] = [(0, (self.scope.lora, self.scope.salt))]
            for item in self.media:
                name, length = item.digest.hex(), item.end - item.start
                marks.append((item.start, (name, length if with_lengths else None)))
                later = range((item.start // block_size + 1) * block_size, item.end, block_size)
                marks += [(first, name) for first in later]
            self._keys[variant] = _keys(self.tokens, 0, 0, marks)
        return self._keys[variant]


def chain_tokens(event: BlockStored) -> bytes | None:
    """The tokens of the event's blocks, then those that it looks ahead to. None if they are not."""
    tokens = event.tokens()
    if tokens is None:
        tokens = event.paired_tokens()
    elif event.lookahead:
        tokens += event.lookahead[-1]
    if not tokens or event.num_tokens != len(event.hashes) * event.block_size:
        return None
    try:
        return array("i", tokens).tobytes()
    except OverflowError:
        return None


def chain_keys(event: BlockStored, tokens: bytes, parent: Position | None) -> Keys:
    start, base = (0, 0) if parent is None else (parent.end, parent.key)
    return _keys(tokens, start, base, _marks(event, start))


def _marks(event: BlockStored, start: int) -> Iterator[_Mark]:
    """vLLM mixes the adapter and the salt into a block's extra keys, beside its media."""
    salt, lengths = event.salt, iter(event.media_lengths or ())
    starts: set[int] = set()
    for index, listed in zip(range(len(event.hashes)), event.extra_keys or ()):
        keys, first = list(listed or ()), start + index * event.block_size
        if keys and event.lora is not None and keys[0] == event.lora:
            del keys[0]
        if first == 0 and salt is None:
            salt = next((key for key in reversed(keys) if isinstance(key, str)), None)
        for key in keys:
            match key:
                case [str(name), int(offset)] if offset < 0:
                    yield first, name
                case [str(name), int(offset)]:
                    if first + offset not in starts:  # the block before may look ahead to it
                        starts.add(first + offset)
                        yield first + offset, (name, next(lengths, None))
                case _ if salt is None or key not in (salt, TAGGED_SALT + salt):
                    yield first, [key]
    if start == 0:
        yield 0, (event.lora, salt)


def _keys(tokens: bytes, start: int, base: int, marks: Iterable[_Mark]) -> Keys:
    terms = np.arange(start, start + len(tokens) // TOKEN_BYTES + 1, dtype=np.uint64)
    terms *= _POSITION_STEP
    terms[1:] += np.frombuffer(tokens, "<u4")
    mix_all(terms)
    terms[0] = base
    for index, mark in marks:
        at = index - start + 1
        terms[at : at + 1] += np.uint64(xxh3_64_intdigest(msgpack.encode(mark), index))
    return np.add.accumulate(terms, out=terms)
