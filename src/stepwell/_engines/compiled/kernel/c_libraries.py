"""Sends a kernel's C functions to a worker, which loads their library itself."""

import ctypes
import os
import pickle
from functools import partial
from typing import Any

from stepwell._values.pickling import ValuePickler, dump_by_value

_CFunction = ctypes.CFUNCTYPE(None).__base__


class WithCLibraries(partial[Any]):
    """A function that can be pickled although it reaches C functions."""

    def __reduce__(self) -> Any:
        plain = partial(self.func, *self.args, **self.keywords)
        return pickle.loads, (dump_by_value(plain, _CLibraryPickler),)


class _CLibraryPickler(ValuePickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ctypes.CDLL):
            functions = {key: each for key, each in vars(value).items() if _library_of(each)}
            return _load_library, (_path_of(value), functions)
        if library := _library_of(value):
            return _load_function, (
                _path_of(library),
                value.__name__,
                value.restype,
                value.argtypes,
            )
        if isinstance(value, type) and issubclass(value, ctypes._Pointer):  # noqa: SLF001
            return ctypes.POINTER, (value._type_,)
        return super().reducer_override(value)


def _library_of(value: Any) -> ctypes.CDLL | None:
    """The library from which a C function was taken, which it keeps alive."""
    kept = getattr(value, "_objects", None) if type(value).__base__ is _CFunction else None
    libraries = (each for each in (kept or {}).values() if isinstance(each, ctypes.CDLL))
    return next(libraries, None)


def _path_of(library: ctypes.CDLL) -> str | None:
    """Return the absolute path of a library, or its bare name for the system to look up."""
    name = library._name  # noqa: SLF001
    return os.path.abspath(name) if name and os.path.dirname(name) else name


def _load_library(path: str | None, functions: dict[str, Any]) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    vars(library).update(functions)
    return library


def _load_function(path: str | None, name: str, restype: Any, argtypes: Any) -> Any:
    function = ctypes.CDLL(path)[name]
    function.restype = restype
    if argtypes is not None:
        function.argtypes = argtypes
    return function
