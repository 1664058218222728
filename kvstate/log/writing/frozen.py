"""A snapshot that is taken at once and read later, while the cache goes on.

Freezing copies no run. From then on the tree copies a run just before it first changes it, and the
reader copies the others when it comes to them. The reader may be on another thread and needs no
lock: the first copy of a run counts, and one that overlapped an edit cannot be the first.
"""

import heapq
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Final

from msgspec import Struct

from kvstate.io.pacing import paced
from kvstate.model.snapshot import RunView
from kvstate.model.terms import Blocks, Media, ReuseScope, Tier
from kvstate.state import LiveState
from kvstate.state.run import Run
from kvstate.state.tree import Tree

_ROOT: Final = 0  # the id of every scope's root
_SORTED_AT_ONCE: Final = 512


class FrozenState:
    """Make it on the cache's thread, between two commands. Its runs can be read once."""

    def __init__(self, state: LiveState) -> None:
        self.rest = state.snapshot_with(runs=())
        self._trees = [_FrozenTree(group.tree) for group in state.groups]

    def runs(self) -> Iterator[RunView]:
        """What `Snapshot.runs` had. The first comes only after a pass over the tree."""
        index, trees, self._trees = 0, self._trees, []
        for tree in trees:
            # Arrays, since the garbage collector would visit each number in a list.
            children: dict[int, array[int]] = defaultdict(partial(array, "i"))
            for number in paced(tree.ids):
                if (piece := tree.read(number)) is not None:
                    children[piece.parent].append(number)
            stack: list[tuple[int | None, Iterator[int]]] = [(None, tree.sort(children[_ROOT]))]
            while stack:
                parent, siblings = stack[-1]
                if (number := next(siblings, _ROOT)) == _ROOT:
                    stack.pop()
                    continue
                pieces = [tree.take(number)]
                below: Sequence[int] = children.pop(number, ())
                while len(below) == 1 and tree.joins(below[0], pieces[0]):
                    pieces.append(tree.take(below[0]))
                    below = children.pop(below[0], ())
                yield _view(tree.group, parent, pieces)
                if below:
                    stack.append((index, tree.sort(below)))
                index += 1

    def pieces(self) -> Iterator[RunView]:
        """The same positions, parents first, but neither joined nor sorted, and so at once."""
        index, trees, self._trees = 0, self._trees, []
        for tree in trees:
            index_of: dict[int, int] = {}
            for number in tree.ids:
                unseen = []
                while number != _ROOT and (piece := tree.read(number)) is not None:
                    unseen.append(number)
                    number = piece.parent
                for own in reversed(unseen):
                    piece, index_of[own] = tree.take(own), index
                    yield _view(tree.group, index_of.get(piece.parent), [piece])
                    index += 1


def count_runs(state: LiveState) -> int:
    return sum(len(group.tree.runs) for group in state.groups)


def dismantle(tree: Tree) -> None:
    """Free a tree that has no more use run by run, which the collector would do in one go."""
    for _ in paced(range(len(tree.runs))):
        _, run = tree.runs.popitem()
        if run.parent is not None:
            run.parent.children.pop(run.key, None)
        run.parent = None


class _Piece(Struct, gc=False):
    """A run as it was. It has no array, so that a whole tree of them starts no collection."""

    parent: int
    scope: ReuseScope
    start: int
    tokens: bytes
    media: tuple[Media, ...]
    blocks: bytes
    tier: Tier | None
    priority: int
    duration: float | None
    written: bool


class _FrozenTree:
    def __init__(self, tree: Tree) -> None:
        self.group = tree.group
        self.ids = range(1, len(tree.runs) + len(tree._free_ids) + 1)
        self._tree = tree  # kept alive, since freeing a tree unlinks its runs
        self._pieces: dict[int, _Piece | None] = dict.fromkeys(tree._free_ids)
        _WatchedTree.watch(tree, self)

    def keep(self, run: Run) -> None:
        if run.id not in self._pieces and run.id in self.ids:
            parent = run.parent
            piece = _Piece(
                _ROOT if parent is None else parent.id, run.scope, run.start, bytes(run.tokens),
                run.media, run.blocks.tobytes(), run.tier, run.priority, run.duration, run.written,
            )  # fmt: skip
            self._pieces.setdefault(run.id, piece)

    def read(self, number: int) -> _Piece | None:
        """The run that had this id, unless there was none or it is taken."""
        if (run := self._tree.runs.get(number)) is not None:
            self.keep(run)
        return self._pieces[number]

    def take(self, number: int) -> _Piece:
        piece, self._pieces[number] = self._known(number), None
        return piece

    def joins(self, number: int, above: _Piece) -> bool:
        piece = self._known(number)
        alike = (piece.priority, piece.duration) == (above.priority, above.duration)
        return (
            alike and not piece.media and (piece.tier, piece.written) == (above.tier, above.written)
        )

    def sort(self, siblings: Sequence[int]) -> Iterator[int]:
        """In parts, since one sort keeps the interpreter's lock to its end."""
        if len(siblings) <= _SORTED_AT_ONCE:
            return iter(sorted(siblings, key=self._rank))
        starts = paced(range(0, len(siblings), _SORTED_AT_ONCE))
        parts = (sorted(siblings[at : at + _SORTED_AT_ONCE], key=self._rank) for at in starts)
        return heapq.merge(*[array("i", part) for part in parts], key=self._rank)

    def _rank(self, number: int) -> tuple[str, str, bytes, tuple[Media, ...]]:
        piece = self._known(number)
        scope, first_block = piece.scope, piece.tokens[: self._tree.block_bytes]
        return scope.lora or "", scope.salt or "", first_block, piece.media

    def _known(self, number: int) -> _Piece:
        piece = self._pieces[number]
        assert piece is not None
        return piece


class _WatchedTree(Tree):
    """A tree has this class only while it has frozen copies, so it pays nothing at other times.

    These are all the edits that change what a snapshot says of a run that is in the tree.
    """

    _watchers: list[weakref.ref[_FrozenTree]]

    @staticmethod
    def watch(tree: Tree, frozen: _FrozenTree) -> None:
        tree.__class__ = _WatchedTree
        assert isinstance(tree, _WatchedTree)
        tree._watchers = [*getattr(tree, "_watchers", ()), weakref.ref(frozen)]

    def extend(self, run: Run, tokens: bytes, blocks: Blocks) -> None:
        Tree.extend(self, self._kept(run), tokens, blocks)

    def set_retention(self, run: Run, priority: int, duration: float | None) -> None:
        Tree.set_retention(self, self._kept(run), priority, duration)

    def set_written(self, run: Run) -> None:
        Tree.set_written(self, self._kept(run))

    def replace_blocks(self, run: Run, blocks: Blocks, tier: Tier | None) -> None:
        Tree.replace_blocks(self, self._kept(run), blocks, tier)

    def renumber(self, run: Run, blocks: Blocks) -> None:
        Tree.renumber(self, self._kept(run), blocks)

    def split(self, run: Run, num_blocks: int) -> Run:
        return Tree.split(self, self._kept(run), num_blocks)

    def _trim(self, run: Run, count: int) -> None:
        Tree._trim(self, self._kept(run), count)

    def _absorb(self, run: Run, parent: Run) -> None:
        Tree._absorb(self, self._kept(run, parent), parent)

    def _retire(self, run: Run) -> None:
        Tree._retire(self, self._kept(run))

    def _kept(self, run: Run, *others: Run) -> Run:
        for watcher in self._watchers:
            if (frozen := watcher()) is not None:
                for each in (run, *others):
                    frozen.keep(each)
            else:
                self._watchers = [other for other in self._watchers if other is not watcher]
        if not self._watchers:
            self.__class__ = Tree  # type: ignore[assignment]
        return run


def _view(group: int, parent: int | None, pieces: Sequence[_Piece]) -> RunView:
    first, tokens = pieces[0], b"".join([piece.tokens for piece in pieces])
    blocks = array("i", b"".join([piece.blocks for piece in pieces]))
    return RunView(
        group, first.scope, parent, first.start, tokens, first.media, blocks,
        first.tier, first.priority, first.duration, first.written,
    )  # fmt: skip
