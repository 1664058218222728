"""Finding the blocks that an eviction has made useless in the other groups of a hybrid cache.

A hit needs its path in every group's tree, and a tree has a position only while that leads to a
block. So KV with no state or window at or below it serves no hit, and nor does a state without KV.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope
from kvstate.planning.hits import find_hit
from kvstate.planning.prompt import Prompt
from kvstate.state import LiveState
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.search import media_starts, subtree, walk


class Loss(NamedTuple):
    """A prefix whose end has left one group's tree."""

    scope: ReuseScope
    priority: int
    tokens: bytes
    media: tuple[Media, ...]


def orphans(state: LiveState, loss: Loss) -> Iterator[tuple[Group, Run, int]]:
    """Idle runs to drop from a depth on, with all below. Each must go before the next is found."""
    width, starts = state.size * TOKEN_BYTES, media_starts(loss.media, state.size)
    whole = len(loss.tokens) // width

    def follow(group: Group) -> tuple[list[Run], int]:
        if (root := group.tree.roots.get(loss.scope)) is None:
            return [], 0
        path, reached = walk(root, loss.tokens, whole, starts, width)
        return [root, *path], reached

    tail, paths = loss.tokens[whole * width :], {group: follow(group) for group in state.groups}
    for group, (path, reached) in paths.items() if tail else ():
        if path and reached == whole:
            run = path[-1] if path[-1].end > whole else path[-1].children.get(tail)
            if run and run.tokens[(whole - run.start) * width :] == tail and _may_go(run, loss):
                if _serves_a_hit(state, loss, group, whole):
                    continue
                yield group, run, whole
                paths[group] = follow(group)
    done = whole
    while (cut := min(reached for _, reached in paths.values())) < done:
        done = cut
        for group, (path, reached) in paths.items():
            depth = cut + (reached > cut and _serves_a_hit(state, loss, group, cut))
            run = next((run for run in path if run.end > depth and not run.holders), None)
            if run and reached > depth and _may_go(run, loss):
                yield group, run, depth
                paths[group] = follow(group)


def _serves_a_hit(state: LiveState, loss: Loss, group: Group, depth: int) -> bool:
    """Whether a hit still ends within the group's block at this depth, thanks to a sibling."""
    length = len(loss.tokens) // TOKEN_BYTES
    prompt = Prompt(loss.scope, loss.tokens, loss.media, loss.tokens, loss.media, length)
    reused = find_hit(state, prompt, length).num_tokens
    return reused == length if group is state.recurrent else reused > depth * state.size


def _may_go(top: Run, loss: Loss) -> bool:
    runs = [run for run in subtree([top]) if run.blocks]
    return not any(run.holders or run.priority > loss.priority for run in runs)
