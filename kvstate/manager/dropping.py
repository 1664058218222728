"""Dropping cached prefixes on request.

Running sequences keep their blocks but are detached, so that nothing built on what was dropped
returns to the cache. Pins on it end.
"""

from collections.abc import Callable

from kvstate.manager.branching import finish
from kvstate.manager.core import Core
from kvstate.manager.eviction import release_subtrees
from kvstate.manager.sequence import Running
from kvstate.model import Detached, Media, ReuseScope
from kvstate.model.events import Reason
from kvstate.model.terms import TOKEN_BYTES, media_by_block
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.search import subtree, walk


def drop_scopes(core: Core, chosen: Callable[[ReuseScope], bool], reason: Reason) -> int:
    for running in list(core.running.values()):
        if chosen(running.holder.scope):
            _cut_off(core, running, reason)
    num_dropped = 0
    for group in core.groups:
        roots = [root for scope, root in group.tree.roots.items() if chosen(scope)]
        num_dropped += release_subtrees(core, group, roots, 0, None, reason)
    return num_dropped


def drop_prefix(core: Core, scope: ReuseScope, prefix: bytes, media: tuple[Media, ...]) -> int:
    """Drop the blocks that complete the prefix, and all below them."""
    depth = (len(prefix) // TOKEN_BYTES - 1) // core.block_size
    tops = [_tops(core, group, scope, prefix, media) for group in core.groups]
    doomed = [set(subtree(runs)) for runs in tops]
    for running in list(core.running.values()):
        tables = running.holder.tables
        if running.holder.scope == scope and (
            running.starts_with(prefix, media)
            or any(g.last_run(tables[g.index]) in doomed[g.index] for g in core.groups)
        ):
            _cut_off(core, running, "drop")
    return sum(release_subtrees(core, g, tops[g.index], depth, None, "drop") for g in core.groups)


def _tops(
    core: Core, group: Group, scope: ReuseScope, prefix: bytes, media: tuple[Media, ...]
) -> list[Run]:
    """The runs with a block that begins with the prefix's last, perhaps partial, block."""
    root, size = group.tree.roots.get(scope), core.block_bytes
    if root is None:
        return []
    depth, starts = (len(prefix) - 1) // size, media_by_block(media, core.block_size)
    path, reached = walk(root, prefix, depth, starts, size)
    if reached < depth:
        return []
    run, last, items = path[-1] if path else root, prefix[depth * size :], starts.get(depth, ())
    if depth < run.end:
        return (
            [run] if not items and run.tokens.startswith(last, (depth - run.start) * size) else []
        )
    return [
        child
        for child in run.children.values()
        if child.tokens.startswith(last)
        and items == tuple(item for item in child.media if item.start * TOKEN_BYTES < len(prefix))
    ]


def _cut_off(core: Core, running: Running, reason: Reason) -> None:
    if running.holder.kind == "pin":
        finish(core, running, reason)
    elif running.holder.storing:
        core.journal.emit(Detached(*core.journal.stamp(running, reason)))
