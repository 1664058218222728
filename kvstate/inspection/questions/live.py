"""What is happening now: the end of a growing log, again and again."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing

from msgspec import Struct
from msgspec.structs import replace

from kvstate.inspection.excerpts import Quoter
from kvstate.inspection.index.builder import Builder
from kvstate.inspection.index.file import Index, temporary_database
from kvstate.inspection.questions.holders import Holdings, holdings
from kvstate.inspection.questions.summary import Summary, summarize
from kvstate.inspection.readable_log import Warn, warn_of_ending
from kvstate.log.reading.reader import PATIENCE

_NUM_PERIODS = 30
_MOST_FORGOTTEN = 3  # times as many events as a capped log still has


class Moment(Struct, frozen=True):
    """One view of a growing log, as `Inspector.watch` gives it."""

    wall_time: float  # Unix seconds at the last event
    window: float  # the seconds before it that `recent` covers, as far as the log has them
    is_last: bool  # the writer has closed the log or is gone
    recent: Summary
    holdings: Holdings


def watch(
    start: Index,
    window: float,
    interval: float,
    warn: Warn,
    quoter: Quoter | None,
    show_salts: bool,
) -> Iterator[Moment]:
    reader, seen_alive = start.reader, time.monotonic()
    old: sqlite3.Connection | None = start.database
    while True:
        with temporary_database(reader, old) as database, closing(database):
            builder, first = Builder(database, reader), reader.first_event
            # An index never forgets, so it starts afresh once the cap has taken most of its events.
            while reader.first_event - first <= _MOST_FORGOTTEN * (
                reader.last_event - reader.first_event + 1
            ):
                before = builder.facts.now
                builder.read(lambda _: None)
                database.commit()
                index = Index(reader, database)
                for warning in index.facts.warnings:
                    warn(warning)
                if builder.facts.now > before or reader.is_being_written:
                    seen_alive = time.monotonic()
                is_abandoned = time.monotonic() - seen_alive >= PATIENCE
                is_last = reader.closed or is_abandoned or index.facts.is_stuck
                if is_last:
                    warn_of_ending(reader, warn)
                state = index.state_at(index.facts.now) if index.facts.is_stuck else builder.state
                held = holdings(index, state)
                yield _moment(index, held, window, is_last, quoter, show_salts)
                if is_last:
                    return
                time.sleep(interval)
                reader.refresh()
        old = None


def _moment(
    index: Index,
    held: Holdings,
    window: float,
    is_last: bool,
    quoter: Quoter | None,
    show_salts: bool,
) -> Moment:
    facts, header = index.facts, index.reader.header
    query = "SELECT event FROM requests WHERE time <= ? ORDER BY event DESC LIMIT 1"
    (before,) = index.one(query, facts.last_time - window) or (-1,)
    query = "SELECT ifnull(min(event), ?) FROM requests WHERE event > ?"
    (first,) = index.one(query, facts.now, before)
    recent = summarize(index, first, facts.now, _NUM_PERIODS, quoter, show_salts=show_salts)
    if not show_salts:
        hidden = (replace(h, scope=index.without_salt(h.scope)) for h in held.holders)
        held = replace(held, holders=tuple(hidden))
    return Moment(header.wall_time_of(facts.last_time), window, is_last, recent, held)
