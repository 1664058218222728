"""Blocks that a scheduled step will write, and that other requests of that step may reuse.

They enter the tree unwritten. A commit by their writer, or by a follower that reused them, confirms
them. If the step does not run, the writer retracts them and its followers end.
"""

from kvstate.manager.commands.evict import release_subtrees
from kvstate.manager.commands.store import evict_superseded, store
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress, Roster
from kvstate.model import Written
from kvstate.model.events import Reason
from kvstate.model.terms import block_list
from kvstate.planning.hits import Hit
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.tree import DEVICE


def schedule(journal: Journal, progress: Progress, num_tokens: int) -> None:
    """Sharing is an economy, so a group in which it would be unsafe simply waits for the commit."""
    sequence, written, end = (
        progress.sequence,
        progress.num_committed // progress.size,
        num_tokens // progress.size,
    )
    progress.num_scheduled = max(progress.num_scheduled, num_tokens)
    for group in journal.state.attention if end > written else ():
        table = sequence.tables[group.index]
        last = group.last_run(table)
        is_up_to_date = table.num_stored >= written and (last is not None or not table.first)
        shares_leaf = (
            last is not None and last.holders > 1 and group.end_in_tokens(last) % group.size
        )
        if (
            is_up_to_date
            and not shares_leaf
            and not group.is_shared(table.blocks[table.num_stored : end])
        ):
            store(journal, group, progress, end * group.size, "schedule")


def confirm(journal: Journal, progress: Progress, end: int) -> None:
    """The sequence's first `end` blocks are written, and so are all that they rest on."""
    progress.awaited, depth = None, progress.num_reused // progress.size
    for group in journal.state.groups:
        blocks, runs = block_list(), _unwritten_runs(group, progress)
        for run in runs:
            blocks += run.blocks[: max(0, end - run.start)]
            if run.start == depth < end and run.parent and run.writer == progress.sequence.id:
                evict_superseded(journal, group, progress, run.parent, depth, "commit")
        if blocks:
            journal.emit(Written, progress.sequence, "commit", group.index, DEVICE, blocks)


def withdraw(journal: Journal, progress: Progress, reason: Reason = "retract") -> None:
    """Take the sequence's own unwritten blocks out of the tree, with all below them."""
    sequence = progress.sequence
    for group in journal.state.groups:
        own = [run for run in _unwritten_runs(group, progress) if run.writer == sequence.id]
        release_subtrees(journal, group, own[:1], 0, sequence, reason)
    progress.num_scheduled = 0


def await_writers(progress: Progress, hit: Hit) -> None:
    """Note which sequences have yet to write blocks of the hit."""
    end = hit.num_tokens // progress.size
    for path in hit.paths:
        for run in path if path and path[-1].writer is not None else ():
            if run.writer is not None:
                awaited = progress.awaited = dict(progress.awaited or {})  # forks share the old one
                awaited[run.writer] = max(awaited.get(run.writer, 0), min(run.end, end))


def is_following(progress: Progress, leader: Progress) -> bool:
    end = progress.awaited.get(leader.sequence.id, 0) if progress.awaited else 0
    return end > leader.num_committed // leader.size


def followers(roster: Roster, leader: Progress) -> list[Progress]:
    """The sequences that rely on what the leader has scheduled, directly or through each other."""
    if leader.num_scheduled <= leader.num_committed:
        return []
    found, others = [leader], [other for other in roster.by_id.values() if other.awaited]
    for writer in found:
        found += [other for other in others if other not in found and is_following(other, writer)]
    return found[1:]


def has_unwritten_tokens(roster: Roster, progress: Progress) -> bool:
    """Whether any of the tokens that it counts as committed are only scheduled."""
    leaders = filter(None, map(roster.by_id.get, progress.awaited or ()))
    return any(is_following(progress, leader) for leader in leaders)


def _unwritten_runs(group: Group, progress: Progress) -> list[Run]:
    """Those from the root to the end of the sequence's path, parents first."""
    runs, run = [], group.last_run(progress.sequence.tables[group.index])
    while run is not None and run.writer is not None:
        runs.append(run)
        run = run.parent
    return runs[::-1]
