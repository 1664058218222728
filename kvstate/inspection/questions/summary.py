"""A log, or a range of its events, in figures."""

from typing import Any

import numpy as np
from msgspec import Struct

from kvstate.inspection.excerpts import Quoter
from kvstate.inspection.index.file import Index
from kvstate.inspection.index.occupancy import ARENA, Counts, pools_of
from kvstate.inspection.misses import FOR_ROOM, UNAVOIDABLE, Cause, among
from kvstate.inspection.questions.breaks import Break, breaks
from kvstate.inspection.questions.scopes import (
    Displacement,
    ScopeUse,
    cached_by_scope,
    displacements,
    scope_uses,
)

_NUM_NAMED = 5
_AVOIDABLE, _FOR_ROOM = f"NOT {among(UNAVOIDABLE)}", among(FOR_ROOM)


class Period(Struct, frozen=True):
    """A stretch of the log with about as many requests as each of the others."""

    first_event: int
    last_event: int
    time: float  # of its first request, in seconds from the first event that the log has
    requests: int
    prompt_tokens: int
    reused_tokens: int
    hit_rate: float
    misses: dict[str, int]
    peak_held_share: float  # of the arena, or else of the fullest space of ids
    median_eviction_age: float | None


class Occupancy(Struct, frozen=True):
    """One space of ids after the last event of the range: a group's, unless groups share theirs."""

    group: int  # the first that draws from it
    num_blocks: int  # without the reserved ones; in an arena, those of the chunks that it owns
    held: int
    idle: int
    blank: int
    peak_held: int
    host_blocks: int
    on_host: int
    num_groups: int = 1


class Memory(Struct, frozen=True):
    """An arena after the last event of the range, in bytes."""

    num_bytes: int
    held: int
    idle: int
    blank: int  # whether a group owns them or not
    peak_held: int
    host_bytes: int
    on_host: int


class Ages(Struct, frozen=True):
    """Seconds that blocks had been idle when they were evicted."""

    num_blocks: int
    least: float
    p10: float
    median: float
    p90: float
    most: float


class Tally(Struct, frozen=True):
    request: str | None
    num_tokens: int


class Summary(Struct, frozen=True):
    """The hits, misses and evictions of a range of events, as `Inspector.summary` returns them.

    `misses` add up to the tokens that were not reused. `cached_after` is `cached_before`, plus all
    that was `stored`, less all that was `removed`.
    """

    first_event: int
    last_event: int
    requests: int
    prompt_tokens: int
    reused_tokens: int
    hit_rate: float
    misses: dict[str, int]  # tokens by cause
    periods: tuple[Period, ...]  # the hits and misses of each part of the range
    wall_time: float  # Unix seconds at the moment from which the periods' times count
    occupancy: tuple[Occupancy, ...]  # the held, idle and blank blocks at the end of the range
    eviction_ages: Ages | None  # how long evicted blocks had been idle
    cached_before: int  # this and the next three count blocks
    stored: dict[str, int]
    removed: dict[str, int]
    cached_after: int
    costliest_misses: tuple[Tally, ...]  # who missed the most tokens that had been seen before
    costliest_evictors: tuple[Tally, ...]  # who evicted the most that was then missed
    evicted_blocks: int = 0  # those removed for lack of room, as in `stats()`
    memory: Memory | None = None  # with `memory_bytes`, the occupancy in bytes
    scopes: tuple[ScopeUse, ...] = ()  # the hits, misses and blocks of each scope
    displacements: tuple[Displacement, ...] = ()  # which scope evicted which
    breaks: tuple[Break, ...] = ()  # where short changes to prompts cost the most hits


def summarize(
    index: Index,
    first: int,
    last: int,
    num_periods: int,
    quoter: Quoter | None = None,
    *,
    show_salts: bool = True,
) -> Summary:
    """Events `first` to `last`, both included."""
    first, last = index.without_gaps_at_ends(first, last)
    whole, shown = _period(index, first, last, 0.0), index.scopes(show_salts=show_salts)
    stored = "SELECT origin, sum(blocks) FROM stores WHERE event BETWEEN ? AND ? GROUP BY 1"
    losses = "FROM losses WHERE event BETWEEN ? AND ? AND blocks"
    victims = f"""
        SELECT victim, sum(stop - start) FROM counted_misses
        WHERE admission BETWEEN ? AND ? AND {_AVOIDABLE} GROUP BY admission"""
    evictors = f"""
        SELECT request, sum(stop - start) FROM counted_misses
        WHERE admission BETWEEN ? AND ? AND {_FOR_ROOM} GROUP BY request"""
    return Summary(
        *(first, last, whole.requests, whole.prompt_tokens, whole.reused_tokens, whole.hit_rate),
        misses=whole.misses,
        periods=_periods(index, first, last, num_periods),
        wall_time=index.reader.header.wall_time_of(index.facts.first_time),
        occupancy=_occupancy(index, first, last),
        eviction_ages=_ages(index, first, last),
        cached_before=cached_by_scope(index, first - 1).total(),
        stored=dict(index.rows(stored, first, last)),
        removed=dict(index.rows(f"SELECT cause, sum(blocks) {losses} GROUP BY 1", first, last)),
        cached_after=cached_by_scope(index, last).total(),
        costliest_misses=_largest(index, victims, first, last),
        costliest_evictors=_largest(index, evictors, first, last),
        evicted_blocks=index.one(f"SELECT sum(blocks) {losses} AND is_eviction", first, last)[0]
        or 0,
        memory=Memory(*_fill(index, ARENA, first, last)) if index.layout.arena else None,
        scopes=scope_uses(index, first, last, shown),
        displacements=displacements(index, first, last, shown),
        breaks=breaks(index, first, last, quoter),
    )


def _periods(index: Index, first: int, last: int, count: int) -> tuple[Period, ...]:
    query = "SELECT event, time FROM requests WHERE event BETWEEN ? AND ? AND counted"
    rows = index.rows(query, first, last)
    count = min(count, len(rows))
    heads = [rows[number * len(rows) // count] for number in range(count)]
    edges = [first, *(event for event, _ in heads[1:]), last + 1]
    return tuple(
        _period(index, start, stop - 1, time - index.facts.first_time)
        for (_, time), start, stop in zip(heads, edges, edges[1:])
    )


def _period(index: Index, first: int, last: int, time: float) -> Period:
    query = """SELECT count(*), ifnull(sum(tokens), 0), ifnull(sum(reused), 0) FROM requests
        WHERE event BETWEEN ? AND ? AND counted"""
    requests, num_tokens, num_reused = index.one(query, first, last)
    query = """SELECT cause, sum(stop - start) FROM counted_misses
        WHERE admission BETWEEN ? AND ? GROUP BY 1"""
    found, ages = dict(index.rows(query, first, last)), _ages(index, first, last)
    return Period(
        *(first, last, time, requests, num_tokens, num_reused),
        hit_rate=num_reused / max(1, num_tokens),
        misses={cause.value: found.get(cause, 0) for cause in Cause},
        peak_held_share=max(
            _peak(index, pool, first, last, "1.0 * held / size") for pool in pools_of(index.layout)
        ),
        median_eviction_age=ages.median if ages else None,
    )


def _peak(index: Index, space: int, first: int, last: int, of: str) -> Any:
    """Counts are those after a command, and hold until the next ones."""
    since = "SELECT ifnull(max(event), ?2) FROM occupancy WHERE space = ?1 AND event <= ?2"
    query = f"""SELECT ifnull(max({of}), 0) FROM occupancy
        WHERE space = ?1 AND event BETWEEN ({since}) AND ?3"""
    return index.one(query, space, first, last)[0]


def _fill(
    index: Index, space: int, first: int, last: int
) -> tuple[int, int, int, int, int, int, int]:
    """The fields that `Occupancy` and `Memory` have in common."""
    query = """SELECT held, idle, host, size, host_size FROM occupancy
        WHERE space = ? AND event <= ? ORDER BY event DESC LIMIT 1"""
    held, idle, on_host, size, host_size = Counts(*index.one(query, space, last) or ())
    peak = _peak(index, space, first, last, "held")
    return size, held, idle, size - held - idle, peak, host_size, on_host


def _occupancy(index: Index, first: int, last: int) -> tuple[Occupancy, ...]:
    return tuple(
        Occupancy(groups[0], *_fill(index, number, first, last), len(groups))
        for number, groups in enumerate(index.layout.spaces)
    )


def _ages(index: Index, first: int, last: int) -> Ages | None:
    query = f"""SELECT idle, blocks FROM losses
        WHERE event BETWEEN ? AND ? AND {_FOR_ROOM} AND idle IS NOT NULL ORDER BY idle"""
    rows = index.rows(query, first, last)
    if not rows:
        return None
    ages, counts = np.array(rows).T
    totals = np.cumsum(counts)
    picks = np.searchsorted(totals, totals[-1] * np.array([0, 0.1, 0.5, 0.9, 1]))
    return Ages(int(totals[-1]), *ages[picks].tolist())


def _largest(index: Index, query: str, first: int, last: int) -> tuple[Tally, ...]:
    rows = index.rows(f"{query} ORDER BY 2 DESC LIMIT {_NUM_NAMED}", first, last)
    return tuple(Tally(*row) for row in rows)
