"""A log's configuration."""

import os
from pathlib import Path
from typing import Any

from pydantic import Field

from kvstate.config import Count, Settings

_A_DAY = 86_400.0


class LogConfig(Settings):
    """Where and how to log. With `max_bytes`, `path` is a folder of segments; otherwise a file."""

    path: Path
    max_bytes: Count | None = Field(default=None, ge=16 << 10)
    redact: bool = False
    flush_interval: float = Field(default=0.1, gt=0, le=10)  # seconds that events gather
    sync_interval: float | None = Field(default=None, ge=0, le=_A_DAY)  # None: the kernel's choice
    checkpoint_events: Count | None = Field(default=None, ge=1)  # None: by the size of the tree
    queue_bytes: Count = Field(default=128 << 20, ge=1)
    max_stall: float = Field(default=5.0, ge=0, le=_A_DAY)  # seconds that a full queue may hold up

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(path=path, **options)
