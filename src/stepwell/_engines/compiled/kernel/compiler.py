"""Compiles a function with every plain function that it reaches, and keeps the result on disk.

Numba's cache watches one source file, so it would miss an edit to a helper or to a constant.
Here a function is named after a digest of all the code and values that go into it. So an entry is
never stale, and functions without a source file, as in a notebook, are cached too.
"""

import ctypes
import hashlib
import pickle
import secrets
from enum import Enum
from functools import cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np

from stepwell._engines.compiled.kernel import copies, loops
from stepwell._engines.compiled.kernel.columns import Layout
from stepwell._engines.compiled.kernel.reading import name_in_library
from stepwell._errors import UsageError
from stepwell._state.copying.own_code import codes_in, names_in

try:
    from stepwell._engines.compiled.kernel import numba_internals as internals
except (ImportError, AttributeError) as error:
    raise UsageError(
        f"Numba {numba.__version__} lacks something that stepwell compiles with ({error}). "
        "Upgrade stepwell, install an earlier Numba, or give the env compiled=False."
    ) from None

_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype)
# What a user's own `@njit` may say about its arithmetic. We decide the rest.
_KEPT_OPTIONS = ("fastmath", "error_model")
# The files that shape compiled code without being among the functions that it reaches.
_SOURCES = ("kernel/compiler.py", "kernel/numba_internals.py", "mujoco/methods.py")

_compiled: dict[str, tuple[int, Any]] = {}


def compile_job(function: Any, layout: Layout, *, inline: bool = False) -> int:
    """The address of a C function that takes four integers, in which `row_of` has this layout.

    `inline` merges its helpers into it, which pays if they take nanoseconds.
    """
    with internals.LOCK:
        program = _Program(layout, inline)
        dispatcher = program.translate_function(function)
        digest = program.seal()
        if digest not in _compiled:
            if program.repeatable:
                internals.keep_on_disk(dispatcher)
            _compiled[digest] = program.compile(dispatcher), dispatcher
        return _compiled[digest][0]


@cache
def _digest_of_sources() -> str:
    folder = Path(__file__).parents[1]
    return hashlib.sha256(b"".join((folder / name).read_bytes() for name in _SOURCES)).hexdigest()


class _Program:
    """Copies of the functions, which call each other's compiled forms. The originals stay plain."""

    def __init__(self, layout: Layout, inline: bool) -> None:
        self.repeatable = True  # Whether another process would arrive at the same digest.
        self._inline = inline
        self._dispatchers: dict[Any, Any] = {}
        self._declared: list[tuple[Any, Any]] = []  # Copies whose originals have fixed signatures.
        self._intrinsics = {**internals.INTRINSICS, loops.row_of: internals.row_of(layout)}
        self._hash = hashlib.sha256()
        self._note(_digest_of_sources(), layout, np.__version__)

    def seal(self) -> str:
        self._note(self.repeatable or secrets.token_hex())
        digest = self._hash.hexdigest()[:20]
        # Symbols are named after functions, and those of two cached programs must not clash.
        for dispatcher in self._dispatchers.values():
            dispatcher.py_func.__qualname__ = f"{dispatcher.py_func.__name__}_{digest}"
        return digest

    def compile(self, job: Any) -> int:
        # What could not be copied, such as the methods of a jitclass, is checked only by this.
        setting = numba.config.BOUNDSCHECK
        numba.config.BOUNDSCHECK = None if self.repeatable else True
        try:
            for dispatcher, signatures in self._declared:
                for signature in signatures:
                    dispatcher.compile(signature)
                dispatcher.disable_compile()
            return internals.address_of(job)
        except UsageError as error:  # Its traceback would be a hundred lines of Numba's.
            raise error.with_traceback(None) from None
        finally:
            numba.config.BOUNDSCHECK = setting

    def translate_function(self, given: Any) -> Any:
        """One that is jitted already is copied too, since it would not check its indices."""
        if given in self._dispatchers:
            self._note(list(self._dispatchers).index(given))
            return self._dispatchers[given]
        function = getattr(given, "py_func", given)
        code, scope = function.__code__, {"__name__": __name__}
        cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, scope, None, None, cells)
        is_job = not self._dispatchers
        options: dict[str, Any] = {
            "boundscheck": not is_job,
            "forceinline": self._inline and not is_job and given is not copies.copy,
            "no_cfunc_wrapper": not is_job,
            "error_model": "numpy",
        }
        if is_jitted := numba.extending.is_jitted(given):
            own = {"error_model": "python", **given.targetoptions}
            options |= {name: own[name] for name in _KEPT_OPTIONS if name in own}
            options["locals"] = given.locals
        self._note(options)
        self._note_code(code)
        copy.__defaults__ = self._translate(function.__defaults__, names := names_in(code))
        self._dispatchers[given] = dispatcher = numba.njit(copy, no_cpython_wrapper=True, **options)
        scope.update(self._translate_names(function.__globals__, names, ()))
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._translate(original.cell_contents, names)
        if is_jitted and (signatures := internals.declared_signatures(given)):
            self._note(signatures)
            self._declared.append((dispatcher, signatures))
        return dispatcher

    def _note_code(self, whole: CodeType) -> None:
        for code in codes_in(whole):
            self._note(code.co_code, code.co_names, code.co_argcount, code.co_exceptiontable)
            self._note(code.co_varnames, code.co_freevars)
            self._note([each for each in code.co_consts if not isinstance(each, CodeType)])

    def _translate_names(
        self, namespace: dict[str, Any], names: list[str], within: tuple[Any, ...]
    ) -> dict[str, Any]:
        found = [name for name in names if name in namespace]
        self._note(found)
        return {name: self._translate(namespace[name], names, within) for name in found}

    def _translate(self, value: Any, names: list[str], within: tuple[Any, ...] = ()) -> Any:
        if isinstance(value, _CONSTANTS) and not isinstance(value, Enum):
            self._note(type(value), pickle.dumps(value))
        elif isinstance(value, np.ndarray):
            self._note(value.dtype, value.shape, value.strides, value.tobytes())
        elif isinstance(value, tuple):
            self._note(len(value), getattr(value, "_fields", None))
            items = [self._translate(item, names, within) for item in value]
            self.repeatable &= not any(map(numba.extending.is_jitted, items))  # They are addresses.
            return getattr(value, "_make", tuple)(items)
        elif name := name_in_library(value):
            self._note(name)
        elif isinstance(value, FunctionType) and value in self._intrinsics:
            self._note(value.__name__)
            return self._intrinsics[value]
        elif isinstance(value, FunctionType) or numba.extending.is_jitted(value):
            return self.translate_function(value)
        elif isinstance(value, ModuleType | ctypes.CDLL):
            if value not in within:
                copy = ModuleType(vars(value).get("__name__", "a C library"))
                vars(copy).update(self._translate_names(vars(value), names, (*within, value)))
                return copy
        else:  # Such as a class or a C function: what it holds cannot be seen.
            self.repeatable = False
        return value

    def _note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode())
