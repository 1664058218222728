"""Writing a file that only its owner can read, and that appears whole or not at all."""

import fcntl
import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_UNFINISHED = ".kvpartial"


@contextmanager
def replacing(path: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """A new file beside `path`, with its name. It replaces `path` if nothing is raised."""
    prefix = f".{path.name}."
    for draft in path.parent.glob(f"{glob.escape(prefix)}*{_UNFINISHED}"):
        with suppress(OSError), draft.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # so its writer was killed
            draft.unlink()
    descriptor, name = tempfile.mkstemp(prefix=prefix, suffix=_UNFINISHED, dir=path.parent)
    try:
        with os.fdopen(descriptor, "r+b") as file:
            with suppress(OSError):  # some file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file, Path(name)
            file.flush()
            os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
