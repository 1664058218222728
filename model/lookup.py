"""What a prompt should hit, so that a wrong decision is caught too.

A hit is the longest whole number of blocks that is valid for every group, and then, with partial
reuse, as many tokens as every group can serve from one more block that is written. With a
recurrent group it is the longest that the others can serve and that ends at a cached state.
"""

from collections.abc import Sequence

import numpy as np

from .blocks import GroupModel
from .terms import NO_BLOCK, TOKEN_BYTES, Layout, Media, ReuseScope, media_by_block
from .tree import Path


def num_reusable(layout: Layout, tokens: bytes, max_reuse: int | None) -> int:
    """How many of a request's tokens a hit may cover. Some are always computed."""
    return len(range(len(tokens) // TOKEN_BYTES - (layout.kv_lookahead or 1))[:max_reuse])


def whole_block_hit(
    layout: Layout,
    groups: Sequence[GroupModel],
    scope: ReuseScope,
    tokens: bytes,
    media: Sequence[Media],
    *,
    limit: int | None = None,
    written_only: bool = False,
) -> list[Path]:
    """Each group's positions for the longest valid run of whole blocks within `limit` tokens."""
    size = layout.tokens_per_block
    length = (len(tokens) // TOKEN_BYTES if limit is None else limit) // size
    paths, starts, before = [], media_by_block(media, size), None
    for group in groups:
        paths.append(group.tree.follow(group.tree.root(scope), tokens, starts, length))
        length = len(paths[-1])
    usable = [_usable(group, path, written_only) for group, path in zip(groups, paths)]
    while length != before:
        before = length
        for group, flags in zip(groups, usable):
            hole = flags.find(0, group.kind.first_needed(length * size), length)
            if hole >= 0:  # every longer hit needs that block too, and any hit its own last one
                length = flags.rfind(1, 0, hole) + 1
    return [path[:length] for path in paths]


def _usable(group: GroupModel, path: Path, written_only: bool) -> bytes:
    """For each position, 1 if it has a block that a hit may use."""
    if not path or (group.kind.needs_ancestors and not written_only):
        return b"\1" * len(path)  # by `children-first`, its positions all have blocks
    at, positions = group.tree.many, np.frombuffer(path, np.int64)
    usable = at.block[positions] != NO_BLOCK
    flags: bytes = (usable & ~at.unwritten[positions] if written_only else usable).tobytes()
    return flags


def next_plain_tokens(tokens: bytes, media: Sequence[Media], start: int, size: int) -> bytes:
    """The tokens of the block that begins at token `start`, up to the first media item in it."""
    end = start + size
    for item in media:
        end = item.start if start <= item.start < end else end
    return tokens[start * TOKEN_BYTES : end * TOKEN_BYTES]


def item_cut_by(layout: Layout, media: Sequence[Media], length: int) -> Media | None:
    """The media item that forbids a hit of this length, if there is one."""
    for item in media if layout.whole_media else ():
        if item.start < length < item.end:
            return item
    return None


def longest_hit(
    layout: Layout,
    groups: Sequence[GroupModel],
    scope: ReuseScope,
    tokens: bytes,
    media: Sequence[Media],
) -> int:
    """How many of `tokens` the cache can serve. Scans the whole tree."""
    while item := item_cut_by(layout, media, hit := _any_hit(layout, groups, scope, tokens, media)):
        tokens = tokens[: item.start * TOKEN_BYTES]
    return hit


def _any_hit(
    layout: Layout,
    groups: Sequence[GroupModel],
    scope: ReuseScope,
    tokens: bytes,
    media: Sequence[Media],
) -> int:
    if groups[-1].kind.is_recurrent:
        return _state_hit(layout, groups, scope, tokens, media)
    paths = whole_block_hit(layout, groups, scope, tokens, media)
    whole = len(paths[0]) * layout.tokens_per_block
    if not layout.partial_reuse:
        return whole
    wanted = next_plain_tokens(tokens, media, whole, layout.tokens_per_block)
    return whole + min(
        _best_partial(group, path[-1] if path else group.tree.root(scope), wanted)
        for group, path in zip(groups, paths, strict=True)
    )


def _state_hit(
    layout: Layout,
    groups: Sequence[GroupModel],
    scope: ReuseScope,
    tokens: bytes,
    media: Sequence[Media],
) -> int:
    tree, size = groups[-1].tree, layout.tokens_per_block
    places = [root := tree.root(scope), *tree.follow(root, tokens, media_by_block(media, size))]
    for length in range(
        min(len(tokens) // TOKEN_BYTES, len(places) * size - 1) if root else 0, 0, -1
    ):
        prefix, place = tokens[: length * TOKEN_BYTES], places[length // size]
        if length % size:
            place = tree.child(place, prefix[length // size * tree.width :], ())
        has_state = tree.one.block[place] != NO_BLOCK
        if has_state and _any_hit(layout, groups[:-1], scope, prefix, media) == length:
            return length
    return 0


def _best_partial(group: GroupModel, place: int, wanted: bytes) -> int:
    tree, at = group.tree, group.tree.one
    return max(
        (
            count
            for child in tree.children(place)
            if at.block[child] != NO_BLOCK and not (tree.label_at(child) or at.unwritten[child])
            for tokens in [tree.tokens_at(child)]
            for count in range(len(wanted) // TOKEN_BYTES + 1)
            if tokens.startswith(wanted[: count * TOKEN_BYTES])
        ),
        default=0,
    )
