"""Skipping ahead: a chunked sequence reuses the part of its prompt that was cached since."""

from kvstate.manager.commands import tables
from kvstate.manager.commands.commit import move_windows
from kvstate.manager.commands.retain import expire_hit, renew_retention
from kvstate.manager.commands.schedule import await_writers
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress
from kvstate.model import Rematched
from kvstate.model.terms import TOKEN_BYTES
from kvstate.planning.hits import find_hit, group_hit
from kvstate.planning.pins import check_holder
from kvstate.state.tree import DEVICE


def skip_ahead(journal: Journal, progress: Progress) -> int:
    """Returns the tokens gained, which are none if there is no longer hit or no room for it."""
    state, sequence, prompt = journal.state, progress.sequence, progress.prompt
    if not _can_skip(journal, progress):
        return 0
    length, kept = progress.length, progress.length // progress.size
    hit = find_hit(state, prompt, prompt.reusable, whole_blocks=True)
    end = hit.num_tokens
    is_reserved = sequence.reservation is not None
    if end <= length or check_holder(state, prompt.scope, hit, kept, reserved=is_reserved):
        return 0
    expire_hit(journal, hit)
    for group in state.groups:
        table = sequence.tables[group.index]
        start = kept if group.kind.first_needed(end) < kept else table.first
        tables.let_go(journal, group, sequence, start, len(table.blocks), "request")
    media = tuple(item for item in prompt.key_media if item.start < end)
    keys = prompt.keys[: end * TOKEN_BYTES]
    journal.emit(Rematched, sequence, "request", 0, DEVICE, prompt.scope, keys, media, end - length)
    hit = find_hit(state, prompt, end, whole_blocks=True)  # letting go may have moved its blocks
    await_writers(progress, hit)
    hits = [group_hit(g, hit, max(kept, g.kind.first_needed(end))) for g in state.groups]
    tables.hold_hit(journal, sequence, hits, end // progress.size, "request")
    for group, own in zip(state.groups, hits):
        reused = sequence.tables[group.index].blocks[own.first :]
        renew_retention(journal, group, sequence, own.first, reused)
    move_windows(journal, progress, end)
    progress.skip_to(end)
    return end - length


def _can_skip(journal: Journal, progress: Progress) -> bool:
    sequence, length = progress.sequence, progress.length
    kept, reservation = length // progress.size, journal.state.ledger.reservation_of(sequence)
    return (
        sequence.storing
        and journal.state.recurrent is None
        and progress.num_committed == length < progress.prompt_length
        and all(g.num_full(sequence.tables[g.index]) >= kept for g in journal.state.groups)
        and not (journal.config.stable_tables and len(sequence.tables[0].blocks) > kept)
        and (reservation is None or len(reservation.members) == 1)
        and progress.prompt.keys.startswith(progress.keys(0, length))
    )
