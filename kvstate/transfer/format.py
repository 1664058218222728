"""The safetensors container that exported sequences and saved prefixes share.

Its metadata has the format's name and version, a JSON manifest, and the manifest's checksum. The
manifest names the model, lists the entries and has each tensor's checksum, so a file for another
model is refused before its KV is read. The tensors are `tokens` (all entries', end to end) and,
for each group, `kv.N` (its blocks, each once) and `table.N` (each entry's indices into `kv.N`).
"""

from collections.abc import Callable
from math import prod
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self, TypeAlias

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct
from numpy.typing import NDArray
from safetensors import SafetensorError
from xxhash import xxh3_128, xxh3_128_hexdigest

from kvstate.errors import UnreadableInput
from kvstate.gpu import KVShape
from kvstate.model import Layout, Media, ReuseScope
from kvstate.model.terms import check_name

FORMAT_NAME = "kvstate-kv"
FORMAT_VERSION = 1
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

Kind: TypeAlias = Literal["sequence", "prefixes"]
Tensors: TypeAlias = dict[str, torch.Tensor]


class WrongModel(UnreadableInput):
    """The KV is intact, but is of another model, dtype or shape than the cache's."""


class Source(Protocol):
    """A `BlockPool`, or all the ranks' pools as one."""

    layout: Layout
    shape: KVShape
    scales: tuple[tuple[float, float], ...]

    def read_blocks(self, blocks: NDArray[Any], group: int = 0) -> torch.Tensor: ...

    def write_blocks(
        self, blocks: NDArray[Any], contents: torch.Tensor, group: int = 0
    ) -> None: ...


class Identity(Struct, frozen=True, omit_defaults=True):
    """All that must be equal for KV to mean the same in two pools.

    A store's keys are made of it, so a new field needs a default, which leaves them as they were.
    """

    model: str
    dtype: str
    num_layers: int
    num_kv_heads: int
    head_dim: int
    is_latent: bool
    tokens_per_block: int
    windows: tuple[int | None, ...]
    layer_groups: tuple[int, ...]
    scales: tuple[tuple[float, float], ...]
    state_parts: tuple[tuple[tuple[int, ...], str, int], ...] = ()  # shape, dtype and offset
    state_bytes: int = 0

    @classmethod
    def of(cls, pool: Source, model: str) -> Self:
        check_name("model", model)
        shape, last = pool.shape, pool.layout.groups[-1]
        return cls(
            model,
            str(shape.dtype).removeprefix("torch."),
            shape.num_layers,
            shape.num_kv_heads,
            shape.head_dim,
            shape.kv_layout == "MLA",
            pool.layout.tokens_per_block,
            tuple(group.window for group in pool.layout.groups),
            tuple(shape.layer_groups),
            pool.scales,
            tuple((part.shape, part.dtype, part.offset) for part in last.state),
            last.block_bytes if last.state else 0,
        )

    def block_form(self, group: int) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of one of the group's blocks, as it leaves a pool."""
        if group not in self.layer_groups:
            return (self.state_bytes,), torch.uint8
        parts = (self.layer_groups.count(group), 1 if self.is_latent else 2)
        shape = (*parts, self.tokens_per_block, self.num_kv_heads, self.head_dim)
        return shape, getattr(torch, self.dtype)

    def block_bytes(self, group: int) -> int:
        shape, dtype = self.block_form(group)
        return prod(shape) * dtype.itemsize


class SavedPin(Struct, frozen=True):
    name: str
    seconds: Annotated[float, Meta(ge=0)] | None  # that it had left


class Keeping(Struct, frozen=True, omit_defaults=True):
    """What keeps a saved prefix cached. An entry with a pin repeats the start of another."""

    pin: SavedPin | None = None
    priorities: tuple[tuple[int, int, int, float | None], ...] = ()  # as in a `PriorityRange`


class Entry(NamedTuple):
    """A sequence or a prefix. Its first `num_written` tokens have KV.

    A recurrent group's table ends with the state after exactly those tokens.
    """

    tokens: NDArray[np.int32]
    num_written: int
    scope: ReuseScope
    media: tuple[Media, ...]
    tables: tuple[NDArray[np.int32], ...]  # by group, a block for each that is written; or -1
    keeping: Keeping = Keeping()


class Contents(NamedTuple):
    entries: list[Entry]
    blocks: list[torch.Tensor]  # by group, as `BlockPool.read_blocks` gives them


class _Listed(Struct, frozen=True, omit_defaults=True):
    num_tokens: Annotated[int, Meta(ge=1)]
    num_written: Annotated[int, Meta(ge=0)]
    scope: ReuseScope
    media: tuple[Media, ...]
    keeping: Keeping = Keeping()


class _Manifest(Struct, frozen=True):
    kind: Kind
    identity: Identity
    entries: list[_Listed]
    checksums: dict[str, str]


class _Header(Struct, frozen=True):
    metadata: dict[str, str] = msgspec.field(name="__metadata__", default_factory=dict)


def pack(kind: Kind, identity: Identity, contents: Contents) -> tuple[Tensors, dict[str, str]]:
    """The tensors and the metadata to hand to safetensors."""

    def joined(arrays: list[NDArray[np.int32]]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([np.zeros(0, np.int32), *arrays], dtype=np.int32))

    entries = contents.entries
    tensors = {"tokens": joined([entry.tokens for entry in entries])}
    for group, blocks in enumerate(contents.blocks):
        tensors[f"table.{group}"] = joined([entry.tables[group] for entry in entries])
        tensors[f"kv.{group}"] = blocks
    listed = [_Listed(len(e.tokens), e.num_written, e.scope, e.media, e.keeping) for e in entries]
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    manifest = msgspec.json.encode(_Manifest(kind, identity, listed, checksums))
    return tensors, {
        "format": FORMAT_NAME,
        "version": str(FORMAT_VERSION),
        "manifest": manifest.decode(),
        "checksum": xxh3_128_hexdigest(manifest),
    }


def read_metadata(read: Callable[[int], bytes]) -> dict[str, str]:
    """The metadata of the container whose bytes `read` gives in turn."""
    length = int.from_bytes(read(8), "little")
    header = read(length) if length <= _MAX_HEADER_BYTES else b""
    if not header.startswith(b"{"):
        raise UnreadableInput("it is not in safetensors format, or its start is damaged")
    if len(header) < length:
        raise _damaged("it ends inside its header")
    try:
        metadata = msgspec.json.decode(header, type=_Header).metadata
    except (ValueError, RecursionError) as error:
        raise _damaged(f"its header cannot be read ({error})") from None
    if metadata.get("format") != FORMAT_NAME:
        raise UnreadableInput("it is in safetensors format, but kvstate did not write it")
    return metadata


def unpack(
    kind: Kind, identity: Identity, metadata: dict[str, str], load: Callable[[], Tensors]
) -> Contents:
    """Check everything, and return the contents. `load` is called only if the manifest fits."""
    manifest = _read_manifest(metadata)
    if manifest.kind != kind:
        if kind == "prefixes":
            raise UnreadableInput("it is an exported sequence; give it to import_sequence")
        raise UnreadableInput("it holds saved prefixes; give its path to load_prefixes")
    for name in Identity.__struct_fields__:
        if (found := getattr(manifest.identity, name)) != (own := getattr(identity, name)):
            raise WrongModel(f"its {name} is {found!r:.200}, but this cache's is {own!r:.200}")
    try:
        tensors = load()
    except (SafetensorError, KeyError) as error:
        raise _damaged(f"it is cut short or its header is wrong ({error})") from None
    for name in sorted(tensors.keys() | manifest.checksums.keys()):
        if name not in tensors or _checksum(tensors[name]) != manifest.checksums.get(name):
            raise _damaged(f"the tensor {name!r:.60} does not match its checksum")
    return _contents(manifest, tensors)


def _read_manifest(metadata: dict[str, str]) -> _Manifest:
    version, text = metadata.get("version", ""), metadata.get("manifest", "").encode()
    if version != str(FORMAT_VERSION):
        if version.isascii() and version.isdigit() and version.strip("0"):
            raise UnreadableInput(
                f"it has format version {version:.20}, and this kvstate reads up to "
                f"{FORMAT_VERSION}; upgrade kvstate"
            )
        raise _damaged(f"its format version is {version!r:.20}")
    if xxh3_128_hexdigest(text) != metadata.get("checksum"):
        raise _damaged("its manifest does not match its checksum")
    try:
        return msgspec.json.decode(text, type=_Manifest)
    except (ValueError, RecursionError) as error:
        raise _damaged(f"its manifest is not valid ({error})") from None


def _contents(manifest: _Manifest, tensors: Tensors) -> Contents:
    """Checksums catch accidents. This catches another writer's mistakes, before they do harm."""
    identity, listed = manifest.identity, manifest.entries
    size = identity.tokens_per_block
    for item in listed:
        if item.num_written > item.num_tokens:
            raise _damaged("an entry has KV for more tokens than it has")
    tokens = _cut(tensors, "tokens", [item.num_tokens for item in listed], 0, 1 << 31)
    widths = [-(-item.num_written // size) for item in listed]
    blocks, tables = [], []
    for group in range(len(identity.windows)):
        kv = tensors.get(f"kv.{group}")
        if kv is None or (kv.shape[1:], kv.dtype) != identity.block_form(group):
            raise _damaged(f"the tensor 'kv.{group}' is not as its manifest says")
        blocks.append(kv)
        tables.append(_cut(tensors, f"table.{group}", widths, -1, len(kv)))
    entries = [
        Entry(own, item.num_written, item.scope, item.media, tuple(rows), item.keeping)
        for item, own, *rows in zip(listed, tokens, *tables, strict=True)
    ]
    return Contents(entries, blocks)


def _cut(
    tensors: Tensors, name: str, lengths: list[int], least: int, end: int
) -> list[NDArray[np.int32]]:
    tensor = tensors.get(name)
    if tensor is None or (tensor.shape, tensor.dtype) != ((sum(lengths),), torch.int32):
        raise _damaged(f"the tensor {name!r} is not as its manifest says")
    values = tensor.numpy()
    if len(values) and not least <= int(values.min()) <= int(values.max()) < end:
        raise _damaged(f"the tensor {name!r} has a value out of range")
    return np.split(values, np.cumsum(lengths, dtype=np.int64))[:-1]


def _checksum(tensor: torch.Tensor) -> str:
    digest = xxh3_128(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if tensor.numel():
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _damaged(cause: str) -> UnreadableInput:
    return UnreadableInput(f"it is damaged: {cause}")
