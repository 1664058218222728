"""Handing an arena's chunks from group to group. This evicts nothing: blocks in the way move."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvstate.manager.journal import Journal
from kvstate.model import Granted, Relocated, Surrendered
from kvstate.model.events import Reason
from kvstate.model.terms import Blocks
from kvstate.planning.room import immovable
from kvstate.state import LiveState
from kvstate.state.arena import Anchors, Arena, as_blocks
from kvstate.state.group import Group
from kvstate.state.sequence import Actor

Chunks = NDArray[np.intp]
_NONE: Chunks = np.empty(0, np.intp)


class Fixed:
    """The chunks that may not change hands during one command."""

    def __init__(
        self, anchors: Anchors, movable: Sequence[Blocks] = (), owner: Actor | None = None
    ) -> None:
        """`movable` has, by group, the entries of the `owner`'s table that no engine has seen."""
        self.anchors, self.counts, self._owner = anchors, anchors.num_chunks[:], owner
        exempt = [_NONE]
        for group, blocks in enumerate(movable):
            if blocks:
                exempt.append(anchors.only_by(group, blocks).astype(np.intp))
                self.counts[group] -= len(exempt[-1])
        self.exempt = np.concatenate(exempt)

    def narrow(self, state: LiveState) -> None:
        """From all that running sequences use, to only what must not move."""
        self.anchors = immovable(state, self._owner)
        self.counts, self.exempt = self.anchors.num_chunks, _NONE

    def others_among(self, chunks: Chunks) -> NDArray[np.bool_]:
        is_loose: NDArray[np.bool_] = self.anchors.entries[chunks] == 0
        return is_loose | np.isin(chunks, self.exempt) if len(self.exempt) else is_loose


def rearrange(
    journal: Journal,
    arena: Arena,
    required: Sequence[int],
    cause: Actor | None,
    reason: Reason,
    fixed: Fixed | None = None,
    limit: int | None = None,
) -> None:
    """Give each group its `required` chunks, all among the first `limit`. They must add up."""
    groups, limit = journal.state.groups, limit or arena.num_chunks
    beyond = [arena.owned(group.index, limit) for group in groups]
    lacking = [
        count - have + len(out) for count, have, out in zip(required, arena.num_owned, beyond)
    ]
    missing = sum(count for count in lacking if count > 0) - limit
    missing += sum(arena.num_owned) - sum(map(len, beyond))
    for group, count, leaving in zip(groups, lacking, beyond):
        if count < 0 < missing:
            chosen = _emptiest(arena, group, min(-count, missing), -count, fixed, limit)
            missing -= len(chosen)
            leaving = np.concatenate([leaving, chosen])
        if count <= 0:
            _give_up(journal, arena, group, leaving, cause, reason)
    for group, count, leaving in zip(groups, lacking, beyond):
        if count > 0:
            if limit < arena.num_chunks:
                chunks = as_blocks(np.sort(arena.free.all())[:count])
            else:
                chunks = arena.free.peek(count)
            journal.emit(Granted, cause, reason, group.index, arena.tier, chunks)
            _give_up(journal, arena, group, leaving, cause, reason)


def _emptiest(
    arena: Arena, group: Group, least: int, most: int, fixed: Fixed | None, limit: int
) -> Chunks:
    """At least `least` chunks to give up. Blank ones all go, so that later searches are short."""
    per_chunk = arena.per_chunk[group.index]

    def may_go(chunks: Chunks) -> NDArray[np.bool_]:
        is_within = chunks < arena.first + limit
        return is_within if fixed is None else is_within & fixed.others_among(chunks)

    blanks = group.space.blanks[arena.tier].all().astype(np.intp)
    chunks, counts = np.unique(blanks // per_chunk, return_counts=True)
    is_candidate = may_go(chunks)
    chunks, counts = chunks[is_candidate], counts[is_candidate]
    count = max(least, min(most, int(np.count_nonzero(counts == per_chunk))))
    chosen: Chunks = np.sort(chunks[np.argsort(-counts, kind="stable")[:count]])
    if len(chosen) < count:  # its blanks lie in chunks that must stay
        full = np.setdiff1d(arena.owned(group.index), chosen, assume_unique=True)
        return np.concatenate([chosen, full[may_go(full)][len(chosen) - count :]])
    return chosen


def _give_up(
    journal: Journal,
    arena: Arena,
    group: Group,
    chunks: Chunks,
    cause: Actor | None,
    reason: Reason,
) -> None:
    if not len(chunks):
        return
    inside = np.frombuffer(arena.blocks_in(group.index, chunks), np.int32)
    blanks = group.space.blanks[arena.tier].all()
    is_inside = np.isin(blanks, inside)
    if np.count_nonzero(is_inside) < len(inside):
        blocks = np.setdiff1d(inside, blanks[is_inside], assume_unique=True)
        targets = np.sort(blanks[~is_inside][: len(blocks)])
        ids = as_blocks(blocks), as_blocks(targets)
        journal.emit(Relocated, cause, reason, group.index, arena.tier, *ids)
    journal.emit(Surrendered, cause, reason, group.index, arena.tier, as_blocks(chunks))
