"""Priorities: renewing them on reuse, and ending them when their time is up.

Thousands may fall due at once, so a call ends only a few, oldest first, and besides those any that
it is about to reuse or evict.
"""

from kvstate.manager.journal import Journal
from kvstate.model import Reprioritized
from kvstate.model.terms import DEFAULT_PRIORITY, Blocks
from kvstate.planning.hits import Hit
from kvstate.planning.retention import spans
from kvstate.state.group import Group
from kvstate.state.run import Run
from kvstate.state.sequence import SequenceState
from kvstate.state.tree import DEVICE

RUNS_PER_CALL = 32


def renew_retention(
    journal: Journal, group: Group, sequence: SequenceState, start: int, cached: Blocks
) -> None:
    """On reuse, a priority that is asked for replaces the old one; the duration always does."""
    if not (sequence.retention or journal.state.has_deadlines):
        return
    end = start + len(cached)
    for low, high, asked, duration in spans(group.kind, sequence.retention, start, end):
        while low < high:
            run = group.tree.run_of(cached[low - start])
            stop, priority = min(run.end, high), run.priority if asked is None else asked
            if (priority, duration) != (run.priority, run.duration):
                blocks, tier = cached[low - start : stop - start], run.tier or DEVICE
                journal.emit(
                    Reprioritized,
                    sequence,
                    "request",
                    group.index,
                    tier,
                    blocks,
                    priority,
                    duration,
                )
            low = stop


def expire_priorities(journal: Journal, most_runs: int) -> None:
    """Those that have been due longest, in each group."""
    for group in journal.state.groups:
        deadlines, left = group.tree.deadlines, most_runs
        while left and deadlines and (first := deadlines.first())[0] <= journal.now:
            _expire(journal, first[2])
            left -= 1


def expire_if_due(journal: Journal, run: Run) -> bool:
    """For a run that is about to be reused or evicted, and may be waiting its turn to expire."""
    is_due = run.duration is not None and run.idle_since + run.duration <= journal.now
    if is_due := is_due and run.tier is not None and not run.holders:
        _expire(journal, run)
    return is_due


def expire_hit(journal: Journal, hit: Hit) -> None:
    for path in hit.paths:
        for run in path:
            expire_if_due(journal, run)


def _expire(journal: Journal, run: Run) -> None:
    assert run.tier is not None
    blocks = run.blocks[:]
    journal.emit(Reprioritized, None, "expire", run.group, run.tier, blocks, DEFAULT_PRIORITY, None)
