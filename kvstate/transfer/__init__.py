"""Moving KV between caches: running sequences as bytes, and cached prefixes as files."""

from kvstate.transfer.cached import Prefix
from kvstate.transfer.files import SaveFailed
from kvstate.transfer.format import WrongModel
from kvstate.transfer.prefixes import load_prefixes, save_prefixes
from kvstate.transfer.sequences import Export, Import, TransferEnded, import_sequence

__all__ = [
    "Export",
    "Import",
    "Prefix",
    "SaveFailed",
    "TransferEnded",
    "WrongModel",
    "import_sequence",
    "load_prefixes",
    "save_prefixes",
]
