"""Objects as files, under a cap in bytes that all writers share.

A file is written as a draft and renamed into place, without `fsync`: what a power cut tears fails
its checksum. The `usage` file has the cap and the bytes in use, and its lock is held to rename and
to evict. The count is raised before a rename and is not lowered by `delete`, so it can only be too
high, and each scan for victims corrects it. A file's time of change is its last use.
"""

import errno
import fcntl
import os
import re
import secrets
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from heapq import nsmallest
from pathlib import Path

from kvstate.errors import ConfigError
from kvstate.io.atomic import sync_folder
from kvstate.model.terms import check_count
from kvstate.stores.backends.protocol import MARKER, Buffers, Item, size_of

DEFAULT_MAX_BYTES = 16 << 30
_USAGE = struct.Struct("<QQQ")  # the cap, the bytes in use, and the two XORed as a check
_MOST_VICTIMS = 1 << 16  # remembered from one scan
_MARKER_GRACE_NS = 3600 * 10**9  # so that it outlasts the objects that were written under it
_ABANDONED_AFTER_SECONDS = 60
_LIKE_A_URL = re.compile(r"\s*((redis|valkey)s?|s3):|\s*\w+:/", re.IGNORECASE)


class FolderStore:
    def __init__(
        self, path: str | os.PathLike[str], *, max_bytes: int | None = None, shared: bool = False
    ) -> None:
        """Keep objects in a private folder inside `path`, which is made if need be.

        `max_bytes` becomes the cap of every writer. Without it the folder keeps the one that it
        has, which is 16 GiB at first. `shared` tells routers that other machines mount it too.
        """
        path = _checked_path(path)
        if max_bytes is not None:
            max_bytes = check_count("max_bytes", max_bytes, 1, 1 << 62)
        self.name, self.is_remote = os.path.abspath(os.path.expanduser(path)), bool(shared)
        self._root = Path(self.name, "kvstate-store")
        self._objects, self._drafts = f"{self._root}/objects/", f"{self._root}/drafts/"
        self._max_bytes, self._new_cap = max_bytes or DEFAULT_MAX_BYTES, max_bytes
        self._is_counted = False
        self._victims: list[tuple[int, str, int]] = []  # as `_files` gives them; the oldest last
        try:
            self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._make_folders()
            if max_bytes is not None:  # so that it holds for the others even if this one only reads
                with suppress(BlockingIOError), self._room_for(0, fcntl.LOCK_NB):
                    pass
        except OSError as error:
            cause = "it is not a folder" if error.errno == errno.EEXIST else error.strerror
            raise ConfigError(f"cannot keep a store in {self.name!r}: {cause}") from None

    def exists(self, keys: Sequence[str]) -> list[bool]:
        found = [os.access(self._objects + key, os.F_OK) for key in keys]
        if not any(found):
            self._require_folders()
        return found

    def get_into(self, items: Sequence[Item]) -> Iterator[int | None]:
        excess = memoryview(bytearray(1))  # filled only by a file that is too long
        for key, buffers in items:
            try:
                descriptor = os.open(self._objects + key, os.O_RDONLY)
            except FileNotFoundError:
                self._require_folders()
                yield None
                continue
            try:
                size = os.readv(descriptor, [*buffers, excess])
            finally:
                os.close(descriptor)
            yield size

    def put(self, items: Sequence[Item]) -> None:
        for key, buffers in items:
            draft, target = self._drafts + secrets.token_hex(16), self._objects + key
            try:
                self._write(draft, buffers)
                with self._room_for(size_of(buffers)):
                    if os.access(target, os.F_OK):
                        os.unlink(draft)
                    else:
                        os.rename(draft, target)
            except OSError:
                with suppress(OSError):
                    os.unlink(draft)
                self._require_folders()
                raise

    def touch(self, keys: Sequence[str]) -> None:
        first = time.time_ns()  # the kernel's own stamps are too coarse to order a prefix
        for stamp, key in enumerate(keys, first):
            with suppress(OSError):  # it is gone, or the mount is read-only
                os.utime(self._objects + key, ns=(stamp, stamp))

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            try:
                os.unlink(self._objects + key)
            except FileNotFoundError:
                self._require_folders()
        sync_folder(Path(self._objects))  # or a power cut could undo a drop

    def close(self) -> None:
        """It keeps no file open."""

    def _make_folders(self) -> None:
        for folder in (self._root.parent, self._root):
            folder.mkdir(0o700, exist_ok=True)
        status = self._root.stat()
        if status.st_uid != os.geteuid():  # who could then read prompts, or plant KV
            raise PermissionError(errno.EACCES, f"{self._root.name} in it belongs to another user")
        if status.st_mode & 0o077:
            self._root.chmod(0o700)
        for name in (self._objects, self._drafts):
            Path(name).mkdir(0o700, exist_ok=True)

    def _require_folders(self) -> None:
        """A folder that has vanished fails one call, and is made anew for the next."""
        if not (os.path.isdir(self._objects) and os.path.isdir(self._drafts)):
            self._is_counted = False
            self._make_folders()
            raise FileNotFoundError(errno.ENOENT, "the folder had vanished")

    def _write(self, draft: str, buffers: Buffers) -> None:
        with open(draft, "xb", opener=_private) as file:
            file.writelines(buffers)
            file.flush()
            now = time.time_ns()
            os.utime(file.fileno(), ns=(now, now))

    @contextmanager
    def _room_for(self, num_bytes: int, flags: int = 0) -> Iterator[None]:
        descriptor = _private(f"{self._root}/usage", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
            record = os.pread(descriptor, _USAGE.size, 0).ljust(_USAGE.size, b"\0")
            cap, used, check = _USAGE.unpack(record)
            if not cap or cap ^ used != check:
                cap, used, self._is_counted = self._max_bytes, 0, False
            self._max_bytes = cap = self._new_cap or cap
            if num_bytes > cap:
                raise OSError(errno.ENOSPC, "one object is larger than the folder's max_bytes")
            if num_bytes:
                used = self._evict(used if self._is_counted else self._scan(), cap - num_bytes)
            os.pwrite(descriptor, _USAGE.pack(cap, used + num_bytes, cap ^ (used + num_bytes)), 0)
            self._new_cap = None
            yield
        finally:
            os.close(descriptor)

    def _evict(self, used: int, most: int) -> int:
        while used > most:
            if not self._victims:
                used = self._scan()
                continue
            rank, key, size = self._victims.pop()
            with suppress(FileNotFoundError):
                if _rank(key, os.stat(self._objects + key)) == rank:  # or it was used since
                    os.unlink(self._objects + key)
                    used -= size
        return used

    def _scan(self) -> int:
        """Note the next victims, remove what killed writers left, and return the bytes in use."""
        for _, name, _ in _files(self._drafts):
            with suppress(FileNotFoundError):
                if time.time() - os.stat(self._drafts + name).st_mtime > _ABANDONED_AFTER_SECONDS:
                    os.unlink(self._drafts + name)
        files, now = list(_files(self._objects)), time.time_ns()
        due = [file for file in files if file[0] <= now] or files  # later files will outrank these
        self._victims, self._is_counted = nsmallest(_MOST_VICTIMS, due)[::-1], True
        return sum(size for _, _, size in files)


def _checked_path(given: object) -> str:
    """A refusal never quotes it, since it may be a URL with a password."""
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(path, str):
        raise ConfigError(f"a store is a folder's path or a URL, not {type(given).__name__}")
    if not path or "\0" in path:
        raise ConfigError("a store is a folder's path or a URL; this one is empty or has a NUL")
    if _LIKE_A_URL.match(path):
        raise ConfigError(
            "the store's folder looks like a URL; give a URL as a string with ://, "
            "or put ./ before a folder of that name"
        )
    return path


def _files(folder: str) -> Iterator[tuple[int, str, int]]:
    """The rank, name and size of each."""
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_file():
                    yield _rank(entry.name, entry.stat()), entry.name, entry.stat().st_size


def _rank(key: str, status: os.stat_result) -> int:
    return status.st_mtime_ns + _MARKER_GRACE_NS * key.startswith(MARKER)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
