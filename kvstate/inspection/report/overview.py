"""The tables from which the page works out the figures of any period and scope."""

import numpy as np

from kvstate.inspection.index.file import Index
from kvstate.inspection.index.occupancy import pools_of
from kvstate.inspection.misses import FOR_ROOM, Cause, among
from kvstate.inspection.report.columns import MOST, Names, Table, joined, rows_of, table_of
from kvstate.inspection.report.events import REASONS, Events

_MS = f"CAST(round(max(0, min({MOST}, 1000 * ({{}})))) AS INT)"
_QUERIES = {
    "request": """SELECT event, name(request) AS name, scope, tokens, reused,
            ifnull(matching, 0) AS matching, ifnull(place, 0) AS place, ifnull(at, 0) AS at
        FROM requests LEFT JOIN forks ON admission = event WHERE counted ORDER BY event""",
    "miss": f"""SELECT admission AS event, cause_code(cause) AS cause,
            iif({among(FOR_ROOM)}, name(request), 0) AS name,
            iif({among(FOR_ROOM)}, ifnull(evictor, -1), -1) AS evictor, sum(stop - start) AS tokens
        FROM counted_misses GROUP BY 1, 2, 3, 4 ORDER BY 1""",
    "loss": f"""SELECT event, scope, ifnull(evictor, -1) AS evictor, blocks,
            ifnull({_MS.format("idle")}, -1) AS idle
        FROM losses WHERE {among(FOR_ROOM)} ORDER BY id""",
    "sequence": """SELECT id, name(request) AS name, reason_code(kind) AS kind, scope, first,
            last - first AS active, ifnull(ended - first, -1) AS life, began IS NULL AS inherited
        FROM sequences ORDER BY id""",
}


def overview_tables(index: Index, names: Names, events: Events) -> dict[str, Table]:
    index.database.create_function("name", 1, names.__getitem__)
    index.database.create_function("cause_code", 1, list(Cause).index)
    index.database.create_function("reason_code", 1, REASONS.index)
    tables = {name: table_of(index, query) for name, query in _QUERIES.items()}
    for number, pool in enumerate(pools_of(index.layout)):
        query = """SELECT event, held, idle, host, size, host_size AS hostSize FROM occupancy
            WHERE space = ? ORDER BY event"""
        tables[f"pool{number}"] = table_of(index, query, pool)
    return {**tables, "clock": _clock(index, events)}


def _clock(index: Index, events: Events) -> Table:
    """The events at which the time changes. A checkpoint after a gap has a time and no event."""
    query = f"SELECT event, {_MS.format('time - ?')} AS ms FROM occupancy WHERE space = 0"
    own = {"event": events.table["event"], "ms": events.ms}
    clock = joined(own, table_of(index, query, index.facts.first_time))
    clock = rows_of(clock, np.argsort(clock["event"], kind="stable"))
    clock["ms"] = np.maximum.accumulate(clock["ms"])
    return rows_of(clock, np.diff(clock["ms"], prepend=-1) > 0)
