"""The rows of the page's tree.

A strand that is the first to go on from the end of its parent continues its parent's line, so a
chat is one line however many turns it has. A branch is a line within one scope and group.
"""

import numpy as np

from kvstate.inspection.excerpts import Excerpt, Quoter
from kvstate.inspection.index.file import Index
from kvstate.inspection.index.history import ROOT, Stretch
from kvstate.inspection.questions.why import parting
from kvstate.inspection.report.columns import Column, Table, table_of


class Branches:
    """Those that ever have a block, and those above them, numbered depth first."""

    def __init__(self, index: Index, changes: Table) -> None:
        self._index, self._num_groups = index, len(index.layout.groups)
        strands = table_of(index, "SELECT parent, start, stop FROM strands ORDER BY id")
        parent, start, stop = ([0, *column.tolist()] for column in strands.values())
        self._parents, self._size = parent, len(parent)
        heads = _heads(parent, start, stop)
        places = _depth_first(parent, heads)
        self._line_of = places[heads]  # by strand
        first_strands = np.zeros(self._size, np.int64)  # by line
        first_strands[self._line_of] = heads
        above = self._line_of[np.array(parent)[first_strands]]
        keys = new = np.unique(self._keys_of(changes))
        while len(new):
            lines = new % self._size
            new = np.setdiff1d((new - lines + above[lines])[above[lines] != ROOT], keys)
            keys = np.union1d(keys, new)
        self._keys, (trees, lines) = keys, np.divmod(keys, self._size)
        self._strands = first_strands[lines]
        parents = np.searchsorted(keys, keys - lines + above[lines])
        self.table: Table = {
            "scope": trees // self._num_groups,
            "group": trees % self._num_groups,
            "parent": np.where(above[lines] == ROOT, -1, parents),
            "start": np.array(start)[self._strands],
        }

    def of(self, rows: Table) -> Column:
        """The branch of each row, from its scope, group and strand."""
        return np.searchsorted(self._keys, self._keys_of(rows))

    def excerpts(self, quoter: Quoter) -> list[Excerpt]:
        """The text where each leaves the one above."""
        found = {}
        for strand in set(self._strands.tolist()):
            parent, at = self._parents[strand], self._index.history.link(strand).start
            other = self._index.history.continuation(Stretch(parent, 0, at)) if at else None
            found[strand] = parting(self._index, strand, other or ROOT, at, quoter)
        return [found[strand] for strand in self._strands.tolist()]

    def _keys_of(self, rows: Table) -> Column:
        trees = rows["scope"] * self._num_groups + rows["group"]
        keys: Column = trees * self._size + self._line_of[rows["strand"]]
        return keys


def _heads(parent: list[int], start: list[int], stop: list[int]) -> list[int]:
    """For each strand, the first one of its line."""
    heads, continued = list(range(len(parent))), {ROOT}
    for strand, above in enumerate(parent):
        if above not in continued and start[strand] == stop[above]:
            heads[strand] = heads[above]
            continued.add(above)
    return heads


def _depth_first(parent: list[int], heads: list[int]) -> Column:
    """The place of each line, at its first strand. Parents have lower ids than their children."""
    lines = [(head, heads[parent[head]]) for head in sorted(set(heads) - {ROOT})]
    sizes, places, taken = [1] * len(heads), [0] * len(heads), [1] * len(heads)
    for line, above in reversed(lines):
        sizes[above] += sizes[line]
    for line, above in lines:
        places[line] = places[above] + taken[above]
        taken[above] += sizes[line]
    return np.array(places)
