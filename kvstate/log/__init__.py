"""The event log: an append-only file from which the cache can be rebuilt at any event."""

from kvstate.log.config import LogConfig
from kvstate.log.errors import LogDamaged, LogExists, LogWriteError
from kvstate.log.format.codec import decode_events, decode_snapshot, encode_events, encode_snapshot
from kvstate.log.format.records import Checkpoint, Gap, LogHeader, TornTail
from kvstate.log.reading.reader import LogReader
from kvstate.log.reading.replaying import Replay, replay
from kvstate.log.reading.verifying import Verification, verify_log
from kvstate.log.writing.writer import LogWriter

__all__ = [
    "Checkpoint",
    "Gap",
    "LogConfig",
    "LogDamaged",
    "LogExists",
    "LogHeader",
    "LogReader",
    "LogWriteError",
    "LogWriter",
    "Replay",
    "TornTail",
    "Verification",
    "decode_events",
    "decode_snapshot",
    "encode_events",
    "encode_snapshot",
    "replay",
    "verify_log",
]
