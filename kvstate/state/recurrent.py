"""A recurrent group's live state. Its tree has a block only where a state was saved.

A sequence's table has its private live state at `first`, and then one for each draft token. Only a
pin's table, or that of a sequence being admitted, has a cached state.
"""

from collections.abc import Iterator

from kvstate.model import events as ev
from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope, block_list
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.search import media_starts, walk
from kvstate.state.tree import DEVICE


class StateGroup(Group):
    def states_on(
        self, scope: ReuseScope, tokens: bytes, media: tuple[Media, ...], limit: int
    ) -> Iterator[tuple[int, Run]]:
        """The lengths and runs of the states within `limit` of these tokens, longest first."""
        root, size, width = self.tree.roots.get(scope), self.size, self.tree.block_bytes
        if root is None:
            return
        path, reached = walk(root, tokens, limit // size, media_starts(media, size), width)
        for run in reversed([root, *path]):
            depth = min(run.end, reached)
            rest = tokens[depth * width : min((depth + 1) * width - 1, limit * TOKEN_BYTES)]
            for count in range(len(rest) // TOKEN_BYTES, 0, -1):
                tail = rest[: count * TOKEN_BYTES]
                if depth == run.end:
                    found = run.children.get(tail)
                else:
                    ends_here = self.end_in_tokens(run) == depth * size + count
                    found = run if ends_here and run.tokens.endswith(tail) else None
                if found is not None and found.blocks:
                    yield depth * size + count, found
            for end in range(depth, run.start, -1) if run.blocks else ():
                yield end * size, run

    def checkpointed(self, event: ev.Checkpointed) -> None:
        tree, target = self.tree, block_list([event.target])
        if event.target == event.source:
            self.tables[event.sequence].blocks.pop()
        else:
            self._take(DEVICE, target)
        run = self.make_positions(event.scope, event.tokens, event.media)
        if run.end - run.start > 1:
            tree.split(run, run.end - run.start - 1)
        run.priority, run.duration = event.priority, event.duration
        run.last_used, run.idle_since = event.number, event.time
        tree.replace_blocks(run, target, DEVICE)
