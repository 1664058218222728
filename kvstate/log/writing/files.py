"""The files of a log that is being written: claiming them, appending, and keeping under the cap."""

import errno
import fcntl
import io
import logging
import os
import stat
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate, chain
from pathlib import Path

from kvstate.diagnostics import report
from kvstate.io.atomic import replacing, sync_folder
from kvstate.log.errors import LogExists, LogWriteError
from kvstate.log.format.records import SEGMENT_NAME

_MOST_BUFFERS = 1024  # that one call of writev takes


class FileLost(OSError):
    """Another program has removed or changed the newest file, and with it the events in it."""


class LogFiles:
    """Holds an exclusive lock on the newest file, which tells readers that the writer lives."""

    def __init__(self, path: Path, max_bytes: int | None, opening: bytes) -> None:
        self.path = path.absolute()
        self.num_appended = 0  # records
        self._max_bytes = max_bytes
        self._older: deque[tuple[Path, int]] = deque()  # segments, with their sizes
        self._num_segments = 1
        self._size = 0
        self._torn = False  # whether a failed write may have left bytes after `_size`
        self._warned_of_cap = self._warned_of_move = False
        self._current = self.path if max_bytes is None else self.path / SEGMENT_NAME.format(0)
        try:
            if max_bytes is not None:
                _claim_folder(self.path)
                self._folder = self.path.stat()
            self._file = _claim(self._current, [opening])
        except LogExists:
            raise
        except (OSError, ValueError) as error:
            raise LogWriteError(f"cannot start a log at {path}: {cause_of(error)}") from error
        self._size = len(opening)

    def append(self, records: Sequence[Sequence[bytes]]) -> None:
        """Add records. A failure keeps the complete ones, which a follower may have read."""
        ends = list(accumulate((sum(map(len, parts)) for parts in records), initial=self._size))
        self.require_intact()
        self._mend()
        self._make_room(ends[-1] - ends[0])
        reached = ends[-1]
        try:
            _write_all(self._file, list(chain.from_iterable(records)))
        except BaseException:
            self._torn, reached = True, ends[0]
            reached = os.fstat(self._file.fileno()).st_size
            raise
        finally:
            num_complete = max(0, bisect_right(ends, reached) - 1)
            self._size = ends[num_complete]
            self.num_appended += num_complete
            with suppress(OSError):
                self._mend()

    def start_segment(self, parts: Sequence[bytes]) -> None:
        """Go on in a new file. It gets its name only once it can be replayed by itself."""
        size = sum(map(len, parts))
        self._require_own_folder()
        self._mend()
        self._make_room(size)
        path = self.path / SEGMENT_NAME.format(self._num_segments)
        with ExitStack() as on_failure:
            with replacing(path, durable=True) as draft:
                file = on_failure.enter_context(_claim(draft, parts))
                os.fsync(self._file.fileno())
            on_failure.pop_all()
        previous, self._file = self._file, file
        self._older.append((self._current, self._size))
        self._current, self._size = path, size
        self._num_segments += 1
        previous.close()
        self._make_room(0)

    def require_intact(self) -> None:
        """Writes to an open file succeed whatever becomes of its name, so look at that."""
        status = os.fstat(self._file.fileno())
        is_in_place = _names(self._current, status)
        if not is_in_place and not status.st_nlink:
            raise FileLost(errno.ENOENT, "the log's file was deleted or replaced")
        if status.st_size < self._size or (status.st_size > self._size and not self._torn):
            raise FileLost(errno.EIO, "the log's file was cut or overwritten by another program")
        if not is_in_place and not self._warned_of_move:
            self._warned_of_move = True
            report(logging.WARNING, "log was moved while it is written", path=str(self.path))

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        for folder in {self._current.parent, self.path.parent}:
            sync_folder(folder)

    def close(self) -> None:
        self._file.close()

    def _require_own_folder(self) -> None:
        """Segments are made and removed by name, and the names may now be another log's."""
        if not _names(self.path, self._folder):
            raise OSError(errno.ENOENT, "the log's folder was deleted, moved or replaced")

    def _mend(self) -> None:
        if self._torn:
            self._file.truncate(self._size)
            self._torn = False

    def _make_room(self, incoming: int) -> None:
        if self._max_bytes is None:
            return
        excess = self._size + incoming + sum(size for _, size in self._older) - self._max_bytes
        while excess > 0 and self._older:
            self._require_own_folder()
            self._older[0][0].unlink(missing_ok=True)
            excess -= self._older.popleft()[1]
        if excess > 0 and not self._warned_of_cap:
            self._warned_of_cap = True
            advice = "raise max_bytes to at least three times the size of a checkpoint"
            report(logging.WARNING, "log exceeds its cap", path=str(self.path), advice=advice)


def cause_of(error: BaseException) -> str:
    return (isinstance(error, OSError) and error.strerror) or f"{error!r:.200}"


def _names(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), status)
    except OSError:
        return False


def _claim_folder(path: Path) -> None:
    try:
        path.mkdir(mode=0o700)
    except FileExistsError:
        if not path.is_dir() or any(path.iterdir()):
            raise _taken(path) from None
        path.chmod(0o700)


def _claim(path: Path, parts: Sequence[bytes]) -> io.FileIO:
    """Begin a private file. An empty one, such as `tempfile` makes, may be there already."""
    with suppress(FileNotFoundError):
        if not _is_blank(path.lstat()):
            raise _taken(path)
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    file = io.FileIO(os.open(path, flags, 0o600), "a")
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(path) from None
        if not _is_blank(os.fstat(file.fileno())):
            raise _taken(path)
        try:
            os.fchmod(file.fileno(), 0o600)
            _write_all(file, parts)
        except OSError:
            path.unlink()
            raise
    except BaseException:
        file.close()
        raise
    return file


def _is_blank(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and not status.st_size and status.st_uid == os.geteuid()


def _taken(path: Path) -> LogExists:
    return LogExists(f"{path} already exists, and a log never overwrites; choose another path")


def _write_all(file: io.FileIO, parts: Sequence[bytes]) -> None:
    for start in range(0, len(parts), _MOST_BUFFERS):
        some = parts[start : start + _MOST_BUFFERS]
        written = os.writev(file.fileno(), some)
        if written < sum(map(len, some)):  # the next write goes on, or fails with the reason
            rest = memoryview(b"".join(some))[written:]
            while rest:
                rest = rest[os.write(file.fileno(), rest) :]
