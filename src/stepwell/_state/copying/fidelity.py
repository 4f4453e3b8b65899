"""Decides whether the copy of an object would be faithful. Where it cannot tell, it says no."""

import ctypes
import enum
import io
import mmap
import os
import socket
import threading
import weakref
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from stepwell._state.copying import caches, memory
from stepwell._state.copying.own_code import library_of
from stepwell._state.copying.paths import reachable
from stepwell._system import mappings

_PICKLING = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
# The pickles of these libraries are known to keep all that their objects share with others.
_VETTED = frozenset({"collections", "gymnasium", "jaxlib", "logging", "numpy", "pandas", "torch"})
_C_FUNCTION: Any = ctypes.CFUNCTYPE(None).__base__


class Unfaithful(TypeError):
    """The copy of `value` would not act as it does."""

    def __init__(self, value: Any, reason: str) -> None:
        super().__init__(reason)
        self.value = value


def check(value: Any) -> None:
    """Refuse what can be pickled, at least by cloudpickle, but is not the same thing then."""
    kind: Any = type(value)
    if reason := _objection_to(kind):
        raise TypeError(reason)
    if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
        raise TypeError("it is a file" if value.closed else "it is an open file")
    if isinstance(value, memory.C_DATA):
        memory.check_owns_memory(value)
    if isinstance(value, threading.Condition) and vars(value)["_waiters"]:
        raise TypeError("a thread is waiting on it")
    if weakref.getweakrefcount(value) and _has_finalizer(value) and not pickles_itself(kind):
        raise TypeError(f"a {kind.__name__} has a finalizer, so it owns something outside of it")
    if kind.__hash__ is object.__hash__ and not isinstance(value, type | enum.Enum):
        caches.save(value, can_be_put_back=False)


@lru_cache(maxsize=1024)
def _objection_to(kind: type) -> str | None:
    if kind is object:
        return "a bare object() is only ever equal to itself"
    if kind in weakref.ProxyTypes or issubclass(kind, weakref.ref | weakref.WeakSet):
        return "it is a weak reference"
    if kind is GeneratorType:
        return "it is a running generator. An iterator over a list can be copied"
    if kind is memoryview:
        return "it is a memoryview. A NumPy array over the same memory can be copied"
    if kind is weakref.finalize:
        return "it cleans up something outside of the env"
    is_swigs = hasattr(kind, "thisown") and not pickles_itself(kind)
    if is_swigs or issubclass(kind, ctypes.CDLL | ctypes.c_void_p):
        return "it is a handle to a C library"
    if issubclass(kind, threading.Thread):
        return "it is a thread"
    if _is_shared_memory(kind):
        return str(memory.SharedWithOutside())
    if hasattr(kind, "__del__") and not pickles_itself(kind) and not issubclass(kind, io.IOBase):
        return f"a {kind.__name__} has __del__, so it owns something outside of Python"
    return None


def _is_shared_memory(kind: type) -> bool:
    return any(each.__module__ == "multiprocessing.shared_memory" for each in kind.__mro__[:-1])


def _has_finalizer(value: Any) -> bool:
    callbacks = (ref.__callback__ for ref in weakref.getweakrefs(value) if type(ref) is weakref.ref)
    return any(isinstance(each, weakref.finalize) for each in callbacks)


def pickles_itself(kind: type) -> bool:
    return any(getattr(kind, name, None) is not getattr(object, name, None) for name in _PICKLING)


@lru_cache(maxsize=1024)
def may_hide_parts(kind: type) -> bool:
    """Whether its own way of pickling may leave out, or copy, an object that others share."""
    owners = [each for each in kind.__mro__[:-1] if not vars(each).keys().isdisjoint(_PICKLING)]
    libraries = {str(getattr(owner, "__module__", "")).partition(".")[0] for owner in owners}
    return bool(libraries - _VETTED) and not issubclass(kind, type | enum.Enum)


def can_change(value: Any) -> bool:
    """Whether it matters that two names for this object become two objects."""
    kind: Any = type(value)
    if kind.__hash__ is None:
        return True
    has_state = kind.__dictoffset__ or hasattr(kind, "__slots__") or hasattr(kind, "__next__")
    is_code = issubclass(kind, type | FunctionType | ModuleType | enum.Enum)
    is_random = issubclass(kind, np.random.Generator | np.random.BitGenerator)
    has_identity = kind.__hash__ is object.__hash__ and library_of(value) != "logging"
    return has_identity and not is_code and bool(has_state or is_random)


def hidden_parts(parts: Iterable[Any], shown: Mapping[int, Any], known: Iterable[int]) -> set[int]:
    """Return the ids of the mutable objects in `parts` that are neither `shown` nor `known`."""
    found = reachable(parts, (*known, *shown))
    return {key for key, value in found.items() if can_change(value)}


def is_stateless(value: Any) -> bool:
    """Whether a newly built env's own will do in place of this thing, which cannot be copied."""
    if type(value) in weakref.ProxyTypes:
        return False
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    if _is_shared_memory(type(value)):  # One that the env has made is the env's own state.
        return not getattr(value, "_flags", os.O_CREAT) & os.O_CREAT
    if isinstance(value, np.ndarray | memoryview | mmap.mmap):
        whole, root = memory.owners_of(value)
        is_wiped = getattr(whole, "mode", None) == "w+"
        return isinstance(root, mmap.mmap) and _has_file(root) and not is_wiped
    if isinstance(value, memory.C_DATA) and not isinstance(value, _C_FUNCTION):
        views = reachable([getattr(value, "_objects", None)]).values()
        return any(is_stateless(view) for view in views if type(view) is memoryview)
    return isinstance(value, ctypes.CDLL | _C_FUNCTION | socket.socket)


def _has_file(mapped: mmap.mmap) -> bool:
    return not mapped.closed and mappings.is_mapped_from_file(
        np.frombuffer(mapped, "u1").ctypes.data
    )
