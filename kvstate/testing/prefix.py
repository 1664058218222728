"""The identity of KV: a block's contents depend on the salt and on every token up to its end."""

from collections.abc import Iterator
from typing import NamedTuple


class Prefix(NamedTuple):
    salt: str | None
    tokens: tuple[int, ...]

    def plus(self, *tokens: int) -> "Prefix":
        return Prefix(self.salt, self.tokens + tokens)

    def cut(self, length: int) -> "Prefix":
        return Prefix(self.salt, self.tokens[:length])

    def full_blocks(self, tokens_per_block: int) -> Iterator["Prefix"]:
        return map(self.cut, range(tokens_per_block, len(self.tokens) + 1, tokens_per_block))

    def __str__(self) -> str:
        return f"{list(self.tokens)}" + ("" if self.salt is None else f" with salt {self.salt!r}")
