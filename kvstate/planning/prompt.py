"""A request's prompt, checked, and the keys under which the tree has it.

The keys are the tokens themselves, unless KV depends on later tokens, as an EAGLE draft's does.
With `kv_lookahead=k`, position i is keyed by token i + k, and the first k tokens become the digest
of a media item at position 0. Equal keys up to a position then mean equal KV there, so the tree,
the model and the log need no other rule.
"""

from collections.abc import Iterable

from msgspec import Struct

from kvstate.arguments import UNSCOPED, check_media, check_scope
from kvstate.model.terms import TOKEN_BYTES, Layout, Media, ReuseScope, check_count

_NO_MEDIA = ()


class Prompt(Struct, gc=False):
    scope: ReuseScope
    tokens: bytes
    media: tuple[Media, ...]
    keys: bytes  # as many as tokens; the last `kv_lookahead` are not known yet, and are zero
    key_media: tuple[Media, ...]
    length: int
    num_keys: int = 0  # the known ones
    reusable: int = 0  # the most that a request may hit; its last token is always computed
    max_reuse: int | None = None


def prompt_of(
    layout: Layout,
    tokens: bytes,
    scope: ReuseScope | None,
    media: Iterable[Media] = (),
    max_reuse: int | None = None,
) -> Prompt:
    scope = UNSCOPED if scope is None else check_scope(scope)
    items = () if media is _NO_MEDIA else check_media(media, tokens)
    length, shift = len(tokens) // TOKEN_BYTES, layout.kv_lookahead
    keys, key_media, num_keys, reusable = tokens, items, length, length and length - 1
    if shift and tokens:
        keys = tokens[shift * TOKEN_BYTES :].ljust(len(tokens), b"\0")
        first = Media(0, 1, tokens[: shift * TOKEN_BYTES])
        key_media = (first, *(_shifted(item, shift) for item in items))
        num_keys = reusable = max(0, length - shift)
    if max_reuse is not None:
        max_reuse = check_count("max_reuse", max_reuse)
        reusable = min(reusable, max_reuse)
    return Prompt(scope, tokens, items, keys, key_media, length, num_keys, reusable, max_reuse)


def true_media(key_media: Iterable[Media], shift: int) -> list[Media]:
    """The items that these stand for. The one with the first tokens must be left out."""
    return [
        Media(item.start + shift, item.end, item.digest)
        if item.start
        else Media(item.digest[-1], item.end, item.digest[:-1])
        for item in key_media
    ]


def _shifted(item: Media, shift: int) -> Media:
    """It keeps its end. One that cannot move so far keeps its true start in its digest."""
    if item.start > shift:
        return Media(item.start - shift, item.end, item.digest)
    return Media(0, item.end, item.digest + bytes([item.start]))
