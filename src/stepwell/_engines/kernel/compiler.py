"""Compiles a loop with every plain function that it reaches, and keeps the result on disk.

Numba's cache watches one source file, so it would miss an edit to a helper or to a constant.
Here the loop is named after a digest of all the code and values that go into it. So an entry is
never stale, and functions without a source file, as in a notebook, are cached too.
"""

import hashlib
import pickle
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np

from stepwell._engines.kernel import native

# What Numba implements itself.
_LIBRARIES = {"numpy", "numba", *sys.stdlib_module_names}
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype)

_lock = threading.Lock()
_compiled: dict[str, Any] = {}


def compile_loop(loop: FunctionType, arguments: Sequence[Any]) -> Callable[..., Any]:
    """The result checks no types: its arguments must have those of `arguments`."""
    signature = tuple(map(numba.typeof, arguments))
    program = _Program()
    dispatcher = program.translate_function(loop, is_loop=True)
    digest = program.seal(signature)
    with _lock:
        if digest not in _compiled:
            if program.repeatable:
                with suppress(RuntimeError):  # No folder can be written to.
                    dispatcher.enable_caching()
            try:
                _compiled[digest] = dispatcher, dispatcher.compile(signature)
            except Exception as error:
                if isinstance(error, KeyError):  # All that Numba says of an unknown field.
                    error.add_note(f"Is {error} missing from the env's params?")
                error.add_note("To run the env as plain Python, give it compiled=False.")
                raise
    entry_point: Callable[..., Any] = _compiled[digest][1]
    return entry_point


class _Program:
    """Copies of the functions, which call each other's compiled forms. The originals stay plain."""

    def __init__(self) -> None:
        self.repeatable = True  # Whether another process would arrive at the same digest.
        self._dispatchers: dict[FunctionType, Any] = {}
        self._hash = hashlib.sha256()
        for path in (__file__, native.__file__):
            self._hash.update(Path(path).read_bytes())

    def seal(self, signature: Any) -> str:
        self._note(signature, np.__version__, self.repeatable or secrets.token_hex())
        digest = self._hash.hexdigest()[:20]
        # Symbols are named after functions, and those of two cached programs must not clash.
        for dispatcher in self._dispatchers.values():
            dispatcher.py_func.__qualname__ = f"{dispatcher.py_func.__name__}_{digest}"
        return digest

    def translate_function(self, function: FunctionType, *, is_loop: bool = False) -> Any:
        if function in self._dispatchers:
            self._note(list(self._dispatchers).index(function))
            return self._dispatchers[function]
        code, scope = function.__code__, {"__name__": __name__}
        cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, scope, None, function.__defaults__, cells)
        self._dispatchers[function] = numba.njit(
            copy,
            nogil=True,
            boundscheck=not is_loop,
            forceinline=not is_loop,
            error_model="numpy",
            _nrt=not is_loop,  # Or an exception would leak references to the shared memory.
        )
        names = sorted(set(self._read(code)))
        self._translate(function.__defaults__, names)
        scope.update(self._translate_names(function.__globals__, names, ()))
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._translate(original.cell_contents, names)
        return self._dispatchers[function]

    def _read(self, code: CodeType) -> Iterator[str]:
        """Note a function's code, and yield the globals and attributes that it names."""
        self._note(code.co_code, code.co_names, code.co_argcount, code.co_exceptiontable)
        self._note(code.co_varnames, code.co_freevars)
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._read(constant)
            else:
                self._note(constant)

    def _translate_names(
        self, namespace: dict[str, Any], names: list[str], within: tuple[ModuleType, ...]
    ) -> dict[str, Any]:
        found = [name for name in names if name in namespace]
        self._note(found)
        return {name: self._translate(namespace[name], names, within) for name in found}

    def _translate(self, value: Any, names: list[str], within: tuple[ModuleType, ...] = ()) -> Any:
        if isinstance(value, _CONSTANTS) and not isinstance(value, Enum):
            self._note(type(value), pickle.dumps(value))
        elif isinstance(value, np.ndarray):
            self._note(value.dtype, value.shape, value.strides, value.tobytes())
        elif isinstance(value, tuple):
            self._note(len(value), getattr(value, "_fields", None))
            for item in value:
                self._translate(item, names, within)
        elif name := _name_in_library(value):
            self._note(name)
        elif isinstance(value, FunctionType):
            return native.INTRINSICS.get(value) or self.translate_function(value)
        elif isinstance(value, ModuleType):
            if value not in within:
                copy = ModuleType(value.__name__)
                vars(copy).update(self._translate_names(vars(value), names, (*within, value)))
                return copy
        else:  # Such as a function that is jitted already: what it has frozen cannot be seen.
            self.repeatable = False
        return value

    def _note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode())


def _name_in_library(value: Any) -> str | None:
    name = getattr(value, "__name__", None)
    if isinstance(value, np.ufunc):
        return f"ufunc {name}"
    module = name if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    if not name or not module or hasattr(value, "py_func"):
        return None
    return f"{module} {name}" if module.partition(".")[0] in _LIBRARIES else None
