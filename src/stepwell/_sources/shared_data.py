"""Pickles a factory so that what it shares with other processes stays shared."""

import mmap
import os
import sys
import weakref
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stepwell._system import mappings
from stepwell._values.pickling import ValuePickler


class _Region(NamedTuple):
    file: str
    offset: int
    size: int


class SharingPickler(ValuePickler):
    """Keeps read-only maps and the proxies of managers attached, for workers on this machine."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap) and value.size:
            return self._reduce_array(value)
        managers = sys.modules.get("multiprocessing.managers")
        if managers and isinstance(value, managers.BaseProxy):
            rebuild, (*arguments, options) = value.__reduce__()  # It leaves its manager's key out.
            return rebuild, (*arguments, options | {"authkey": bytes(value._authkey)})  # noqa: SLF001
        return super().reducer_override(value)

    def _reduce_array(self, value: Any) -> Any:
        """Send a read-only map by its file's name. Copy any other, lest an env change the file."""
        whole = value
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        is_map = isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)
        if not is_map or whole.mode != "r" or not self._still_has_name(whole.filename):
            return NotImplemented
        region = _Region(os.fspath(whole.filename), whole.offset, whole.nbytes)
        start = value.ctypes.data - whole.ctypes.data
        form = value.shape, value.dtype, start, value.strides
        return _map, (region, type(value), *form)

    def _still_has_name(self, file: Any) -> bool:
        """Whether this name still leads to the mapped file, and not to one saved since."""
        return os.path.isfile(file or "") and os.path.realpath(file) not in self._replaced_files

    @cached_property
    def _replaced_files(self) -> set[str]:
        return mappings.replaced_files()


_maps: "weakref.WeakValueDictionary[_Region, np.memmap[Any, Any]]" = weakref.WeakValueDictionary()


def _map(region: _Region, kind: type, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    if (whole := _maps.get(region)) is None:
        whole = np.memmap(region.file, np.uint8, "r", region.offset, region.size)
        _maps[region] = whole
    array: Any = np.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is np.memmap:
        vars(array).update(vars(whole))
    return array
