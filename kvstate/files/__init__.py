"""Streaming JSON records out of files as people save them."""

from kvstate.files.records import Record, read_records
from kvstate.files.source import CutOff, Source

__all__ = ["CutOff", "Record", "Source", "read_records"]
