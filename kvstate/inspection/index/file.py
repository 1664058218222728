"""The index file: found, checked, built when it is stale or damaged, and kept private.

SQLite does not notice every flipped bit, so the file carries a checksum of itself, in the field of
its header that is left to applications. It is built under another name and then renamed, so two
commands may race, and an interrupted one leaves no half-made index. If the log has only grown, the
new index begins as a copy of the old one.
"""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
from msgspec import Struct
from xxhash import xxh3_64

from kvstate.errors import InvalidArgument
from kvstate.inspection.index.builder import Builder, Facts
from kvstate.inspection.index.history import History
from kvstate.inspection.index.schema import SCHEMA, VERSION
from kvstate.inspection.readable_log import Warn, first_checkpoint, readable
from kvstate.inspection.scopes import without_salt
from kvstate.io.atomic import replacing
from kvstate.log import Checkpoint, LogReader, Replay, decode_snapshot
from kvstate.log.format.versions import FORMAT
from kvstate.model import ReuseScope
from kvstate.state import LiveState

SUFFIX = ".kvindex"
_APPLICATION_ID = b"kvix"
_CHECKSUM_AT, _APPLICATION_ID_AT, _HEADER_BYTES = 60, 68, 100
_SETTINGS = f"""
PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
PRAGMA cache_size = -65536; PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)};
"""


class _Source(Struct):
    """A log as it was at one moment."""

    identity: tuple[int, int, str, int]  # the versions, the log's id and its first event
    last_event: int
    files: dict[str, tuple[int, int]]  # sizes and times of change

    @classmethod
    def of(cls, reader: LogReader) -> "_Source":
        files = {}
        for path in reader.path.glob("*.kvlog") if reader.path.is_dir() else [reader.path]:
            with suppress(FileNotFoundError):
                status, name = path.stat(), "" if path == reader.path else ascii(path.name)
                files[name] = (status.st_size, status.st_mtime_ns)
        identity = (VERSION, FORMAT, reader.header.log_id, reader.first_event)
        return cls(identity, reader.last_event, files)

    def has_grown_from(self, old: "_Source") -> bool:
        """Not if it has lost a segment, or was edited, cut or replaced."""
        pairs = ((self.files.get(name, (0, 0)), stamp) for name, stamp in old.files.items())
        is_kept = all(new == stamp or new[0] > stamp[0] for new, stamp in pairs)
        return is_kept and self.identity == old.identity and self.last_event >= old.last_event


class Index:
    def __init__(self, reader: LogReader, database: sqlite3.Connection) -> None:
        self.reader, self.database, self.layout = reader, database, reader.header.layout
        self.facts = msgspec.json.decode(self.one("SELECT json FROM facts")[0], type=Facts)
        self.history = History(database)

    def rows(self, query: str, *values: object) -> list[Any]:
        return self.database.execute(query, values).fetchall()

    def one(self, query: str, *values: object) -> Any:
        return self.database.execute(query, values).fetchone()

    def scopes(self, *, show_salts: bool) -> list[ReuseScope]:
        return [s if show_salts else self.without_salt(s) for s in self.history.scopes]

    def without_salt(self, scope: ReuseScope) -> ReuseScope:
        return without_salt(scope, self.reader.header, self.facts.labels)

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
    path, source = chosen or log.with_name(log.name + SUFFIX), _Source.of(reader)
    if chosen is not None and chosen.exists() and not _is_an_index(chosen):
        raise InvalidArgument(f"{chosen} is not an index, and is left as it is; name another file")
    with ExitStack() as cleanup:
        old = _open_intact(path, cleanup)
        if old and old.source == source:
            cleanup.pop_all()
            old.file.close()
            return Index(reader, old.database)
        if old and not (source.has_grown_from(old.source) and _has_bookmark(old.database)):
            old = None
        try:
            return Index(reader, _build_file(reader, path, source, old, progress))
        except (OSError, sqlite3.OperationalError) as error:
            cause = getattr(error, "strerror", error)
            advice = "name another place to build it only once"
            warn(f"cannot keep an index at {path} ({cause}); {advice}")
        with temporary_database(reader, old and old.database) as database:
            _extend(database, reader, progress)
    return Index(reader, database)


@contextmanager
def temporary_database(
    reader: LogReader, old: sqlite3.Connection | None
) -> Iterator[sqlite3.Connection]:
    """A private file, gone when it is closed. It begins as `old`, if that can be extended."""
    database = sqlite3.connect("")
    try:
        database.executescript(_SETTINGS)
        if old is not None and _has_bookmark(old):
            old.backup(database)
        else:
            database.executescript(SCHEMA)
        yield database
    except sqlite3.OperationalError as error:
        database.close()
        raise OSError(f"cannot build a temporary index of {reader.path}: {error}") from error


class _Found(NamedTuple):
    file: BinaryIO  # kept open, since another command may replace it
    database: sqlite3.Connection
    source: _Source


def _open_intact(path: Path, cleanup: ExitStack) -> _Found | None:
    if not _is_an_index(path):
        return None
    file = cleanup.enter_context(path.open("rb"))
    database = cleanup.enter_context(closing(_connect(path)))
    is_same = os.path.samestat(os.fstat(file.fileno()), path.stat())
    if is_same and os.pread(file.fileno(), 4, _CHECKSUM_AT) == _checksum(file):
        with suppress(sqlite3.DatabaseError, msgspec.DecodeError):  # that of another release
            (text,) = database.execute("SELECT json FROM source").fetchone()
            return _Found(file, database, msgspec.json.decode(text, type=_Source))
    return None


def _has_bookmark(database: sqlite3.Connection) -> bool:
    return database.execute("SELECT 1 FROM bookmark").fetchone() is not None


def _extend(
    database: sqlite3.Connection, reader: LogReader, progress: Callable[[int], None]
) -> None:
    builder = Builder(database, reader)
    builder.read(progress)
    builder.leave_bookmark()
    database.commit()


def _build_file(
    reader: LogReader,
    path: Path,
    source: _Source,
    old: _Found | None,
    progress: Callable[[int], None],
) -> sqlite3.Connection:
    with ExitStack() as on_failure:
        with replacing(path) as draft:
            if old is not None:
                with draft.open("wb") as copy:
                    old.file.seek(0)
                    shutil.copyfileobj(old.file, copy)
            with closing(_connect(draft, "nolock=1")) as database:
                database.executescript(_SETTINGS + ("DELETE FROM source" if old else SCHEMA))
                database.execute("INSERT INTO source VALUES (?)", (msgspec.json.encode(source),))
                _extend(database, reader, progress)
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
