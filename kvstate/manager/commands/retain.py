"""Priorities: renewing them on reuse, and ending them when their time is up."""

from kvstate.manager.journal import Journal
from kvstate.model import Reprioritized
from kvstate.model.terms import DEFAULT_PRIORITY, Blocks
from kvstate.planning.retention import spans
from kvstate.state.group import Group
from kvstate.state.sequence import SequenceState
from kvstate.state.tree import DEVICE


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


def expire_priorities(journal: Journal) -> None:
    for group in journal.state.groups:
        deadlines = group.tree.deadlines
        while deadlines and (first := deadlines.first())[0] <= journal.now:
            run = first[1]
            assert run.tier is not None
            journal.emit(
                Reprioritized, None, "expire", group.index, run.tier,
                run.blocks[:], DEFAULT_PRIORITY, None,
            )  # fmt: skip
