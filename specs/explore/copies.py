"""Copying a driver, with the real manager in it, so that a search can come back to a state."""

import io
import pickle
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from kvstate import Budget, CacheConfig, Media, Retention, ReuseScope
from kvstate.model import GroupLayout, Layout, Phase, Tier
from kvstate.planning.waiting import Hint
from specs.driver import Driver

_IMMUTABLE = frozenset(
    (str, FunctionType, BuiltinFunctionType, np.dtypes.Int32DType, np.dtypes.Int64DType)
) | {CacheConfig, Layout, GroupLayout, ReuseScope, Media, Budget, Retention, Phase, Tier}


class Copier:
    """Pickles in which classes, names and other constants are indices into a shared list.

    That makes reading one, which the search does for every transition, about twice as fast.
    """

    def __init__(self) -> None:
        self._constants: list[object] = []
        self._index_of: dict[tuple[type, object], int] = {}

    def freeze(self, driver: Driver) -> bytes:
        """Forgets the record of the last step."""
        driver.forget_step()
        driver.recent = []
        runs, probes, driver.runs, driver.probes = driver.runs, driver.probes, [], []
        pickler = _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = self._index  # type: ignore[method-assign]
        pickler.dump(driver)
        driver.runs, driver.probes = runs, probes
        return buffer.getvalue()

    def thaw(self, frozen: bytes) -> Driver:
        """The driver, without its `runs` and `probes`."""
        unpickler = pickle.Unpickler(io.BytesIO(frozen))
        unpickler.persistent_load = self._constants.__getitem__  # type: ignore[method-assign]
        driver: Driver = unpickler.load()
        for group in driver.cache._state.groups:  # pickle keeps no views
            group.tree._run_ids = np.frombuffer(group.tree.run_id_of, np.int32)
        if (anchors := driver.cache._state.anchors) is not None:
            anchors._each_entry = anchors.entries.data
        return driver

    def _index(self, value: object) -> int | None:
        kind = type(value)
        if kind not in _IMMUTABLE and not isinstance(value, type):
            return None
        index = self._index_of.setdefault((kind, value), len(self._constants))
        if index == len(self._constants):
            self._constants.append(value)
        return index


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if type(value) is Hint:  # a weak reference; the driver cancels, and drops no handle
            fields = {name: getattr(value, name) for name in Hint.__slots__}
            return Hint, (value() or Hint,), (None, fields)  # a cancelled one may have no handle
        if type(value) is np.ndarray:
            return np.frombuffer, (bytearray(value), value.dtype)
        return (bytes, ()) if type(value) is memoryview else NotImplemented
