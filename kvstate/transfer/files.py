"""Files of saved prefixes. One is replaced whole or not at all, and only its owner can read it."""

import os
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from kvstate.errors import InvalidArgument, KVStateError, UnreadableInput
from kvstate.io.atomic import replacing
from kvstate.transfer.format import Contents, Identity, Tensors, read_metadata, unpack


class SaveFailed(KVStateError, OSError):
    """The file could not be written. What was at its path is as it was."""


def check_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(Path(path)):
        raise InvalidArgument(f"expected a file's path, not {path!r:.60}")
    return Path(path)


def write_file(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    try:
        target = Path(os.path.realpath(path))  # a link stays a link
        _require_replaceable(target)
        with replacing(target, durable=True) as draft:
            safetensors.torch.save_file(tensors, draft, metadata)
    except (OSError, SafetensorError, UnreadableInput) as error:
        cause = getattr(error, "strerror", None) or error
        raise SaveFailed(f"{str(path)!r} was not written: {cause}") from error


def read_file(path: Path, identity: Identity) -> Contents:
    try:
        metadata = _metadata_of(path)
        return unpack("prefixes", identity, metadata, lambda: safetensors.torch.load_file(path))
    except OSError as error:
        raise UnreadableInput(f"it cannot be read: {error.strerror or error}") from None


def _metadata_of(path: Path) -> dict[str, str]:
    if path.exists() and not path.is_file():
        raise UnreadableInput("it is not a regular file")
    with path.open("rb") as file:
        return read_metadata(file.read)


def _require_replaceable(path: Path) -> None:
    """A model's weights are a safetensors file too, and one slip of the hand away."""
    if path.exists() and not (path.is_file() and path.stat().st_size == 0):
        try:
            _metadata_of(path)
        except UnreadableInput as error:
            raise UnreadableInput(
                f"something else is at that path ({error}); remove it or choose another"
            ) from None
