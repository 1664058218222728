"""The names of a prefix's objects. `docs/reference/kv-format.md` gives the definition."""

from hashlib import sha256
from typing import NamedTuple

from msgspec import msgpack

from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope, media_by_block
from kvstate.transfer.format import Identity

FORMAT_VERSION = 1
_TAILS_PER_BLOCK = 16  # a reader must ask for each length that a last block may have


class Part(NamedTuple):
    """What one object holds: a group's block that ends with token `end - 1`, or its state there."""

    group: int
    end: int


def digest_of(*fields: object) -> bytes:
    return sha256(msgpack.encode(("kvstate-store", FORMAT_VERSION, *fields))).digest()


def tail_step(tokens_per_block: int) -> int:
    """A partly filled block is kept only at multiples of this many tokens."""
    return -(-tokens_per_block // _TAILS_PER_BLOCK)


class Chain:
    """A prefix, and a SHA-256 digest of all that decides its KV up to each position.

    One thread uses it at a time, or several once `digest` has been asked for its end.
    """

    def __init__(
        self, identity: Identity, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...]
    ) -> None:
        self.scope, self.tokens, self.media = scope, tokens, media
        self.length = len(tokens) // TOKEN_BYTES
        self.size = identity.tokens_per_block
        self._media_starts = media_by_block(media, self.size)
        self._digests = [digest_of(identity, scope.lora, scope.salt)]  # by count of whole blocks

    def start_of(self, end: int) -> int:
        """Where the block that has token `end - 1` begins."""
        return (end - 1) // self.size * self.size

    def block_tokens(self, end: int) -> bytes:
        return self.tokens[self.start_of(end) * TOKEN_BYTES : end * TOKEN_BYTES]

    def digest(self, end: int) -> bytes:
        digests, whole = self._digests, end // self.size
        while len(digests) <= whole:
            digests.append(self._link(digests[-1], len(digests) * self.size))
        return self._link(digests[whole], end) if end % self.size else digests[whole]

    def label(self, part: Part) -> bytes:
        return self.digest(part.end) + bytes((part.group,))

    def _link(self, before: bytes, end: int) -> bytes:
        items = self._media_starts.get((end - 1) // self.size, ())
        media = [(item.start, item.end, item.digest) for item in items if item.start < end]
        return sha256(msgpack.encode((before, self.block_tokens(end), media))).digest()
