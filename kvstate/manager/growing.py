"""Giving running sequences slots for more tokens, as `append`, `extend` and `grow` do."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvstate.arguments import check_length
from kvstate.manager import preconditions as require
from kvstate.manager.commands import branch, grow
from kvstate.manager.commands.evict import make_room_for_all
from kvstate.manager.decoding import DecodeBatch
from kvstate.manager.handles import SequenceHandle
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress, Roster
from kvstate.planning import growth

_NO_SLOTS = np.empty(0, np.int64)


def can_grow(
    journal: Journal, roster: Roster, handles: list[SequenceHandle], count: int, draft: bool
) -> bool:
    members = require.all_running(roster, handles)
    config, writers = journal.config, _writers(members)
    if max((length for _, length in writers), default=0) + count > config.max_tokens:
        return False
    takes_live_state = journal.state.recurrent is not None and count and not draft
    if takes_live_state and any(progress.num_draft_states for progress in members):
        return False
    plan = growth.plan_growth(journal.state, writers, count, not config.stable_tables, draft)
    return plan.refusal is None


def add_one(
    journal: Journal, batch: DecodeBatch, tokens: Iterable[int] | None
) -> NDArray[np.int64]:
    """Give each member one more token, named or not."""
    size = journal.state.size
    planned = batch.to_plan(size)
    longest = _take_blocks(journal, planned, 1, batch.members) if planned else 0
    if tokens is None:
        batch.add_unnamed(1)
    else:
        batch.name(tokens)
    slots = batch.advance(planned, size)
    for progress in planned if longest + size > journal.config.max_tokens else ():
        progress.invalidate()  # so that its next token is checked against the limit
    return slots


def add_several(
    journal: Journal, members: list[Progress], count: int, tokens: bytes | None, draft: bool
) -> NDArray[np.int64]:
    """Give each member `count` more tokens: these, or else unnamed ones."""
    _take_blocks(journal, members, count, members, draft)
    for progress in members:
        if draft:
            progress.invalidate_commit()
        progress.add(tokens or b"", count if tokens is None else 0)
    rows = []
    for group in range(len(journal.state.groups)):
        slots = [p.slots(group, p.length - count, p.length) for p in members]
        rows.append(slots[0] if len(slots) == 1 else np.concatenate([_NO_SLOTS, *slots]))
    return rows[0] if len(rows) == 1 else np.stack(rows)


def prune_for_forks(
    journal: Journal, roster: Roster, forked: list[Progress], pruned: list[Progress]
) -> None:
    """With stable tables forks copy at once, so the pruned beams must make room first."""
    plan = growth.plan_forks(journal.state, _writers(forked), _writers(pruned))
    if plan.refusal is not None:
        raise journal.refuse(plan.refusal)
    grow.raise_claims(journal, plan)
    for progress in pruned:
        branch.finish(journal, roster, progress, "prune")
    if journal.state.arenas and (copying := [p for p in forked if p.length % p.size]):
        needed = [len(copying)] * len(plan.needed)
        make_room_for_all(journal, needed, copying[0].sequence, plan.promised)


def _take_blocks(
    journal: Journal, due: list[Progress], count: int, batch: list[Progress], draft: bool = False
) -> int:
    """Blocks for `count` more tokens of those who are due. Returns the length of the longest."""
    state, config, writers = journal.state, journal.config, _writers(due)
    longest = max([length for _, length in writers], default=0)
    check_length(longest + count, config.max_tokens)
    if state.recurrent is not None and count and not draft:
        require.no_drafts(due)
    plan = growth.plan_growth(state, writers, count, not config.stable_tables, draft)
    if plan.refusal is not None:
        too_large = growth.never_fits(state, _writers(batch), count, draft)
        raise journal.refuse(too_large or plan.refusal)
    grow.grow(journal, plan)
    return longest


def _writers(members: list[Progress]) -> list[growth.Writer]:
    return [(progress.sequence, progress.counts.length[progress.row]) for progress in members]
