"""The index file: found, checked, built when it is stale or damaged, and kept private.

SQLite does not notice every flipped bit, so the file carries a checksum of itself, in the field of
its header that is left to applications. It is built under another name and then renamed, so two
commands may race, and an interrupted one leaves no half-made index.
"""

import os
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from xxhash import xxh3_64

from kvstate.errors import InvalidArgument
from kvstate.inspection.index.builder import Facts, build
from kvstate.inspection.index.history import History
from kvstate.inspection.index.schema import VERSION
from kvstate.inspection.readable_log import Warn, first_checkpoint, readable
from kvstate.io.atomic import replacing
from kvstate.log import Checkpoint, LogReader, Replay, decode_snapshot
from kvstate.log.format.versions import FORMAT
from kvstate.state import LiveState

SUFFIX = ".kvindex"
_APPLICATION_ID = b"kvix"
_CHECKSUM_AT, _APPLICATION_ID_AT, _HEADER_BYTES = 60, 68, 100
_SETTINGS = f"""
PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
PRAGMA cache_size = -65536; PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)};
"""


class Index:
    def __init__(self, reader: LogReader, database: sqlite3.Connection) -> None:
        self.reader, self.database, self.layout = reader, database, reader.header.layout
        self.facts = msgspec.json.decode(self.one("SELECT json FROM facts")[0], type=Facts)
        self.history = History(database)

    def rows(self, query: str, *values: object) -> list[Any]:
        return self.database.execute(query, values).fetchall()

    def one(self, query: str, *values: object) -> Any:
        return self.database.execute(query, values).fetchone()

    def state_at(self, event: int) -> LiveState:
        """The state just after an event, from the nearest checkpoint of the log or the index."""
        for first, last in self.facts.gaps:
            if first <= event < last:
                raise InvalidArgument(
                    f"{self.reader.path} lacks events {first} to {last}; "
                    f"the tree is known again from event {last} on"
                )
        replay = self._replay_near(event)
        start = replay.last_event + 1
        for item in readable(self.reader, lambda _: None, start) if start <= event else ():
            if isinstance(item, Checkpoint):
                replay.restore(item)
            elif isinstance(item, list):
                for step in item[: event - replay.last_event]:
                    replay.apply(step)
            if replay.last_event >= event:
                break
        if replay.last_event != event:
            raise InvalidArgument(f"event {event} of {self.reader.path} cannot be read")
        return replay.state

    def without_gaps_at_ends(self, first: int, last: int) -> tuple[int, int]:
        """A range of events, both ends included, cut back to what the log has."""
        start, end = first, last
        for gap_first, gap_last in self.facts.gaps:
            if gap_first <= start <= gap_last:
                start = min(gap_last + 1, self.facts.now)
            if gap_first <= last < gap_last:
                end = gap_first - 1
        if start > end:
            raise InvalidArgument(
                f"{self.reader.path} lacks events {first} to {last}; it goes on with event {start}"
            )
        return start, end

    def time_of(self, event: int) -> float:
        """The time of an event whose state is known."""
        if event == self.facts.now:
            return self.facts.last_time
        if all(event != last for _, last in self.facts.gaps):
            for found in self.reader.events(event, event + 1):  # unless the cap has since taken it
                return found.time
        return float(self.one("SELECT max(time) FROM occupancy WHERE event <= ?", event)[0])

    def _replay_near(self, event: int) -> Replay:
        replay = Replay(self.reader)
        (own,) = self.one("SELECT ifnull(max(event), -1) FROM checkpoints WHERE event <= ?", event)
        nearer = (number for number in reversed(self.reader.checkpoints) if own < number <= event)
        if checkpoint := first_checkpoint(self.reader, nearer):
            replay.restore(checkpoint)
        elif own >= 0:
            (payload,) = self.one("SELECT snapshot FROM checkpoints WHERE event = ?", own)
            replay.restore(Checkpoint(decode_snapshot(payload), 0.0))
        return replay


def open_index(
    reader: LogReader, chosen: Path | None, warn: Warn, progress: Callable[[int], None]
) -> Index:
    log = reader.path.resolve()
    path, key = chosen or log.with_name(log.name + SUFFIX), _key_of(reader)
    if chosen is not None and chosen.exists() and not _is_an_index(chosen):
        raise InvalidArgument(f"{chosen} is not an index, and is left as it is; name another file")
    if index := _open_if_current(reader, path, key):
        return index
    try:
        return Index(reader, _build_file(reader, path, key, progress))
    except (OSError, sqlite3.OperationalError) as error:
        cause = getattr(error, "strerror", error)
        warn(f"cannot keep an index at {path} ({cause}); name another place to build it only once")
    database = sqlite3.connect("")  # a private temporary file, gone when it is closed
    try:
        database.executescript(_SETTINGS)
        build(database, reader, key, progress)
    except sqlite3.OperationalError as error:
        database.close()
        raise OSError(f"cannot build a temporary index of {reader.path}: {error}") from error
    return Index(reader, database)


def _key_of(reader: LogReader) -> str:
    """Changes when the log grows, loses a segment, or is edited or replaced."""
    stamps = []
    for path in sorted(reader.path.glob("*.kvlog")) if reader.path.is_dir() else [reader.path]:
        with suppress(FileNotFoundError):
            status = path.stat()
            stamps.append((status.st_size, status.st_mtime_ns))
    return repr(
        (VERSION, FORMAT, reader.header.log_id, reader.first_event, reader.last_event, stamps)
    )


def _open_if_current(reader: LogReader, path: Path, key: str) -> Index | None:
    if not _is_an_index(path):
        return None
    with path.open("rb") as file:
        if os.pread(file.fileno(), 4, _CHECKSUM_AT) != _checksum(file):
            return None
    database = _connect(path)
    with suppress(sqlite3.DatabaseError, msgspec.DecodeError):  # that of another release
        index = Index(reader, database)
        if index.facts.key == key:
            return index
    database.close()
    return None


def _build_file(
    reader: LogReader, path: Path, key: str, progress: Callable[[int], None]
) -> sqlite3.Connection:
    with ExitStack() as on_failure:
        with replacing(path) as draft:
            with closing(_connect(draft, "nolock=1")) as database:
                database.executescript(_SETTINGS)
                build(database, reader, key, progress)
            with draft.open("r+b") as file:
                os.pwrite(file.fileno(), _checksum(file), _CHECKSUM_AT)
            # Before the rename, after which another command may replace it.
            database = on_failure.enter_context(closing(_connect(draft)))
        on_failure.pop_all()
    return database


def _connect(path: Path, options: str = "immutable=1&mode=ro") -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)


def _is_an_index(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return os.pread(file.fileno(), 4, _APPLICATION_ID_AT) == _APPLICATION_ID
    return False


def _checksum(file: BinaryIO) -> bytes:
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    digest = xxh3_64(header[:_CHECKSUM_AT] + header[_CHECKSUM_AT + 4 :])
    while chunk := file.read(1 << 18):
        digest.update(chunk)
    return digest.digest()[:4]
