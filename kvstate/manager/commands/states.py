"""Recurrent states: saving them where a hit may end, and settling those of draft tokens."""

from kvstate.manager.commands.evict import make_room_for_all
from kvstate.manager.commands.tables import let_go
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress
from kvstate.model import Checkpointed
from kvstate.model.events import Reason
from kvstate.model.terms import DEFAULT_PRIORITY
from kvstate.planning.retention import spans
from kvstate.planning.room import check_available
from kvstate.state.recurrent import StateGroup
from kvstate.state.tree import DEVICE


def commit_state(journal: Journal, group: StateGroup, progress: Progress) -> None:
    """The state after the last committed token becomes the live one, and is saved if that pays."""
    sequence, count = progress.sequence, progress.num_committed
    if num_drafts := progress.num_draft_states:
        first = sequence.tables[group.index].first
        num_accepted = num_drafts - (progress.length - count)
        let_go(journal, group, sequence, first, first + num_accepted, "commit")
        progress.invalidate()
        progress.invalidate_commit()  # more drafts may be left
    if count in progress.checkpoints:
        save_state(journal, group, progress, "checkpoint")


def save_state(journal: Journal, group: StateGroup, progress: Progress, reason: Reason) -> None:
    """Cache the live state, which is that after all committed tokens, if there is room.

    At release it is handed over without a copy, unless others hold it too.
    """
    state, sequence, count = journal.state, progress.sequence, progress.num_committed
    if not _can_be_hit(journal, progress, count):
        return
    keys = progress.keys(0, count)
    media = tuple(item for item in progress.prompt.key_media if item.start < count)
    if next(group.states_on(sequence.scope, keys, media, count), (0,))[0] == count:
        return
    table = sequence.tables[group.index]
    source = target = table.blocks[table.first]
    if reason != "release" or source in group.listers:
        needed = [int(space is group.space) for space in state.spaces]
        if check_available(state, needed):
            return
        make_room_for_all(journal, needed, sequence)
        (target,) = group.space.blanks[DEVICE].peek(1)
    index = group.kind.first_needed(count)
    ((_, _, asked, duration),) = spans(group.kind, sequence.retention, index, index + 1)
    journal.emit(
        Checkpointed, sequence, reason, group.index, DEVICE, source, target, sequence.scope, keys,
        media, DEFAULT_PRIORITY if asked is None else asked, duration,
    )  # fmt: skip


def _can_be_hit(journal: Journal, progress: Progress, count: int) -> bool:
    """Whether the attention groups have cached what a hit of this length needs."""
    (whole, extra), sequence = divmod(count, progress.size), progress.sequence
    if extra and (not journal.state.layout.partial_reuse or whole in progress.media_starts):
        return False
    is_stored = all(
        group.num_full(table) >= whole and (table.num_stored > table.first or not whole)
        for group, table in zip(journal.state.attention, sequence.tables)
    )
    return count > 0 and sequence.storing and is_stored
