"""The log's events as tables: the one pass over the log that a report takes."""

from array import array
from typing import NamedTuple, get_args

import numpy as np

from kvstate.inspection.index.file import Index
from kvstate.inspection.questions.events import blocks_named
from kvstate.inspection.readable_log import Warn, readable
from kvstate.inspection.report.columns import MOST, Column, Names, Table
from kvstate.model.events import EVENT_TYPES, Event, Reason

MOST_BLOCK_RANGES = 8_000_000  # the latest so many can be searched; it bounds the page's size
REASONS: tuple[str, ...] = get_args(Reason)
_FIELDS = ("event", "kind", "reason", "name", "group", "tier", "blocks")
_FLUSH_BYTES = 4 << 20


class Events(NamedTuple):
    table: Table
    ms: Column  # of each row, from the log's first event
    ranges: Table  # of the block ids that they name


def read_events(index: Index, names: Names, warn: Warn) -> Events:
    codes: dict[object, int] = {kind: code for code, kind in enumerate(EVENT_TYPES)}
    codes.update({reason: code for code, reason in enumerate(REASONS)})
    rows, times, ranges = array("q"), array("d"), _BlockRanges()
    for item in readable(index.reader, warn):
        if isinstance(item, list) and item[0].number > index.facts.now:
            break
        for event in item if isinstance(item, list) else ():
            what = (codes[type(event)], codes[event.reason], names[event.request])
            place = (event.group, event.tier, len(getattr(event, "blocks", ())))
            rows.extend((event.number, *what, *place))
            times.append(event.time - index.facts.first_time)
            ranges.add(event)
    table = dict(zip(_FIELDS, np.array(rows, np.int64).reshape(-1, len(_FIELDS)).T))
    ms = np.clip(np.array(times) * 1000, 0, MOST).round().astype(np.int64)
    row, first, count = ranges.finish(warn)
    return Events(table, ms, {"event": table["event"][row], "first": first, "count": count})


class _BlockRanges:
    """The blocks that events name, as ranges of ids; found for many events at a time."""

    def __init__(self) -> None:
        self._waiting: list[bytes] = []
        self._num_bytes = self._num_events = 0
        self._found: Column = np.empty((3, 0), np.int64)  # the event's row, first block, count
        self._is_cut = False

    def add(self, event: Event) -> None:
        self._waiting.append(blocks_named(event))
        self._num_bytes += len(self._waiting[-1])
        if self._num_bytes > _FLUSH_BYTES:
            self._flush()

    def finish(self, warn: Warn) -> Column:
        self._flush()
        if self._is_cut:
            count = self._num_events - self._found[0, 0] - 1
            warn(f"the page finds blocks in the last {count:,} events; `kvstate block`, in all")
        return self._found

    def _flush(self) -> None:
        ids = np.frombuffer(b"".join(self._waiting), np.int32)
        counts = np.array(list(map(len, self._waiting)), np.int64) // ids.itemsize
        rows = np.repeat(np.arange(len(counts)) + self._num_events, counts)
        keys = np.sort(rows << 32 | ids)  # sorted ids make longer ranges, and order is not shown
        heads = np.flatnonzero(np.diff(keys, prepend=-2) != 1)
        new = [keys[heads] >> 32, keys[heads] & 0xFFFFFFFF, np.diff(heads, append=len(keys))]
        found = np.concatenate([self._found, np.array(new)], axis=1)
        self._is_cut |= found.shape[1] > MOST_BLOCK_RANGES
        self._found = found[:, -MOST_BLOCK_RANGES:]
        self._waiting, self._num_bytes, self._num_events = [], 0, self._num_events + len(counts)
