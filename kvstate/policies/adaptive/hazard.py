"""How soon each kind of prefix is used again, and from that what keeping one is worth.

This is survival analysis. Time is the count of requests. A prefix *waits* from its release until
its next use, or until it is forgotten. A kind's hazard at some age is the hits at that age over
the time waited at that age. Open waits count too, or only the quick returns would be seen.
"""

from bisect import bisect_right
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvstate.policies.adaptive.kinds import FAMILY_SIZE, NUM_KINDS

Table: TypeAlias = NDArray[np.float64]  # by kind and age bin

_AGE_EDGES = [0, *sorted({round(2 ** (step / 2)) for step in range(49)}), 1 << 62]
_EDGES = np.array(_AGE_EDGES)
_WIDTHS = np.diff(_EDGES)

_FEWEST_BETWEEN_FITS = 64  # requests
_WAITS_SWEPT_PER_REQUEST = 64
# Imagined hits that pull a sparse estimate towards the broader one above it.
_FAMILY_PRIOR, _KIND_PRIOR, _BIN_PRIOR = 0.05, 4.0, 16.0
_HALF_LIFE = 8000  # requests
_ENOUGH = 60  # hits of one kind at one age; more would add little but inertia
_SURPRISE = 3.0  # standard deviations
_DOUBT = 8  # the power of a surprise by which the past shrinks


class Hazards:
    def __init__(self, num_kinds: int = NUM_KINDS) -> None:
        self.now = 0
        self._num_kinds = num_kinds
        self._worth = [[0.0]] * num_kinds  # by kind and age bin
        self._waiting: dict[int, int] = {}  # weight, by start * num_kinds + kind
        self._ended: list[int] = []  # since the last fit: kind, start, end, weight, hit, kind, ...
        self._hits = np.zeros((num_kinds, len(_WIDTHS)))
        self._waited = np.zeros_like(self._hits)
        self._rates = np.zeros_like(self._hits)
        self._last_fit = 0
        self._next_fit = _FEWEST_BETWEEN_FITS

    def begin_wait(self, kind: int, weight: int) -> None:
        key = self.now * self._num_kinds + kind
        self._waiting[key] = self._waiting.get(key, 0) + weight

    def end_wait(self, kind: int, start: int, weight: int, *, hit: bool) -> None:
        """End all or part of a wait."""
        if weight:
            key = start * self._num_kinds + kind
            if left := self._waiting.pop(key) - weight:
                self._waiting[key] = left
            self._ended += (kind, start, self.now, weight, hit)

    def worth(self, kind: int, last_use: int) -> tuple[float, int]:
        """The hits to expect for each request that it is kept, and until when that holds."""
        row, index = self._worth[kind], bisect_right(_AGE_EDGES, self.now - last_use)
        until, next_fit = last_use + _AGE_EDGES[index], self._next_fit
        return row[index - 1 if index < len(row) else -1], (until if until < next_fit else next_fit)

    def tick(self) -> None:
        self.now += 1
        if self.now >= self._next_fit and self._waiting:
            self._fit()

    def _fit(self) -> None:
        count = len(self._waiting)
        starts, kinds = np.divmod(np.fromiter(self._waiting, np.int64, count), self._num_kinds)
        weights = np.fromiter(self._waiting.values(), np.int64, count)
        still = np.stack([kinds, starts, np.full(count, self.now), weights, np.zeros_like(kinds)])
        waits = np.hstack([still, np.array(self._ended, np.int64).reshape(-1, 5).T])
        unit = weights.mean()  # so that the priors count in prefixes, whatever their lengths
        hits, waited = (table / unit for table in _observed(waits, self._last_fit, self._num_kinds))
        kept = self._share_kept(hits, waited)
        self._hits = self._hits * kept + hits
        self._waited = self._waited * kept + waited
        self._rates = _rates(self._hits, self._waited)
        num_bins = bisect_right(_AGE_EDGES, self.now - int(starts.min()))
        self._worth = _worth(self._rates[:, :num_bins]).tolist()
        self._ended.clear()
        self._last_fit = self.now
        self._next_fit = self.now + max(_FEWEST_BETWEEN_FITS, count // _WAITS_SWEPT_PER_REQUEST)

    def _share_kept(self, hits: Table, waited: Table) -> Table:
        """How much of the past still counts: less if it is old, plentiful or contradicted."""
        kept = 0.5 ** ((self.now - self._last_fit) / _HALF_LIFE)
        kept_of_plenty = _ENOUGH / np.maximum(self._hits, _ENOUGH)
        seen, due = _by_family(hits).cumsum(axis=1), _by_family(waited * self._rates).cumsum(axis=1)
        # After Anscombe's transform a Poisson count has a standard deviation of one.
        surprise = 2 * np.abs(np.sqrt(seen + 3 / 8) - np.sqrt(due + 3 / 8))
        belief = 1 / np.maximum(1, surprise.max(axis=1) / _SURPRISE) ** _DOUBT
        share: Table = kept * kept_of_plenty * belief.repeat(FAMILY_SIZE)[:, None]
        return share


def _observed(waits: NDArray[np.int64], since: int, num_kinds: int) -> tuple[Table, Table]:
    """The hits, and the time waited, that these waits have shown since then."""
    kinds, starts, ends, weights, were_hits = waits
    ages, hit = ends - starts, np.flatnonzero(were_hits)
    hits = _totals(kinds[hit], _bins(np.maximum(ages[hit] - 1, 0)), weights[hit], num_kinds)
    known = _time_waited(kinds, np.maximum(since - starts, 0), weights, num_kinds)
    return hits, _time_waited(kinds, ages, weights, num_kinds) - known


def _by_family(table: Table) -> Table:
    totals: Table = table.reshape(-1, FAMILY_SIZE, table.shape[1]).sum(axis=1)
    return totals


def _bins(ages: NDArray[np.int64]) -> NDArray[np.intp]:
    return _EDGES.searchsorted(ages, "right") - 1


def _totals(
    kinds: NDArray[np.int64], bins: NDArray[np.intp], values: NDArray[np.int64], num_kinds: int
) -> Table:
    cells = np.bincount(kinds * len(_WIDTHS) + bins, values, num_kinds * len(_WIDTHS))
    return cells.astype(np.float64, copy=False).reshape(num_kinds, -1)


def _time_waited(
    kinds: NDArray[np.int64], ages: NDArray[np.int64], weights: NDArray[np.int64], num_kinds: int
) -> Table:
    """A wait has spent part of the bin of its age, and all of each bin before."""
    bins = _bins(ages)
    inside = _totals(kinds, bins, weights, num_kinds)
    beyond = inside.sum(axis=1, keepdims=True) - inside.cumsum(axis=1)
    waited: Table = beyond * _WIDTHS + _totals(
        kinds, bins, weights * (ages - _EDGES[bins]), num_kinds
    )
    return waited


def _rates(hits: Table, waited: Table) -> Table:
    """The family's curve, scaled for each kind, and then bent where the kind has the evidence."""
    pooled = (_by_family(hits) + _FAMILY_PRIOR) / (_by_family(waited) + _EDGES[1:])
    pooled = pooled.repeat(FAMILY_SIZE, axis=0)
    due = waited * pooled
    scale = ((hits.sum(axis=1) + _KIND_PRIOR) / (due.sum(axis=1) + _KIND_PRIOR))[:, None]
    rates: Table = pooled * scale * (hits + _BIN_PRIOR) / (due * scale + _BIN_PRIOR)
    return rates


def _worth(rates: Table) -> Table:
    """From each age, the best ratio of expected hits to expected time kept, over all stays."""
    chance = -np.expm1(-rates.T * _WIDTHS[: rates.shape[1], None])  # by age, then kind
    time_in_bin = chance / rates.T
    hits, time_kept, worth = np.zeros((3, *chance.shape))
    for end in range(len(chance)):  # lengthen the stays from all earlier ages by one bin
        hits_so_far, time_so_far, best = hits[: end + 1], time_kept[: end + 1], worth[: end + 1]
        still_waiting = 1 - hits_so_far
        hits_so_far += still_waiting * chance[end]
        time_so_far += still_waiting * time_in_bin[end]
        np.maximum(best, hits_so_far / time_so_far, out=best)
    by_kind: Table = worth.T
    return by_kind
