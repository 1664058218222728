"""Reading vLLM's and SGLang's event batches, in every shape that they have had.

Tokens are most of a batch and many readers only count them, so they stay encoded until asked for.
"""

from itertools import pairwise
from typing import Annotated, Any, Final, TypeAlias

from msgspec import DecodeError, Meta, Raw, Struct, ValidationError, convert, msgpack

from kvstate.errors import UnreadableInput
from kvstate.router.wire.encoding import TAGGED_SALT

FULL_KINDS: Final = frozenset([None, "full_attention", "mla_attention", "sink_full_attention"])
_MASK: Final = (1 << 64) - 1
_NO_TOKENS: Final = Raw(b"\x90")
_MOST_ITEMS: Final = Meta(max_length=1 << 21)  # a byte of msgpack can become a Python object
_NIL: Final = 0xC0
_ARRAY_LENGTH_BYTES: Final = {0xDC: 2, 0xDD: 4}
_MAP_MARKERS: Final = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])


class BlockStored(Struct, frozen=True, gc=False):
    """A chain of blocks. Engines may send fewer hashes than the tokens cover, or no tokens."""

    hashes: list[int]  # unsigned; of a byte string, its last eight bytes, as vLLM shortens it
    parent: int | None
    num_tokens: int
    block_size: int
    medium: str | None  # as sent; None means the device
    lora: str | None
    salt: str | None  # only if it is marked as one; vLLM puts it bare in `extra_keys`
    extra_keys: list[list[Any] | None] | None
    group: int | None
    kind: str | None
    window: int | None
    encoded_tokens: Raw
    owner: str | None  # the offload tier that sent it, where several share a medium
    origin: str | None  # "NEW", or "REUSED" if it only reports a hit
    lookahead: list[list[int]] | None  # for each block, the later tokens that its hash covers
    media_lengths: list[int] | None  # this and the next are kvstate's additions
    num_groups: int | None

    def tokens(self) -> list[int] | None:
        """The token ids, or None if they are something else, such as EAGLE's pairs."""
        try:
            return _decode_tokens(self.encoded_tokens)
        except ValidationError:
            return None

    def paired_tokens(self) -> list[int] | None:
        """The tokens, one more than the pairs, if each came paired with the next."""
        try:
            pairs = _decode_pairs(self.encoded_tokens)
        except ValidationError:
            return None
        tokens = [first for first, _ in pairs[:1]] + [second for _, second in pairs]
        return tokens if list(pairwise(tokens)) == pairs else None


class BlockRemoved(Struct, frozen=True, gc=False):
    hashes: list[int]
    medium: str | None
    group: int | None
    owner: str | None = None


class AllBlocksCleared(Struct, frozen=True, gc=False):
    pass


class UnknownEvent(Struct, frozen=True, gc=False):
    """A type that routers do not know. Dynamo and llm-d drop the whole batch for it."""

    name: str


WireEvent: TypeAlias = BlockStored | BlockRemoved | AllBlocksCleared | UnknownEvent


class Batch(Struct, frozen=True, gc=False):
    time: float
    events: list[WireEvent]
    rank: int | None


def decode_batch(payload: bytes) -> Batch:
    """Decode one message's payload, or raise `UnreadableInput` with the cause."""
    place = "not a batch of KV events"
    try:
        batch, events = _decode_batch(payload), []
        for index, raw in enumerate(batch.events):
            place = f"event {index} of the batch is malformed"
            events.append(_decode_event(raw))
    except (DecodeError, UnicodeDecodeError) as error:
        raise UnreadableInput(f"{place}: {error}") from None
    except RecursionError:
        raise UnreadableInput(f"{place}: it is nested too deeply") from None
    return Batch(batch.time, events, batch.rank)


class _Batch(Struct, array_like=True):
    time: float
    events: Annotated[list[Raw], _MOST_ITEMS]
    rank: int | None = None


class _TagMap(Struct):
    type: str


class _TagArray(_TagMap, array_like=True):
    pass


class _StoredMap(Struct):
    type: str
    block_hashes: Annotated[list[int | bytes], _MOST_ITEMS]
    parent_block_hash: int | bytes | None = None
    token_ids: Raw = _NO_TOKENS
    block_size: int = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | dict[str, str | None] | None = None  # SGLang 0.5.19 has its salt here
    extra_keys: Annotated[list[list[Any] | None], _MOST_ITEMS] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None


class _StoredArray(_StoredMap, array_like=True):
    spare: Any = None
    additions: Any = None  # kvstate's, as a map


class _NewerMap(_StoredMap):
    """With the fields that have no place in an array."""

    cache_salt: str | None = None
    ownership: str | None = None
    origin: str | None = None
    lookahead_token_ids: Annotated[list[list[int]], _MOST_ITEMS] | None = None
    media_lengths: Annotated[list[int], _MOST_ITEMS] | None = None
    num_groups: int | None = None


class _RemovedMap(Struct):
    type: str
    block_hashes: Annotated[list[int | bytes], _MOST_ITEMS]
    medium: str | None = None
    group_idx: int | None = None


class _RemovedArray(_RemovedMap, array_like=True):
    pass


class _OwnedRemovedMap(_RemovedMap):
    ownership: str | None = None


_decode_batch = msgpack.Decoder(_Batch).decode
_decode_tokens = msgpack.Decoder(list[int]).decode
_decode_pairs = msgpack.Decoder(list[tuple[int, int]]).decode
_NO_NEWER_FIELDS: Final = _NewerMap("", [])
# Each is indexed by whether the event is a map.
_TAG = (msgpack.Decoder(_TagArray), msgpack.Decoder(_TagMap))
_STORED = (msgpack.Decoder(_StoredArray), msgpack.Decoder(_NewerMap))
_REMOVED = (msgpack.Decoder(_RemovedArray), msgpack.Decoder(_OwnedRemovedMap))


def _decode_event(raw: Raw) -> WireEvent:
    is_map = memoryview(raw)[0] in _MAP_MARKERS
    name = _TAG[is_map].decode(raw).type
    if name == "BlockStored":
        return _stored(_STORED[is_map].decode(raw))
    if name == "BlockRemoved":
        fields = _REMOVED[is_map].decode(raw)
        owner = getattr(fields, "ownership", None)
        return BlockRemoved(_unsigned(fields.block_hashes), fields.medium, fields.group_idx, owner)
    return AllBlocksCleared() if name == "AllBlocksCleared" else UnknownEvent(name)


def _stored(fields: _StoredMap) -> BlockStored:
    newer = fields if isinstance(fields, _NewerMap) else _NO_NEWER_FIELDS
    if isinstance(fields, _StoredArray) and isinstance(fields.additions, dict):
        newer = convert({**fields.additions, "type": "", "block_hashes": []}, _NewerMap)
    lora, salt = fields.lora_name, newer.cache_salt
    for key in (fields.extra_keys and fields.extra_keys[0]) or ():
        if newer.cache_salt is None and isinstance(key, str) and key.startswith(TAGGED_SALT):
            salt = key.removeprefix(TAGGED_SALT)
    if isinstance(lora, dict):
        salt = lora.get("cache_salt")
        lora = None
    if lora is None and fields.lora_id is not None:  # before 0.15, vLLM had only the number
        lora = str(fields.lora_id)
    parent = fields.parent_block_hash
    num_tokens = _array_length(fields.token_ids)
    return BlockStored(
        _unsigned(fields.block_hashes),
        None if parent is None else _unsigned([parent])[0],
        num_tokens,
        fields.block_size,
        fields.medium,
        lora,
        salt,
        fields.extra_keys,
        fields.group_idx,
        fields.kv_cache_spec_kind,
        fields.kv_cache_spec_sliding_window,
        fields.token_ids if num_tokens else _NO_TOKENS,
        newer.ownership,
        newer.origin,
        newer.lookahead_token_ids,
        newer.media_lengths,
        newer.num_groups,
    )


def _unsigned(hashes: list[int | bytes]) -> list[int]:
    return [h & _MASK if isinstance(h, int) else int.from_bytes(h[-8:]) for h in hashes]


def _array_length(raw: Raw) -> int:
    encoded = memoryview(raw)
    marker = encoded[0]
    if marker in _ARRAY_LENGTH_BYTES:
        return int.from_bytes(encoded[1 : 1 + _ARRAY_LENGTH_BYTES[marker]])
    if marker >> 4 == 0x9:
        return marker & 0xF
    if marker == _NIL:
        return 0
    raise ValidationError("Expected `array` - at `$.token_ids`")
