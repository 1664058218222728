"""A cache that outlives its process and spans machines: in a folder, on Valkey or on S3."""

from kvstate.stores.backends.folder import FolderStore
from kvstate.stores.backends.protocol import Store
from kvstate.stores.loading import Prefetch
from kvstate.stores.prefixes import PrefixStore

__all__ = ["FolderStore", "Prefetch", "PrefixStore", "Store"]
