"""Sequence numbers that keep rising across restarts.

Dynamo ignores every batch, a clear included, whose number it has passed. So before a number is
used, a file on disk promises a higher one. A clean close records the exact next number; a crash
leaves a hole, which the clear that begins every stream makes harmless.
"""

import os
import re
from pathlib import Path
from socket import gethostname
from typing import Final
from weakref import WeakSet

from xxhash import xxh3_64_hexdigest

from kvstate.errors import ConfigError
from kvstate.router.wire.sockets import MAX_NUMBER

_LEASE: Final = 10_000  # numbers for each write to disk
_RECORD: Final = re.compile(rb"kvstate sequence ([0-9]{19})\n")


class Numbering:
    def __init__(self, path: Path | None, first: int = 0) -> None:
        """Go on from the file, which is made if it is missing. Without one, start at `first`."""
        self.next = self._promised = first
        self._file: int | None = None
        if path is not None:
            try:
                self._open(path)
            except (OSError, ValueError) as error:
                self.let_go()
                cause = "another publisher has it" if isinstance(error, BlockingIOError) else error
                raise ConfigError(
                    f"cannot keep sequence numbers in {path}: {cause}; "
                    "give another sequence_file, or first_sequence"
                ) from error

    def take(self) -> int:
        if self._file is not None and self.next >= self._promised:
            self._promise(self.next + _LEASE)
        self.next += 1
        return self.next - 1

    def close(self) -> None:
        if self._file is not None:
            try:
                self._promise(self.next)
            finally:
                self.let_go()

    def let_go(self) -> None:
        """Close the file without writing to it."""
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _open(self, path: Path) -> None:
        import fcntl  # not on every platform that the rest of the package runs on

        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        _with_files.add(self)
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if content := os.pread(self._file, 100, 0):
            record = _RECORD.fullmatch(content)
            if record is None or int(record[1]) > MAX_NUMBER:
                raise ValueError("it holds something else")
            self.next = int(record[1])
        self._promise(self.next + _LEASE)

    def _promise(self, number: int) -> None:
        assert self._file is not None
        os.pwrite(self._file, b"kvstate sequence %019d\n" % number, 0)
        os.fsync(self._file)
        self._promised = number


_with_files: WeakSet[Numbering] = WeakSet()


def _leave_files_to_parent() -> None:
    """A child that kept a file open would keep its lock from the parent's successor."""
    for numbering in _with_files:
        numbering.let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_files_to_parent)


def default_sequence_file(endpoint: str, topic: bytes) -> Path:
    """One file for each stream, even where hosts share a home directory."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    stream = xxh3_64_hexdigest(f"{gethostname()} {endpoint} ".encode() + topic)
    return Path(state, "kvstate", f"publisher-{stream}.seq")
