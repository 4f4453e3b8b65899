"""MuJoCo's model and data. Its own pickles are exact, but large, and they part the two."""

import gc
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from stepwell._state.copying.memory import BUFFERS, as_view_of, owners_of
from stepwell._values.spaces import Array

Assets: TypeAlias = Mapping[str, memoryview]  # The large fields of a model as it was built.
# A model's bytes: compressed pieces between which its assets stand, or in format 1 one piece.
Squeezed: TypeAlias = bytes | tuple[bytes | memoryview, ...]

_STRUCTS = ("opt", "stat", "vis")  # Of a model.
_ASSET_FIELDS = ("mesh_", "bvh_", "oct_", "skin_", "tex_data")
_LEAST_ASSET_BYTES, _LEAST_VERTICES = 4096, 1000
_MOST_SEARCHED = 500  # Objects, to find the model of an env that has just been built.
_assets: "weakref.WeakValueDictionary[str, memoryview]" = weakref.WeakValueDictionary()
# Where it started in a state, its bytes, those squeezed, and the assets that were left out.
_latest_model: tuple[int, bytes, Squeezed, Assets] = 0, b"", b"", {}


def assets_of(layers: Iterable[Any]) -> Assets:
    """Keep the meshes and textures of a newly built env, so that its snapshots can leave them out.

    The envs of one process share them.
    """
    model = _find_model(layers) if "mujoco" in sys.modules else None
    if model is None or model.nmeshvert < _LEAST_VERTICES:
        return {}
    assets = {}
    for name in dir(model):
        if name.startswith(_ASSET_FIELDS) and getattr(model, name).nbytes >= _LEAST_ASSET_BYTES:
            content = getattr(model, name).tobytes()
            key = f"{name} {len(content)} {zlib.crc32(content):08x}"
            assets[key] = _assets.setdefault(key, memoryview(content))
    return assets


def _find_model(layers: Iterable[Any]) -> Any:
    """Search the layers for a model, without reading a `__dict__`, which would slow the env."""
    pending, kind = deque(layers), getattr(sys.modules["mujoco"], "MjModel", None)
    for _ in range(_MOST_SEARCHED):
        if pending and not issubclass(type(pending[0]), type | FunctionType | ModuleType):
            parts = gc.get_referents(pending[0])
            for model in (part for part in parts if type(part) is kind):
                return model
            pending += filter(gc.is_tracked, parts)
        if pending:
            pending.popleft()
    return None


class Physics:
    """Reduces MuJoCo's objects for one pickle, so that what points into `values` still does."""

    def __init__(self, values: Iterable[Any], assets: Assets) -> None:
        mujoco = sys.modules.get("mujoco")
        self.strangers: list[Any] = []  # The models and data that it has met and did not know.
        self._assets = assets
        self._kinds = (mujoco.MjModel, mujoco.MjData) if mujoco else ()
        self._owners = [value for value in values if type(value) in self._kinds]
        self._members: dict[int, tuple[Any, str, Any]] = {}
        for owner in self._owners:  # It goes on to those that it adds.
            for name in ("model", *_STRUCTS):
                member = getattr(owner, name, None)
                if member is not None and id(member) not in self._members:
                    self._members[id(member)] = owner, name, member
                    self._owners.append(member)

    def reduce(self, value: Any) -> Any:
        if id(value) in self._members:
            return getattr, self._members[id(value)][:2]
        if type(value) not in self._kinds:
            return None
        if not any(value is owner for owner in self._owners):
            self.strangers.append(value)
        return load, (type(value), *_take_apart(value, self._assets))

    def reduce_view(self, array: Array) -> Any:
        """Reduce an array if it is a field of the model or the data, or looks into one."""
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


def _has_own_memory(array: Array) -> bool:
    return isinstance(owners_of(array)[1], (np.ndarray, bytes, *BUFFERS))


def _arrays_of(owner: Any) -> Iterator[tuple[str, Array]]:
    for name in dir(owner):
        if isinstance(field := getattr(owner, name, None), np.ndarray):
            yield name, field


def _take_apart(value: Any, assets: Assets) -> tuple[bytes, Squeezed, bytes, bytes, int]:
    """Return the arguments of `load`: the cached model, and the rest without its many zeros."""
    global _latest_model
    state = value.__getstate__()
    start, model, squeezed, left_out = _latest_model
    if not (model and state.startswith(model, start) and left_out.keys() == assets.keys()):
        model = getattr(value, "model", value).__getstate__()
        if (start := state.find(model)) < 0:
            start, model = 0, b""
        squeezed = _squeeze(model, assets)
        _latest_model = start, model, squeezed, assets
    rest = np.frombuffer(state, np.uint8, offset=start + len(model))
    words = rest[: len(rest) - len(rest) % 8].view(np.uint64)
    is_set = words != 0
    kept = words[is_set].tobytes() + rest[words.nbytes :].tobytes()
    return state[:start], squeezed, np.packbits(is_set).tobytes(), kept, len(words)


def _squeeze(model: bytes, assets: Assets) -> Squeezed:
    """Compress a model around its assets. One that the env has changed is compressed too."""
    pieces: list[bytes | memoryview] = [model]
    for asset in sorted(assets.values(), key=len, reverse=True):
        for place, piece in enumerate(pieces):
            if isinstance(piece, bytes) and (start := piece.find(asset)) >= 0:
                pieces[place : place + 1] = piece[:start], asset, piece[start + len(asset) :]
                break
    return tuple(zlib.compress(each, 1) if isinstance(each, bytes) else each for each in pieces)


def load(kind: Any, head: bytes, model: Squeezed, is_set: bytes, kept: bytes, count: int) -> Any:
    """After the model come `count` words and some odd bytes. `kept` lacks the words that are 0."""
    words, places = np.zeros(count, np.uint64), np.unpackbits(np.frombuffer(is_set, np.uint8))
    words[places[:count].view(bool)] = found = np.frombuffer(kept, np.uint64, len(kept) // 8)
    value = kind.__new__(kind)
    value.__setstate__(b"".join([head, *_expand(model), words.data, kept[found.nbytes :]]))
    return value


@lru_cache(maxsize=1)
def _expand(model: Squeezed) -> list[bytes | memoryview]:
    pieces = [model] if isinstance(model, bytes) else model
    return [zlib.decompress(piece) if isinstance(piece, bytes) else piece for piece in pieces]
