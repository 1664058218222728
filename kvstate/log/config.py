"""A log's configuration."""

import os
from pathlib import Path
from typing import Any

from pydantic import Field

from kvstate.config import Count, Settings

_A_DAY = 86_400.0


class LogConfig(Settings):
    """Where and how to write the log. Give it as a manager's `log`."""

    path: Path
    """A new or empty file. With `max_bytes` it is a new or empty folder, for the segments."""
    max_bytes: Count | None = Field(default=None, ge=16 << 10)
    """A cap on the log's size, which is kept by deleting the oldest segments."""
    redact: bool = False
    """Whether to write pseudonyms in place of tokens, salts and media digests."""
    flush_interval: float = Field(default=0.1, gt=0, le=10)
    """How many seconds events gather before they are written."""
    sync_interval: float | None = Field(default=None, ge=0, le=_A_DAY)
    """The seconds between calls of `fsync`. 0 syncs every write; `None` leaves it to the kernel."""
    checkpoint_events: Count | None = Field(default=None, ge=1)
    """The most events between two checkpoints. By default it follows the size of the tree."""
    queue_bytes: Count = Field(default=128 << 20, ge=1)
    """The size of the queue to the thread that writes."""
    max_stall: float = Field(default=5.0, ge=0, le=_A_DAY)
    """How many seconds a full queue may hold up serving before events are dropped."""

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(path=path, **options)
