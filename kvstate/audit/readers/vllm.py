"""Captures of vLLM's protocol, which SGLang and kvstate's publisher speak too."""

from typing import Annotated, Final

from msgspec import Meta, Struct, json

from kvstate.audit.ledger import DEVICE, HOST, BadRecord, Dialect, Group, Ledger, Place, Subject
from kvstate.audit.streams import Streams
from kvstate.errors import UnreadableInput
from kvstate.files import Record
from kvstate.router.wire.decoding import (
    FULL_KINDS,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    WireEvent,
    decode_batch,
)

DIALECT: Final = Dialect(counts_copies=True, groups_share_pool=True, has_lineage=True, unit="batch")
_TIERS: Final = {"gpu": DEVICE, "cpu": HOST, "cpu_pinned": HOST}


class _Line(Struct):
    seq: Annotated[int, Meta(ge=0)]
    payload_b64: bytes | None = None
    payload_hex: str | None = None
    topic: str | None = None
    topic_hex: str = ""


_DECODER: Final = json.Decoder(_Line, strict=False)


def read_message(record: Record, streams: Streams) -> None:
    line = record.decode(_DECODER)
    if line.payload_b64 is None and line.payload_hex is None:
        raise BadRecord("the message has neither `payload_b64` nor `payload_hex`")
    payload = line.payload_b64 or _from_hex(line.payload_hex or "", "payload_hex")
    topic = line.topic or _from_hex(line.topic_hex, "topic_hex").decode(errors="backslashreplace")
    try:
        batch = decode_batch(payload)
    except UnreadableInput as error:
        raise BadRecord(str(error)) from None
    stream, first = streams.get(topic, batch.rank or 0), streams.num_events
    place = Place(record.number, first, line.seq, record.line)
    clears = batch.events[:1] == [AllBlocksCleared()]
    if stream.begin(line.seq, hash(payload), place, clears=clears):
        for number, event in enumerate(batch.events, first):
            stream.ledger.place = Place(record.number, number, line.seq, record.line)
            _apply(event, stream.ledger)
        streams.count(stream, len(batch.events))
        stream.end()


def _from_hex(text: str, key: str) -> bytes:
    try:
        return bytes.fromhex(text.removeprefix("0x"))
    except ValueError as error:
        raise BadRecord(f"`{key}` is not hexadecimal: {error}") from None


def _apply(event: WireEvent, ledger: Ledger) -> None:
    if isinstance(event, BlockStored):
        _store(event, ledger)
    elif isinstance(event, BlockRemoved):
        ledger.remove(ledger.group(str(event.group or 0)), {_tier(event.medium): event.hashes})
    elif isinstance(event, AllBlocksCleared):
        ledger.num_clears += 1
        ledger.clear()
    else:
        ledger.note(Subject("unknown_events"), detail=f"{event.name!r:.60}")
        ledger.lose_track()


def _store(event: BlockStored, ledger: Ledger) -> None:
    """An entry for part of a block can share that block's slot, so only whole ones are certain."""
    group, tier = ledger.group(str(event.group or 0)), _tier(event.medium)
    group.is_windowed |= event.kind not in FULL_KINDS or event.window is not None
    if tier == DEVICE and event.block_size > group.block_size:
        group.has_partial_entries |= group.block_size > 0
        group.block_size = event.block_size
        if (announced := group.tiers.get(DEVICE)) is not None:
            announced.doubted.update(announced.copies)
    is_partial = tier == DEVICE and event.block_size < group.block_size
    group.has_partial_entries |= is_partial
    doubted = is_partial or _may_list_absent_blocks(event, group, ledger)
    ledger.store(group, tier, event.hashes, event.parent, doubted=doubted)


def _may_list_absent_blocks(event: BlockStored, group: Group, ledger: Ledger) -> bool:
    """vLLM's report of a hit lists every block from the first to the one that the hit ends in.

    That includes blocks behind a window, and a whole last block where only a part was hit.
    """
    if event.parent is not None or not event.hashes or event.origin == "NEW":
        return False
    if any(other.has_partial_entries for other in ledger.groups.values()):
        return True
    could_hit = not ledger.is_complete or event.hashes[-1] in group.tiers.get(DEVICE, ())
    return group.is_windowed and could_hit


def _tier(medium: str | None) -> str:
    name = (medium or "gpu").lower()
    return _TIERS.get(name, name)
