"""Streaming JSON records out of files as people save them."""

from kvstate.files.records import MAX_DEPTH, MAX_RECORD_BYTES, Record, read_records
from kvstate.files.source import CutOff, Source

__all__ = ["MAX_DEPTH", "MAX_RECORD_BYTES", "CutOff", "Record", "Source", "read_records"]
