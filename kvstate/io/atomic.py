"""Writing a file that only its owner can read, and that appears whole or not at all."""

import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_UNFINISHED = ".kvpartial"


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Where to make a draft, which replaces `path` if nothing is raised.

    The draft is in a private folder, so a library may make it with any mode. If `durable`, the new
    file survives a power cut.
    """
    prefix = f".{path.name:.50}."
    for left in path.parent.glob(f"{glob.escape(prefix)}*{_UNFINISHED}"):
        with suppress(OSError), _opened(left) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # so its writer was killed
            (shutil.rmtree if left.is_dir() else os.unlink)(left)
    with ExitStack() as cleanup:
        # Not a `TemporaryDirectory`, which is removed at exit: also that of a forked child.
        folder = Path(tempfile.mkdtemp(_UNFINISHED, prefix, path.parent))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        lock = cleanup.enter_context(_opened(folder))
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield (draft := folder / "draft")
        draft.chmod(0o600)
        if durable:
            with _opened(draft) as descriptor:
                os.fsync(descriptor)
        draft.replace(path)
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make its names survive a power cut, unless it is unreadable or does not support that."""
    with suppress(OSError), _opened(folder) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
