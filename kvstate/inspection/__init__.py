"""Debugging from the log: why a request missed, who holds the blocks, what the tree looked like."""

from kvstate.inspection.inspector import Inspector
from kvstate.inspection.misses import Cause, Explanation, Miss
from kvstate.inspection.questions.holders import Holder, Holdings
from kvstate.inspection.questions.live import Moment
from kvstate.inspection.questions.summary import Summary
from kvstate.inspection.questions.timelines import BlockStep, RequestLife
from kvstate.inspection.questions.trees import Difference, Tree

__all__ = [
    "BlockStep",
    "Cause",
    "Difference",
    "Explanation",
    "Holder",
    "Holdings",
    "Inspector",
    "Miss",
    "Moment",
    "RequestLife",
    "Summary",
    "Tree",
]
