"""What a builder knows, beyond its tables and a snapshot, that the next one needs to go on."""

from msgspec import Struct

from kvstate.inspection.index.occupancy import Counts
from kvstate.inspection.index.store_news import SavedNews
from kvstate.model.terms import block_list
from kvstate.state import LiveState


class SequenceRow(Struct):
    request: str | None
    kind: str
    scope: int
    first: int
    last: int
    began: float | None
    ended: int | None = None


class IdleRun(Struct, array_like=True):
    """A snapshot says neither since when blocks are idle, nor why."""

    group: int
    blocks: bytes
    last_used: int
    idle_since: float
    is_behind_window: bool


class Bookmark(Struct):
    strands: list[bytes]  # of the tree tracker, by group
    idle: list[IdleRun]
    sequences: dict[int, SequenceRow]  # the running ones
    admissions: dict[int, int]
    pending: list[int]  # the sequence of each of the facts' pending prompts
    occupancy: dict[int, Counts]
    store_news: SavedNews
    weights: tuple[int, int]


def idle_runs(state: LiveState, window_releases: set[int]) -> list[IdleRun]:
    return [
        IdleRun(
            *(run.group, run.blocks.tobytes(), run.last_used, run.idle_since),
            is_behind_window=run.last_used in window_releases,
        )
        for group in state.groups
        for run in group.tree.runs.values()
        if run.blocks and run.last_used
    ]


def restore_idle_runs(state: LiveState, idle: list[IdleRun]) -> set[int]:
    """Returns the events that left some of them behind a window."""
    for saved in idle:
        blocks = block_list()
        blocks.frombytes(saved.blocks)
        for run in state.groups[saved.group].tree.carve(blocks):
            run.last_used, run.idle_since = saved.last_used, saved.idle_since
    return {saved.last_used for saved in idle if saved.is_behind_window}
