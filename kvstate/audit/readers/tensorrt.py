"""TensorRT-LLM's events, as `/kv_cache_events` and `get_kv_cache_events` return them."""

from itertools import groupby
from typing import Annotated, Final, TypeAlias, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType, json

from kvstate.audit.ledger import DEVICE, HOST, BadRecord, Dialect, Group, Ledger, Place, Subject
from kvstate.audit.streams import Streams
from kvstate.files import Record

DIALECT: Final = Dialect(
    counts_copies=False, groups_share_pool=False, has_lineage=True, unit="event"
)
_MASK: Final = (1 << 64) - 1

T = TypeVar("T")
_Count: TypeAlias = Annotated[int, Meta(ge=0)]
_Hash: TypeAlias = int | str


class _Block(Struct):
    block_hash: _Hash
    cache_level: _Count | None = None


class _Change(Struct):
    new_value: _Count


class _Data(Struct):
    type: str
    num_blocks_per_cache_level: list[_Count] | UnsetType = UNSET
    parent_hash: _Hash | None = None
    blocks: list[_Block] | UnsetType = UNSET
    block_hashes: list[_Hash] | UnsetType = UNSET
    block_hash: _Hash | UnsetType = UNSET
    cache_level: _Change | None = None


class _Envelope(Struct):
    event_id: _Count
    data: _Data
    window_size: int | None = None
    attention_dp_rank: int | None = None
    layer_group_id: int | None = None


_DECODER: Final = json.Decoder(_Envelope, strict=False)


def read_message(record: Record, streams: Streams) -> None:
    event = record.decode(_DECODER)
    stream = streams.get("", event.attention_dp_rank or 0)
    place = Place(record.number, event.event_id, None, record.line)
    if stream.begin(event.event_id, hash(record.text), place):
        _apply(event.data, stream.ledger, _group(event, stream.ledger))
        streams.count(stream)
        # An offload is told before the removal that made room for it. Both precede the next store.
        stream.end(settle=event.data.type == "stored")


def _group(event: _Envelope, ledger: Ledger) -> Group:
    """Events name no kind of attention, but any window below the largest must be a sliding one."""
    parts = {"window": event.window_size, "layers": event.layer_group_id}
    name = ", ".join(f"{key} {value}" for key, value in parts.items() if value is not None) or "0"
    is_new = name not in ledger.groups
    group = ledger.group(name)
    if is_new:
        group.window, group.layer_group = event.window_size or 0, event.layer_group_id
        # The V2 manager states one figure for all its layer groups, which share their memory.
        ledger.states_estimates = len({g.layer_group for g in ledger.groups.values()}) > 1
        largest = max(other.window for other in ledger.groups.values())
        for other in ledger.groups.values():
            other.is_windowed = other.window < largest
    return group


def _apply(data: _Data, ledger: Ledger, group: Group) -> None:
    if data.type == "stored":
        parent = None if data.parent_hash is None else _number(data.parent_hash)
        blocks = _required(data.blocks, "blocks")
        for level, run in groupby(blocks, lambda block: block.cache_level or 0):
            hashes = [_number(block.block_hash) for block in run]
            _put(ledger, group, _tier(level), hashes, parent)
            parent = hashes[-1]
    elif data.type == "removed":
        by_tier: dict[str, list[int]] = {}
        for block in map(_number, _required(data.block_hashes, "block_hashes")):
            tier = next(
                (name for name, announced in group.tiers.items() if block in announced), DEVICE
            )
            by_tier.setdefault(tier, []).append(block)
        ledger.remove(group, by_tier)
    elif data.type == "updated":
        block = _number(_required(data.block_hash, "block_hash"))
        if data.cache_level is not None:
            tier = _tier(data.cache_level.new_value)
            if block not in group.tiers.get(tier, ()):
                was_stored = any(announced.is_certain(block) for announced in group.tiers.values())
                _put(ledger, group, tier, [block], None, doubted=not was_stored)
    elif data.type == "created":
        sizes = _required(data.num_blocks_per_cache_level, "num_blocks_per_cache_level")
        group.clear()
        for level, num_blocks in enumerate(sizes):
            ledger.state_capacity(group, _tier(level), num_blocks)
    else:
        ledger.note(Subject("unknown_events"), detail=f"{data.type!r:.60}")
        ledger.lose_track()


def _put(
    ledger: Ledger,
    group: Group,
    tier: str,
    blocks: list[int],
    parent: int | None,
    *,
    doubted: bool = False,
) -> None:
    """A block is on one tier at a time."""
    ledger.store(group, tier, blocks, parent, doubted=doubted)
    for name, announced in group.tiers.items():
        if name != tier and (moved := [block for block in set(blocks) if block in announced]):
            ledger.remove(group, {name: moved})


def _tier(level: int) -> str:
    return (DEVICE, HOST)[level] if level < 2 else f"level {level}"


def _number(block_hash: _Hash) -> int:
    if isinstance(block_hash, int):
        return block_hash & _MASK
    try:
        return int(block_hash, 16)
    except ValueError:
        raise BadRecord(
            f"a block hash must be an integer or hexadecimal, not {block_hash!r:.60}"
        ) from None


def _required(value: T | UnsetType, name: str) -> T:
    if isinstance(value, UnsetType):
        raise BadRecord(f"the event lacks `data.{name}`")
    return value
