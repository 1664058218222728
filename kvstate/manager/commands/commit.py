"""Committing: the engine says that KV is written, so blocks enter the tree and windows move on.

A partly filled block is stored by a commit within the prompt and at release. While a sequence
decodes, its blocks are stored as they fill, so a step that fills none emits nothing.
"""

from kvstate.manager.commands.schedule import confirm
from kvstate.manager.commands.states import commit_state
from kvstate.manager.commands.store import store, store_filled_block
from kvstate.manager.commands.tables import let_go
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress, Roster
from kvstate.model import Reserved
from kvstate.state.tree import DEVICE


def commit(journal: Journal, roster: Roster, progress: Progress, num_tokens: int) -> None:
    counts, row, state, size = progress.counts, progress.row, journal.state, progress.size
    before = counts.committed[row]
    if num_tokens <= before:
        return
    num_whole = num_tokens // size
    counts.committed[row] = num_tokens
    if progress.num_scheduled > before or progress.awaited:
        confirm(journal, progress, num_whole)
    in_prompt = before < progress.prompt_length
    if in_prompt:
        count = num_tokens if state.layout.partial_reuse else num_whole * size
        for group in state.attention:
            store(journal, group, progress, count, "commit")
    elif num_whole * size > before:
        for group in state.attention:
            store_filled_block(journal, group, progress, num_whole - 1)
    if num_tokens >= progress.prompt_length:
        counts.store_at[row] = num_whole * size + size
    if state.moving_groups:
        move_windows(journal, progress, num_tokens)
    if state.recurrent is not None:
        commit_state(journal, state.recurrent, progress)
    if in_prompt and progress.sequence.reservation is not None:
        _lower_claims(journal, roster, progress)


def commit_within_windows(
    journal: Journal, roster: Roster, progress: Progress, num_tokens: int
) -> None:
    """Commit KV that was copied in without the blocks behind its windows. Those go first."""
    sequence, written = progress.sequence, progress.num_committed // progress.size
    for group in journal.state.moving_groups:
        first, needed = sequence.tables[group.index].first, group.kind.first_needed(num_tokens)
        if needed > written:
            let_go(journal, group, sequence, first, needed, "window")
    commit(journal, roster, progress, num_tokens)


def move_windows(journal: Journal, progress: Progress, num_tokens: int) -> None:
    """Sparse windows tell apart the blocks that a hit at a checkpoint would need."""
    sequence = progress.sequence
    for group in journal.state.moving_groups:
        table, end = sequence.tables[group.index], group.kind.first_needed(num_tokens)
        for stop in (progress.num_reused, *progress.checkpoints) if group.is_sparse else ():
            kept = min(end, stop // group.size + 1 if stop else 0)
            if table.first < kept:
                passed = min(kept, group.kind.first_needed(stop))
                let_go(journal, group, sequence, table.first, passed, "window")
                let_go(journal, group, sequence, table.first, kept, "checkpoint")
        let_go(journal, group, sequence, table.first, end, "window")


def _lower_claims(journal: Journal, roster: Roster, progress: Progress) -> None:
    """Once windows have moved past the prompt, its blocks need no claim."""
    reservation = journal.state.ledger.reservation_of(progress.sequence)
    if reservation is None or not reservation.terms.decode_claims:
        return
    end = progress.prompt_length - progress.shift
    if all(roster.by_id[number].num_committed >= end for number in reservation.members):
        terms = reservation.terms
        claims = tuple(
            min(claim, max(enough, reservation.num_claimed_blocks_held(group)))
            for group, (claim, enough) in enumerate(zip(terms.claims, terms.decode_claims))
        )
        journal.emit(Reserved, progress.sequence, "commit", 0, DEVICE, terms.firm, claims, ())
