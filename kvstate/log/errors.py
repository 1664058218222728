"""What can go wrong with a log."""

from pathlib import Path

from kvstate.errors import ConfigError, KVStateError, UnreadableInput


class LogExists(ConfigError, FileExistsError):
    """The path for a new log is taken. What is there was left as it was."""


class LogWriteError(KVStateError, OSError):
    """The log could not be made, or its latest events are not in it. The cache is unharmed."""


class LogDamaged(UnreadableInput):
    """The record at byte `offset` of `path` is unreadable. Events up to `last_event` precede it."""

    def __init__(self, path: Path, offset: int, cause: str, last_event: int) -> None:
        super().__init__(path, offset, cause, last_event)
        self.path = path
        self.offset = offset
        self.cause = cause
        self.last_event = last_event

    def __str__(self) -> str:
        after = f", after event {self.last_event}" if self.last_event >= 0 else ""
        return f"{self.path} is damaged at offset {self.offset}{after}: {self.cause}"
