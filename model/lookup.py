"""What a prompt should hit, by brute force, so that a wrong decision is caught too.

A hit is the longest whole number of blocks that is valid for every group, and then, with partial
reuse, as many tokens as every group can serve from one more block that is written.
"""

from collections.abc import Sequence

from .blocks import GroupModel, Place
from .terms import TOKEN_BYTES, Layout, Media, ReuseScope, media_by_block


def split_blocks(tokens: bytes, tokens_per_block: int) -> list[bytes]:
    size = tokens_per_block * TOKEN_BYTES
    return [tokens[offset : offset + size] for offset in range(0, len(tokens), size)]


def reusable(layout: Layout, tokens: bytes, max_reuse: int | None) -> bytes:
    """The part of a request's prompt that a hit may cover. Some of it is always computed."""
    usable = tokens[: -max(1, layout.kv_lookahead) * TOKEN_BYTES]
    return usable if max_reuse is None else usable[: max_reuse * TOKEN_BYTES]


def whole_block_hit(
    layout: Layout,
    groups: Sequence[GroupModel],
    scope: ReuseScope,
    tokens: bytes,
    media: Sequence[Media],
    *,
    written_only: bool = False,
) -> list[list[int]]:
    """Each group's positions for the longest valid run of whole blocks within `tokens`."""
    size = layout.tokens_per_block
    chunks = split_blocks(tokens, size)[: len(tokens) // TOKEN_BYTES // size]
    paths = [group.follow(scope, chunks, media_by_block(media, size)) for group in groups]

    def is_valid(length: int) -> bool:
        return all(
            path[index] in group.block_at
            and not (written_only and group.block_at[path[index]] in group.unwritten)
            for group, path in zip(groups, paths, strict=True)
            for index in range(group.kind.first_needed(length * size), length)
        )

    length = next(filter(is_valid, range(min(map(len, paths)), -1, -1)))
    return [path[:length] for path in paths]


def next_plain_tokens(tokens: bytes, media: Sequence[Media], start: int, size: int) -> bytes:
    """The tokens of the block that begins at token `start`, up to the first media item in it."""
    end = min([start + size, *(item.start for item in media if item.start >= start)])
    return tokens[start * TOKEN_BYTES : end * TOKEN_BYTES]


def item_cut_by(layout: Layout, media: Sequence[Media], length: int) -> Media | None:
    """The media item that forbids a hit of this length, if there is one."""
    cut = (item for item in media if item.start < length < item.end)
    return next(cut, None) if layout.whole_media else None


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
    paths = whole_block_hit(layout, groups, scope, tokens, media)
    whole = len(paths[0]) * layout.tokens_per_block
    if not layout.partial_reuse:
        return whole
    wanted = next_plain_tokens(tokens, media, whole, layout.tokens_per_block)
    return whole + min(
        _best_partial(group, path[-1] if path else scope, wanted)
        for group, path in zip(groups, paths, strict=True)
    )


def _best_partial(group: GroupModel, place: Place, wanted: bytes) -> int:
    return max(
        (
            count
            for position, (parent, tokens, media) in group.edge_of.items()
            if parent == place and not media and position in group.block_at
            if group.block_at[position] not in group.unwritten
            for count in range(len(wanted) // TOKEN_BYTES + 1)
            if tokens.startswith(wanted[: count * TOKEN_BYTES])
        ),
        default=0,
    )
