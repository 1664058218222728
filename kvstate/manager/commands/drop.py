"""Dropping cached prefixes on request.

Running sequences keep their blocks but are detached, so that nothing built on what was dropped
returns to the cache. Pins on it end.
"""

from collections.abc import Callable

from kvstate.manager.commands.branch import finish
from kvstate.manager.commands.evict import release_subtrees
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress, Roster
from kvstate.model import Detached, Media, ReuseScope
from kvstate.model.events import Extent, Reason
from kvstate.model.terms import TOKEN_BYTES
from kvstate.planning.prompt import Prompt
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.search import media_starts, subtree, walk
from kvstate.state.tree import DEVICE


def scopes_within(extent: Extent, dropped: ReuseScope) -> Callable[[ReuseScope], bool]:
    names = {"all": (), "scope": ("lora", "salt")}.get(extent, (extent,))
    return lambda scope: all(getattr(scope, name) == getattr(dropped, name) for name in names)


def reason_for(extent: Extent) -> Reason:
    return "clear" if extent == "all" else "drop"


def drop_scopes(
    journal: Journal, roster: Roster, chosen: Callable[[ReuseScope], bool], reason: Reason
) -> int:
    for progress in list(roster.by_id.values()):
        if chosen(progress.sequence.scope):
            _cut_off(journal, roster, progress, reason)
    num_dropped = 0
    for group in journal.state.groups:
        roots = [root for scope, root in group.tree.roots.items() if chosen(scope)]
        num_dropped += release_subtrees(journal, group, roots, 0, None, reason)
    return num_dropped


def drop_prefix(journal: Journal, roster: Roster, prefix: Prompt) -> int:
    """Drop the blocks that complete the prefix, and all below them."""
    groups, length = journal.state.groups, prefix.num_keys
    keys = prefix.keys[: length * TOKEN_BYTES]
    tops = [_tops(group, prefix.scope, keys, prefix.key_media) for group in groups]
    doomed = [set(subtree(runs)) for runs in tops]
    for progress in list(roster.by_id.values()):
        sequence = progress.sequence
        if sequence.scope == prefix.scope and (
            (progress.keys(0, length), _before(progress.prompt.key_media, length))
            == (keys, prefix.key_media)
            or any(g.last_run(sequence.tables[g.index]) in doomed[g.index] for g in groups)
        ):
            _cut_off(journal, roster, progress, "drop")
    depth = (length - 1) // journal.state.size
    return sum(release_subtrees(journal, g, tops[g.index], depth, None, "drop") for g in groups)


def _tops(group: Group, scope: ReuseScope, keys: bytes, media: tuple[Media, ...]) -> list[Run]:
    """The runs with a block that begins with the prefix's last, perhaps partial, block."""
    root, size = group.tree.roots.get(scope), group.tree.block_bytes
    if root is None:
        return []
    depth, starts = (len(keys) - 1) // size, media_starts(media, group.size)
    path, reached = walk(root, keys, depth, starts, size)
    if reached < depth:
        return []
    run, last, items = path[-1] if path else root, keys[depth * size :], starts.get(depth, ())
    if depth < run.end:
        matches = not items and run.tokens.startswith(last, (depth - run.start) * size)
        return [run] if matches else []
    return [
        child
        for child in run.children.values()
        if child.tokens.startswith(last) and items == _before(child.media, len(keys) // TOKEN_BYTES)
    ]


def _before(media: tuple[Media, ...], length: int) -> tuple[Media, ...]:
    return tuple(item for item in media if item.start < length)


def _cut_off(journal: Journal, roster: Roster, progress: Progress, reason: Reason) -> None:
    if progress.sequence.kind == "pin":
        finish(journal, roster, progress, reason)
    elif progress.sequence.storing:
        journal.emit(Detached, progress.sequence, reason, 0, DEVICE)
