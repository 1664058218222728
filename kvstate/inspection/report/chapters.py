"""The log in chapters, so that the page unpacks only the one that has the event in view.

A chapter has what changes in the tree and among its holders, and opens with the state before it
in the same form.
"""

from collections.abc import Iterator

import numpy as np

from kvstate.inspection.excerpts import Quoter
from kvstate.inspection.index.file import Index
from kvstate.inspection.misses import Cause, Explanation
from kvstate.inspection.questions.why import explanation_at
from kvstate.inspection.report.branches import Branches
from kvstate.inspection.report.columns import Column, Names, Table, joined, pack, rows_of, table_of
from kvstate.inspection.report.events import Events

LEAST_EVENTS = 1 << 15
_EVENTS_PER_OPENING_ROW = 3  # at least; so openings stay a small part of the page
_REQUEST, _SCOPE = "\0", "\1"  # in a sentence: where the script puts a name
_CAUSES = list(Cause)
_ALIKE = ("event", "branch", "tier", "delta")


class Chapters:
    def __init__(self, index: Index, names: Names, events: Events, quoter: Quoter | None) -> None:
        self._index, self._names, self._events, self._quoter = index, names, events, quoter
        place = 'event, grp AS "group", scope, strand, start, stop'
        changes = table_of(index, f"SELECT {place}, tier, delta FROM changes")
        query = f"""SELECT {place.replace("scope", "ifnull(scope, 0) AS scope")},
                sequence, blocks, unshared, held
            FROM holds LEFT JOIN sequences ON sequences.id = sequence ORDER BY holds.rowid"""
        holds = table_of(index, query)
        self.branches = branches = Branches(index, changes)
        changes["branch"] = branches.of(changes)
        holds["branch"] = np.where(holds["strand"], branches.of(holds), -1)
        branches.table["name"] = self._first_to_store(changes)
        self._changes = _merged({k: changes[k] for k in (*_ALIKE, "start", "stop")})
        self._holds = {k: holds[k] for k in holds if k not in ("scope", "strand")}
        self.starts: list[int] = []  # the first event of each, once `parts` has made it

    def parts(self) -> Iterator[tuple[str, bytes]]:
        events, now = self._events, self._index.facts.now
        changes, holds = rows_of(self._changes, slice(0)), rows_of(self._holds, slice(0))
        start, first_known = 0, int(events.table["event"].min(initial=now))
        while start <= now:
            opening = len(changes["event"]) + len(holds["event"])
            stop = max(start, first_known) + max(LEAST_EVENTS, _EVENTS_PER_OPENING_ROW * opening)
            changes = joined(changes, _between(self._changes, start, stop))
            holds = joined(holds, _between(self._holds, start, stop))
            number = len(self.starts)
            self.starts.append(start)
            yield f"states{number}", pack({}, {"change": changes, "hold": holds})
            yield f"events{number}", pack({}, {"event": _between(events.table, start, stop)})
            yield f"blocks{number}", pack({}, {"range": _between(events.ranges, start, stop)})
            query = "SELECT event FROM requests WHERE event >= ? AND event < ?"
            admissions = (
                self._admission(explanation_at(self._index, event, self._quoter))
                for (event,) in self._index.rows(query, start, stop)
            )
            yield f"admissions{number}", pack({"admissions": list(admissions)}, {})
            changes, holds, start = _net(changes, stop - 1), _latest(holds), stop

    def _first_to_store(self, changes: Table) -> Column:
        """For each branch, the request's name. A checkpoint's blocks have none."""
        events, names = self._events.table, np.zeros(len(self.branches.table["start"]), np.int64)
        branches, rows = np.unique(changes["branch"], return_index=True)
        firsts = changes["event"][rows]
        is_known = np.isin(firsts, events["event"])
        names[branches[is_known]] = events["name"][
            np.searchsorted(events["event"], firsts[is_known])
        ]
        return names

    def _admission(self, answer: Explanation) -> list[object]:
        names, scopes = self._names, self._index.history.scope_ids
        lines = [
            [
                *(miss.start, miss.end, _CAUSES.index(miss.cause)),
                miss.sentence(miss.request and _REQUEST, _SCOPE),
                *(names[miss.request], miss.scope and scopes[miss.scope], miss.event),
            ]
            for miss in answer.misses
        ]
        left = answer.divergence
        return [
            *(answer.event, names[answer.request], scopes[answer.scope], answer.num_tokens),
            *(answer.num_reused_tokens, answer.counted, lines),
            left and [left.sentence(left.request and _REQUEST), names[left.request], left.text],
            list(map(str, answer.store_notes)),
        ]


def _between(table: Table, start: int, stop: int) -> Table:
    return rows_of(table, slice(*np.searchsorted(table["event"], [start, stop])))


def _merged(changes: Table) -> Table:
    """Decoding makes a strand of each block, and they leave together."""
    changes = rows_of(changes, np.lexsort([changes[k] for k in ("start", *reversed(_ALIKE))]))
    is_head = changes["start"] != np.roll(changes["stop"], 1)
    for key in _ALIKE:
        is_head |= np.diff(changes[key], prepend=-2) != 0
    return {**rows_of(changes, is_head), "stop": changes["stop"][np.roll(is_head, -1)]}


def _net(changes: Table, event: int) -> Table:
    """As few changes as have the same effect. Each runs from token 0, where they cancel out."""
    sides = np.tile(changes["branch"] * 2 + changes["tier"], 2)
    edges = sides << 32 | np.concatenate([changes["stop"], changes["start"]])
    edges, which = np.unique(edges, return_inverse=True)
    delta = np.bincount(which, np.concatenate([changes["delta"], -changes["delta"]]))
    stop, zeros = edges & 0xFFFFFFFF, np.zeros(len(edges), np.int64)
    net = {"event": zeros + event, "start": zeros, "stop": stop, "tier": edges >> 32 & 1}
    net.update(delta=delta.astype(np.int64), branch=edges >> 33)
    return rows_of(net, (delta != 0) & (stop > 0))


def _latest(holds: Table) -> Table:
    """The last row of each table that is not empty, and the very last, which has the total."""
    count = len(holds["event"])
    keys = holds["sequence"] * (holds["group"].max(initial=0) + 1) + holds["group"]
    rows = np.sort(count - 1 - np.unique(keys[::-1], return_index=True)[1])
    return rows_of(holds, rows[(holds["blocks"][rows] > 0) | (rows == count - 1)])
