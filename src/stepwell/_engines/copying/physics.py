"""MuJoCo's model and data. Its own pickles are exact, but large, and they part the two."""

import pickle
import sys
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from stepwell._engines.copying.arrays import as_view_of
from stepwell._transport.spaces import Array

_STRUCTS = ("opt", "stat", "vis")  # Of a model.


class Physics:
    """For one pickle. It knows the models and data among `values`, to keep what points at them."""

    def __init__(self, values: Iterable[Any]) -> None:
        mujoco = sys.modules.get("mujoco")
        self._kinds = (mujoco.MjModel, mujoco.MjData) if mujoco else ()
        self._owners = [value for value in values if type(value) in self._kinds]
        self._members: dict[int, tuple[Any, str, Any]] = {}
        for owner in list(self._owners):
            for name in ("model", *_STRUCTS):
                if (member := getattr(owner, name, None)) is not None:
                    self._members[id(member)] = owner, name, member
                    self._owners.append(member)

    def reduce(self, value: Any) -> Any:
        if id(value) in self._members:
            return getattr, self._members[id(value)][:2]
        if type(value) not in self._kinds:
            return None
        # Nearly all of it is the model's textures, which are the same from one time to the next.
        model = getattr(value, "model", value).__getstate__()
        before, found, after = pickle.dumps(value, 3).partition(model)
        return load, (zlib.compress(before, 1), _squeeze(found), zlib.compress(after, 1))

    def reduce_view(self, array: Array) -> Any:
        """An array may be a field of the model or the data, or look into one."""
        if id(array) in self._members:
            return self.reduce(array)
        if not self._owners or not array.size or _has_own_memory(array):
            return None
        for owner, name, field in self._fields:
            if np.may_share_memory(array, field) and field.flags.forc:
                self._members[id(field)] = owner, name, field
                return self.reduce(field) if field is array else as_view_of(field, array)
        return None

    @cached_property
    def _fields(self) -> list[tuple[Any, str, Array]]:
        return [(owner, *field) for owner in self._owners for field in _arrays_of(owner)]


def _has_own_memory(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return array is None or isinstance(array, bytes | bytearray | memoryview)


def _arrays_of(owner: Any) -> Iterator[tuple[str, Array]]:
    for name in dir(owner):
        if isinstance(field := getattr(owner, name, None), np.ndarray):
            yield name, field


def load(before: bytes, model: bytes, after: bytes) -> Any:
    return pickle.loads(b"".join([zlib.decompress(before), _expand(model), zlib.decompress(after)]))


@lru_cache(maxsize=1)
def _squeeze(model: bytes) -> bytes:
    return zlib.compress(model, 1)


@lru_cache(maxsize=1)
def _expand(model: bytes) -> bytes:
    return zlib.decompress(model)
