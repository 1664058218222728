"""Writing vLLM's KV events as msgpack.

Long runs of integers are written at a fixed width by numpy, which is valid msgpack and several
times faster than going through a list.
"""

import time
from array import array
from collections.abc import Sequence
from struct import Struct
from typing import Any, Final, Literal, TypeAlias

import numpy as np
from msgspec import Raw, msgpack
from numpy.typing import NDArray

from kvstate.errors import InvalidArgument
from kvstate.model.terms import TOKEN_BYTES, Layout, Media, ReuseScope, Tier
from kvstate.router.wire.hashes import TOKEN_TYPE, Hashes

EventShape: TypeAlias = Literal["map", "array"]
Locality: TypeAlias = Literal["LOCAL", "REMOTE"]  # of a store, which stands in place of a tier
ExtraKeys: TypeAlias = list[list[object] | None]  # one entry for each block

MEDIUM_OF: Final[dict[Tier | Locality, str]] = {
    Tier.DEVICE: "GPU",
    Tier.HOST: "CPU",
    "LOCAL": "STORAGE",
    "REMOTE": "STORAGE",
}
TAGGED_SALT: Final = "dynamo-cache-salt:"
MAX_RANK: Final = (1 << 31) - 1
_FEW_TOKEN_BYTES: Final = 128 * TOKEN_BYTES
_MOST_KEPT_ITEMS: Final = 1 << 17
_write_array_head = Struct(">BI").pack_into
_ARRAY32, _UINT32, _UINT64 = 0xDD, b"\xce", b"\xcf"
_PLACEHOLDER: Final = b"\xc1"  # the one byte that begins no msgpack value
_STORED_FIELDS: Final = (
    *("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
    *("lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"),
)


class EventEncoder:
    def __init__(self, layout: Layout, shape: EventShape, rank: int) -> None:
        if shape not in ("map", "array"):
            raise InvalidArgument(f'shape must be "map" or "array", not {shape!r:.60}')
        if type(rank) is not int or not 0 <= rank <= MAX_RANK:
            raise InvalidArgument(f"rank must be an integer from 0 to {MAX_RANK}, not {rank!r:.60}")
        self._as_map = shape == "map"
        self._rank = rank
        self._block_size = layout.tokens_per_block
        self._group_fields = [_group_fields(layout, index) for index in range(len(layout.groups))]
        self._encode = msgpack.Encoder().encode
        self._hashes, self._tokens = _FixedWidth(_UINT64, ">u8"), _FixedWidth(_UINT32, ">u4")
        self._removals = [
            {tier: self._removal(group, tier) for tier in MEDIUM_OF}
            for group in range(len(layout.groups))
        ]

    def stored(
        self,
        group: int,
        tier: Tier | Locality,
        hashes: Hashes,
        parent: int | None,
        tokens: bytes,
        scope: ReuseScope,
        extra_keys: ExtraKeys | None,
        media: Sequence[Media],
    ) -> bytes:
        """`tokens` may end in part of a block, which is left out. `media` start in these blocks."""
        num_bytes = len(hashes) * self._block_size * TOKEN_BYTES
        token_ids: list[int] | Raw
        if num_bytes <= _FEW_TOKEN_BYTES:
            token_ids = array("i", tokens[:num_bytes]).tolist()
        else:
            token_ids = Raw(
                self._tokens.pack(np.frombuffer(tokens, TOKEN_TYPE, num_bytes // TOKEN_BYTES))
            )
        fields: dict[str, Any] = {
            "type": "BlockStored",
            "block_hashes": hashes if isinstance(hashes, list) else Raw(self._hashes.pack(hashes)),
            "parent_block_hash": parent,
            "token_ids": token_ids,
            "block_size": self._block_size,
            "lora_id": None,
            "medium": MEDIUM_OF[tier],
            "lora_name": scope.lora,
            **self._group_fields[group],
        }
        if type(tier) is str:
            fields["locality"] = tier
        if scope.salt is not None:
            fields["cache_salt"] = scope.salt
            keys = [scope.salt] if parent is None else []
            if not self._as_map:  # an array has no `cache_salt`; this is the form that Dynamo reads
                keys.append(TAGGED_SALT + scope.salt)
            if keys:
                first, *rest = extra_keys or [None] * len(hashes)
                extra_keys = [[*(first or ()), *keys], *rest]
        if extra_keys is not None:
            fields["extra_keys"] = extra_keys
        additions: dict[str, object] = {}  # what a mirror needs beyond vLLM's fields
        if media:
            additions["media_lengths"] = [item.end - item.start for item in media]
        if parent is None and len(self._group_fields) > 1:
            additions["num_groups"] = len(self._group_fields)
        if self._as_map:
            return self._encode(fields | additions)
        # The nil keeps them out of the place where a reader may look for vLLM's next field.
        trailer = [None, additions] if additions else []
        return self._encode([*map(fields.get, _STORED_FIELDS), *trailer])

    def removed(self, group: int, tier: Tier | Locality, hashes: Hashes) -> bytes:
        before, after = self._removals[group][tier]
        packed = self._encode(hashes) if isinstance(hashes, list) else self._hashes.pack(hashes)
        return b"".join((before, packed, after))

    def cleared(self) -> bytes:
        return self._encode({"type": "AllBlocksCleared"} if self._as_map else ["AllBlocksCleared"])

    def batch(self, events: Sequence[bytes]) -> bytes:
        """`[time, events, rank]`, from events that are encoded already."""
        return self._encode((time.time(), list(map(Raw, events)), self._rank))

    def _removal(self, group: int, tier: Tier | Locality) -> list[bytes]:
        """What a removal has before its hashes, and after them."""
        fields = {
            "type": "BlockRemoved",
            "block_hashes": Raw(_PLACEHOLDER),
            "medium": MEDIUM_OF[tier],
            **self._group_fields[group],
        }
        if type(tier) is str and self._as_map:  # no array has it
            fields["locality"] = tier
        return self._encode(fields if self._as_map else list(fields.values())).split(
            _PLACEHOLDER, 1
        )


def media_keys(items: Sequence[Media], first_token: int, size: int) -> list[object] | None:
    """vLLM's `[digest, offset]` for each item that overlaps a block."""
    inside = [item for item in items if first_token < item.end and item.start < first_token + size]
    return [(item.digest.hex(), item.start - first_token) for item in inside] or None


def _group_fields(layout: Layout, index: int) -> dict[str, int | str]:
    if index == layout.recurrent:
        return {"group_idx": index, "kv_cache_spec_kind": "mamba"}
    window = layout.groups[index].window
    if window is not None:
        return {
            "group_idx": index,
            "kv_cache_spec_kind": "sliding_window",
            "kv_cache_spec_sliding_window": window,
        }
    if len(layout.groups) > 1:
        return {"group_idx": index, "kv_cache_spec_kind": "full_attention"}
    return {}


class _FixedWidth:
    """Writes msgpack arrays whose items all have one width, into room that has their tags."""

    def __init__(self, tag: bytes, item_type: str) -> None:
        self._tag, self._type = tag, np.dtype(item_type)
        self._step = 1 + self._type.itemsize
        self._room = self._make_room(1)

    def pack(self, values: NDArray[np.unsignedinteger[Any]]) -> memoryview:
        """The result holds only until the next call."""
        count = len(values)
        packed, items = self._room
        if count > len(items):
            packed, items = room = self._make_room(count)
            if count <= _MOST_KEPT_ITEMS:
                self._room = room
        _write_array_head(packed, 0, _ARRAY32, count)
        items[:count] = values
        return packed[: 5 + count * self._step]

    def _make_room(self, count: int) -> tuple[memoryview, NDArray[Any]]:
        packed = bytearray(self._tag) * (5 + count * self._step)
        return memoryview(packed), np.ndarray(count, self._type, packed, 6, (self._step,))
