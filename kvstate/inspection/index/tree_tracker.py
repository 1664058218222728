"""Keeping the history's tracks in step with what the tree holds, while an index is built."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvstate.inspection.index.history import PASSED, ROOT, SEEN, GrowingHistory, Origin, Stretch
from kvstate.inspection.index.miss_causes import servable_spans
from kvstate.inspection.index.tracks import Mark
from kvstate.inspection.misses import Cause
from kvstate.model import Layout, Media, RunView, Snapshot, Tier
from kvstate.model.events import Bridged, Checkpointed, Event, Moved, Stored, SubtreeReleased
from kvstate.model.terms import TOKEN_BYTES, Blocks
from kvstate.state import LiveState
from kvstate.state.counters import FOR_LACK_OF_ROOM
from kvstate.state.run import Run
from kvstate.state.search import subtree

_CHANGE = "INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?, ?, ?)"


class TreeTracker:
    """Is told of each event before the live state applies it."""

    def __init__(self, history: GrowingHistory, layout: Layout) -> None:
        self._history, self._database = history, history.database
        self._size, self._recurrent = layout.tokens_per_block, layout.recurrent
        # By group and cached block: the strand of its last token.
        self.strands = [np.zeros(group.num_ids, np.int32) for group in layout.groups]
        self._bridge = ROOT  # the strand on which the latest `Bridged` ended
        self.window_releases: set[int] = set()  # the events that left blocks behind a window
        self.cached = [Counter[int]() for _ in layout.groups]  # blocks by scope

    def stored(self, event: Stored) -> None:
        if event.parent is None:
            above = self._bridge if event.start else ROOT
        else:
            above = int(self.strands[event.group][event.parent])
        path = self._place(event, above, event.number, event.request)
        scope = self._history.scope_id(event.scope)
        if event.replaced:
            self._record(event.number, event.group, scope, path, Tier.HOST, -1)
        else:
            self._enter(event, len(event.blocks), path, event.number, "stored")
        self._record(event.number, event.group, scope, path, Tier.DEVICE, 1)

    def bridged(self, event: Bridged) -> None:
        """The group gets no blocks for these tokens, which is as good as losing them."""
        history, scope = self._history, self._history.scope_id(event.scope)
        path = history.follow(event.tokens, event.media)
        origin = Origin(event.number, event.request, scope)
        last = history.complete(path, event.tokens, event.media, origin)[-1]
        facts = (event.request, event.group, None, 0, False, scope, None)
        lost = self._loss(event.number, Cause.NOT_STORED, *facts)
        for span in servable_spans(event.media, self._size, 0, last.end):
            for part in history.ending_in(last.strand, *span):
                history.paint(part, scope, event.group, lambda mark: mark if mark[0] else lost)
        self._bridge = last.strand

    def checkpointed(self, event: Checkpointed) -> None:
        history, scope = self._history, self._history.scope_id(event.scope)
        path = history.follow(event.tokens, event.media)
        origin = Origin(event.number, event.request, scope)
        strand, _, end = history.complete(path, event.tokens, event.media, origin)[-1]
        path = list(history.ending_in(strand, (end - 1) // self._size * self._size, end))
        for part in path:
            history.paint(part, scope, SEEN, lambda mark: max(mark, (PASSED, 0)))
        self.strands[event.group][event.target] = strand
        self._enter(event, 1, path, event.number, "stored")
        self._record(event.number, event.group, scope, path, Tier.DEVICE, 1)

    def renumbered(self, group: int, old: Blocks, new: Blocks) -> None:
        self.strands[group][_ids(new)] = self.strands[group][_ids(old)]

    def moved(self, event: Moved) -> None:
        strands, scope = self.strands[event.group], self._history.scope_id(event.scope)
        path = self._path_of(event, event.group)
        strands[_ids(event.targets)] = strands[_ids(event.blocks)]
        self._record(event.number, event.group, scope, path, Tier(1 - event.tier), -1)
        self._record(event.number, event.group, scope, path, event.tier, 1)

    def removed(self, event: Event, blocks: Blocks, state: LiveState) -> None:
        scope_id, actor = self._history.scope_id, state.sequences.get(event.sequence or -1)
        evictor = None if actor is None else scope_id(actor.scope)
        for run in state.groups[event.group].tree.carve(blocks):
            is_idle = run.last_used and not run.holders  # a checkpoint does not say since when
            idle = event.time - run.idle_since if is_idle else None
            facts = (self._cause(event, run), event.request, run.group, idle, len(run.blocks))
            blame = (event.reason in FOR_LACK_OF_ROOM, scope_id(run.scope), evictor)
            self._leave(run, event.number, self._loss(event.number, *facts, *blame))

    def jump(self, state: LiveState, snapshot: Snapshot) -> None:
        """Go over a gap, from the state before it to the checkpoint after it."""
        number = snapshot.last_event
        for group in state.groups:
            for run in subtree(group.tree.roots.values()):
                if run.blocks:
                    facts = (Cause.UNKNOWN, None, run.group, None, len(run.blocks))
                    blame = (False, self._history.scope_id(run.scope), None)
                    self._leave(run, number, self._loss(number, *facts, *blame))
        ends: list[int] = []
        for view in snapshot.runs:
            path = self._place(view, ROOT if view.parent is None else ends[view.parent], number)
            ends.append(path[-1].strand)
            scope = self._history.scope_id(view.scope)
            for part in path:
                self._history.paint(part, scope, SEEN, lambda mark: max(mark, (PASSED, 0)))
            if view.tier is not None:
                self._enter(view, len(view.blocks), path, number, "checkpoint")
                self._record(number, view.group, scope, path, view.tier, 1)

    def _cause(self, event: Event, run: Run) -> str:
        if event.reason == "pressure":
            return Cause.WINDOW if run.last_used in self.window_releases else Cause.EVICTED
        if event.reason == "retract" and isinstance(event, SubtreeReleased):
            return Cause.RETRACTED
        if event.reason in ("schedule", "commit", "retract", "release"):
            return "regrown"  # a partly filled block, about to be stored anew
        causes = {"window": Cause.WINDOW, "partial": Cause.TAKEN_OVER}
        return causes.get(event.reason, Cause.DROPPED)

    def _place(
        self, run: Stored | RunView, above: int, number: int, request: str | None = None
    ) -> list[Stretch]:
        """Find or add the run's tokens in the history, and note where its blocks lie."""
        history, size, start = self._history, self._size, run.start * self._size
        origin = Origin(number, request, history.scope_id(run.scope))
        path = history.follow(run.tokens, run.media, above, start)
        path = history.complete(path, run.tokens, run.media, origin, above, start)
        strands, ids = self.strands[run.group], _ids(run.blocks)
        for part in path:
            end = len(ids) if part is path[-1] else (part.end - start) // size
            strands[ids[(part.start - start) // size : end]] = part.strand
        return path

    def _path_of(self, run: Run | Moved, group: int) -> list[Stretch]:
        strand, start = int(self.strands[group][run.blocks[-1]]), run.start * self._size
        return list(self._history.ending_in(strand, start, start + len(run.tokens) // TOKEN_BYTES))

    def _enter(
        self,
        run: Stored | Checkpointed | RunView,
        num_blocks: int,
        path: list[Stretch],
        number: int,
        origin: str,
    ) -> None:
        scope = self._history.scope_id(run.scope)
        row = (number, origin, num_blocks, scope, run.group)
        self._database.execute("INSERT INTO stores VALUES (?, ?, ?, ?, ?)", row)
        self.cached[run.group][scope] += num_blocks
        for part in self._served(run.group, path, run.media):
            self._history.paint(part, scope, run.group, lambda mark: (mark[0] + 1, 0))

    def _loss(self, number: int, cause: str, *rest: object) -> Mark:
        """Add a row to `losses`, and return the mark of a token that it took."""
        query = "INSERT INTO losses VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        return 0, self._database.execute(query, (number, str(cause), *rest)).lastrowid or 0

    def _leave(self, run: Run, number: int, lost: Mark) -> None:
        group = run.group
        path, scope = self._path_of(run, group), self._history.scope_id(run.scope)
        for part in self._served(group, path, run.media):
            self._history.paint(part, scope, group, lambda m: (m[0] - 1, 0) if m[0] > 1 else lost)
        assert run.tier is not None
        self.cached[group][scope] -= len(run.blocks)
        self._record(number, group, scope, path, run.tier, -1)

    def _record(
        self, number: int, group: int, scope: int, path: list[Stretch], tier: Tier, delta: int
    ) -> None:
        size, end = self._size, max(path[0].end, path[-1].end)
        for strand, start, stop in path:
            span = (start - start % size, stop if stop == end else stop - stop % size)
            if span[0] < span[1]:
                row = (number, group, scope, strand, *span, int(tier), delta)
                self._database.execute(_CHANGE, row)

    def _served(self, group: int, path: list[Stretch], media: Sequence[Media]) -> list[Stretch]:
        """The tokens on which a hit can end, thanks to the blocks along this path."""
        if group == self._recurrent:
            size, last = self._size, max(part.end for part in path)
            return [
                Stretch(strand, end - 1, end)
                for strand, start, stop in path
                for end in {*range(start - start % size + size, stop + 1, size), last}
                if start < end <= stop
            ]
        # A block with media serves no partial match, so the tokens before the item do not count.
        return [part for part in path if part.start >= media[0].start] if media else path


def _ids(blocks: Blocks) -> NDArray[np.int32]:
    return np.frombuffer(blocks, np.int32)
