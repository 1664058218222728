"""Finding what a prompt can reuse. Reads only."""

from msgspec import Struct

from kvstate.manager.core import Core
from kvstate.model.lookup import next_plain_tokens
from kvstate.model.terms import TOKEN_BYTES, Blocks, Media, ReuseScope, Tier, media_by_block
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.search import best_partial, walk
from kvstate.state.tree import DEVICE


class Hit(Struct):
    num_tokens: int
    paths: list[list[Run]]  # by group; the last run has the partly matching block, if there is one


class Share(Struct):
    """What one group contributes to a hit. The counts leave out a partly matching block."""

    first: int
    stretches: list[tuple[int, Blocks, Tier]]  # start, blocks and tier, in order
    num_idle: int  # on the device
    num_on_host: int


def find_hit(
    core: Core, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], limit: int
) -> Hit:
    """The longest hit within the first `limit` tokens."""
    size, block_bytes = core.block_size, core.block_bytes
    starts = media_by_block(media, size) if media else {}
    depth, paths = limit // size, []
    for group in core.groups:
        root = group.tree.roots.get(scope)
        if root is None:
            return Hit(0, [[] for _ in core.groups])
        path, depth = walk(root, tokens, depth, starts, block_bytes)
        paths.append(path)
    if len(paths) > 1 or core.windowed:
        depth = _valid_for_all(core, paths, depth)
    if not core.config.partial_reuse:
        return Hit(depth * size, paths)
    wanted = next_plain_tokens(tokens, media, depth * size, min(size, limit - depth * size))
    extra, sources = len(wanted) // TOKEN_BYTES, []
    for group, path in zip(core.groups, paths):
        above = path[-1] if path else group.tree.roots[scope]
        count, source = best_partial(above, depth, wanted[: extra * TOKEN_BYTES], block_bytes)
        if not count:
            return Hit(depth * size, paths)
        extra = count
        sources.append(source)
    for path, source in zip(paths, sources):
        if not path or path[-1] is not source:
            path.append(source)
    return Hit(depth * size + extra, paths)


def _valid_for_all(core: Core, paths: list[list[Run]], depth: int) -> int:
    """Shorten the hit, and its paths, until no window has a gap in it."""
    size, settled = core.block_size, False
    while not settled:
        settled = True
        for group, path in zip(core.groups, paths):
            for run in reversed(path):
                if run.end <= group.layout.first_needed_block(depth * size, size):
                    break
                if run.tier is None and run.start < depth:
                    depth, settled = run.start, False
            while path and path[-1].start >= depth:
                path.pop()
    return depth


def share_of(group: Group, hit: Hit, size: int) -> Share:
    first = group.layout.first_needed_block(hit.num_tokens, size) if group.tree.windowed else 0
    whole, end = hit.num_tokens // size, -(-hit.num_tokens // size)
    stretches: list[tuple[int, Blocks, Tier]] = []
    num_idle = num_on_host = 0
    for run in hit.paths[group.index]:
        if run.end <= first:
            continue
        assert run.tier is not None
        start = run.start if run.start > first else first
        num_whole = (run.end if run.end < whole else whole) - start
        blocks = run.blocks[start - run.start : end - run.start]
        if stretches and stretches[-1][2] is run.tier:
            stretches[-1][1].extend(blocks)
        else:
            stretches.append((start, blocks, run.tier))
        if run.tier is not DEVICE:
            num_on_host += num_whole
        elif not run.holders:
            num_idle += num_whole
    return Share(first, stretches, num_idle, num_on_host)
