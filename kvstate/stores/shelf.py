"""Checked objects in a store. All but `drop` runs on background threads.

An object is a header and a payload. The header is worked out from the key, the tokens and the
payload, so a reader checks all three with one comparison.

Nobody can list a scope's objects, so they are dropped by changing their keys. Each key includes a
*generation*: the random payloads of a few marker objects, one for each way to drop the scope. To
delete a marker puts its objects out of every worker's reach, and the next writer makes a new one.
So a marker that is evicted or damaged costs hits, and never brings old KV back.
"""

import secrets
import struct
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Literal, NamedTuple, TypeAlias

import torch
from xxhash import xxh3_128_digest

from kvstate.model.events import Extent
from kvstate.model.terms import ReuseScope
from kvstate.stores.backends.protocol import MARKER, Item, Store
from kvstate.stores.keys import FORMAT_VERSION, Chain, Part, digest_of

Verdict: TypeAlias = Literal["sound", "missing", "damaged"]

_HEADER = struct.Struct("<8sII32s16s")  # magic, version, bytes of tokens, key and checksum
_MAGIC = b"KVSTORE\0"
_MARKER_BYTES = 16


class Name(NamedTuple):
    key: str
    tokens: bytes = b""

    def header(self, payload: memoryview) -> bytes:
        key = bytes.fromhex(self.key.removeprefix(MARKER))
        checksum = xxh3_128_digest(payload, int.from_bytes(key[:8], "little"))
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, len(self.tokens), key, checksum) + self.tokens


class Generation(NamedTuple):
    markers: list[str]
    secret: bytes

    def names(self, chain: Chain, parts: Sequence[Part]) -> list[Name]:
        return [
            Name(sha256(self.secret + chain.label(part)).hexdigest(), chain.block_tokens(part.end))
            for part in parts
        ]


class DamagedMarker(Exception):
    """It was deleted, and all that was saved under it is lost."""


def payloads_of(blocks: torch.Tensor) -> list[memoryview]:
    """Each block's bytes, in place."""
    return [row.data for row in blocks.flatten(1).view(torch.uint8).numpy()]


class Shelf:
    def __init__(self, store: Store, model: str) -> None:
        self.store, self.model = store, model
        self.undone_drops: deque[str] = deque()
        self._dropping = threading.Lock()

    def drop(self, model: str, extent: Extent, scope: ReuseScope) -> None:
        """From now on this worker reads and writes nothing until the marker is deleted."""
        self.undone_drops.append(_marker(model, extent, scope))

    def carry_out_drops(self) -> None:
        if self.undone_drops:
            with self._dropping:
                while self.undone_drops:
                    self.store.delete([self.undone_drops[0]])
                    self.undone_drops.popleft()

    def generation(self, scope: ReuseScope, *, create: bool) -> Generation | None:
        """The scope's present one. Without one, the store has nothing of the scope."""
        self.carry_out_drops()
        named: list[Extent] = [extent for extent in ("lora", "salt") if getattr(scope, extent)]
        model = self.model  # which the cache's thread may change
        names = [Name(_marker(model, extent, scope)) for extent in ("all", "scope", *named)]
        payloads = [memoryview(bytearray(_MARKER_BYTES)) for _ in names]
        verdicts = set(self.read(names, payloads))
        if create and verdicts != {"sound"}:
            self.write(names, [memoryview(secrets.token_bytes(_MARKER_BYTES)) for _ in names])
            verdicts = set(self.read(names, payloads))  # another writer's may have come first
        if "damaged" in verdicts:
            raise DamagedMarker
        if "missing" in verdicts:
            return None
        return Generation([name.key for name in names], b"".join(payloads))

    def exists(self, names: Sequence[Name]) -> list[bool]:
        return self.store.exists([name.key for name in names]) if names else []

    def read(self, names: Sequence[Name], payloads: Sequence[memoryview]) -> Iterator[Verdict]:
        """Fill and check each payload in turn. A damaged object is deleted."""
        headers = [memoryview(bytearray(_HEADER.size + len(name.tokens))) for name in names]
        items: list[Item] = [(n.key, both) for n, *both in zip(names, headers, payloads)]
        for name, header, payload, size in zip(
            names, headers, payloads, self.store.get_into(items), strict=True
        ):
            if size is None:
                yield "missing"
            elif size == len(header) + len(payload) and header.tobytes() == name.header(payload):
                yield "sound"
            else:
                self.store.delete([name.key])
                yield "damaged"

    def write(self, names: Sequence[Name], payloads: Sequence[memoryview]) -> None:
        pairs = zip(names, payloads, strict=True)
        self.store.put([(name.key, [memoryview(name.header(data)), data]) for name, data in pairs])

    def refresh(self, generation: Generation, names: Sequence[Name]) -> None:
        """Given from head to tail. A tail is useless without its head, so it must age first."""
        self.store.touch([*(name.key for name in reversed(names)), *generation.markers])


def _marker(model: str, extent: Extent, scope: ReuseScope) -> str:
    lora = scope.lora if extent in ("lora", "scope") else None
    salt = scope.salt if extent in ("salt", "scope") else None
    return MARKER + digest_of(model, extent, lora, salt).hex()
