"""The text on both sides of a place where prompts part."""

from collections.abc import Sequence
from itertools import groupby
from os.path import commonprefix
from typing import Any

from msgspec import Struct

from kvstate.inspection.readable_log import Warn
from kvstate.model.terms import TOKEN_BYTES, unpack_tokens

NUM_BEFORE, NUM_AFTER = 10, 16  # tokens
_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Excerpt(Struct, frozen=True):
    """Both have `before`. Then this prompt or run has `own`, and the one that it leaves `other`."""

    before: str
    own: str
    other: str


class Quoter:
    def __init__(self, tokenizer: Any, warn: Warn) -> None:
        self._tokenizer, self._size, self._warn = tokenizer, len(tokenizer), warn

    def excerpt(self, before: bytes, own: bytes, other: bytes) -> Excerpt:
        """Each side is decoded whole, since a token may be part of a character."""
        before = before[-NUM_BEFORE * TOKEN_BYTES :]
        sides = [self._text(before + side[: NUM_AFTER * TOKEN_BYTES]) for side in (own, other)]
        shared = commonprefix([self._text(before), *sides])  # noqa: RUF071 - they are no paths
        return Excerpt(shared, *(side[len(shared) :] for side in sides))

    def _text(self, packed: bytes) -> str:
        parts = groupby(unpack_tokens(packed), key=lambda token: 0 <= token < self._size)
        text = "".join(self._decode(list(ids), is_known) for is_known, ids in parts)
        return text.strip(_HALF_A_CHARACTER)

    def _decode(self, ids: Sequence[int], is_known: bool) -> str:
        if is_known:
            return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        self._warn(
            "the tokenizer lacks some of the log's tokens, shown as <id>; is it the model's?"
        )
        return "".join(f"<{token}>" for token in ids)
