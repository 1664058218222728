"""One block's whole life, and one request's."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from kvstate.errors import InvalidArgument
from kvstate.inspection.excerpts import Quoter
from kvstate.inspection.index.file import Index
from kvstate.inspection.misses import Explanation
from kvstate.inspection.questions.events import (
    Selection,
    has_block,
    kinds_named,
    names_block,
    select,
)
from kvstate.inspection.questions.why import admissions_of, explanation_at
from kvstate.inspection.readable_log import Warn, replayed
from kvstate.log import LogReader
from kvstate.model import Deduplicated, Event, Forked, Phase, Relocated
from kvstate.state.group import Group


class BlockStep(Struct, frozen=True):
    """An event that touched a block, with the block's phase and holders just after it."""

    event: Event
    phase: Phase
    num_holders: int


class RequestLife(Struct, frozen=True):
    """All that one request did."""

    request: str
    explanations: tuple[Explanation, ...]  # one for each time that it was admitted
    events: tuple[Event, ...]  # its own, its beams', and the evictions that made room for them
    is_released: bool


def block_life(reader: LogReader, block: int, group: int, warn: Warn) -> Iterator[BlockStep]:
    holders: set[int | None] = set()
    counted = None  # the state that `holders` is of; a checkpoint after a gap brings another
    space = next(groups for groups in reader.header.layout.spaces if group in groups)
    for event, state, _ in replayed(reader, warn):
        if isinstance(event, Forked):  # it holds all that its parent holds, and lists none of it
            touched = [g for g in space if _holds(state.groups[g], event.sequence, block)]
        else:
            touched = [event.group] * (event.group in space and names_block(event, block))
        if not touched:
            continue
        part = state.groups[touched[0]]
        if state is not counted or isinstance(event, Deduplicated | Relocated):  # others' tables
            holders, counted = {one for one in part.tables if _holds(part, one, block)}, state
        elif _holds(part, event.sequence, block):
            holders.add(event.sequence)
        else:
            holders.discard(event.sequence)
        yield BlockStep(event, _phase_of(part, block, bool(holders)), len(holders))


def request_life(index: Index, request: str, warn: Warn, quoter: Quoter | None) -> RequestLife:
    # One that a checkpoint brought in has that checkpoint's number for its first, and no event.
    query = "SELECT first + (began IS NULL), last, ended FROM sequences WHERE request = ?"
    rows = index.rows(query, request)
    if not rows:
        raise InvalidArgument(f"{index.reader.path} has no request or pin {request!r}")
    events: list[Event] = []
    done = 0
    for first, last, _ in sorted(rows, key=lambda row: row[0]):
        start, done = max(first, done), max(last + 1, done)
        wanted = Selection(kinds=kinds_named(()), request=request, start=start, stop=done)
        events += select(index.reader, wanted, warn, follow=False)
    explanations = tuple(
        explanation_at(index, event, quoter) for event in admissions_of(index, request)
    )
    is_released = all(ended is not None for _, _, ended in rows)
    return RequestLife(request, explanations, tuple(events), is_released)


def _holds(group: Group, sequence: int | None, block: int) -> bool:
    table = group.tables.get(sequence)
    return table is not None and has_block(table.blocks.tobytes(), block)


def _phase_of(group: Group, block: int, is_listed: bool) -> Phase:
    """A cached block that no table lists is still held if a duplicate stands for it."""
    with suppress(KeyError):  # the tree remembers a block's last run, which may be gone
        if has_block(group.tree.run_of(block).blocks.tobytes(), block):
            return Phase.ACTIVE if group.tree.run_of(block).holders else Phase.IDLE
    return Phase.PRIVATE if is_listed else Phase.BLANK
