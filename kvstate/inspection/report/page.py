"""The report: one page with its data, script and style inside it.

The data is columns of numbers and one JSON document, each deflated and in base64, so no text from
the log ever meets the HTML parser; the script puts it on the page only as text. The page's content
security policy allows that one script and no request of any kind.
"""

import base64
import hashlib
import os
import zlib
from array import array
from collections.abc import Sequence
from importlib.resources import files
from itertools import chain, groupby
from pathlib import Path
from string import Template
from typing import Any, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvstate.errors import InvalidArgument
from kvstate.inspection.index.file import Index
from kvstate.inspection.index.occupancy import pools_of
from kvstate.inspection.misses import MEANINGS, Cause, scope_text
from kvstate.inspection.questions.events import blocks_named
from kvstate.inspection.questions.summary import summarize
from kvstate.inspection.questions.why import miss_of
from kvstate.inspection.readable_log import Warn, readable
from kvstate.io.atomic import replacing
from kvstate.model.events import EVENT_TYPES, Event, Reason
from kvstate.model.schema import to_json

MOST_BLOCK_RANGES = 8_000_000  # the latest so many can be searched; it bounds the page's size
_SIGNATURE = b"<!doctype html>\n<!-- kvstate report -->"
_DATA = '<script type="text/plain" data-name="{}">{}</script>'
_NUM_POINTS = 600
_MOST_PERIODS, _REQUESTS_PER_PERIOD = 120, 20
_REASONS: tuple[str, ...] = get_args(Reason)
_EVENT_FIELDS = ("number", "ms", "kind", "reason", "request", "group", "tier", "blocks")
_CHANGE_FIELDS = ("event", "group", "scope", "strand", "start", "end", "tier", "delta")
_STRAND_FIELDS = ("parent", "start", "end", "event")
_SCRIPTS = ("data", "charts", "tree", "main")
_FLUSH_BYTES = 4 << 20

Column = NDArray[np.int64]


def check_destination(path: Path) -> None:
    if not path.absolute().parent.is_dir():
        raise InvalidArgument(f"cannot write {path}: its folder does not exist")
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_SIGNATURE)) in (_SIGNATURE, b""):
                return
    raise InvalidArgument(f"{path} exists and is not a kvstate report; name another file")


def write_page(index: Index, path: Path, warnings: Sequence[str], warn: Warn) -> None:
    names: dict[str | None, int] = {None: 0}
    columns = {**_event_columns(index, names, warn), **_tree_columns(index)}
    facts = _facts(index, names)
    facts.update(names=list(names), warnings=list(warnings))
    data = {"facts": msgspec.json.encode(facts), **{k: _packed(v) for k, v in columns.items()}}
    assets = files(__package__).joinpath("assets")
    script = "".join(assets.joinpath(f"{part}.js").read_text("utf-8") for part in _SCRIPTS)
    page = Template(assets.joinpath("page.html").read_text("utf-8")).substitute(
        style=assets.joinpath("page.css").read_text("utf-8"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        data="\n".join(_DATA.format(k, _base64(zlib.compress(v, 4))) for k, v in data.items()),
    )
    with replacing(path.resolve()) as draft:
        draft.write_bytes(page.encode())


def _facts(index: Index, names: dict[str | None, int]) -> dict[str, Any]:
    facts, header = index.facts, index.reader.header
    (num_requests,) = index.one("SELECT count(*) FROM requests")
    num_periods = min(_MOST_PERIODS, num_requests // _REQUESTS_PER_PERIOD + 1)
    holders = index.rows("SELECT request, kind, first, ended FROM sequences ORDER BY id")
    return {
        "log": os.fsencode(index.reader.path.resolve().name).decode(errors="replace"),
        "layout": to_json(header.layout),
        "now": facts.now,
        "seconds": facts.last_time - facts.first_time,
        "gaps": facts.gaps,
        "summary": to_json(summarize(index, 0, facts.now, num_periods)),
        "occupancy": [_occupancy(index, space) for space in pools_of(header.layout)],
        "causes": [[cause, MEANINGS[cause]] for cause in Cause],
        "kinds": [kind.__name__ for kind in EVENT_TYPES],
        "reasons": _REASONS,
        "scopes": [scope_text(scope) for scope in index.history.scopes],
        "requests": _requests(index, names),
        "holders": [[names.setdefault(name, len(names)), *rest] for name, *rest in holders],
    }


def _requests(index: Index, names: dict[str | None, int]) -> list[list[Any]]:
    query = "SELECT event, request, counted, scope, tokens, reused FROM requests"
    admitted = index.database.execute(query)
    rows = index.database.execute("SELECT * FROM misses ORDER BY admission, start")
    causes, requests = list(Cause), []
    for (event, name, counted, *facts), (_, own) in zip(
        admitted, groupby(rows, key=lambda row: row[0])
    ):
        misses = (miss_of(index, row) for row in own)
        lines = [[m.start, m.end, causes.index(m.cause), m.event, str(m)] for m in misses]
        requests.append([event, names.setdefault(name, len(names)), *facts, lines, counted])
    return requests


def _occupancy(index: Index, space: int) -> list[list[float]]:
    """The counts at the fullest moment of each step, by seconds or else events."""
    facts = index.facts
    seconds = facts.last_time - facts.first_time
    axis, start, reach = (
        ("time", facts.first_time, seconds) if seconds > 0 else ("event", 0, facts.now)
    )
    query = (
        f"SELECT {axis} - ?, held, idle, host, size FROM occupancy WHERE space = ? ORDER BY event"
    )
    points: list[list[float]] = []
    rows = index.database.execute(query, (start, space))
    for _, step in groupby(rows, key=lambda row: int(row[0] / (reach or 1) * _NUM_POINTS)):
        own = list(step)  # its last counts go on through the quiet steps after it
        points.append([own[0][0], *max(own, key=lambda row: row[1])[1:]])
        points.append([own[-1][0], *own[-1][1:]])
    return points


def _event_columns(index: Index, names: dict[str | None, int], warn: Warn) -> dict[str, Column]:
    codes: dict[object, int] = {kind: code for code, kind in enumerate(EVENT_TYPES)}
    codes.update({reason: code for code, reason in enumerate(_REASONS)})
    rows, times, ranges = array("q"), array("d"), _BlockRanges()
    for item in readable(index.reader, warn):
        if isinstance(item, list) and item[0].number > index.facts.now:
            break
        for event in item if isinstance(item, list) else ():
            name = names.setdefault(event.request, len(names))
            rows.extend((event.number, 0, codes[type(event)], codes[event.reason], name))
            rows.extend((event.group, event.tier, len(getattr(event, "blocks", ()))))
            times.append(event.time - index.facts.first_time)
            ranges.add(event)
    table = np.array(rows, np.int64).reshape(-1, len(_EVENT_FIELDS)).T
    table[1] = np.clip(np.array(times) * 1000, -(2**52), 2**52).round()
    columns = {f"event.{name}": column for name, column in zip(_EVENT_FIELDS, table)}
    return {**columns, **ranges.columns(warn)}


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

    def columns(self, warn: Warn) -> dict[str, Column]:
        self._flush()
        if self._is_cut:
            count = self._num_events - self._found[0, 0] - 1
            warn(f"the page finds blocks in the last {count:,} events; `kvstate block`, in all")
        return dict(zip(("range.row", "range.first", "range.count"), self._found))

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


def _tree_columns(index: Index) -> dict[str, Column]:
    changes = _table(index, "SELECT * FROM changes", len(_CHANGE_FIELDS))
    strands = _table(index, "SELECT parent, start, stop, event FROM strands ORDER BY id", 4)
    return {
        **{f"change.{name}": column for name, column in zip(_CHANGE_FIELDS, changes)},
        **{f"strand.{name}": column for name, column in zip(_STRAND_FIELDS, strands)},
    }


def _table(index: Index, query: str, width: int) -> Column:
    cells = chain.from_iterable(index.database.execute(query))
    return np.fromiter(cells, np.int64).reshape(-1, width).T


def _packed(column: Column) -> bytes:
    """Differences as float64, one byte of them all at a time: that deflates best."""
    steps = np.diff(column, prepend=0).astype("<f8")
    return steps.view(np.uint8).reshape(-1, steps.itemsize).T.tobytes()


def _base64(raw: bytes) -> str:
    return base64.b64encode(raw).decode()
