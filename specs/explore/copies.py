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

        class Pickler(_Pickler):  # Python 3.13.0 lets no instance set these hooks
            persistent_id = staticmethod(self._index)

        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(self._constants.__getitem__)

        self._pickler, self._unpickler = Pickler, Unpickler

    def freeze(self, driver: Driver) -> bytes:
        """Forgets the record of the last step."""
        driver.forget_step()
        driver.recent = []
        runs, probes, driver.runs, driver.probes = driver.runs, driver.probes, [], []
        self._pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(driver)
        driver.runs, driver.probes = runs, probes
        return buffer.getvalue()

    def thaw(self, frozen: bytes) -> Driver:
        """The driver, without its `runs` and `probes`."""
        driver: Driver = self._unpickler(io.BytesIO(frozen)).load()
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
