"""Telling a capture's format, and reading it once from start to end."""

import os
import tempfile
from collections import deque
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeAlias

from msgspec import UNSET, Struct, json

from kvstate.audit.ledger import DEVICE, BadRecord
from kvstate.audit.readers import own_log, tensorrt, vllm
from kvstate.audit.results import Audit, Format
from kvstate.audit.streams import Streams
from kvstate.audit.verdict import findings_of, summary_of
from kvstate.errors import InvalidArgument, UnreadableInput
from kvstate.files import CutOff, Record, Source, read_records
from kvstate.log import LogReader
from kvstate.log.format.records import SIGNATURE
from kvstate.model import InvariantViolation
from kvstate.model.terms import check_count

Progress: TypeAlias = Callable[[float], object]

_MAX_CAPACITY: Final = 1 << 48
_FIRST_CHECK_BYTES: Final = 1 << 20
_SUBSCRIBER_OUTPUT: Final = "Received event batch"


class _Marks(Struct):
    payload_b64: Any = UNSET
    payload_hex: Any = UNSET
    event_id: Any = UNSET


class _Reading(NamedTuple):
    format: Format
    streams: Streams
    warnings: list[str]


def audit_capture(
    path: str | os.PathLike[str], *, capacity: int | None = None, progress: Progress | None = None
) -> Audit:
    """Audit a capture or a log; `-` is standard input. Raises `UnreadableInput` with the cause.

    `capacity` is the number of device blocks in a pool, and replaces what the capture states.
    `progress` is called with the share that is done, where the size is known.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument(f"a capture is named by its path, not by {type(path).__name__}")
    if capacity is not None:
        capacity = check_count("capacity", capacity, 1, _MAX_CAPACITY)
    progress = progress or (lambda share: None)
    if path != "-" and os.path.isdir(path):
        return _conclude(_read_log(path, capacity, progress), capacity)
    with Source(path) as source:
        if not source.head.startswith(SIGNATURE):
            return _conclude(_read_json(source, capacity, progress), capacity)
        if path != "-" and source.size is not None and _is_plain_log(path):
            return _conclude(_read_log(path, capacity, progress), capacity)
        return _conclude(_read_streamed_log(source, capacity, progress), capacity)


def _read_json(source: Source, capacity: int | None, progress: Progress) -> _Reading:
    if _SUBSCRIBER_OUTPUT in source.first_text()[:200]:
        raise UnreadableInput(
            f"{source.name} was printed by vLLM's example subscriber, and has no sequence numbers; "
            "capture the stream with `kvstate record ENDPOINT`"
        )
    records = read_records(source)
    first = next(records, None)
    if first is None:
        raise UnreadableInput(f"{source.name} holds no events; is the engine set to send them?")
    name = _format_of(first)
    engine = vllm if name == "vllm-sglang" else tensorrt
    streams, warnings, position = Streams(engine.DIALECT, capacity), [], 0
    try:
        for record in chain([first], records):
            try:
                engine.read_message(record, streams)
            except BadRecord as error:
                raise record.error(str(error)) from None
            if source.size and source.position != position:
                position = source.position
                progress(position / source.size)
        for stream in streams.by_name.values():
            stream.ledger.settle()
    except CutOff as error:
        warnings.append(f"{error}; all before it was audited")
    return _Reading(name, streams, warnings)


def _format_of(record: Record) -> Format:
    marks = record.decode(json.Decoder(_Marks))
    if marks.payload_b64 is not UNSET or marks.payload_hex is not UNSET:
        return "vllm-sglang"
    if marks.event_id is not UNSET:
        return "tensorrt-llm"
    raise record.error(
        "not a KV event: expected `event_id` and `data` (TensorRT-LLM) or `seq` and `payload_b64` "
        f"or `payload_hex` (vLLM, SGLang), found {record.text[:60].decode(errors='replace')!r}"
    )


def _is_plain_log(path: str | os.PathLike[str]) -> bool:
    with open(path, "rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE


def _read_log(path: str | os.PathLike[str], capacity: int | None, progress: Progress) -> _Reading:
    reader, streams, warnings = LogReader(path), Streams(own_log.DIALECT, capacity), []
    own_log.read_log(reader, streams, progress)
    if torn := reader.torn_tail:
        warnings.append(f"the log is cut off at offset {torn.offset}; all before it was audited")
    return _Reading("kvstate", streams, warnings)


def _read_streamed_log(source: Source, capacity: int | None, progress: Progress) -> _Reading:
    """A log is read by seeking, so one that is compressed or piped goes through a private file."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "log")
        _copy_until_damaged(source, copy)
        try:
            return _read_log(copy, capacity, progress)
        except UnreadableInput as error:
            raise UnreadableInput(str(error).replace(str(copy), source.name)) from None


def _copy_until_damaged(source: Source, copy: Path) -> None:
    """What merely begins like a log must not fill the disk."""
    next_check = _FIRST_CHECK_BYTES
    with copy.open("wb") as file:
        for chunk in source.binary_chunks():
            file.write(chunk)
            if file.tell() >= next_check:
                next_check *= 2
                file.flush()
                try:
                    reader = LogReader(copy)
                    deque(reader.read(reader.last_event + 1, checkpoints=False), maxlen=0)
                except (UnreadableInput, InvariantViolation):  # reading the copy reports it
                    return


def _conclude(reading: _Reading, capacity: int | None) -> Audit:
    streams = [stream for _, stream in sorted(reading.streams.by_name.items())]
    found = [pair for stream in streams for pair in findings_of(stream)]
    found.sort(key=lambda pair: (pair[1].level != "proof", pair[0].order, pair[0].event))
    summaries, warnings = tuple(map(summary_of, streams)), reading.warnings
    if count := sum(f.count for _, f in found if f.kind == "unknown_events"):
        warnings.append(f"events of an unknown type were not audited: {count:,}")
    pools = [pool for summary in summaries for pool in summary.pools]
    if any(pool.tier == DEVICE and pool.capacity is None for pool in pools):
        warnings.append("the capture states no capacity; a leak is proven only with --capacity")
    if capacity is None and any(stream.ledger.states_estimates for stream in streams):
        warnings.append(
            "layer groups share their memory, so the stated capacity is an estimate; "
            "a leak is proven only with --capacity"
        )
    if stated := sorted(set().union(*(stream.ledger.overruled for stream in streams))):
        warnings.append(f"--capacity replaces the {stated[-1]:,} blocks that the capture states")
    return Audit(
        format=reading.format,
        events=reading.streams.num_events,
        live_blocks=sum(pool.live for pool in pools),
        findings=tuple(finding for _, finding in found),
        streams=summaries,
        warnings=tuple(warnings),
    )
