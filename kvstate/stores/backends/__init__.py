"""The systems that keep objects. They know nothing of KV."""

import os
from importlib.util import find_spec
from typing import TypeAlias

from kvstate.errors import ConfigError
from kvstate.stores.backends.folder import FolderStore
from kvstate.stores.backends.protocol import Store

Place: TypeAlias = str | os.PathLike[str] | Store


def open_store(place: Place) -> Store:
    """The store at a folder's path or a URL. No server is contacted, and no error quotes a URL."""
    if isinstance(place, Store):
        return place
    if not isinstance(place, str) or "://" not in place:
        return FolderStore(place)
    scheme = place.partition("://")[0]
    if scheme in ("valkey", "valkeys", "redis", "rediss"):
        _require("valkey", "valkey")
        from kvstate.stores.backends.valkey import ValkeyStore

        return ValkeyStore(place)
    if scheme == "s3":
        _require("obstore", "s3")
        from kvstate.stores.backends.s3 import S3Store

        return S3Store(place)
    raise ConfigError("a store is a folder's path, or begins with valkey://, redis:// or s3://")


def _require(client: str, extra: str) -> None:
    if find_spec(client) is None:
        raise ConfigError(f"this store needs the {client} client: pip install 'kvstate[{extra}]'")
