"""Reading the tree. Nothing here changes it."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import groupby

import numpy as np

from kvstate.model.terms import TOKEN_BYTES, Media
from kvstate.state.run import Key, Run

_SHORT_BYTES = 256  # up to here Python's integers compare faster than numpy


def common_tokens(cached: bytes | bytearray | memoryview, tokens: bytes, offset: int = 0) -> int:
    """How many tokens `cached` has in common with `tokens` from byte `offset` on."""
    size = min(len(cached), len(tokens) - offset)
    if size <= _SHORT_BYTES:
        difference = int.from_bytes(cached[:size]) ^ int.from_bytes(tokens[offset : offset + size])
        return (size * 8 - difference.bit_length()) // (8 * TOKEN_BYTES)
    count = size // TOKEN_BYTES
    differs = np.frombuffer(cached, "<i4", count) != np.frombuffer(tokens, "<i4", count, offset)
    first = int(differs.argmax())
    return first if differs[first] else count


def media_starts(media: Iterable[Media], size: int) -> dict[int, tuple[Media, ...]]:
    """Ordered items, under the depth of the block in which each starts."""
    return {depth: tuple(items) for depth, items in groupby(media, lambda m: m.start // size)}


def stop_at_media(media_depths: list[int], depth: int, stop: int) -> int:
    """`stop`, or the first of the ascending `media_depths` between `depth` and it."""
    later = bisect_right(media_depths, depth)
    return min(stop, media_depths[later]) if later < len(media_depths) else stop


def walk(
    run: Run,
    tokens: bytes,
    limit: int,
    media: Mapping[int, tuple[Media, ...]],
    block_bytes: int,
) -> tuple[list[Run], int]:
    """Follow whole blocks of `tokens`, which begin where `run` ends, down to depth `limit`.

    Returns the runs passed and the depth reached, which may lie inside the last of them.
    """
    path: list[Run] = []
    base = depth = run.end
    media_depths = list(media) if media else []
    while depth < limit and run.children:
        offset = (depth - base) * block_bytes
        first_block = tokens[offset : offset + block_bytes]
        key: Key = (first_block, media[depth]) if depth in media else first_block
        child = run.children.get(key)
        if child is None:
            break
        path.append(child)
        if tokens.startswith(child.tokens, offset):
            reach = depth + len(child.tokens) // block_bytes
        else:
            reach = depth + common_tokens(child.tokens, tokens, offset) * TOKEN_BYTES // block_bytes
        if media:  # a run has none after its first block, so it cannot match past the next item
            reach = stop_at_media(media_depths, depth, reach)
        depth = reach if reach < limit else limit
        if depth < child.end:
            break
        run = child
    return path, depth


def best_partial(run: Run, depth: int, wanted: bytes, block_bytes: int) -> tuple[int, Run]:
    """The written block at `depth`, in `run` or right below it, most like `wanted`."""
    if not wanted:
        return 0, run
    if depth < run.end:
        offset = (depth - run.start) * block_bytes
        block = run.tokens[offset : offset + block_bytes]
        return (common_tokens(block, wanted) if run.blocks and run.written else 0), run
    keys: Iterable[Key] = run.children
    best, source, first_token = 0, run, wanted[:TOKEN_BYTES]
    if run.sorted_keys is not None:  # the longest common prefix is with a neighbour in byte order
        if not next(run.sorted_keys.irange(first_token), b"").startswith(first_token):
            return best, source
        before = run.sorted_keys.irange(maximum=wanted, reverse=True)
        keys = (next(before, b""), next(run.sorted_keys.irange(minimum=wanted), b""))
    for key in keys:
        if type(key) is bytes and key.startswith(first_token):
            count = common_tokens(key, wanted)
            # On a tie take the block that is used up, since taking it over loses nothing.
            better = count > best or (count == best and count * TOKEN_BYTES == len(key))
            if better and (child := run.children[key]).blocks and child.written:
                best, source = count, child
    return best, source


def subtree(runs: Iterable[Run]) -> list[Run]:
    """The runs and all their descendants, parents first."""
    found = list(runs)
    for run in found:
        found.extend(run.children.values())
    return found


def prefix_of(run: Run) -> tuple[bytes, tuple[Media, ...]]:
    """The tokens and media from the root to the run's end."""
    path = [run]
    while path[-1].parent is not None:
        path.append(path[-1].parent)
    path.reverse()
    media = tuple(item for each in path for item in each.media)
    return b"".join([each.tokens for each in path]), media
